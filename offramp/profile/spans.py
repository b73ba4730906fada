"""Records when each part of the runtime starts and ends, from outside it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple

from offramp.runtime.backends import Backend, GpuBackend
from offramp.runtime.encoder_pipeline import EncoderPipeline

CALL, TOKENIZATION, SOURCE, VOCABULARY = "call", "tokenization", "encoder and cache", "vocabulary"
RERUN = "rerun"


class Span(NamedTuple):
    name: str
    start: float  # seconds
    length: float


def parts_of(policy: Any) -> dict[str, list[str]]:
    """What each stage holds, by the name of its span."""
    stages, found = policy.stages, {}
    for stage, (done, depth) in zip(stages, pairwise([0, *(s.depth for s in stages)]), strict=True):
        after = [f"head {depth}"] * (stage.threshold is not None)
        after += [VOCABULARY] * (getattr(policy, "vocabulary", "") is None)
        layers = f"layer {depth}" if depth == done + 1 else f"layers {done + 1} to {depth}"
        found[", ".join([layers, *after])] = [
            *(f"layer {n}" for n in range(done + 1, depth + 1)),
            *after,
        ]
    return found


class Recorder:
    def __init__(self, pipeline: Any, policy: Any, backend: Backend) -> None:
        """`self.pipeline` shares the engines of `pipeline`, which stays as it was."""
        self.spans: list[Span] = []
        self.pipeline, self._names = copy(pipeline), list(parts_of(policy))
        # A GPU's runs are only queued, so the clock has to wait for them.
        self._wait = backend.device().wait if isinstance(backend, GpuBackend) else lambda: None
        if isinstance(pipeline, EncoderPipeline):
            self._watch_encoder(self.pipeline)
        else:
            self._watch_generator(self.pipeline)

    def timed(self, name: str, work: Callable[..., Any], queued: bool = False) -> Any:
        def run(*arguments: Any) -> Any:
            start = perf_counter()
            result = work(*arguments)
            if queued:
                self._wait()
            self.spans.append(Span(name, start, perf_counter() - start))
            return result

        return run

    def totals(self) -> dict[str, float]:
        """Seconds by name."""
        found: dict[str, float] = defaultdict(float)
        for span in self.spans:
            found[span.name] += span.length
        return found

    def means(self) -> dict[str, float]:
        counts = Counter(span.name for span in self.spans)
        return {name: seconds / counts[name] for name, seconds in self.totals().items()}

    def _watch_encoder(self, pipeline: Any) -> None:
        runner, names = pipeline.chain.runner, self._names
        by_graph = {s.graph: name for s, name in zip(pipeline.chain.stages, names, strict=True)}
        if rerun := pipeline.chain.rerun:
            by_graph[rerun.graph] = RERUN

        def batch(*arguments: Any) -> Any:
            made = runner.batch(*arguments)
            return _With(made, run=lambda graph: self.timed(by_graph[graph], made.run, True)(graph))

        encode = self.timed(TOKENIZATION, pipeline.task.encode)
        pipeline.task, pipeline.chain = _With(pipeline.task, encode=encode), copy(pipeline.chain)
        pipeline.chain.runner = _With(runner, batch=batch)

    def _watch_generator(self, pipeline: Any) -> None:
        runner, prompter = pipeline.decoder.runner, pipeline.prompter

        @contextmanager
        def seats(*arguments: Any) -> Iterator[Any]:
            with ExitStack() as stack:
                start = self.timed(
                    SOURCE, lambda: stack.enter_context(runner.seats(*arguments)), True
                )
                made = start()
                yield _With(
                    made,
                    run=lambda at, *rest: self.timed(self._names[at], made.run, True)(at, *rest),
                    vocabulary=self.timed(VOCABULARY, made.vocabulary, True),
                    admit=lambda *given: self.timed(SOURCE, made.admit, True)(*given),
                )

        both = {n: self.timed(TOKENIZATION, getattr(prompter, n)) for n in ("encode", "decode")}
        pipeline.prompter, pipeline.decoder = _With(prompter, **both), copy(pipeline.decoder)
        pipeline.decoder.runner = _With(runner, seats=seats)


class _With:
    """An object, with some of its methods replaced."""

    def __init__(self, inner: Any, **methods: Any) -> None:
        vars(self).update(methods, _inner=inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def trace_of(tracks: dict[str, list[Span]]) -> dict[str, Any]:
    """In Chrome's Trace Event Format, which Perfetto reads. Every track starts at 0."""
    events: list[dict[str, Any]] = []
    for number, (title, spans) in enumerate(tracks.items(), 1):
        track, first = {"pid": 1, "tid": number}, min(span.start for span in spans)
        events.append({"ph": "M", "name": "thread_name", "args": {"name": title}, **track})
        for name, start, length in sorted(spans, key=lambda span: (span.start, -span.length)):
            times = {"ts": round(1e6 * (start - first), 3), "dur": round(1e6 * length, 3)}
            events.append({"ph": "X", "name": name, **times, **track})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
