"""The plain JSON routes: `/predict` or `/generate`, and the certificate."""

import json
from collections.abc import AsyncIterator
from itertools import chain
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from offramp.runtime.batching.awaiting import Stream
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import PAIR_NAMES
from offramp.runtime.model import info_of, require_scores
from offramp.runtime.tasks.labels import printed
from offramp.serve.responses import as_events, as_json
from offramp.serve.service import RequestBody, Service

EXAMPLES: dict[Kind, Any] = {
    Kind.TEXTS: "A warm, funny film.",
    Kind.PAIRS: {"text": "Who sings?", "text_pair": "A man is singing."},
    Kind.QUERIES: {"query": "What is a spider?", "documents": ["An arachnid.", "No."]},
    Kind.IMAGES: "R0lGODlhAQABAIAAAP///wAAACwAAAAAAQABAAACAkQBADs=",  # one white pixel
}
OF_QUERIES = {"top_k", *PAIR_NAMES, *chain(*PAIR_NAMES.values())}
ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"description": f'{meaning}: `{{"error": "the cause"}}`'}
    for status, meaning in {
        400: "Bad input",
        401: "The API key is missing or wrong",
        413: "Too many bytes, inputs, tokens or pixels",
        429: "The queue is full",
        503: "No answer within the timeout",
    }.items()
}


class Body(RequestBody):
    model_config = ConfigDict(allow_inf_nan=False)

    # The runtime checks each input, and names the one at fault.
    inputs: Any = Field(
        description="A list of inputs, or one: a text, an image file in base64, or an object with "
        "`text` and `text_pair`, `question` and `context`, `query` and `documents`, or `text` and "
        "`prompt_name`"
    )
    timeout: float | None = Field(None, gt=0, description="Seconds; at most the server's own")

    @property
    def rows(self) -> list[Any]:
        return self.inputs if isinstance(self.inputs, list) else [self.inputs]


class ClassifyBody(Body):
    all_scores: bool = Field(False, description="Add a classifier's `scores`, by label")
    top_k: int | None = Field(None, ge=1, description="Rank only so many of a query's documents")


class GenerateBody(Body):
    max_new_tokens: int | None = Field(None, ge=1, description="By default, the certified number")
    stream: bool = Field(False, description="Send one input's text as server-sent events")


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    async def answered(
        request: Request, asked: Body, settings: dict[str, Any], all_scores: bool = False
    ) -> Response:
        results, ignored = await service.answer(request, asked.rows, settings), list[str]()
        for row in asked.rows if service.ranks else ():
            if isinstance(row, dict):
                ignored += row.keys() - OF_QUERIES
        warning = service.uncovered(settings, ignored)
        return as_json({"results": [printed(each, all_scores) for each in results]} | warning)

    async def predict(request: Request) -> Response:
        """One result for each input, in order, with the fields that `offramp run` prints."""
        asked = await service.asked(request, ClassifyBody)
        if asked.all_scores:
            require_scores(service.model, "all_scores")
        settings = service.settings(asked.timeout, None, asked.top_k, asked.full)
        return await answered(request, asked, settings, asked.all_scores)

    async def generate(request: Request) -> Response:
        """The greedy text for each input, in order.

        With `stream`, each event is `{"piece": ...}`, and the last `{"result": ...}` or
        `{"error": ...}`.
        """
        asked = await service.asked(request, GenerateBody)
        settings = service.settings(asked.timeout, asked.max_new_tokens, full=asked.full)
        if not asked.stream:
            return await answered(request, asked, settings)
        if len(asked.rows) != 1:
            raise OfframpError(f"a stream takes one input, got {len(asked.rows):,}")
        return as_events(_events(service, await service.stream(asked.rows[0], settings), settings))

    handler, body = (generate, GenerateBody) if service.generates else (predict, ClassifyBody)
    example = {"inputs": [EXAMPLES[info_of(service.model).kind]]}
    router.add_api_route(
        f"/{handler.__name__}",
        handler,
        methods=["POST"],
        responses=ERRORS,
        response_description='`{"results": [...]}`',
        openapi_extra=described(body, example),
    )

    @router.get("/certificate")
    async def certificate() -> Response:
        """What is promised. Null while the full model is served."""
        found = service.model.certificate
        return as_json(found and found.model_dump(mode="json"))

    return router


def described(body: type[BaseModel], example: Any) -> dict[str, Any]:
    """Describes a body for OpenAPI, since the routes read their bodies by themselves."""
    content = {"application/json": {"schema": body.model_json_schema(), "example": example}}
    return {"requestBody": {"required": True, "content": content}}


async def _events(service: Service, stream: Stream, settings: dict[str, Any]) -> AsyncIterator[str]:
    last: dict[str, Any]
    try:
        async for piece in stream:
            yield json.dumps({"piece": piece})
        assert stream.result is not None
        service.metrics.answered([stream.result])
        last = {"result": stream.result.to_dict()} | service.uncovered(settings)
    except OfframpError as error:  # the status has been sent
        last = {"error": str(error)}
    yield json.dumps(last)
