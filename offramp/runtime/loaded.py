"""One bundle in memory: it runs checked inputs, or has its original run those it cannot cover."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from numbers import Real
from time import monotonic
from typing import Any, cast

from offramp.runtime.audit.auditor import Answered, Auditor
from offramp.runtime.batching.batcher import Batcher
from offramp.runtime.batching.dispatcher import Work
from offramp.runtime.batching.request import Request
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.bundle.schema import GENERATION, Kind
from offramp.runtime.encoder.coverage import covers, refusal
from offramp.runtime.errors import OfframpError, require_count, warn
from offramp.runtime.generation.pipeline import DecoderPipeline, TextStream
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.kinds import serving
from offramp.runtime.pipeline import Pipeline
from offramp.runtime.tasks.ranking import as_asked

MAX_BATCH = 32


class Loaded:
    """A bundle's engines and certificate. `swap` replaces it; calls in flight keep the old one."""

    def __init__(
        self,
        pipeline: Pipeline,
        certificate: Certificate | None = None,
        max_batch: int = MAX_BATCH,
        digest: str | None = None,
    ) -> None:
        self.pipeline, self.info, self.certificate = pipeline, pipeline.info, certificate
        self.digest = digest  # of the original model: see `swapping.original_of`
        self.auditor: Auditor | None = None
        self.original: Loaded | None = None  # if it may have to answer
        self.open_original: Callable[[], Loaded]  # set with a certificate
        self._opening = threading.Lock()
        self.takes_over = False  # the original answers everything after an alarm
        scheduler = serving(self.info.task).scheduler
        self.work = Work(pipeline, partial(scheduler, pipeline, self._covered(max_batch)))

    @property
    def current(self) -> "Loaded":
        """The one that a new call goes to."""
        alarmed = self.takes_over and self.auditor and self.auditor.alarmed
        return self.original if alarmed and self.original else self

    def whole(self) -> "Loaded":
        """Gives the original, which is loaded the first time that a call asks for it."""
        if self.certificate is None:
            return self
        with self._opening:
            self.original = self.original or self.open_original()
        return self.original

    def warm_up(self, batch_size: int) -> None:
        for each in filter(None, (self, self.original)):
            each.pipeline.warm_up(each._covered(batch_size))

    def require(self, generation: bool) -> None:
        """Refuses a call that is for the other kind of model."""
        if generation != (self.info.task == GENERATION):
            other = f"this bundle's task is {self.info.task}; call `predict`"
            raise OfframpError(
                other if generation else "this bundle generates text; call `generate` or `stream`"
            )

    def token_limit(self, max_new_tokens: int | None) -> int | None:
        """Checks a caller's `max_new_tokens`, which defaults to the certified one."""
        certified = self.info.max_new_tokens
        if max_new_tokens is None:
            return certified
        self.require(generation=True)
        if require_count("max_new_tokens", max_new_tokens) != certified and self.certificate:
            # Python shows each text once, so one that quoted the caller could flood a log.
            warn(f"the certificate covers max_new_tokens={certified}, and no other number")
        return int(max_new_tokens)

    def with_top_k(self, inputs: list[Any], top_k: int | None) -> list[Any]:
        """Gives a call's `top_k` to each query that names none of its own."""
        if top_k is None:
            return inputs
        if self.info.kind is not Kind.QUERIES:
            raise OfframpError(
                f"top_k is for reranking, and this bundle's task is {self.info.task}"
            )
        count = require_count("top_k", top_k)
        return [each._replace(top_k=each.top_k or count) for each in inputs]

    def answer(self, inputs: Sequence[Any], batch_size: int, limit: int | None = None) -> list[Any]:
        require_count("batch_size", batch_size)
        items = [self.pipeline.encode(x, f"input {i}", limit) for i, x in enumerate(inputs)]
        if not self.auditor and self.info.kind is not Kind.QUERIES:  # nothing to divide or to cut
            return self.pipeline.answer(items, self._covered(batch_size))
        found: list[Any] = [None] * len(items)
        for owner in dict.fromkeys(owners := self._owners(inputs)):
            places = [place for place, each in enumerate(owners) if each is owner]
            own = [items[place] for place in places]
            answers = owner.pipeline.answer(own, owner._covered(batch_size), places)
            for place, result in zip(places, answers, strict=True):
                found[place] = result
        self._offer(inputs, map(Answered, items, found), limit)
        return list(map(as_asked, inputs, found))

    def stream(self, text: Text, limit: int | None) -> TextStream:
        item = self.pipeline.encode(text, "the input", limit)
        self._offer([text], [Answered(item, None)], limit)
        return cast(DecoderPipeline, self.pipeline).stream(item)

    def queue(
        self,
        batcher: Batcher,
        inputs: Sequence[Any],
        timeout: float | None,
        limit: int | None,
        on_piece: Callable[[str], None] | None = None,
    ) -> list[Future[Any]]:
        if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
            raise OfframpError(f"timeout must be a number of seconds above 0, got {timeout!r}")
        deadline = monotonic() + (timeout or math.inf)
        requests = {
            Request(inputs[index], f"input {index}", deadline, limit, on_piece): owner.work
            for index, owner in enumerate(self._owners(inputs))
        }
        batcher.put(requests)
        self._offer(inputs, requests, limit)
        return [request.future for request in requests]

    def _covered(self, batch_size: int) -> int:
        """Lowers a batch size to the one that is certified, where answers change with the batch."""
        settings = self.certificate.settings if self.certificate else {}
        return min(batch_size, settings.get("batch_size", batch_size))

    def _owners(self, inputs: Sequence[Any]) -> list["Loaded"]:
        """Says which model answers each input. A slim copy refuses the call before any runs."""
        owners = []
        for index, given in enumerate(inputs):
            if (owner := self if covers(self.certificate, given) else self.original) is None:
                assert self.certificate is not None
                raise refusal(self.certificate, given, f"input {index}")
            owners.append(owner)
        return owners

    def _offer(
        self, inputs: Sequence[Any], cases: Iterable[Answered | Request], limit: int | None
    ) -> None:
        """Only what the certified plan serves is audited. The rest counts as skipped."""
        if self.auditor:
            length = limit == self.info.max_new_tokens
            covered = (length and covers(self.certificate, given) for given in inputs)
            self.auditor.offer([x if ok else None for x, ok in zip(cases, covered, strict=True)])
