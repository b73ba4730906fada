"""What every route shares: the model, its limits and its metrics."""

import asyncio
import base64
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException
from starlette.requests import Request

from offramp.runtime.batching.awaiting import Stream
from offramp.runtime.batching.batcher import Allowance
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import parse_inputs
from offramp.runtime.model import Model, batcher_of, info_of, original_for, queued_answers
from offramp.runtime.tasks.images import MAX_PIXELS
from offramp.serve.metrics import Metrics
from offramp.serve.responses import LONGEST_MESSAGE

LEAST_TOKENS = 262_144
PIXELS_A_BYTE = 64  # a photograph as a JPEG has up to 30


@dataclass(frozen=True)
class Limits:
    max_body: int = 2_000_000  # bytes
    max_rows: int = 256
    max_tokens: int | None = None  # that a request's inputs are read as. None: as `Service` has it.
    max_new_tokens: int | None = None  # None: the certified number
    timeout: float = 30.0  # seconds, for the headers, for the body and for the answer


class RequestBody(BaseModel):
    """What any request may say."""

    model_config = ConfigDict(strict=True, extra="forbid")

    model: str | None = Field(None, description="The bundle's name, or its checkpoint's")
    full: bool = Field(False, description="Ask the original, for a second opinion")


A = TypeVar("A", bound=RequestBody)


class Service:
    def __init__(self, model: Model, name: str, limits: Limits) -> None:
        self.model, self.name, self.limits = model, name, limits
        self.metrics = Metrics(model)
        self.max_rows = min(limits.max_rows, batcher_of(model).most_waiting)
        # By default, only the windows of long contexts can pass the first.
        tokens = max(LEAST_TOKENS, self.max_rows * info_of(model).tokenization.max_length)
        pixels = max(MAX_PIXELS, PIXELS_A_BYTE * limits.max_body)
        self.max_tokens = limits.max_tokens or tokens
        batcher_of(model).allowance = Allowance(self.max_tokens, pixels)
        self.ranks = info_of(model).kind is Kind.QUERIES
        self.embeds = info_of(model).task == "embedding"
        self.generates = info_of(model).max_new_tokens is not None

    async def body(self, request: Request) -> bytes:
        most = self.limits.max_body
        too_large = HTTPException(413, f"the body is over the limit of {most:,} bytes")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "a compressed body is not supported")
        body = bytearray()
        try:
            async with asyncio.timeout(self.limits.timeout):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > most:
                        raise too_large
        except TimeoutError:
            raise HTTPException(408, "the body did not arrive within the timeout") from None
        return bytes(body)

    def check_rows(self, count: int, advice: str = "") -> None:
        if count > self.max_rows:
            cause = f"{count:,} inputs; the limit is {self.max_rows:,} a request"
            raise HTTPException(413, cause + advice)

    def settings(
        self,
        timeout: float | None = None,
        max_new_tokens: int | None = None,
        top_k: int | None = None,
        full: bool = False,
        called: str = "max_new_tokens",
    ) -> dict[str, Any]:
        """The model's arguments. A request may ask for less than the server allows."""
        longest = self.limits.timeout
        chosen: dict[str, Any] = {"timeout": min(timeout or longest, longest), "full": full}
        if top_k is not None:
            if not self.ranks:
                raise OfframpError("top_k is for bundles that rank documents")
            chosen["top_k"] = top_k
        if (certified := info_of(self.model).max_new_tokens) is None:
            if max_new_tokens is not None:
                raise OfframpError("max_new_tokens is for bundles that generate text")
            return chosen
        most = self.limits.max_new_tokens or certified
        if max_new_tokens is not None and max_new_tokens > most:
            raise OfframpError(f"{called} is {max_new_tokens:,}; the limit is {most:,}")
        return chosen | {"max_new_tokens": max_new_tokens or min(most, certified)}

    def uncovered(
        self, settings: dict[str, Any], ignored: Iterable[str] = (), cut: str | None = None
    ) -> dict[str, str]:
        """The warning for a response, since the client does not see the server's own.

        `ignored` names what the request gave to no effect, and `cut` says which texts were not read
        whole. The text is ASCII, so that a header can hold it.
        """
        certificate, found = self.model.certificate, [cut] if cut else []
        covered = (
            not settings.get("full") and certificate and certificate.settings.get("max_new_tokens")
        )
        if covered and (asked := settings.get("max_new_tokens")) not in (None, covered):
            found.append(f"the certificate covers max_new_tokens={covered}, not {asked}")
        if names := sorted(set(ignored)):
            found.append(f"unknown and ignored: {json.dumps(names)[:LONGEST_MESSAGE]}")
        return {"warning": "; ".join(found)} if found else {}

    def cut_note(self, results: Sequence[Any]) -> str | None:
        count, info = sum(each.truncated for each in results), info_of(self.model)
        note = f"{count:,} of the texts were cut to {info.tokenization.max_length} tokens"
        return note if count else None

    def require_model(self, name: str | None) -> None:
        """A client that asks for another model must not get this one's answers."""
        if name not in (None, self.name, info_of(self.model).source):
            raise HTTPException(404, f"no model {name!r}; the only one here is {self.name!r}")

    async def asked(self, request: Request, schema: type[A]) -> A:
        found = schema.model_validate_json(await self.body(request))
        self.require_model(found.model)
        return found

    async def stream(self, text: Any, settings: dict[str, Any]) -> Stream:
        if settings["full"]:
            await original_for(self.model)
        return self.model.astream(text, **settings)

    def check_direction(self, asked: str | None) -> None:
        side = info_of(self.model).tokenization.truncation_side
        if (asked or side).lower() != side:
            raise OfframpError(f"this bundle cuts texts on the {side}")

    async def answer(
        self, request: Request, inputs: list[Any], settings: dict[str, Any]
    ) -> list[Any]:
        """The inputs leave the queue if the client goes away."""
        self.check_rows(len(inputs))
        if self.ranks:
            inputs = parse_inputs(inputs, Kind.QUERIES)
            self.check_rows(sum(len(query.documents) for query in inputs))
        elif info_of(self.model).kind is Kind.IMAGES:
            inputs = [_file_of(each, f"input {index}") for index, each in enumerate(inputs)]
        try:
            async with asyncio.timeout(None) as scope:
                watcher = asyncio.create_task(_expire_on_disconnect(request, scope))
                try:
                    results = await queued_answers(self.model, inputs, **settings)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if scope.expired():
                raise HTTPException(499, "the client has gone") from None
            raise
        self.metrics.answered(results)
        return [each.with_falling_scores() for each in results] if self.ranks else results


def _file_of(image: object, where: str) -> bytes:
    """Decodes base64, and never a path or URL: a client must not make the server fetch."""
    if isinstance(image := image.get("image") if isinstance(image, dict) else image, bytes):
        return image
    with suppress(ValueError):
        if isinstance(image, str):
            start = found.end() if (found := re.match(r"data:[\w/+.-]*;base64,", image)) else 0
            return base64.b64decode("".join(image[start:].split()), validate=True)
    raise OfframpError(f"{where}: expected an image file in base64")


async def _expire_on_disconnect(request: Request, scope: asyncio.Timeout) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    scope.reschedule(0)
