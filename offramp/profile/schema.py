"""What `offramp profile --json` prints. Times are in milliseconds."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from offramp.runtime.bundle.schema import Document

SERVED = "served"
EXITS_ALONE = "served, exits alone"  # with no student, rerun, gate or drafts
ORIGINAL = "fp32, with no screen"


class Percentiles(Document):
    p50: float
    p90: float
    p95: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(**{n: float(np.percentile(values, int(n[1:]))) for n in cls.model_fields})


class Timing(Document):
    """One system's latency from text to answer, for calls of one batch each."""

    calls: int
    latency_ms: Percentiles
    rows_per_second: float
    first_token_ms: Percentiles | None = None  # a generator's
    per_token_ms: Percentiles | None = None  # of each later step of a batch


class Race(Document):
    threads: int
    batch_size: int
    systems: dict[str, Timing]
    exit_gain: float | None  # served over the same layers unsplit; None with no live exit
    split_ms: dict[str, float]  # what a served row's time goes into


class Footprint(Document):
    """Load time and memory in a new process, less its imports. Memory is read only on Linux."""

    load_ms: float
    loaded_mb: float | None
    peak_mb: float | None


class Profile(Document):
    model: str
    backend: str
    environment: dict[str, str]
    rows: int
    repeats: int
    runs: tuple[Race, ...]
    footprints: dict[str, Footprint]
    exits: dict[int, int]  # rows, or a generator's tokens, by exit layer
    unfamiliar: int  # rows that the gate caught
    reruns: int  # rows that were run again
    gains: dict[str, float]  # by lever, as calibration timed them
    notes: tuple[str, ...]
