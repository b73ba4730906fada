"""What an encoder-decoder's cross-attention reads: each place's keys and values of its input."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np

from offramp.runtime.backends.engine import Array, Engine
from offramp.runtime.encoder.packed import LEAST_TOKENS, pack
from offramp.runtime.generation.packed.kv_cache import Buffers
from offramp.runtime.generation.runner import Arrays
from offramp.runtime.generation.schema import MOST_DRAFTED, DecodingPolicy, GeneratorInfo
from offramp.runtime.inputs.tokenizer import Tokens


class Sources:
    def __init__(
        self, info: GeneratorInfo, policy: DecodingPolicy, encoder: Engine, cross: Engine
    ) -> None:
        self._encoder, self._cross, self._beams = encoder, cross, policy.beams
        # A chunk of one token rounds differently, so it is used only where all chunks are such.
        self._least = 2 if policy.drafts or policy.beams > 1 else 1
        self._widest = MOST_DRAFTED + 1 if policy.drafts else policy.beams
        self.buffers = Buffers("source_", range(1, policy.depth + 1), info)
        self._lengths = np.ones(0, np.int32)
        self._encoded: deque[list[Array]] = deque()  # of the rows that come next

    def admit(self, places: list[int], rows: list[Tokens], coming: Sequence[Tokens]) -> None:
        # Attention writes a chunk of blank keys after the input's.
        self.buffers.reserve(places[-1] + 1, max(len(row.ids) for row in rows) + self._widest, 0)
        more = self.buffers.array.shape[1] - len(self._lengths)
        self._lengths = np.pad(self._lengths, (0, more), constant_values=1)
        for number, (place, row) in enumerate(zip(places, rows, strict=True)):
            if not self._encoded:
                self._encode([*rows[number:], *coming])
            self._lengths[place] = length = len(row.ids)
            for buffer, values in zip(self.buffers.array, self._encoded.popleft(), strict=True):
                buffer[place, :, :length] = values[:, :length]

    def release(self, place: int) -> None:
        self._lengths[place] = 1

    def inputs(self, slots: Sequence[int], sizes: Sequence[int], end: int) -> Arrays:
        """Gives the inputs of a pass with `sizes` new tokens in `slots`, which lie before `end`."""
        places = end // self._beams
        chunks = _chunks(places, self._beams, tuple(slots), tuple(sizes), self._least)
        return chunks | {"source_lengths": self._lengths[:places]}

    def _encode(self, rows: list[Tokens]) -> None:
        """The first rows: enough to be worth reading the weights, and few enough for the caches."""
        longest = np.maximum.accumulate([len(row.ids) for row in rows])
        count = max(1, int((longest * np.arange(1, len(rows) + 1) <= LEAST_TOKENS).sum()))
        state = pack(rows[:count])
        found = self._cross.run(state | self._encoder.run(state))
        self._encoded.extend([found[name][i] for name in self.buffers.names] for i in range(count))


@lru_cache(maxsize=256)
def _chunks(
    places: int, beams: int, slots: tuple[int, ...], sizes: tuple[int, ...], least: int
) -> Arrays:
    """Maps the packed new tokens to the places, and back. An input's beams share a chunk."""
    by_place = groupby(zip(slots, sizes, strict=True), lambda each: each[0] // beams)
    counts = np.zeros(places, np.int32)
    for place, own in by_place:
        counts[place] = sum(size for _, size in own)
    used = np.arange(max(least, counts.max())) < counts[:, None]
    layout, picks = np.zeros(used.shape, np.int64), np.flatnonzero(used).astype(np.int64)
    layout[used] = range(len(picks))
    in_step: Arrays = {
        "row_of_seat": layout,
        "seat_of_row": picks,
    }  # for graphs that are not ragged
    return in_step | {"source_layout": layout, "source_counts": counts, "source_picks": picks}
