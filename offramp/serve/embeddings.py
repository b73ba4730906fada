"""Embeddings as text-embeddings-inference has them, at `/embed`, and as OpenAI has them."""

import base64
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter
from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from offramp.runtime.bundle.schema import ModelInfo, Vectors
from offramp.runtime.errors import OfframpError
from offramp.runtime.model import info_of
from offramp.runtime.tasks.embeddings import Embedding, unit
from offramp.serve.plain import ERRORS, described
from offramp.serve.responses import warned
from offramp.serve.service import RequestBody, Service

TEXT = "A warm, funny film."


class EmbeddingOptions(RequestBody):
    dimensions: int | None = Field(None, description="Only the model's own number")
    prompt_name: str | None = Field(None, description="One of the model's saved prompts")


class EmbedBody(EmbeddingOptions):
    inputs: Any = Field(description="A text, or a list of them")
    normalize: bool = Field(True, description="A model that normalizes by itself always does")
    truncate: bool | None = Field(None, description="If false, a text that is too long is refused")
    truncation_direction: str | None = None
    encoding_format: Literal["float"] | None = None


class OpenAi(EmbeddingOptions):
    input: Any = Field(description="A text, or a list of them")
    encoding_format: Literal["float", "base64"] | None = None
    user: str | None = Field(None, description="It changes no answer, and is not kept")


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    def described_model() -> tuple[Vectors, int]:
        """Gives the model's vectors and its limit of tokens."""
        info = info_of(service.model)
        assert isinstance(info, ModelInfo) and info.vectors  # noqa: PT018
        return info.vectors, info.tokenization.max_length

    async def embedded(request: Request, asked: EmbeddingOptions, given: Any) -> list[Embedding]:
        if asked.dimensions not in (None, size := described_model()[0].dimensions):
            raise OfframpError(f"dimensions must be {size}: shorter vectors are not certified")
        if not (texts := given if isinstance(given, list) else [given]):
            raise OfframpError("there is no text to embed")
        if any(isinstance(each, int | list) for each in texts):
            raise OfframpError(
                "send texts, and not token ids, which may be another tokenizer's; in LangChain, "
                "set check_embedding_ctx_length=False"
            )
        service.check_rows(len(texts), "; lower the client's batch size (LangChain's chunk_size)")
        inputs = [{"text": text, "prompt_name": asked.prompt_name} for text in texts]
        return await service.answer(request, inputs, service.settings(full=asked.full))

    @router.post("/", description="The same as `/embed`")
    @router.post("/embed", responses=ERRORS, openapi_extra=described(EmbedBody, {"inputs": [TEXT]}))
    async def embed(request: Request) -> Response:
        """A list of numbers for each text."""
        asked = await service.asked(request, EmbedBody)
        service.check_direction(asked.truncation_direction)
        vectors, limit = described_model()
        found = await embedded(request, asked, asked.inputs)
        if (cut := service.cut_note(found)) and asked.truncate is False:
            raise HTTPException(413, f"a text has more than {limit} tokens")
        rows = np.array([each.embedding for each in found], np.float32)
        rows = unit(rows) if asked.normalize and not vectors.normalized else rows
        return warned(rows.tolist(), None if asked.truncate else cut)

    example = {"model": service.name, "input": [TEXT]}

    @router.post("/v1/embeddings", responses=ERRORS, openapi_extra=described(OpenAi, example))
    async def openai_embeddings(request: Request) -> Response:
        """Answers as OpenAI's route does. Vectors are normalized only if the model does that."""
        asked = await service.asked(request, OpenAi)
        found = await embedded(request, asked, asked.input)
        written = _in_base64 if asked.encoding_format == "base64" else list
        data = [
            {"object": "embedding", "index": index, "embedding": written(each.embedding)}
            for index, each in enumerate(found)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(x.tokens for x in found))
        body = {"object": "list", "data": data, "model": service.name, "usage": usage}
        return warned(body, service.cut_note(found))

    return router


def _in_base64(vector: tuple[float, ...]) -> str:
    return base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
