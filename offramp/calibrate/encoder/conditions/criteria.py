"""Which inputs a further condition is about, by the original's answers, and their losses."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from offramp.calibrate.encoder.judge import Judge
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.certificate import FIRST_PLACE, NEAR_MISSES, OWN_ROWS, ConditionTest
from offramp.runtime.encoder.tracker import Outcome
from offramp.runtime.losses.conditions import another_first, kept
from offramp.runtime.tasks import Task

LabelPool = tuple[str, ...]  # one label, or several that count as one
PRIOR_ROWS = 20


class Criterion(NamedTuple):
    """What a further condition counts."""

    test: ConditionTest
    labels: LabelPool = ()
    cut: float | None = None  # as in `Condition`


class Originals:
    """The labels that the original gives some inputs, and how near it comes to the others."""

    def __init__(self, task: Task, judge: Judge) -> None:
        self.task, self.judge, self.labels = task, judge, list(task.promised)
        self._given = {label: np.zeros(len(judge.items), bool) for label in self.labels}
        for index, result in enumerate(judge.results):
            for label in kept(task, result, result).given:
                self._given[label][index] = True

    @cached_property
    def _nearness(self) -> tuple[Array, Array]:
        """Gives each input's highest log score and the row that has it, both [inputs, columns]."""
        best, rows = [], []
        for outcome in self.judge.original:
            found = self.task.nearness(outcome.logits)
            best.append(np.where(np.isnan(found), -np.inf, found).max(0))
            rows.append(found.argmax(0))
        return np.array(best), np.array(rows)

    def columns(self, pool: LabelPool) -> list[int]:
        return [column for label in pool for column in self.task.promised[label]]

    def given(self, pool: LabelPool) -> Array:
        """Marks the inputs to which the original gives one of those labels."""
        return np.asarray(np.any([self._given[label] for label in pool], 0))

    def nearness(self, pool: LabelPool) -> Array:
        """Gives each input's log scores for the pool's labels, as [inputs, columns]."""
        return self._nearness[0][:, self.columns(pool)]

    def deciding_rows(self, pool: LabelPool) -> Array:
        """Gives, for each input, the position of the row that comes nearest to those labels."""
        rows = self._nearness[1][:, self.columns(pool)]
        return np.asarray(rows[np.arange(len(rows)), self.nearness(pool).argmax(1)])

    def members(self, criterion: Criterion) -> Array:
        """Marks the inputs that the criterion is about. A label's own are near misses too."""
        if criterion.test == FIRST_PLACE:
            return np.ones(len(self.judge.items), bool)
        found = self.given(criterion.labels)
        if criterion.cut is not None:
            found |= self.nearness(criterion.labels).max(1) > criterion.cut
        return found


class LossTable:
    """Computes an input's losses: first the overall one, and then one for each criterion."""

    def __init__(self, originals: Originals, criteria: Sequence[Criterion] = ()) -> None:
        self.task, self.judge, self._criteria = originals.task, originals.judge, criteria
        members = [originals.members(each) for each in criteria]
        self.members = np.array(members, bool).reshape(len(criteria), len(self.judge.items)).T
        self._about = [np.flatnonzero(each).tolist() for each in self.members]
        self._deciding = {
            number: originals.deciding_rows(each.labels).tolist()
            for number, each in enumerate(criteria)
            if each.test == NEAR_MISSES
        }

    def row(self, index: int, outcome: Outcome) -> Array:
        """Gives one input's overall loss, and then its loss for each criterion."""
        served, original = self.judge.result(index, outcome), self.judge.results[index]
        found = np.zeros(1 + len(self._criteria))
        found[0] = self.judge.measure(served, original)
        lost = kept(self.task, served, original).lost if self._about[index] else frozenset()
        for number in self._about[index]:
            test, labels, _ = self._criteria[number]
            if test == FIRST_PLACE:
                found[1 + number] = another_first(served, original)
            elif not lost.isdisjoint(labels):
                found[1 + number] = 1
            elif test == NEAR_MISSES:
                depth = outcome.depths[self._deciding[number][index]]
                found[1 + number] = depth < self.task.info.num_layers
        return found

    def of(self, served: Sequence[Outcome]) -> Array:
        """Gives the losses of all inputs, as [inputs, 1 + criteria]."""
        return np.array([self.row(index, outcome) for index, outcome in enumerate(served)])

    def narrowed(self, table: Array) -> Array:
        """The same for pruned layers or merged tokens, which no near miss may rest on."""
        found = table.copy()
        for number in self._deciding:
            found[:, 1 + number] = self.members[:, number]
        return found

    def means(self, table: Array) -> Array:
        """Gives each criterion's mean loss among the inputs that it is about.

        A label's own inputs may be a handful, so their mean is drawn towards the overall one.
        """
        weights = np.array([PRIOR_ROWS * (each.test == OWN_ROWS) for each in self._criteria])
        sums = table[:, 1:].sum(0) + weights * table[:, 0].mean()
        return np.asarray(sums / (self.members.sum(0) + weights).clip(1))


def coarse(score: float | np.floating[Any]) -> float:
    """Rounds down a score that a bundle will store, since a row's exact score would identify it."""
    return float(np.floor(np.clip(score, -1e30, 1e30) * 1000) / 1000)
