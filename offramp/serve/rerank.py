"""Reranking as text-embeddings-inference has it, at `/rerank`, and as Cohere has it."""

import uuid
from typing import Any, Literal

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
from offramp.runtime.tasks.ranking import Ranking, falling
from offramp.serve.plain import ERRORS, described
from offramp.serve.responses import as_json, warned
from offramp.serve.service import Service

QUERY, TEXTS = "What is a spider?", ["An arachnid.", "No."]


class Rerank(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")  # and named in a warning

    query: str
    texts: list[str] = Field(min_length=1, fail_fast=True)
    raw_scores: bool = Field(False, description="Logits, in place of their sigmoid")
    return_text: bool = False
    truncate: bool | None = Field(None, description="If false, a pair that is too long is refused")
    truncation_direction: str | None = None
    top_k: int | None = Field(None, ge=1, description="Return only so many")


class Cohere(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    model: str | None = None
    query: str
    top_n: int | None = Field(None, ge=1, description="Return only so many")


class CohereV1(Cohere):
    documents: list[str | dict[str, Any]] = Field(min_length=1, fail_fast=True)
    return_documents: bool | None = None
    rank_fields: tuple[Literal["text"]] | None = None
    max_chunks_per_doc: Literal[1] | None = None


class CohereV2(Cohere):
    documents: list[str] = Field(min_length=1, fail_fast=True)
    max_tokens_per_doc: int | None = Field(None, description="No less than the bundle's limit")


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    async def ranked(request: Request, query: str, texts: list[Any], top_k: int | None) -> Ranking:
        asked = Query(query, tuple(texts), top_k)
        found: Ranking = (await service.answer(request, [asked], service.settings(None, None)))[0]
        return found

    def max_length() -> int:
        return int(info_of(service.model).tokenization.max_length)

    example = {"query": QUERY, "texts": TEXTS}

    @router.post("/rerank", responses=ERRORS, openapi_extra=described(Rerank, example))
    async def rerank(request: Request) -> Response:
        """`index`, `score` and `exit_layer` of each text, best first, and any `rerun`."""
        asked = Rerank.model_validate_json(await service.body(request))
        service.check_direction(asked.truncation_direction)
        found = await ranked(request, asked.query, asked.texts, asked.top_k)
        if found.truncated and asked.truncate is False:
            raise HTTPException(413, f"a pair has more than {max_length()} tokens")
        scores = _scores(found, asked.raw_scores)
        ranks = [
            {"index": i, "score": scores[i], "exit_layer": found.exit_layers[i]}
            | ({"rerun": True} if found.rerun else {})
            | ({"text": asked.texts[i]} if asked.return_text else {})
            for i in found.order[: asked.top_k]
        ]
        notes = service.uncovered({"top_k": asked.top_k}, asked.model_extra or (), len(ranks))
        return warned(ranks, notes.get("warning"))

    async def as_cohere(
        request: Request, asked: Cohere, texts: list[Any], version: str, documents: list[Any]
    ) -> Response:
        """`documents` are sent back, if there are any."""
        service.require_model(asked.model)
        found = await ranked(request, asked.query, texts, asked.top_n)
        scores = _scores(found, raw=False)
        results = [
            {"index": i, "relevance_score": scores[i]}
            | ({"document": documents[i]} if documents else {})
            for i in found.order[: asked.top_n]
        ]
        notes = list(service.uncovered({"top_k": asked.top_n}, (), len(results)).values())
        notes += [f"a query and a document were cut to {max_length()} tokens"] * found.truncated
        meta = {"api_version": {"version": version}} | ({"warnings": notes} if notes else {})
        return as_json({"id": str(uuid.uuid4()), "results": results, "meta": meta})

    example = {"query": QUERY, "documents": TEXTS}

    @router.post("/v1/rerank", responses=ERRORS, openapi_extra=described(CohereV1, example))
    async def cohere_v1(request: Request) -> Response:
        """As Cohere's. A document is a text, or an object with a `text`."""
        asked = CohereV1.model_validate_json(await service.body(request))
        documents = [{"text": x} if isinstance(x, str) else x for x in asked.documents]
        texts = [each.get("text") for each in documents]
        return await as_cohere(request, asked, texts, "1", documents * bool(asked.return_documents))

    @router.post("/v2/rerank", responses=ERRORS, openapi_extra=described(CohereV2, example))
    async def cohere_v2(request: Request) -> Response:
        """As Cohere's."""
        asked = CohereV2.model_validate_json(await service.body(request))
        if asked.max_tokens_per_doc is not None and asked.max_tokens_per_doc < max_length():
            raise OfframpError(
                f"max_tokens_per_doc is below the {max_length()} tokens that this bundle is "
                "certified to read; leave it out"
            )
        return await as_cohere(request, asked, asked.documents, "2", [])

    return router


def _scores(found: Ranking, raw: bool) -> tuple[float, ...]:
    scores = scores_of(np.array(found.logits), "none" if raw else "sigmoid")
    return falling(scores.tolist(), found.order)
