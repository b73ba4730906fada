"""What a rerun would do, worked out from a recording and from the finer model's own outputs."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from offramp.calibrate.encoder.judge import Judge
from offramp.calibrate.encoder.recording import Heads, Recording, starts_of
from offramp.calibrate.plan import Plan
from offramp.runtime.engine import Array
from offramp.runtime.tasks import Task
from offramp.runtime.tracker import Outcome, gap_of, last_rows

Finer = Callable[[str, Sequence[int]], Sequence[Outcome]]  # from a precision and inputs' positions
Ending = tuple[int, tuple[int, ...]]  # an input's position, and the depths that its rows left at


class Reruns:
    """For the plans that share one recording."""

    def __init__(
        self, recording: Recording, heads: Heads, judge: Judge, task: Task, finer: Finer
    ) -> None:
        self._recording, self._heads, self._judge, self._finer = recording, heads, judge, finer
        self._starts, self._task = starts_of(judge.items), task
        self._known_gaps: dict[Ending, float] = {}
        self._known_losses: dict[tuple[str, Ending], float] = {}
        self._endings = cache(self._unexited)

    def gaps(self, plan: Plan) -> Array:
        """Of the inputs that take no exit."""
        return np.array(list(self._endings(plan.exits).values()))

    def losses(self, plan: Plan) -> Array:
        """[inputs]"""
        assert plan.rerun is not None
        found, precision = self._recording.losses(plan.thresholds).astype(float), plan.rerun[0]
        doubtful = self._doubtful(plan)
        new = [ending for ending in doubtful if (precision, ending) not in self._known_losses]
        for ending, finer in zip(new, self._finer(precision, [i for i, _ in new]), strict=True):
            outcome = self._outcome(ending)
            for row in last_rows(outcome, len(self._heads)):
                outcome.logits[row] = finer.logits[row]
            loss = self._judge.loss(ending[0], outcome._replace(rerun=True))
            self._known_losses[precision, ending] = loss
        for ending in doubtful:
            found[ending[0]] = self._known_losses[precision, ending]
        return found

    def share(self, plan: Plan) -> float:
        """Of all rows of tokens, those that are run again."""
        rows = sum(depths.count(len(self._heads)) for _, depths in self._doubtful(plan))
        return rows / self._starts[-1]

    def _doubtful(self, plan: Plan) -> list[Ending]:
        assert plan.rerun is not None
        return [each for each, gap in self._endings(plan.exits).items() if gap < plan.rerun[1]]

    def _unexited(self, exits: tuple[tuple[int, float], ...]) -> dict[Ending, float]:
        """With their gaps."""
        depths, layers, starts = self._recording.depths(dict(exits)), len(self._heads), self._starts
        inputs = np.searchsorted(starts, np.flatnonzero(depths == layers), side="right") - 1
        found, listed = {}, depths.tolist()
        for index in np.unique(inputs).tolist():
            ending = index, tuple(listed[starts[index] : starts[index + 1]])
            if ending not in self._known_gaps:
                item = self._judge.items[index]
                self._known_gaps[ending] = gap_of(self._task, layers, item, self._outcome(ending))
            found[ending] = self._known_gaps[ending]
        return found

    def _outcome(self, ending: Ending) -> Outcome:
        index, depths = ending
        rows = enumerate(depths, self._starts[index])
        logits = [self._heads[n - 1]["logits"][row : row + 1].tolist()[0] for row, n in rows]
        return Outcome(logits, list(depths))
