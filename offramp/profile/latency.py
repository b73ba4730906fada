"""The time of each call. Systems take turns in a changing order, so drift hits them alike."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter

from offramp.profile.schema import Percentiles, Timing
from offramp.progress import Bar
from offramp.runtime.backends.table import Backend
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.pipeline import Pipeline

TURN = 8  # rows, or one batch if that is more
WARM_UP = 3  # calls


@dataclass
class Samples:
    latency: list[float] = field(default_factory=list)
    first_token: list[float] = field(default_factory=list)
    per_token: list[float] = field(default_factory=list)

    def timing(self, batch_size: int) -> Timing:
        return Timing(
            calls=len(self.latency),
            latency_ms=Percentiles.of(self.latency),
            rows_per_second=1000 * batch_size * len(self.latency) / sum(self.latency),
            first_token_ms=Percentiles.of(self.first_token) if self.first_token else None,
            per_token_ms=Percentiles.of(self.per_token) if self.per_token else None,
        )


def calls_of(texts: Sequence[Text], batch_size: int) -> list[Sequence[Text]]:
    """Full batches only, in the order in which the rows came."""
    return [texts[at : at + batch_size] for at in range(0, len(texts) - batch_size + 1, batch_size)]


def race(
    backend: Backend,
    pipelines: Mapping[str, Pipeline],
    calls: Sequence[Sequence[Text]],
    repeats: int,
) -> dict[str, Samples]:
    size, rng = len(calls[0]), random.Random(0)
    step = max(1, TURN // size)
    # A GPU captures a graph for each shape when it first meets it.
    warming = calls if backend.row_buckets else calls[:WARM_UP]
    for pipeline in pipelines.values():
        for call in warming:
            pipeline.predict(call, size)
    found = {name: Samples() for name in pipelines}
    with Bar(f"Timing at batch {size}", repeats * len(calls), "call") as progress:
        for at in [*range(0, len(calls), step)] * repeats:
            for name in rng.sample(list(pipelines), len(pipelines)):
                for call in calls[at : at + step]:
                    _time(pipelines[name], call, found[name])
            progress.update(len(calls[at : at + step]))
    return found


def _time(pipeline: Pipeline, call: Sequence[Text], samples: Samples) -> None:
    start = perf_counter()
    results = pipeline.predict(call, len(call))
    middle = perf_counter()
    samples.latency.append(whole := 1000 * (middle - start))
    if pipeline.info.max_new_tokens:
        pipeline.answer([pipeline.encode(text, "a row", 1) for text in call], len(call))
        samples.first_token.append(first := 1000 * (perf_counter() - middle))
        if later := max(len(result.token_ids) for result in results) - 1:
            samples.per_token.append(max(whole - first, 0) / later)
