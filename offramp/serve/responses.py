"""JSON responses, and the status of each kind of error."""

import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from offramp.runtime.errors import (
    DeadlineError,
    OfframpError,
    OutputError,
    OverloadError,
    TooLargeError,
)

STATUSES: dict[type[Exception], int] = {
    TooLargeError: 413,
    OverloadError: 429,
    DeadlineError: 503,
    OutputError: 500,
    OfframpError: 400,
    ValidationError: 400,
    ClientDisconnect: 499,
}
LONGEST_MESSAGE = 500  # a message may quote the client's own names


def as_json(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Answers in ASCII, so that a lone surrogate which is quoted back cannot fail to encode."""
    return Response(json.dumps(content), status, headers, "application/json")


def as_events(events: AsyncIterator[str]) -> Response:
    lines = (f"data: {event}\n\n" async for event in events)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines, headers=headers, media_type="text/event-stream")


def warned(content: Any, warning: str | None) -> Response:
    """Puts a warning in a header, for a protocol whose body has no place for one."""
    return as_json(content, headers={"Offramp-Warning": warning} if warning else None)


def error_body(route: str, status: int, message: str) -> dict[str, Any]:
    """`{"error": ...}`, or the shape that the route's own clients read."""
    message = message[:LONGEST_MESSAGE]
    if route.endswith(("/v1/rerank", "/v2/rerank")):  # Cohere's
        return {"message": message}
    if route.endswith(("/v1/embeddings", "/completions")) or "/v1/models" in route:  # OpenAI's
        kind = "invalid_request_error" if status < 500 else "server_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}
    if route.endswith("/embed"):  # text-embeddings-inference's
        kind = "Overloaded" if status in (429, 503) else "Validation" if status < 500 else "Backend"
        return {"error": message, "error_type": kind}
    return {"error": message}


async def failure(request: Request | None, error: Exception) -> Response:
    route = request.scope["path"] if request else ""
    if isinstance(error, HTTPException):
        body = error_body(route, error.status_code, error.detail)
        return as_json(body, error.status_code, error.headers)
    status = next((code for kind, code in STATUSES.items() if isinstance(error, kind)), None)
    message = str(error) if status else "the server failed; its log has the cause"
    if isinstance(error, ValidationError):
        first = error.errors(include_input=False, include_url=False)[0]
        message = f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}"
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return as_json(error_body(route, status or 500, message), status or 500, headers)
