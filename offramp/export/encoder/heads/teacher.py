"""What an exit head is to learn: the frozen model's own logits, by the kind of task."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Activation
from offramp.runtime.tasks import TASKS

TYPICAL_GAP = 3.5  # targets are tempered until the median row is this many logits from a change
SPAN_SCALE = 1.5
RANKING_MARGIN = 0.5  # of the logits' spread
FORGIVEN = 0.9  # of the error that a query's candidates share, since it changes no order


@dataclass(frozen=True)
class Teacher:
    task: str
    activation: Activation
    margin: float | None
    logits: Tensor  # [rows, labels], or [tokens, labels] with `starts`
    starts: Array | None = None  # [rows + 1]
    queries: Array | None = None  # [rows]: a reranker's rows with the same number compete

    @classmethod
    def of(
        cls, task: str, activation: Activation, margin: float | None, logits: Array, owners: Array
    ) -> "Teacher":
        if logits.dtype == object:
            starts = np.cumsum([0, *map(len, logits)])
            return cls(
                task, activation, None, torch.from_numpy(np.concatenate(list(logits))), starts
            )
        if TASKS[task].objective == "ranking":  # by logits, which alone decide the order
            margin = RANKING_MARGIN * max(float(logits.std()), 1e-6)
            return cls(task, "none", margin, torch.from_numpy(logits), queries=owners)
        return cls(task, activation, margin, torch.from_numpy(logits))

    @property
    def objective(self) -> str:
        return TASKS[self.task].objective

    @property
    def scores(self) -> bool:
        """Whether the answer is made of numbers, and is no choice."""
        return self.objective in ("regression", "ranking", "embedding")

    def wanted(self, rows: Array) -> Tensor:
        if self.starts is None:
            return self.logits[rows]
        return torch.cat([self.logits[self.starts[row] : self.starts[row + 1]] for row in rows])

    def shuffled(self, rows: Array, rng: np.random.Generator) -> Array:
        """A query's candidates stay side by side."""
        owners = rows if self.queries is None else self.queries[rows]
        distinct, owner = np.unique(owners, return_inverse=True)
        places = rng.permutation(len(distinct))
        return rows[np.argsort(places[owner], kind="stable")]

    def choices(self, logits: Tensor, rows: Array) -> Tensor:
        """A line for each choice that is made. A span's start and end are chosen along its row."""
        if self.queries is not None:
            numbers = torch.from_numpy(self.queries[rows])
            _, query, counts = numbers.unique(return_inverse=True, return_counts=True)
            sums = torch.zeros(len(counts)).index_add(0, query, logits[:, 0])
            shared: Tensor = FORGIVEN * (counts > 1) * sums / counts
            return logits - shared[query, None]
        if self.starts is None or self.objective != "span":
            return logits
        parts = logits.split(np.diff(self.starts)[rows].tolist())
        return nn.utils.rnn.pad_sequence(list(parts), True, -1e4).transpose(1, 2).flatten(0, 1)

    def gaps(self, logits: Tensor) -> Tensor:
        """Says how far each row's logits are from another answer."""
        if self.objective == "sigmoid":
            return logits.abs().amin(1)
        first, second = logits.topk(2).values.unbind(1)
        return first - second

    def scale(self) -> float:
        """The size of a meaningful change in a logit."""
        if self.scores:
            return max(float(self.logits.std()), 1e-6)
        if self.objective == "span":
            return SPAN_SCALE
        return max(float(self.gaps(self.logits).median()) / TYPICAL_GAP, 1e-6)

    def loss(self, found: Tensor, wanted: Tensor, scale: float) -> Tensor:
        """Gives the training loss between two results of `choices`."""
        if self.objective == "sigmoid":
            return functional.binary_cross_entropy_with_logits(
                found / scale, (wanted / scale).sigmoid()
            )
        if not self.scores:
            return functional.cross_entropy(found / scale, (wanted / scale).softmax(1))
        assert self.margin is not None
        if self.activation == "sigmoid":
            found, wanted = found.sigmoid(), wanted.sigmoid()
        return functional.smooth_l1_loss(found / self.margin, wanted / self.margin, beta=0.5)
