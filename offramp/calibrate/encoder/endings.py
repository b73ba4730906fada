"""The inputs that take no exit, and what becomes of them if the doubtful ones are passed on."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from offramp.calibrate.encoder.conditions.criteria import LossTable
from offramp.calibrate.encoder.recording import Heads, Recording, starts_of
from offramp.calibrate.plan import EXITS, Plan
from offramp.runtime.backends.engine import Array
from offramp.runtime.encoder.cascade import gap_of, last_rows
from offramp.runtime.encoder.tracker import Outcome

Finer = Callable[[str, Sequence[int]], Sequence[Outcome]]  # from a precision and inputs' positions
Ending = tuple[int, tuple[int, ...]]  # an input's position, and the depths that its rows left at


class Endings:
    """The endings under one backbone. `recordings` gives each plan's, by its exit rule."""

    def __init__(
        self, recordings: Callable[[Plan], Recording], heads: Heads, losses: LossTable, finer: Finer
    ) -> None:
        self._recordings, self._heads, self._losses, self._finer = recordings, heads, losses, finer
        self._items, self._task = losses.judge.items, losses.task
        self._starts = starts_of(self._items)
        self._known_gaps: dict[Ending, float] = {}
        self._known_losses: dict[tuple[str, Ending], Array] = {}
        self._endings = cache(self._unexited)

    def gaps(self, plan: Plan) -> Array:
        """Gives how far each input that takes no exit ends from another answer."""
        return np.array(list(self._endings(plan.before(EXITS + 1)).values()))

    def mend(self, found: Array, plan: Plan, precision: str, gap: float) -> None:
        """Changes the losses [inputs, 1 + conditions] of those below `gap`, which run again."""
        doubtful = self._doubtful(plan, gap)
        new = [ending for ending in doubtful if (precision, ending) not in self._known_losses]
        for ending, finer in zip(new, self._finer(precision, [i for i, _ in new]), strict=True):
            outcome = self._outcome(ending)
            for row in last_rows(outcome, len(self._heads)):
                outcome.logits[row] = finer.logits[row]
            losses = self._losses.row(ending[0], outcome._replace(rerun=True))
            self._known_losses[precision, ending] = losses
        for ending in doubtful:
            found[ending[0]] = self._known_losses[precision, ending]

    def share(self, plan: Plan, gap: float, reaching: Array) -> float:
        """Gives the share of all rows of tokens that run again, if only those inputs get so far."""
        doubtful = self._doubtful(plan, gap)
        rows = sum(depths.count(len(self._heads)) for index, depths in doubtful if reaching[index])
        return rows / self._starts[-1]

    def _doubtful(self, plan: Plan, least_gap: float) -> list[Ending]:
        endings = self._endings(plan.before(EXITS + 1))
        return [each for each, gap in endings.items() if gap < least_gap]

    def _unexited(self, plan: Plan) -> dict[Ending, float]:
        """The inputs with a row that takes no exit, each with its gap."""
        depths = self._recordings(plan).depths(plan.thresholds)
        layers, starts = len(self._heads), self._starts
        inputs = np.searchsorted(starts, np.flatnonzero(depths == layers), side="right") - 1
        found, listed = {}, depths.tolist()
        for index in np.unique(inputs).tolist():
            ending = index, tuple(listed[starts[index] : starts[index + 1]])
            if ending not in self._known_gaps:
                item = self._items[index]
                self._known_gaps[ending] = gap_of(self._task, item, self._outcome(ending))
            found[ending] = self._known_gaps[ending]
        return found

    def _outcome(self, ending: Ending) -> Outcome:
        index, depths = ending
        rows = enumerate(depths, self._starts[index])
        logits = [self._heads[n - 1]["logits"][row : row + 1].tolist()[0] for row, n in rows]
        return Outcome(logits, list(depths))
