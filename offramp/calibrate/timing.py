"""Wall-clock measurements on the user's rows. Rivals take turns, so drift hits them alike."""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import TypeVar

import numpy as np

from offramp.progress import Bar
from offramp.runtime.backends.table import Backend

T = TypeVar("T")
K = TypeVar("K")

ROUNDS = 3
TURN = 8  # rows, or one batch if that is more


def interleaved(
    runs: Mapping[K, Callable[[Sequence[T]], object]],
    rows: Sequence[T],
    batch_size: int,
    step: str,
    turn: int = TURN,
) -> dict[K, float]:
    """Measures milliseconds a row. A turn counts with its median round, to drop the warm-up."""
    size = batch_size * max(1, turn // batch_size)
    turns = [rows[start : start + size] for start in range(0, len(rows), size)]
    seconds = np.zeros((ROUNDS, len(turns), len(runs)))
    with Bar(step, ROUNDS * len(rows)) as progress:
        for round_, number in np.ndindex(ROUNDS, len(turns)):
            for index, run in enumerate(runs.values()):
                start = perf_counter()
                run(turns[number])
                seconds[round_, number, index] = perf_counter() - start
            progress.update(len(turns[number]))
    ms = np.median(seconds, axis=0).sum(axis=0) * 1000 / len(rows)
    return dict(zip(runs, ms.tolist(), strict=True))


def sample_factor(backend: Backend) -> int:
    """A GPU would be done with a CPU's sample too soon for the clock."""
    return 1 if backend.on_host else 10
