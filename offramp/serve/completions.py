"""A generator as OpenAI has it: `/v1/completions` and `/v1/chat/completions`."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import APIRouter
from pydantic import ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from offramp.runtime.batching.awaiting import Stream
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.pipeline import Generation
from offramp.runtime.generation.schema import GeneratorInfo
from offramp.runtime.model import info_of
from offramp.runtime.stand_ins import ANY, require_usual, users_text
from offramp.serve.plain import ERRORS, described
from offramp.serve.responses import as_events, as_json, error_body
from offramp.serve.service import RequestBody, Service

# The further settings of OpenAI's, with the value at which each leaves the certified text alone.
USUAL = {
    "temperature": 0,
    "top_p": 1,
    "n": 1,
    "best_of": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "echo": False,
    "stop": [],
    "tools": [],
    "top_logprobs": 0,
    "response_format": {"type": "text"},
} | dict.fromkeys(
    ("tool_choice", "seed", "user", "metadata", "store", "service_tier", "safety_identifier"), ANY
)
TEXT = "A warm, funny film."


class Completing(RequestBody):
    model_config = ConfigDict(extra="allow")  # and held against `USUAL`

    max_tokens: int | None = Field(None, ge=1, description="By default, the certified number")
    stream: bool | None = None
    stream_options: dict[str, bool] | None = Field(None, description="`include_usage`")


class TextCompleting(Completing):
    prompt: Any = Field(description="A text, or a list. The bundle adds its prefix and template.")


class ChatCompleting(Completing):
    messages: list[Any] = Field(description="One user message, after the bundle's system message")
    max_completion_tokens: int | None = Field(None, ge=1, description="As `max_tokens`")


class Reply:
    """Words the texts of one request, whole or as a stream."""

    def __init__(self, service: Service, settings: dict[str, Any], chat: bool) -> None:
        self._service, self._settings, self._chat = service, settings, chat
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": service.name,
        }

    def whole(self, results: Sequence[Generation]) -> dict[str, Any]:
        choices = [self._choice(i, "message", x.text, x) for i, x in enumerate(results)]
        return self._head | {"choices": choices, "usage": _usage(results)} | self._warning(results)

    async def events(self, stream: Stream, with_usage: bool) -> AsyncIterator[str]:
        head = self._head | ({"object": "chat.completion.chunk"} if self._chat else {})
        try:
            first = True
            async for piece in stream:
                yield json.dumps(head | {"choices": [self._choice(0, "delta", piece, None, first)]})
                first = False
        except OfframpError as error:  # the status has been sent
            yield json.dumps(error_body("/completions", 500, str(error)))
            return
        assert stream.result is not None
        self._service.metrics.answered(results := [stream.result])
        last = self._choice(0, "delta", "", stream.result, first)
        yield json.dumps(head | {"choices": [last]} | self._warning(results))
        if with_usage:
            yield json.dumps(head | {"choices": [], "usage": _usage(results)})
        yield "[DONE]"

    def _choice(
        self, index: int, key: str, text: str, result: Generation | None, first: bool = True
    ) -> dict[str, Any]:
        message = ({"role": "assistant"} if first else {}) | {"content": text}
        reason = result and ("length" if result.unfinished else "stop")
        said = {key: message} if self._chat else {"text": text}
        return {"index": index, **said, "logprobs": None, "finish_reason": reason}

    def _warning(self, results: Sequence[Generation]) -> dict[str, str]:
        return self._service.uncovered(self._settings, cut=self._service.cut_note(results))


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

    async def completed(
        request: Request, asked: Completing, texts: list[Any], most: int | None
    ) -> Response:
        further = asked.model_extra or {}
        greedy = {"top_p": ANY} if further.get("temperature") == 0 else {}
        require_usual(further, USUAL | greedy)
        settings = service.settings(max_new_tokens=most, full=asked.full, called="max_tokens")
        reply = Reply(service, settings, isinstance(asked, ChatCompleting))
        if not asked.stream:
            return as_json(reply.whole(await service.answer(request, texts, settings)))
        if len(texts) != 1:
            raise OfframpError(f"a stream takes one prompt, got {len(texts):,}")
        with_usage = (asked.stream_options or {}).get("include_usage", False)
        return as_events(reply.events(await service.stream(texts[0], settings), with_usage))

    example: dict[str, Any] = {"model": service.name, "prompt": TEXT}

    @router.post("/completions", responses=ERRORS, openapi_extra=described(TextCompleting, example))
    async def completions(request: Request) -> Response:
        """Answers as OpenAI's route does, with the certified decoding and no sampling."""
        asked = await service.asked(request, TextCompleting)
        texts = asked.prompt if isinstance(asked.prompt, list) else [asked.prompt]
        if not texts or not all(isinstance(each, str) for each in texts):
            raise OfframpError("`prompt` must be texts; token ids may be another tokenizer's")
        return await completed(request, asked, texts, asked.max_tokens)

    example = {"model": service.name, "messages": [{"role": "user", "content": TEXT}]}
    chat_body = described(ChatCompleting, example)

    @router.post("/chat/completions", responses=ERRORS, openapi_extra=chat_body)
    async def chat_completions(request: Request) -> Response:
        """Answers one user message as OpenAI's route does."""
        asked, info = await service.asked(request, ChatCompleting), info_of(service.model)
        assert isinstance(info, GeneratorInfo)
        text = users_text(asked.messages, info.prompt)
        return await completed(
            request, asked, [text], asked.max_completion_tokens or asked.max_tokens
        )

    return router


def _usage(results: Sequence[Generation]) -> dict[str, int]:
    read, written = sum(x.prompt_tokens for x in results), sum(len(x.token_ids) for x in results)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
