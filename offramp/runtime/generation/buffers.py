"""Keys and values of several layers in one array, which grows when it must."""

import numpy as np

from offramp.runtime.engine import Array
from offramp.runtime.generation.schema import GeneratorInfo


class Buffers:
    def __init__(self, stem: str, layers: range, info: GeneratorInfo) -> None:
        self.names = [f"{stem}{kind}_{number}" for number in layers for kind in ("key", "value")]
        # [names, seats, heads, capacity, head size]
        self.array = np.zeros((len(self.names), 0, info.kv_heads, 0, info.head_size), np.float32)

    def reserve(self, seats: int, tokens: int, spare: int) -> None:
        """If it has no room for so many `tokens` in a seat, it gets `spare` more than that."""
        names, old_seats, heads, capacity, size = self.array.shape
        if seats > old_seats or tokens > capacity:
            seats = max(seats, 2 * old_seats) if seats > old_seats else old_seats
            tokens = tokens + spare if tokens > capacity else capacity
            old, self.array = self.array, np.zeros((names, seats, heads, tokens, size), np.float32)
            self.array[:, :old_seats, :, :capacity] = old

    def window(self, start: int, stop: int) -> dict[str, Array]:
        """Those seats, by the names of a graph's inputs."""
        return dict(zip(self.names, self.array[:, start:stop], strict=True))
