"""Records when each part of the runtime starts and ends, from outside it."""

from collections import defaultdict
from collections.abc import Callable
from copy import copy
from itertools import groupby
from time import perf_counter
from typing import Any, NamedTuple

from offramp.runtime.backends.table import Backend, GpuBackend

CALL, TOKENIZATION, SOURCE, VOCABULARY = "call", "tokenization", "encoder and cache", "vocabulary"
RERUN, STUDENT, UNFAMILIAR = "rerun", "student", "unfamiliar"


class Span(NamedTuple):
    name: str
    start: float  # seconds
    length: float


def parts_of(policy: Any) -> dict[str, list[str]]:
    """What each engine holds, by the name of its span."""
    found, done = {}, 0
    for _, together in groupby(policy.stages, lambda stage: stage.graph):
        *_, last = stages = list(together)
        after = [f"head {x.depth}" for x in stages if x.threshold is not None]
        after += [VOCABULARY] * (getattr(policy, "vocabulary", "") is None)
        first, done = done + 1, last.depth
        layers = f"layer {done}" if done == first else f"layers {first} to {done}"
        found[", ".join([layers, *after])] = [
            *(f"layer {n}" for n in range(first, done + 1)),
            *after,
        ]
    return found


class Recorder:
    def __init__(self, pipeline: Any, policy: Any, backend: Backend) -> None:
        """`self.pipeline` is a copy with the same engines, whose parts `Systems.recorder` times."""
        self.spans: list[Span] = []
        self.pipeline, self.names = copy(pipeline), list(parts_of(policy))
        # A GPU's runs are only queued, so the clock has to wait for them.
        self._wait = backend.device().wait if isinstance(backend, GpuBackend) else lambda: None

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
        """Adds up the seconds of each name."""
        return defaultdict(float, {name: sum(own) for name, own in self.lengths().items()})

    def lengths(self) -> dict[str, list[float]]:
        """Lists the seconds of each name's spans."""
        found = defaultdict(list)
        for span in self.spans:
            found[span.name].append(span.length)
        return found


class Patched:
    """An object, with some of its methods replaced."""

    def __init__(self, inner: Any, **methods: Any) -> None:
        vars(self).update(methods, _inner=inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def trace_of(tracks: dict[str, list[Span]]) -> dict[str, Any]:
    """Writes Chrome's Trace Event Format, which Perfetto reads. Every track starts at 0."""
    events: list[dict[str, Any]] = []
    for number, (title, spans) in enumerate(tracks.items(), 1):
        track, first = {"pid": 1, "tid": number}, min(span.start for span in spans)
        events.append({"ph": "M", "name": "thread_name", "args": {"name": title}, **track})
        for name, start, length in sorted(spans, key=lambda span: (span.start, -span.length)):
            times = {"ts": round(1e6 * (start - first), 3), "dur": round(1e6 * length, 3)}
            events.append({"ph": "X", "name": name, **times, **track})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
