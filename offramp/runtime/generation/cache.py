"""One stage's keys and values for a batch, written in place.

Each row keeps its *seat* for the whole batch. A token that exits leaves its state with every later
stage. Such a stage computes that token's keys and values from it when a later token of the same
row arrives, and never if none does.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from offramp.runtime.engine import Array, BindableEngine
from offramp.runtime.generation.schema import GeneratorInfo


class Cache:
    def __init__(
        self,
        engine: BindableEngine,
        layers: range,
        info: GeneratorInfo,
        seats: int,
        capacity: int,
        source: Mapping[str, Array],
    ) -> None:
        self._binding = engine.bind(source)
        self._first = layers.start == 1
        self._held = [0] * seats
        self.skipped: list[list[Array]] = [[] for _ in range(seats)]
        shape = (seats, info.kv_heads, capacity, info.head_size)
        names = (f"{kind}_{number}" for number in layers for kind in ("key", "value"))
        self._use({name: np.zeros(shape, np.float32) for name in names})

    def run(
        self, seats: Sequence[int], sizes: Sequence[int], inputs: dict[str, Array], prompt: bool
    ) -> dict[str, Array]:
        """Pass `sizes` new tokens for each of `seats`, in rising order, through the stage."""
        held, waiting = self._held, [len(self.skipped[seat]) for seat in seats]
        if self._first:
            spans = zip(seats, sizes, strict=True)
            positions = [held[seat] + i for seat, size in spans for i in range(size)]
            inputs["positions"] = np.array(positions, np.int64)
        elif any(waiting):
            inputs["skipped"] = np.array([state for seat in seats for state in self.skipped[seat]])
        else:
            inputs["skipped"] = inputs["hidden"][:0]
        # A chunk of one token takes another kernel, which rounds differently. So only a pass that
        # has one token a row in any batch may use it: the first stage's, once prompts are read.
        least = 1 if self._first and not prompt else 2
        inputs |= _seating(len(held), tuple(seats), tuple(waiting), tuple(sizes), least)
        # The kernel wants room for the widest chunk after every seat's tokens.
        if (needed := max(held) + inputs["layout"].shape[1] + 1) > self._capacity:
            more = ((0, 0), (0, 0), (0, 2 * needed - self._capacity), (0, 0))
            self._use({name: np.pad(buffer, more) for name, buffer in self.buffers.items()})
        for seat, count, size in zip(seats, waiting, sizes, strict=True):
            held[seat] += count + size
            self.skipped[seat].clear()
        inputs["last_positions"] = np.array([max(count - 1, 0) for count in held], np.int32)
        return self._binding.run(inputs)

    def _use(self, buffers: dict[str, Array]) -> None:
        self.buffers = buffers
        self._capacity = next(iter(buffers.values())).shape[2]
        self._binding.update_in_place(buffers)


@lru_cache(maxsize=256)
def _seating(
    total: int, seats: tuple[int, ...], waiting: tuple[int, ...], sizes: tuple[int, ...], least: int
) -> dict[str, Array]:
    """Indices between the packed tokens (all skipped ones, then all new ones) and the seats."""
    chunk = max(least, *map(sum, zip(waiting, sizes, strict=True)))
    layout, counts = np.zeros((total, chunk), np.int64), np.zeros(total, np.int32)
    row_of_seat = np.zeros((total, 1), np.int64)
    row_of_seat[seats, 0] = range(len(seats))
    picks: list[int] = []
    old, new = 0, sum(waiting)
    for seat, count, size in zip(seats, waiting, sizes, strict=True):
        layout[seat, : count + size] = [*range(old, old + count), *range(new, new + size)]
        counts[seat] = count + size
        picks += range(seat * chunk + count, seat * chunk + count + size)
        old, new = old + count, new + size
    return {
        "layout": layout,
        "counts": counts,
        "picks": np.array(picks, np.int64),
        "newest": np.cumsum(sizes, dtype=np.int64) - 1,
        "row_of_seat": row_of_seat,
        "seat_of_row": np.array(seats, np.int64),
    }
