"""One stage's keys and values for a batch, written in place.

A token that exits leaves its state with every later stage. Such a stage computes that token's keys
and values from it when a later token of the same row arrives, and never if none does.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from offramp.runtime.engine import Array, BindableEngine
from offramp.runtime.generation.buffers import Buffers
from offramp.runtime.generation.runner import Arrays
from offramp.runtime.generation.schema import DecodingPolicy, GeneratorInfo

SPARE_TOKENS = 64  # at least, in a cache that has just grown


class Cache:
    def __init__(
        self,
        engine: BindableEngine,
        layers: range,
        info: GeneratorInfo,
        policy: DecodingPolicy,
        sources: Buffers | None,
    ) -> None:
        self._binding, self._first = engine.bind(), layers.start == 1
        self._sources, self._beams = sources, policy.beams
        # A chunk of one token takes another kernel, which rounds differently. So only a pass that
        # has one token a row in any batch may use it: the first stage's, once prompts are read.
        self._least = 1 if self._first and not policy.drafts else 2
        self.buffers = Buffers("", layers, info)
        self.held: dict[int, int] = defaultdict(int)  # tokens, by seat
        self.skipped: dict[int, list[Array]] = defaultdict(list)
        self._bound: object = None

    def run(
        self, seats: Sequence[int], sizes: Sequence[int], inputs: Arrays, end: int, prompt: bool
    ) -> Arrays:
        """Pass `sizes` new tokens for each of `seats` through the stage. None from `end` is taken.

        The graph sees a window of the seats, which is kept from one token to the next.
        """
        held, waiting = self.held, tuple(len(self.skipped[seat]) for seat in seats)
        if self._first:
            spans = zip(seats, sizes, strict=True)
            positions = [held[seat] + i for seat, size in spans for i in range(size)]
            inputs["positions"] = np.array(positions, np.int64)
        elif any(waiting):
            inputs["skipped"] = np.array([state for seat in seats for state in self.skipped[seat]])
        else:
            inputs["skipped"] = inputs["hidden"][:0]
        window = range(seats[0], seats[-1] + 1) if prompt else range(end)
        within, least = tuple(seat - window.start for seat in seats), 2 if prompt else self._least
        inputs |= _seating(len(window), within, waiting, tuple(sizes), least, prompt)
        # The kernel wants room for the widest chunk after every seat's tokens.
        longest = max(held[seat] for seat in window)
        self.reserve(end, longest + inputs["layout"].shape[1] + 1, longest)
        self._bind(window)
        for seat, count, size in zip(seats, waiting, sizes, strict=True):
            held[seat] += count + size
            self.skipped[seat].clear()
        inputs["last_positions"] = np.array([max(held[seat] - 1, 0) for seat in window], np.int32)
        return self._binding.run(inputs)

    def reserve(self, seats: int, tokens: int, spare: int = 0) -> None:
        self.buffers.reserve(seats, tokens, max(spare, SPARE_TOKENS))

    def clear(self, seat: int) -> None:
        self.held[seat], self.skipped[seat] = 0, []

    def contents(self, seat: int, start: int = 0) -> Array:
        return self.buffers.array[:, seat, :, start : self.held[seat]]

    def write(self, seat: int, start: int, contents: Array) -> None:
        """The seat then ends with these tokens' keys and values."""
        self.held[seat] = stop = start + contents.shape[2]
        self.buffers.array[:, seat, :, start:stop] = contents

    def _bind(self, window: range) -> None:
        sources = self._sources
        # An array that is replaced has another shape.
        if (
            state := (window, self.buffers.array.shape, sources and sources.array.shape)
        ) != self._bound:
            self._bound, buffers = state, self.buffers.window(window.start, window.stop)
            places = window.stop // self._beams
            self._binding.keep(buffers | (sources.window(0, places) if sources else {}))


@lru_cache(maxsize=256)
def _seating(
    total: int,
    seats: tuple[int, ...],
    waiting: tuple[int, ...],
    sizes: tuple[int, ...],
    least: int,
    prompt: bool,
) -> Arrays:
    """Indices between the packed tokens (all skipped ones, then all new ones) and the seats."""
    chunk = max(least, *map(sum, zip(waiting, sizes, strict=True)))
    layout, counts = np.zeros((total, chunk), np.int64), np.zeros(total, np.int32)
    picks: list[int] = []
    old, new = 0, sum(waiting)
    for seat, count, size in zip(seats, waiting, sizes, strict=True):
        layout[seat, : count + size] = [*range(old, old + count), *range(new, new + size)]
        counts[seat] = count + size
        picks += range(seat * chunk + count, seat * chunk + count + size)
        old, new = old + count, new + size
    scored = np.cumsum(sizes) - 1 if prompt else np.arange(len(picks))
    return {
        "layout": layout,
        "counts": counts,
        "picks": np.array(picks, np.int64),
        "newest": scored.astype(np.int64),
    }
