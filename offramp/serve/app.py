"""The ASGI application: routes, the API key and the clock around each request."""

import re
import secrets
from time import perf_counter
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from offramp.runtime.bundle.schema import Kind
from offramp.runtime.errors import OfframpError
from offramp.runtime.model import info_of
from offramp.runtime.version import __version__
from offramp.serve import completions, embeddings, inference, labels, models, plain, rerank
from offramp.serve.responses import STATUSES, as_json, error_body, failure
from offramp.serve.service import Service

EXPECTED: tuple[type[Exception], ...] = (*STATUSES, HTTPException)
# These need no key: probes send none, and the docs' page asks for it.
OPEN = re.compile(
    r"/(health|ready|docs|openapi\.json|v2/health/\w+|v2/models/[^/]+(/versions/1)?/ready)"
)


def create_app(service: Service, api_key: str | None = None) -> FastAPI:
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise OfframpError("the API key must be printable ASCII with no spaces, and not empty")
    app = FastAPI(title=f"offramp: {service.name}", version=__version__, redoc_url=None)
    app.include_router(own := plain.routes(service))
    if service.ranks:
        app.include_router(rerank.routes(service))
    elif service.embeds:
        app.include_router(embeddings.routes(service))
    elif not service.generates:
        app.include_router(labels.routes(service))
    elif info_of(service.model).kind is Kind.TEXTS:  # a question needs its context beside it
        app.include_router(completions.routes(service))
    app.include_router(models.routes(service))
    app.include_router(inference.routes(service))

    @app.get("/health")
    @app.get("/v2/health/live", include_in_schema=False)
    async def health() -> Response:
        return as_json({"live": True})

    @app.get("/ready")
    @app.get("/v2/health/ready", include_in_schema=False)
    async def ready() -> Response:
        """The port opens once the bundle is loaded, and closes as soon as a stop begins."""
        return as_json({"ready": True})

    @app.get("/metrics")
    async def metrics() -> Response:
        """The metrics, in Prometheus's text format."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, failure)
    app.add_middleware(Gate, service=service, api_key=api_key, busiest=own.routes[0])
    if api_key is not None:
        schema: dict[str, Any] = app.openapi()
        schema["components"] = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
        schema["security"] = [{"key": []}]
    return app


class Gate:
    """Checks the key, and times each request.

    It calls the `busiest` route itself, since the way through FastAPI costs more than that route.
    """

    def __init__(self, app: ASGIApp, service: Service, api_key: str | None, busiest: Any) -> None:
        self._app, self._metrics, self._key, self._busiest = app, service.metrics, api_key, busiest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status = perf_counter(), 500

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        self._metrics.in_progress += 1
        try:
            await (await self._responder(scope, receive))(scope, receive, watched)
        finally:
            # By the handler's name, so that no client can add series.
            route = getattr(scope.get("endpoint"), "__name__", "none")
            self._metrics.in_progress -= 1
            self._metrics.latency.labels(route, status).observe(perf_counter() - began)

    async def _responder(self, scope: Scope, receive: Receive) -> ASGIApp:
        if not allowed(scope, self._key):
            cause = error_body(
                scope["path"], 401, "send the API key as `Authorization: Bearer KEY`"
            )
            return as_json(cause, 401, {"WWW-Authenticate": "Bearer"})
        if (scope["method"], scope["path"]) != ("POST", self._busiest.path):
            return self._app
        scope["endpoint"] = self._busiest.endpoint
        try:
            response: Response = await self._busiest.endpoint(Request(scope, receive))
        except EXPECTED as error:
            return await failure(None, error)
        return response


def allowed(scope: Scope, api_key: str | None) -> bool:
    if api_key is None:
        return True
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    if scope["method"] == "GET" and OPEN.fullmatch(path):
        return True
    scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), api_key.encode())
