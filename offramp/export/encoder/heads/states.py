"""Every layer's hidden states for every example, on disk, so memory does not grow with them."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch

from offramp.runtime.backends.engine import Array, Engine
from offramp.runtime.encoder.packed import batches
from offramp.runtime.encoder.runner import ragged
from offramp.runtime.inputs.tokenizer import Tokens

BATCH_SIZE = 32
HALF_MAX = float(np.finfo(np.float16).max)
BYTES = 2  # of a stored number

Normalizer = Callable[[torch.Tensor], torch.Tensor]


class StateFile:
    """A file with all rows' packed states in fp16, for each layer but the last."""

    def __init__(self, file: IO[bytes], rows: Sequence[Tokens], hidden_size: int) -> None:
        self._file, self._rows, self._hidden_size = file, rows, hidden_size
        self._reading = threading.Lock()
        self.lengths = np.array([len(row.ids) for row in rows])
        self._sizes = self.lengths * hidden_size * BYTES
        self._offsets, self._layer_size = np.cumsum(self._sizes) - self._sizes, self._sizes.sum()

    def record(
        self, stages: Sequence[Engine], on_progress: Callable[[int], object] = lambda _: None
    ) -> Array:
        """Runs a stage for each layer, and returns the last one's logits as `Answers` has them."""
        logits: list[Any] = [None] * len(self._rows)
        for positions, state in batches(self._rows, BATCH_SIZE):
            lengths = state["lengths"]
            for depth, stage in enumerate(stages[:-1], 1):
                state |= stage.run(state)
                hidden = torch.from_numpy(state["hidden"][:, : self._hidden_size])
                hidden = hidden.clamp(-HALF_MAX, HALF_MAX).half()
                for position, row in zip(positions, hidden.split(lengths.tolist()), strict=True):
                    self._seek(depth, position)
                    self._file.write(row.numpy().data)
            ((name, found),) = stages[-1].run(state).items()
            by_row = found if name == "logits" else np.split(found, lengths.cumsum()[:-1])
            for position, row in zip(positions, by_row, strict=True):
                logits[position] = row.copy()
            on_progress(len(positions))
        return np.array(logits) if logits[0].ndim == 1 else ragged(logits)

    def read(self, depth: int, positions: Array) -> torch.Tensor:
        """Reads those rows' tokens, end to end."""
        content = bytearray()
        with self._reading:
            for position in positions:
                self._seek(depth, position)
                content += self._file.read(self._sizes[position])
        return torch.frombuffer(content, dtype=torch.float16).view(-1, self._hidden_size).float()

    def _seek(self, depth: int, position: int) -> None:
        self._file.seek((depth - 1) * self._layer_size + self._offsets[position])


@dataclass(frozen=True)
class States:
    """One layer's states, as its head sees them."""

    file: StateFile
    depth: int
    norm: Normalizer = lambda x: x
    causal: bool = False  # only a row's last token has seen all of it

    @property
    def lengths(self) -> Array:
        return self.file.lengths

    def read(self, positions: Array) -> torch.Tensor:
        return self.norm(self.file.read(self.depth, positions))
