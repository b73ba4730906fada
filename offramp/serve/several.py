"""Several bundles behind one port. Each keeps its own application, queue and metrics."""

import re
from collections.abc import Sequence

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from offramp.runtime.model import info_of
from offramp.serve.app import EXPECTED, OPEN, allowed, create_app
from offramp.serve.metrics import ByModel
from offramp.serve.models import card_of
from offramp.serve.responses import as_json, failure
from offramp.serve.service import Service

NAMED = re.compile(r"(/v[12])?/models/([^/]+)(.*)", re.DOTALL)


class _Addressed(BaseModel):
    model: str | None = None


class Several:
    """Hands each request to the bundle that its path or its `model` names."""

    def __init__(self, services: Sequence[Service], api_key: str | None) -> None:
        self._services, self._key = {each.name: each for each in services}, api_key
        self._apps = {each.name: create_app(each, api_key) for each in services}
        self._paths = {name: app.openapi()["paths"] for name, app in self._apps.items()}
        self._cards = [card_of(each) for each in services]
        self._metrics = ByModel({each.name: each.metrics for each in services})
        self._first = services[0]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._apps[self._first.name](scope, receive, send)
        request = Request(scope, receive)
        try:
            responder, receive = await self._route(request)
        except EXPECTED as error:
            responder = await failure(request, error)
        await responder(scope, receive, send)

    async def _route(self, request: Request) -> tuple[ASGIApp, Receive]:
        scope, receive, path = request.scope, request.receive, request.scope["path"]
        if (found := NAMED.fullmatch(path)) and found[2] in self._apps:
            if not found[1]:  # every route of a bundle is also under /models/NAME
                scope["root_path"] = f"/models/{found[2]}"
                scope["path"] += "" if found[3] else "/"
            return self._apps[found[2]], receive
        if not allowed(scope, self._key) or path == "/v2" or (OPEN.fullmatch(path) and not found):
            return self._apps[self._first.name], receive
        if found:  # a probe may come with no key, so the names are not listed
            raise HTTPException(404, f"no model {found[2]!r} is here")
        if (request.method, path) == ("GET", "/v1/models"):
            return as_json({"object": "list", "data": self._cards}), receive
        if (request.method, path) == ("GET", "/metrics"):
            return Response(generate_latest(self._metrics), media_type=CONTENT_TYPE_LATEST), receive
        name = request.query_params.get("model")
        if request.method == "POST":
            body = await self._first.body(request)
            if path != "/" or body.lstrip().startswith(b"{"):  # or else it is an image
                name = _Addressed.model_validate_json(body).model or name
            receive = _replaying(body, receive)
        return self._apps[self._chosen(path, name)], receive

    def _chosen(self, path: str, name: str | None) -> str:
        able = [each for each in self._apps if path in self._paths[each]]
        if name in able:
            return str(name)
        if name is not None:
            able = [x for x in able if info_of(self._services[x].model).source == name]
        if len(able) == 1:
            return able[0]
        if able:
            cause = f"set `model`, or put /models/NAME before the path, to one of {', '.join(able)}"
            raise HTTPException(400, cause)
        asked = "no model" if name is None else f"no model {name!r}"
        raise HTTPException(404, f"{asked} has this route; the models are {', '.join(self._apps)}")


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Gives the body that has been read once more, and then whatever follows it."""
    waiting: list[Message] = [{"type": "http.request", "body": body}]

    async def again() -> Message:
        return waiting.pop() if waiting else await receive()

    return again
