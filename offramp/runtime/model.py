"""`offramp.load`, and the model that it returns."""

import asyncio
import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, Self

import numpy as np

from offramp.runtime import stand_ins
from offramp.runtime.audit.auditor import Audit, AuditStatus
from offramp.runtime.backends.cpu import release_memory
from offramp.runtime.backends.engine import Array
from offramp.runtime.backends.hardware import thread_count
from offramp.runtime.batching.awaiting import Stream, results
from offramp.runtime.batching.batcher import Batcher
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.bundle.hub import locate
from offramp.runtime.bundle.schema import Kind, ModelInfo
from offramp.runtime.errors import OfframpError, warn
from offramp.runtime.generation.pipeline import Generation, TextStream
from offramp.runtime.generation.schema import GeneratorInfo
from offramp.runtime.inputs.parsing import Input, parse_input, parse_inputs
from offramp.runtime.loaded import MAX_BATCH, Loaded
from offramp.runtime.loading import MAX_QUEUE, Options, load_folder
from offramp.runtime.pipeline import Pipeline
from offramp.runtime.swapping import difference
from offramp.runtime.tasks.embeddings import unit
from offramp.runtime.threads import Pool, resolve


class Model:
    """A loaded bundle, from `offramp.load`. Safe to share between threads and event loops.

    `predict`, `generate` and `stream` work on the caller's thread. The others queue their inputs,
    which then share batches with those of other callers. Each call sees one bundle from its start
    to its end, whatever `swap` does meanwhile. With `full=True` the original answers, which is
    loaded for the first such call and then kept.
    """

    def __init__(self, loaded: Loaded, options: Options) -> None:
        self._loaded: Loaded | None = loaded
        self._info, self._options = loaded.info, options
        self._last: tuple[Certificate | None, AuditStatus | None] = None, None  # for after `close`
        self._batcher = Batcher(options.max_queue)
        self._changing, self._opener = threading.Lock(), Pool("offramp-opener")
        self._pid, self._warm = os.getpid(), False

    @property
    def certificate(self) -> Certificate | None:
        """What is promised, or None while the reference, which is the original, is served."""
        return loaded.current.certificate if (loaded := self._loaded) else self._last[0]

    @property
    def audit(self) -> AuditStatus | None:
        """What the live audit has found, if there is one."""
        if (loaded := self._loaded) is None:
            return self._last[1]
        self._check_process()
        return loaded.auditor.status if loaded.auditor else None

    def predict(
        self,
        inputs: Iterable[Input],
        batch_size: int = 32,
        *,
        top_k: int | None = None,
        full: bool = False,
    ) -> list[Any]:
        """One result per input, in order. Its attributes depend on the bundle's task.

        An input is a string; `(text, text_pair)` or `(question, context)`; `(query, documents)`;
        a mapping with those keys; or an image as a path, bytes or a PIL image. On the CPU,
        `batch_size` changes the speed and never a label. `top_k` cuts the ranking of each query
        that names none of its own.
        """
        self._open().require(generation=False)
        return answers(self, inputs, batch_size, top_k=top_k, full=full)

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        return_documents: bool = False,
        *,
        full: bool = False,
    ) -> list[dict[str, Any]]:
        """`corpus_id`, `score` and `exit_layer` of each document, best first.

        As sentence-transformers' `CrossEncoder.rank`. Scores fall with the rank. `truncated`,
        `rerun` and `unfamiliar` are there when they are true. There is a warning if `top_k` leaves
        out a document that was cut.
        """
        loaded = self._open(full)
        if loaded.info.kind is not Kind.QUERIES:
            raise OfframpError(f"this bundle's task is {loaded.info.task}, not reranking")
        asked = parse_input(
            {"query": query, "documents": documents, "top_k": top_k}, Kind.QUERIES, "the query"
        )
        found = loaded.answer([asked], MAX_BATCH)[0].with_falling_scores()
        cut = found.truncated_documents
        if sum(cut) > sum(cut[i] for i in found.order):
            warn("`top_k` left out a document that was cut to the limit; `predict` says which")
        return [
            {"corpus_id": i, "score": found.scores[i], "exit_layer": found.exit_layers[i]}
            | found.flags_of(i)
            | ({"text": asked.documents[i]} if return_documents else {})
            for i in found.order
        ]

    def embed(
        self,
        texts: Iterable[Input],
        batch_size: int = 32,
        *,
        prompt_name: str | None = None,
        full: bool = False,
    ) -> Array:
        """Gives [texts, dimensions] in float32, as sentence-transformers' `encode` does.

        `prompt_name` chooses among the model's saved prompts. The certificate covers them all.
        """
        loaded = self._open(full)
        if (vectors := loaded.info.vectors) is None:
            raise OfframpError(f"this bundle's task is {loaded.info.task}, not embedding")
        inputs = [
            {"text": each.text, "prompt_name": getattr(each, "prompt_name", prompt_name)}
            for each in parse_inputs(texts, Kind.TEXTS)
        ]
        found = [x.embedding for x in loaded.answer(parse_inputs(inputs, Kind.TEXTS), batch_size)]
        return np.array(found, np.float32).reshape(-1, vectors.dimensions)

    def generate(
        self,
        inputs: Iterable[Input],
        batch_size: int = 16,
        *,
        max_new_tokens: int | None = None,
        full: bool = False,
    ) -> list[Generation]:
        """The text for each input, in order. The bundle adds its prefix and template.

        An input is a string or, for a bundle of questions, `(question, context)` or a mapping with
        those keys. `max_new_tokens` defaults to the certified one. A certificate that holds only
        for smaller batches lowers `batch_size`.
        """
        self._open().require(generation=True)
        return answers(self, inputs, batch_size, max_new_tokens, full=full)

    def stream(
        self, text: Input, *, max_new_tokens: int | None = None, full: bool = False
    ) -> TextStream:
        """One input's text in pieces, as they become known. Joined, they are `generate`'s."""
        (loaded := self._open(full)).require(generation=True)
        limit = loaded.token_limit(max_new_tokens)
        return loaded.stream(parse_input(text, loaded.info.kind, "the input"), limit)

    def submit(
        self,
        text: Input,
        *,
        timeout: float | None = None,
        max_new_tokens: int | None = None,
        top_k: int | None = None,
        full: bool = False,
    ) -> Future[Any]:
        """Queue one input. The future gets the result of `predict` or `generate` as its row exits.

        It can be cancelled until then. A full queue raises `OverloadError` at once, and after
        `timeout` seconds the future fails with `DeadlineError`.
        """
        loaded = self._open(full)
        limit = loaded.token_limit(max_new_tokens)
        rows = loaded.with_top_k([parse_input(text, loaded.info.kind, "the input")], top_k)
        return loaded.queue(self._batcher, rows, timeout, limit)[0]

    async def apredict(
        self,
        inputs: Iterable[Input],
        *,
        timeout: float | None = None,
        top_k: int | None = None,
        full: bool = False,
    ) -> list[Any]:
        """`predict` through the queue, as `submit` describes. Cancel the task to cancel it."""
        self._open().require(generation=False)
        return await queued_answers(self, inputs, timeout, top_k=top_k, full=full)

    async def agenerate(
        self,
        inputs: Iterable[Input],
        *,
        timeout: float | None = None,
        max_new_tokens: int | None = None,
        full: bool = False,
    ) -> list[Generation]:
        """`generate` through the queue."""
        self._open().require(generation=True)
        return await queued_answers(self, inputs, timeout, max_new_tokens, full=full)

    def astream(
        self,
        text: Input,
        *,
        timeout: float | None = None,
        max_new_tokens: int | None = None,
        full: bool = False,
    ) -> Stream:
        """`stream` through the queue. Its `result` is set once the last piece has been read."""
        (loaded := self._open(full)).require(generation=True)
        limit = loaded.token_limit(max_new_tokens)
        rows = [parse_input(text, loaded.info.kind, "the input")]
        return Stream(lambda post: loaded.queue(self._batcher, rows, timeout, limit, post)[0])

    def __call__(
        self,
        inputs: Any = None,
        candidate_labels: Any = None,
        *,
        batch_size: int = 32,
        full: bool = False,
        **settings: Any,
    ) -> Any:
        """Answers in the shape of transformers' pipeline for the bundle's task."""
        settings["candidate_labels"] = candidate_labels
        return stand_ins.as_pipeline(self._open(full), inputs, batch_size, settings)

    def encode(
        self,
        sentences: str | Iterable[str],
        prompt_name: str | None = None,
        *,
        batch_size: int = 32,
        normalize_embeddings: bool = False,
        full: bool = False,
        **settings: Any,
    ) -> Array:
        """Does what sentence-transformers' `encode` does: one text gives one vector."""
        stand_ins.require_usual(settings, stand_ins.OF_ARRAYS)
        texts = [sentences] if isinstance(sentences, str) else sentences
        found = self.embed(texts, batch_size, prompt_name=prompt_name, full=full)
        found = unit(found) if normalize_embeddings else found
        return found[0] if isinstance(sentences, str) else found

    def as_cross_encoder(self) -> stand_ins.PairScorer:
        """Gives an object with the `predict` and `rank` of a `CrossEncoder`."""
        return stand_ins.PairScorer(self._open, self.rank)

    def warm_up(self) -> None:
        """On a GPU, capture the shapes of up to `max_batch` rows and 512 tokens, so that no request
        waits for that. `swap` then does so too. On the CPU there is nothing to do."""
        self._open().warm_up(self._options.max_batch)
        self._warm = True

    def swap(self, bundle: str | os.PathLike[str]) -> None:
        """Serve another bundle whose results mean the same, loaded with this model's options.

        Calls that have begun end on the old one. If the load fails, or the bundle has another task,
        other labels or terms, or another model's vectors, nothing changes.
        """
        self._open()
        with self._changing:
            new, old = load_folder(locate(bundle), self._options), self._loaded
            if old is None:
                raise OfframpError("this model is closed")
            if cause := difference(new, old):
                raise OfframpError(f"{bundle} {cause}; to serve it, load it or start a new server")
            if self._warm:
                new.warm_up(self._options.max_batch)
            if old.auditor:
                old.auditor.close()
                if new.auditor:
                    new.auditor.take_over(old.auditor)
            self._loaded, self._info = new, new.info
        del old
        release_memory()

    def close(self) -> None:
        """Answer what is queued, and free the engines once no call uses them. Safe to repeat."""
        if os.getpid() != self._pid:  # the threads, and any lock that they held, stayed behind
            self._loaded = None
            return
        self._batcher.close()
        self._opener.close()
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

    def _open(self, full: bool = False) -> Loaded:
        if (loaded := self._loaded) is None:
            raise OfframpError("this model is closed")
        self._check_process()
        if full not in (True, False):
            raise OfframpError(f"full must be True or False, got {full!r}")
        return loaded.whole() if full else loaded.current

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise OfframpError("this model was loaded before a fork; load it in each worker")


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
    `on_mismatch="full"` serves it, with a warning, where none of the bundle's certificates can be
    trusted on this machine. `max_batch` and `max_queue` count queued inputs.
    """
    options = Options(
        thread_count(threads), backend, full, on_mismatch, max_batch, max_queue, audit
    )
    return Model(load_folder(locate(bundle), options), options)


# The server, Ray and the command line need more of a model than its public interface gives.


def answers(
    model: Model,
    inputs: Iterable[Input],
    batch_size: int = MAX_BATCH,
    max_new_tokens: int | None = None,
    top_k: int | None = None,
    full: bool = False,
) -> list[Any]:
    """Does what `predict` or `generate` does, whichever the model is for."""
    loaded = model._open(full)
    limit, parsed = loaded.token_limit(max_new_tokens), parse_inputs(inputs, loaded.info.kind)
    return loaded.answer(loaded.with_top_k(parsed, top_k), batch_size, limit)


async def queued_answers(
    model: Model,
    inputs: Iterable[Input],
    timeout: float | None = None,
    max_new_tokens: int | None = None,
    top_k: int | None = None,
    full: bool = False,
) -> list[Any]:
    """Does what `apredict` or `agenerate` does, whichever the model is for."""
    loaded, batcher = (
        await original_for(model) if full is True else model._open(full),
        model._batcher,
    )
    limit = loaded.token_limit(max_new_tokens)
    parsed = parse_inputs(inputs, loaded.info.kind, batcher.most_waiting)
    return await results(loaded.queue(batcher, loaded.with_top_k(parsed, top_k), timeout, limit))


async def original_for(model: Model) -> Loaded:
    """Loads the original on another thread, so that the event loop goes on meanwhile."""
    loaded, failure = model._open(), Future[str | None]()
    if loaded.certificate is None or loaded.original:
        return loaded.original or loaded

    def load_it() -> str | None:
        """Gives no error, whose traceback would keep the engines until a garbage collection."""
        try:
            loaded.whole()
        except OfframpError as error:
            return str(error)
        return None

    failure.set_running_or_notify_cancel()
    model._opener.submit(partial(resolve, load_it, failure))
    if cause := await asyncio.wrap_future(failure):
        raise OfframpError(cause)
    return loaded.whole()


def info_of(model: Model) -> ModelInfo | GeneratorInfo:
    return model._info


def batcher_of(model: Model) -> Batcher:
    return model._batcher


def pipeline_of(model: Model) -> Pipeline:
    return model._open().pipeline


def require_scores(model: Model, option: str) -> None:
    task = pipeline_of(model).task
    if not (task and (task.scored or task.one_label)):
        raise OfframpError(f"{option} is for classifiers, and this task is {model._info.task}")
