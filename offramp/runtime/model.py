"""`offramp.load`, and the model that it returns."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from numbers import Real
from time import monotonic
from typing import Any, Literal, Self

import numpy as np

from offramp.runtime.audit import Answered, Audit, AuditStatus
from offramp.runtime.batching.awaiting import Stream, results
from offramp.runtime.batching.batcher import Batcher
from offramp.runtime.batching.request import Request
from offramp.runtime.certificate import Certificate
from offramp.runtime.cpu import release_memory
from offramp.runtime.encoder_pipeline import EncoderPipeline
from offramp.runtime.engine import Array
from offramp.runtime.errors import OfframpError, warn
from offramp.runtime.generation.pipeline import DecoderPipeline, Generation
from offramp.runtime.generation.schema import GeneratorInfo
from offramp.runtime.hub import locate
from offramp.runtime.inputs import Input, Text, parse_input, parse_inputs
from offramp.runtime.loading import MAX_BATCH, MAX_QUEUE, Loaded, Options, load_folder
from offramp.runtime.pipelines import Pipeline, require_count, thread_count
from offramp.runtime.schema import ModelInfo


class Model:
    """A loaded bundle, from `offramp.load`. Safe to share between threads and event loops.

    `predict`, `generate` and `stream` work on the caller's thread. The others queue their inputs,
    which then share batches with those of other callers.
    """

    def __init__(self, loaded: Loaded, options: Options) -> None:
        self._loaded: Loaded | None = loaded
        self._info, self._options = loaded.pipeline.info, options
        self._last: tuple[Certificate | None, AuditStatus | None] = None, None  # for after `close`
        self._batcher = Batcher(options.max_queue)
        self._changing = threading.Lock()
        self._pid, self._warm = os.getpid(), False

    @property
    def certificate(self) -> Certificate | None:
        """None while the reference is served, since that is the original itself."""
        return loaded.current.certificate if (loaded := self._loaded) else self._last[0]

    @property
    def audit(self) -> AuditStatus | None:
        """What the live audit has found, if there is one."""
        if (loaded := self._loaded) is None:
            return self._last[1]
        self._check_process()
        return loaded.auditor.status if loaded.auditor else None

    def predict(self, inputs: Iterable[Input], batch_size: int = 32) -> list[Any]:
        """One result per input, in order. Its attributes depend on the bundle's task.

        An input is a string; `(text, text_pair)` or `(question, context)`; `(query, documents)`;
        a mapping with those keys; or an image as a path, bytes or a PIL image. On the CPU,
        `batch_size` changes the speed and never a label.
        """
        loaded = self._open()
        pipeline, texts = _encoder(loaded), parse_inputs(inputs, self._info.kind)
        _check_top_k(loaded, texts)
        require_count("batch_size", batch_size)
        found = pipeline.answer(items := pipeline.encode(texts), batch_size)
        _offer(loaded, texts, map(Answered, items, found), None)
        return found

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        return_documents: bool = False,
    ) -> list[dict[str, Any]]:
        """`corpus_id`, `score` and `exit_layer` of each document, best first.

        As sentence-transformers' `CrossEncoder.rank`. With no `top_k`, all are returned, with a
        warning if they are more than was certified. Scores fall with the rank. After a rerun, each
        also has `rerun`.
        """
        if self._info.kind != "queries":
            raise OfframpError(f"this bundle's task is {self._info.task}, not reranking")
        asked = parse_input(
            {"query": query, "documents": documents, "top_k": top_k}, "queries", "the query"
        )
        found = self.predict([asked])[0].with_falling_scores()
        if top_k is None and (note := beyond_the_top(self.certificate, len(asked.documents))):
            warn(note)
        return [
            {"corpus_id": i, "score": found.scores[i], "exit_layer": found.exit_layers[i]}
            | ({"rerun": True} if found.rerun else {})
            | ({"text": asked.documents[i]} if return_documents else {})
            for i in found.order[:top_k]
        ]

    def embed(
        self, texts: Iterable[Input], batch_size: int = 32, *, prompt_name: str | None = None
    ) -> Array:
        """[texts, dimensions] in float32, as sentence-transformers' `encode` gives them.

        `prompt_name` chooses among the model's saved prompts. The certificate covers them all.
        """
        if (vectors := getattr(self._info, "vectors", None)) is None:
            raise OfframpError(f"this bundle's task is {self._info.task}, not embedding")
        inputs = [
            {"text": each.text, "prompt_name": getattr(each, "prompt_name", prompt_name)}
            for each in parse_inputs(texts, False)
        ]
        found = [result.embedding for result in self.predict(inputs, batch_size)]
        return np.array(found, np.float32).reshape(-1, vectors.dimensions)

    def generate(
        self, inputs: Iterable[Input], batch_size: int = 16, *, max_new_tokens: int | None = None
    ) -> list[Generation]:
        """The text for each input, in order. The bundle adds its prefix and template.

        An input is a string or, for a bundle of questions, `(question, context)` or a mapping with
        those keys. `max_new_tokens` defaults to the certified one.
        """
        loaded = self._open()
        pipeline, limit = _decoder(loaded, max_new_tokens)
        require_count("batch_size", batch_size)
        texts, covered = parse_inputs(inputs, self._info.kind), loaded.covered_batch
        if covered is not None and min(batch_size, len(texts)) > covered:
            warn(
                f"the certificate covers batch_size={covered}, since texts changed with their "
                "batch at calibration"
            )
        found = pipeline.generate(texts, batch_size, limit)
        _offer(loaded, texts, map(Answered, texts, found), limit)
        return found

    def stream(self, text: Input, *, max_new_tokens: int | None = None) -> Iterator[str]:
        """One input's text in pieces, as they become known. Joined, they are `generate`'s."""
        loaded = self._open()
        pipeline, limit = _decoder(loaded, max_new_tokens)
        pieces = pipeline.stream(row := parse_input(text, self._info.kind, "the input"), limit)
        _offer(loaded, [row], [Answered(row, None)], limit)
        return pieces

    def submit(
        self, text: Input, *, timeout: float | None = None, max_new_tokens: int | None = None
    ) -> Future[Any]:
        """Queue one input. The future gets the result of `predict` or `generate` as its row exits.

        It can be cancelled until then. A full queue raises `OverloadError` at once, and after
        `timeout` seconds the future fails with `DeadlineError`.
        """
        loaded, limit = self._open(), None
        if max_new_tokens is not None or isinstance(loaded.pipeline, DecoderPipeline):
            _, limit = _decoder(loaded, max_new_tokens)
        row = parse_input(text, self._info.kind, "the input")
        return self._queue(loaded, [row], timeout, limit)[0]

    async def apredict(self, inputs: Iterable[Input], *, timeout: float | None = None) -> list[Any]:
        """`predict` through the queue, as `submit` describes. Cancel the task to cancel it."""
        loaded = self._open()
        _encoder(loaded)
        return await results(self._queue(loaded, self._queued_texts(inputs), timeout, None))

    async def agenerate(
        self,
        inputs: Iterable[Input],
        *,
        timeout: float | None = None,
        max_new_tokens: int | None = None,
    ) -> list[Generation]:
        """`generate` through the queue."""
        loaded = self._open()
        _, limit = _decoder(loaded, max_new_tokens)
        return await results(self._queue(loaded, self._queued_texts(inputs), timeout, limit))

    def astream(
        self, text: Input, *, timeout: float | None = None, max_new_tokens: int | None = None
    ) -> Stream:
        """`stream` through the queue. Its `result` is set once the last piece has been read."""
        loaded = self._open()
        _, limit = _decoder(loaded, max_new_tokens)
        row = parse_input(text, self._info.kind, "the input")
        return Stream(lambda on_piece: self._queue(loaded, [row], timeout, limit, on_piece)[0])

    def warm_up(self) -> None:
        """On a GPU, capture the shapes of up to `max_batch` rows and 512 tokens, so that no request
        waits for that. `swap` then does so too. On the CPU there is nothing to do."""
        self._open().warm_up(self._options.max_batch)
        self._warm = True

    def swap(self, bundle: str | os.PathLike[str]) -> None:
        """Serve another bundle of the same kind, loaded with this model's options.

        Calls that have begun end on the old one. If the load fails, nothing changes.
        """
        self._open()
        with self._changing:
            new, old = load_folder(locate(bundle), self._options), self._loaded
            if old is None:
                raise OfframpError("this model is closed")
            if _kind(new) != _kind(old):
                raise OfframpError(f"{bundle} is for {_kind(new)}, and this model {_kind(old)}")
            if self._warm:
                new.warm_up(self._options.max_batch)
            if old.auditor:
                old.auditor.close()
                if new.auditor:
                    new.auditor.take_over(old.auditor)
            self._loaded, self._info = new, new.pipeline.info
        del old
        release_memory()

    def close(self) -> None:
        """Answer what is queued, and free the engines once no call uses them. Safe to repeat."""
        if os.getpid() != self._pid:  # the threads, and any lock that they held, stayed behind
            self._loaded = None
            return
        self._batcher.close()
        with self._changing:
            if self._loaded and self._loaded.auditor:
                self._loaded.auditor.close()
            self._last = self.certificate, self.audit
            self._loaded = None
        release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Loaded:
        if (loaded := self._loaded) is None:
            raise OfframpError("this model is closed")
        self._check_process()
        return loaded.current

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise OfframpError("this model was loaded before a fork; load it in each worker")

    def _queued_texts(self, inputs: Iterable[Input]) -> list[Text]:
        return parse_inputs(inputs, self._info.kind, self._batcher.most_waiting)

    def _queue(
        self,
        loaded: Loaded,
        texts: Sequence[Text],
        timeout: float | None,
        limit: int | None,
        on_piece: Callable[[str], None] | None = None,
    ) -> list[Future[Any]]:
        if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
            raise OfframpError(f"timeout must be a number of seconds above 0, got {timeout!r}")
        _check_top_k(loaded, texts)
        deadline = monotonic() + (timeout or math.inf)
        requests = [
            Request(text, f"input {index}", deadline, limit, on_piece)
            for index, text in enumerate(texts)
        ]
        self._batcher.put(loaded.work, requests)
        _offer(loaded, texts, requests, limit)
        return [request.future for request in requests]


def load(
    bundle: str | os.PathLike[str],
    *,
    threads: int | None = None,
    backend: str = "cpu",
    full: bool = False,
    on_mismatch: Literal["error", "full"] = "error",
    max_batch: int = MAX_BATCH,
    max_queue: int = MAX_QUEUE,
    audit: Audit | None = None,
) -> Model:
    """Check a bundle's files and load what is certified for this kind of machine.

    `bundle` is a folder, or a hub repository as `"OWNER/NAME[@REVISION]"`. `threads` defaults to
    the CPUs that the process may use. `full` serves the fp32 reference with no exits.
    `on_mismatch="full"` serves it, with a warning, where this machine reproduces the canaries of
    none of the bundle's certificates. `max_batch` and `max_queue` count queued inputs.
    """
    options = Options(
        thread_count(threads), backend, full, on_mismatch, max_batch, max_queue, audit
    )
    return Model(load_folder(locate(bundle), options), options)


# The server, Ray and the command line need more of a model than its public interface gives.


def info_of(model: Model) -> ModelInfo | GeneratorInfo:
    return model._info


def batcher_of(model: Model) -> Batcher:
    return model._batcher


def pipeline_of(model: Model) -> Pipeline:
    return model._open().pipeline


def require_scores(model: Model, option: str) -> None:
    task = getattr(pipeline_of(model), "task", None)
    if not (task and (task.scored or task.one_label)):
        raise OfframpError(f"{option} is for classifiers, and this task is {model._info.task}")


def beyond_the_top(certificate: Certificate | None, returned: int) -> str | None:
    """The warning for a ranking of so many documents, if it needs one."""
    covered = certificate.settings.get("top_k") if certificate and certificate.certified else None
    if covered is None or returned <= covered:
        return None
    return (
        f"the certificate covers top_k={covered}, and more documents are returned; their order "
        "below that may differ from the original's"
    )


def _encoder(loaded: Loaded) -> EncoderPipeline:
    if not isinstance(loaded.pipeline, EncoderPipeline):
        raise OfframpError("this bundle generates text; call `generate` or `stream`")
    return loaded.pipeline


def _decoder(loaded: Loaded, max_new_tokens: int | None) -> tuple[DecoderPipeline, int]:
    if not isinstance(pipeline := loaded.pipeline, DecoderPipeline):
        raise OfframpError(f"this bundle's task is {pipeline.info.task}; call `predict`")
    certified = pipeline.info.max_new_tokens
    if max_new_tokens is None:
        return pipeline, certified
    if require_count("max_new_tokens", max_new_tokens) != certified and loaded.certificate:
        warn(f"the certificate covers max_new_tokens={certified}, not {max_new_tokens}")
    return pipeline, int(max_new_tokens)


def _check_top_k(loaded: Loaded, inputs: Sequence[Any]) -> None:
    if loaded.top_k and (others := {each.top_k for each in inputs} - {None, loaded.top_k}):
        warn(f"the certificate covers top_k={loaded.top_k}, not {min(others)}")


def _offer(
    loaded: Loaded, texts: Sequence[Any], cases: Iterable[Answered | Request], limit: int | None
) -> None:
    """Only what the certificate covers is audited. The rest counts as skipped."""
    if loaded.auditor:
        length = limit == getattr(loaded.pipeline.info, "max_new_tokens", None)
        covered = (length and getattr(x, "top_k", None) in (None, loaded.top_k) for x in texts)
        loaded.auditor.offer([x if ok else None for x, ok in zip(cases, covered, strict=True)])


def _kind(loaded: Loaded) -> str:
    info = loaded.pipeline.info
    if isinstance(info.kind, str):
        return info.task
    return f"{info.task} of {'pairs' if info.kind else 'single texts'}"
