"""Computes each input's loss, from a chain's outputs and the original's results."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from offramp.data.labels import names_of
from offramp.runtime.backends.engine import Array
from offramp.runtime.encoder.pipeline import result_of
from offramp.runtime.encoder.tracker import Outcome
from offramp.runtime.errors import OutputError
from offramp.runtime.losses.table import Loss
from offramp.runtime.tasks import TASKS, Item, Task


class Judge:
    def __init__(
        self, task: Task, loss: Loss, items: Sequence[Item], original: Sequence[Outcome]
    ) -> None:
        self.items, self.original, self._task, self.measure = items, original, task, loss
        self.results = [self.result(index, outcome) for index, outcome in enumerate(original)]

    def result(self, index: int, outcome: Outcome) -> Any:
        """Gives an input's result, or None where an output is not finite."""
        try:
            return result_of(self._task, self.items[index], outcome, "")
        except OutputError:
            return None

    def losses(self, served: Sequence[Outcome]) -> Array:
        return np.array(
            [self.measure(self.result(n, x), self.results[n]) for n, x in enumerate(served)]
        )


def differs(task: str, found: Array, wanted: Array, margin: float = 0.0) -> Array:
    """Says whether the answers differ, for scores [..., labels]."""
    if TASKS[task].objective == "regression":
        return np.asarray(np.abs(found - wanted)[..., 0] > margin)
    if TASKS[task].objective == "sigmoid":
        return np.asarray(((found > 0.5) != (wanted > 0.5)).any(-1))
    return np.asarray(found.argmax(-1) != wanted.argmax(-1))


def answers_of(task: Task, results: Sequence[Any]) -> Array:
    """Gives answers [inputs, names] to set against `gold_scores`, with NaN for a failure."""
    names = names_of(task.labels)

    def answer(result: Any) -> list[float]:
        if result is None:
            return [math.nan] * len(names)
        if task.objective == "regression":
            return [result.score]
        chosen = result.labels if task.objective == "sigmoid" else (result.label,)
        return [name in chosen for name in names]

    return np.array(list(map(answer, results)), np.float32)


def logits_of(outcomes: Sequence[Outcome]) -> Array:
    """Stacks the logits of every row of every input, as [rows, labels]."""
    return np.array([row for outcome in outcomes for row in outcome.logits], np.float32)


def depths_of(outcomes: Sequence[Outcome]) -> Array:
    """Lists the exit layer of every row of every input."""
    return np.array([depth for outcome in outcomes for depth in outcome.depths])


def count_rows(items: Sequence[Item]) -> int:
    return sum(len(item.rows) for item in items)


def count_within(items: Sequence[Item], tokens: int) -> int:
    """How many of the first have fewer tokens than that in all."""
    totals = np.cumsum([sum(len(row.ids) for row in item.rows) for item in items])
    return int(np.searchsorted(totals, tokens))
