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
from offramp.runtime.inputs.parsing import Query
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

    async def ranked(
        request: Request, query: str, texts: list[Any], top_k: int | None
    ) -> tuple[Ranking, str | None]:
        """Gives the ranking, and a warning if a text was cut."""
        asked, limit = Query(query, tuple(texts), top_k), max_length()
        found: Ranking = (await service.answer(request, [asked], service.settings(None, None)))[0]
        return found, found.cut_note(limit)

    def max_length() -> int:
        return int(info_of(service.model).tokenization.max_length)

    example = {"query": QUERY, "texts": TEXTS}

    @router.post("/rerank", responses=ERRORS, openapi_extra=described(Rerank, example))
    async def rerank(request: Request) -> Response:
        """`index`, `score` and `exit_layer` of each text, best first, and its flags if true."""
        asked = Rerank.model_validate_json(await service.body(request))
        service.check_direction(asked.truncation_direction)
        found, cut = await ranked(request, asked.query, asked.texts, asked.top_k)
        if found.truncated and asked.truncate is False:
            raise HTTPException(413, f"a pair has more than {max_length()} tokens")
        scores = _scores(found, asked.raw_scores)
        ranks = [
            {"index": i, "score": scores[i], "exit_layer": found.exit_layers[i]}
            | found.flags_of(i)
            | ({"text": asked.texts[i]} if asked.return_text else {})
            for i in found.order
        ]
        return warned(ranks, service.uncovered({}, asked.model_extra or (), cut).get("warning"))

    async def as_cohere(
        request: Request, asked: Cohere, texts: list[Any], version: str, documents: list[Any]
    ) -> Response:
        """`documents` are sent back, if there are any."""
        service.require_model(asked.model)
        found, cut = await ranked(request, asked.query, texts, asked.top_n)
        scores = _scores(found, raw=False)
        results = [
            {"index": i, "relevance_score": scores[i]}
            | ({"truncated": True} if found.truncated_documents[i] else {})
            | ({"document": documents[i]} if documents else {})
            for i in found.order
        ]
        meta = {"api_version": {"version": version}} | ({"warnings": [cut]} if cut else {})
        return as_json({"id": str(uuid.uuid4()), "results": results, "meta": meta})

    example = {"query": QUERY, "documents": TEXTS}

    @router.post("/v1/rerank", responses=ERRORS, openapi_extra=described(CohereV1, example))
    async def cohere_v1(request: Request) -> Response:
        """Answers as Cohere's route does. A document is a text, or an object with a `text`."""
        asked = CohereV1.model_validate_json(await service.body(request))
        documents = [{"text": x} if isinstance(x, str) else x for x in asked.documents]
        texts = [each.get("text") for each in documents]
        return await as_cohere(request, asked, texts, "1", documents * bool(asked.return_documents))

    @router.post("/v2/rerank", responses=ERRORS, openapi_extra=described(CohereV2, example))
    async def cohere_v2(request: Request) -> Response:
        """Answers as Cohere's route does."""
        asked = CohereV2.model_validate_json(await service.body(request))
        if asked.max_tokens_per_doc is not None and asked.max_tokens_per_doc < max_length():
            raise OfframpError(
                f"max_tokens_per_doc is below the {max_length()} tokens that this bundle is "
                "certified to read; leave it out"
            )
        return await as_cohere(request, asked, asked.documents, "2", [])

    return router


def _scores(found: Ranking, raw: bool) -> dict[int, float]:
    """Gives a score for each document in the ranking's order, by the document's index."""
    logits = np.array([found.logits[index] for index in found.order])
    scores = scores_of(logits, "none" if raw else "sigmoid").tolist()
    return dict(zip(found.order, falling(scores, range(len(scores))), strict=True))
