"""Reranking as text-embeddings-inference has it, at `/rerank`, and as Cohere has it."""

import asyncio
import uuid
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter
from pydantic import ConfigDict, Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import Query
from offramp.runtime.model import info_of, pipeline_of
from offramp.runtime.tasks import scores_of
from offramp.runtime.tasks.ranking import Ranking, falling
from offramp.serve.plain import ERRORS, described
from offramp.serve.responses import as_json, warned
from offramp.serve.service import RequestBody, Service

QUERY, TEXTS = "What is a spider?", ["An arachnid.", "No."]


class Rerank(RequestBody):
    model_config = ConfigDict(extra="allow")  # and named in a warning

    query: str
    texts: list[str] = Field(min_length=1, fail_fast=True)
    raw_scores: bool = Field(False, description="Logits, in place of their sigmoid")
    return_text: bool = False
    truncate: bool | None = Field(None, description="If false, a pair that is too long is refused")
    truncation_direction: str | None = None
    top_k: int | None = Field(None, ge=1, description="Return only so many")


class Cohere(RequestBody):
    query: str
    documents: list[str | dict[str, Any]] = Field(min_length=1, fail_fast=True)
    top_n: int | None = Field(None, ge=1, description="Return only so many")
    return_documents: bool | None = None
    rank_fields: tuple[Literal["text"]] | None = None
    max_chunks_per_doc: Literal[1] | None = None
    max_tokens_per_doc: int | None = Field(None, ge=1, description="It must cut no document")
    priority: int | None = Field(None, description="It changes no answer, nor the order of work")


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    async def ranked(
        request: Request, query: str, texts: list[Any], top_k: int | None, full: bool
    ) -> tuple[Ranking, str | None]:
        """Gives the ranking, and a warning if a text was cut."""
        asked, limit = Query(query, tuple(texts), top_k), max_length()
        found: Ranking = (await service.answer(request, [asked], service.settings(full=full)))[0]
        return found, found.cut_note(limit)

    def max_length() -> int:
        return int(info_of(service.model).tokenization.max_length)

    example = {"query": QUERY, "texts": TEXTS}

    @router.post("/", description="The same as `/rerank`")
    @router.post("/rerank", responses=ERRORS, openapi_extra=described(Rerank, example))
    async def rerank(request: Request) -> Response:
        """`index`, `score` and `exit_layer` of each text, best first, and its flags if true."""
        asked = await service.asked(request, Rerank)
        service.check_direction(asked.truncation_direction)
        found, cut = await ranked(request, asked.query, asked.texts, asked.top_k, asked.full)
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

    async def as_cohere(request: Request, version: str) -> Response:
        asked = await service.asked(request, Cohere)
        documents = [{"text": x} if isinstance(x, str) else x for x in asked.documents]
        texts = [each.get("text") for each in documents]
        found, cut = await ranked(request, asked.query, texts, asked.top_n, asked.full)
        in_windows = info_of(service.model).tokenization.long == "windows"
        if (most := asked.max_tokens_per_doc) is not None and (in_windows or most < max_length()):
            await asyncio.to_thread(_require_within, service, texts, most)
        scores = _scores(found, raw=False)
        results = [
            {"index": i, "relevance_score": scores[i]}
            | ({"truncated": True} if found.truncated_documents[i] else {})
            | ({"document": documents[i]} if asked.return_documents else {})
            for i in found.order
        ]
        meta = {"api_version": {"version": version}} | ({"warnings": [cut]} if cut else {})
        return as_json({"id": str(uuid.uuid4()), "results": results, "meta": meta})

    example = {"query": QUERY, "documents": TEXTS}

    @router.post("/v1/rerank", responses=ERRORS, openapi_extra=described(Cohere, example))
    async def cohere_v1(request: Request) -> Response:
        """Answers as Cohere's route does. A document is a text, or an object with a `text`."""
        return await as_cohere(request, "1")

    @router.post("/v2/rerank", responses=ERRORS, openapi_extra=described(Cohere, example))
    async def cohere_v2(request: Request) -> Response:
        """Takes the same fields as the first version, since LiteLLM sends those here."""
        return await as_cohere(request, "2")

    return router


def _require_within(service: Service, texts: list[Any], most: int) -> None:
    task = pipeline_of(service.model).task
    assert task is not None
    for index, text in enumerate(texts):
        if len(task.tokenizer.first_ids(text, most + 1)) > most:
            raise OfframpError(
                f"max_tokens_per_doc would cut document {index}, and this bundle is certified to "
                "read more of it; leave it out"
            )


def _scores(found: Ranking, raw: bool) -> dict[int, float]:
    """Gives a score for each document in the ranking's order, by the document's index."""
    logits = np.array([found.logits[index] for index in found.order])
    scores = scores_of(logits, "none" if raw else "sigmoid").tolist()
    return dict(zip(found.order, falling(scores, range(len(scores))), strict=True))
