"""JSON responses, and the status of each kind of error."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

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
    """In ASCII, so that a lone surrogate which is quoted back cannot fail the encoding."""
    return Response(json.dumps(content), status, headers, "application/json")


async def failure(_: object, error: Exception) -> Response:
    """`{"error": ...}`, which is also the Open Inference Protocol's shape."""
    if isinstance(error, HTTPException):
        return as_json({"error": error.detail[:LONGEST_MESSAGE]}, error.status_code, error.headers)
    status = next((code for kind, code in STATUSES.items() if isinstance(error, kind)), None)
    message = str(error) if status else "the server failed; its log has the cause"
    if isinstance(error, ValidationError):
        first = error.errors(include_input=False, include_url=False)[0]
        message = f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}"
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return as_json({"error": message[:LONGEST_MESSAGE]}, status or 500, headers)
