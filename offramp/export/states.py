"""One layer's hidden states for every example, on disk, so memory does not grow with them."""

from collections.abc import Callable, Sequence
from typing import IO

import numpy as np
import torch

from offramp.runtime.batches import batches
from offramp.runtime.engine import Array, Engine
from offramp.runtime.tokenizer import Tokens

BATCH_SIZE = 16
HALF_MAX = float(np.finfo(np.float16).max)


class StateFile:
    """Packed [tokens, hidden] in fp16. Each `advance` overwrites it with the next layer's."""

    def __init__(
        self,
        file: IO[bytes],
        rows: Sequence[Tokens],
        hidden_size: int,
        norm: Callable[[torch.Tensor], torch.Tensor] = lambda x: x,
    ) -> None:
        self._file, self._rows, self._hidden_size = file, rows, hidden_size
        self.lengths = np.array([len(row.ids) for row in rows])
        self._sizes = self.lengths * hidden_size * 2
        self._offsets = np.cumsum(self._sizes) - self._sizes
        self._started, self._norm = False, norm

    def advance(self, layer: Engine, on_progress: Callable[[int], object] = lambda _: None) -> None:
        for positions, state in batches(self._rows, BATCH_SIZE):
            if self._started:
                state["hidden"] = self._raw(positions).numpy()
            hidden = torch.from_numpy(layer.run(state)["hidden"]).clamp(-HALF_MAX, HALF_MAX).half()
            for position, row in zip(
                positions, hidden.split(state["lengths"].tolist()), strict=True
            ):
                self._file.seek(self._offsets[position])
                self._file.write(row.numpy().data)
            on_progress(len(positions))
        self._started = True

    def read(self, positions: Array) -> torch.Tensor:
        """Those rows' tokens, end to end, as a head sees them."""
        return self._norm(self._raw(positions))

    def _raw(self, positions: Array) -> torch.Tensor:
        content = bytearray()
        for position in positions:
            self._file.seek(self._offsets[position])
            content += self._file.read(self._sizes[position])
        return torch.frombuffer(content, dtype=torch.float16).view(-1, self._hidden_size).float()
