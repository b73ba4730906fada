"""Places the ceilings of a guard, which keeps a rare label's near misses from leaving early.

For each head and label, a logistic curve leads from a row's score to its chance of being a near
miss. A row stays while any such chance is above the guard's. The curve reads the score's rank, as a
quantile of a normal distribution, since most rows' scores for a rare label are crowded together.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from scipy import optimize, special

from offramp.calibrate.encoder.conditions.criteria import Criterion, LabelPool, Originals, coarse
from offramp.calibrate.encoder.recording import Heads, starts_of
from offramp.calibrate.plan import Guard
from offramp.runtime.backends.engine import Array
from offramp.runtime.tasks import Item, Task

Ceilings = Mapping[int, dict[str, float]]  # by depth and label
LOWEST = -1e30  # a ceiling that holds every row
SLOPE_PENALTY = 0.01  # on its square: it keeps a curve finite where a head makes no mistake
LEAST_SLOPE = 1e-3  # of a head that knows nothing


class NearMissCurve:
    """A curve from one head's score for one label to the chance that a row is a near miss."""

    def __init__(self, scores: Array, near: Array) -> None:
        self.chances, known = np.zeros(len(scores)), np.isfinite(scores)  # by row
        self._ordered = np.sort(scores[known])
        below = np.searchsorted(self._ordered, scores[known])
        ranks = (below + np.searchsorted(self._ordered, scores[known], "right")) / 2
        normal, near = np.asarray(special.ndtri(ranks / max(known.sum(), 1))), near[known]
        self._slope, self._intercept = _logistic(normal, near) if near.any() else (LEAST_SLOPE, 0.0)
        self.chances[known] = special.expit(self._slope * normal + self._intercept)

    def ceiling(self, chance: float) -> float:
        """The score at which a row has that chance. It is never above the near misses' middle."""
        share = special.ndtr((special.logit(chance) - self._intercept) / self._slope)
        if share * len(self._ordered) < 1:
            return LOWEST
        mass = np.sort(self.chances)[-len(self._ordered) :].cumsum()
        middle = self._ordered[np.searchsorted(mass, mass[-1] / 2)]
        return coarse(min(np.quantile(self._ordered, share), middle))


class HeadScores:
    """How strongly each exit head speaks for the labels that may be guarded, on some inputs."""

    def __init__(
        self,
        task: Task,
        items: Sequence[Item],
        heads: Heads,
        originals: Originals,
        criteria: Sequence[Criterion],
    ) -> None:
        rows = [row for item in items for row in range(len(item.rows))]
        self._scores = {each.labels: np.empty((len(rows), len(heads) - 1)) for each in criteria}
        for number, head in enumerate(heads[:-1] if criteria else ()):
            found = task.log_scores(head["logits"], rows)
            for pool, scores in self._scores.items():
                scores[:, number] = found[:, originals.columns(pool)].max(1)
        starts, self._near = np.array(starts_of(items)[:-1]), dict[LabelPool, Array]()
        for each in criteria:
            deciding = (starts + originals.deciding_rows(each.labels))[originals.members(each)]
            self._near[each.labels] = np.isin(np.arange(len(rows)), deciding)

    @cached_property
    def _curves(self) -> dict[LabelPool, list[NearMissCurve]]:
        """Fits the curves. Only the tune rows may be asked for them."""
        return {
            pool: [NearMissCurve(own, self._near[pool]) for own in scores.T]
            for pool, scores in self._scores.items()
        }

    def ceilings(self, guard: Guard) -> Ceilings:
        found: dict[int, dict[str, float]] = {}
        for pool in guard.pools:
            for depth, curve in enumerate(self._curves[pool], 1):
                found.setdefault(depth, {}).update(dict.fromkeys(pool, curve.ceiling(guard.chance)))
        return found

    def expected_loss(self, pool: LabelPool, depths: Array) -> float:
        """Estimates the share of near misses among the rows that leave at these depths."""
        curves = enumerate(self._curves[pool], 1)
        leaving = sum(curve.chances[depths == depth].sum() for depth, curve in curves)
        return float(leaving / max(self._near[pool].sum(), 1))

    def held(self, guard: Guard, ceilings: Ceilings) -> Array:
        """Marks the rows that may not leave, as [rows, layers - 1]. It follows `Task.held`."""
        free = [
            self._scores[pool] <= [own[pool[0]] for own in ceilings.values()]
            for pool in guard.pools
        ]
        return np.asarray(~np.all(free, 0))


def _logistic(values: Array, happened: Array) -> tuple[float, float]:
    """The likeliest slope and intercept."""

    def cost(line: Array) -> tuple[float, Array]:
        odds = line[0] * values + line[1]
        errors = special.expit(odds) - happened
        surprise = (np.logaddexp(0, odds) - happened * odds).sum() + SLOPE_PENALTY * line[0] ** 2
        return surprise, np.array([errors @ values + 2 * SLOPE_PENALTY * line[0], errors.sum()])

    bounds = [(LEAST_SLOPE, 50), (-100, 100)]
    slope, intercept = optimize.minimize(cost, np.array([1.0, -3]), jac=True, bounds=bounds).x
    return float(slope), float(intercept)
