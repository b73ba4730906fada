"""`/rerank`, as Hugging Face's text-embeddings-inference has it."""

import numpy as np
from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs import Query
from offramp.runtime.model import info_of
from offramp.runtime.tasks import scores_of
from offramp.serve.plain import ERRORS, described
from offramp.serve.responses import as_json
from offramp.serve.service import Service


class Rerank(BaseModel):
    model_config = ConfigDict(strict=True)

    query: str
    texts: list[str] = Field(min_length=1, fail_fast=True)
    raw_scores: bool = Field(False, description="Logits, in place of their sigmoid")
    return_text: bool = False
    truncate: bool | None = Field(None, description="If false, a pair that is too long is refused")
    truncation_direction: str | None = None
    top_k: int | None = Field(None, ge=1, description="Return only so many")


def routes(service: Service) -> APIRouter:
    router, example = APIRouter(), {"query": "What is a spider?", "texts": ["An arachnid.", "No."]}

    @router.post("/rerank", responses=ERRORS, openapi_extra=described(Rerank, example))
    async def rerank(request: Request) -> Response:
        """`index`, `score` and `exit_layer` of each text, best first, and any `rerun`."""
        asked = Rerank.model_validate_json(await service.body(request))
        limits = info_of(service.model).tokenization
        if (asked.truncation_direction or limits.truncation_side).lower() != limits.truncation_side:
            raise OfframpError(f"this bundle cuts texts on the {limits.truncation_side}")
        query = Query(asked.query, tuple(asked.texts), asked.top_k)
        (found,) = await service.answer(request, [query], service.settings(None, None))
        if found.truncated and asked.truncate is False:
            raise HTTPException(413, f"a pair has more than {limits.max_length} tokens")
        scores = scores_of(
            np.array(found.logits), "none" if asked.raw_scores else "sigmoid"
        ).tolist()
        ranks = [
            {"index": i, "score": scores[i], "exit_layer": found.exit_layers[i]}
            | ({"rerun": True} if found.rerun else {})
            | ({"text": asked.texts[i]} if asked.return_text else {})
            for i in found.order[: asked.top_k]
        ]
        warning = service.uncovered({"top_k": asked.top_k}).get("warning")
        return as_json(ranks, headers={"Offramp-Warning": warning} if warning else None)

    return router
