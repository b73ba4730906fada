"""Labels, entities and answers at the bare address, as Hugging Face's `InferenceClient` asks."""

from typing import Any

from fastapi import APIRouter
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from offramp.runtime.bundle.schema import Kind
from offramp.runtime.model import info_of, pipeline_of
from offramp.runtime.stand_ins import require_pipelines_usual, shaped
from offramp.serve.plain import ERRORS, EXAMPLES, described
from offramp.serve.responses import warned
from offramp.serve.service import RequestBody, Service


class Hosted(RequestBody):
    inputs: Any = Field(description="One input, or a list of them")
    parameters: dict[str, Any] = Field({}, description="A pipeline's, if they change no answer")


def routes(service: Service) -> APIRouter:
    router, kind = APIRouter(), info_of(service.model).kind

    @router.post("/", responses=ERRORS, openapi_extra=described(Hosted, {"inputs": EXAMPLES[kind]}))
    async def hosted(request: Request) -> Response:
        """Answers in the shapes of Hugging Face's inference endpoints."""
        body = await service.body(request) if kind is Kind.IMAGES else None
        if body is None:
            asked = await service.asked(request, Hosted)
        elif body.lstrip().startswith(b"{"):
            service.require_model((asked := Hosted.model_validate_json(body)).model)
        else:  # with no parameters, the client sends the bare file
            asked = Hosted.model_validate({"inputs": body})
        task, many = pipeline_of(service.model).task, isinstance(asked.inputs, list)
        assert task is not None
        require_pipelines_usual(task, asked.parameters)
        inputs = asked.inputs if many else [asked.inputs]
        results = await service.answer(request, inputs, service.settings(full=asked.full))
        found = [shaped(task, each, asked.parameters.get("top_k")) for each in results]
        # Only a text's classes come in a list of their own.
        many = many or (task.labelled and not task.row_groups and kind is not Kind.IMAGES)
        return warned(found if many else found[0], service.cut_note(results))

    return router
