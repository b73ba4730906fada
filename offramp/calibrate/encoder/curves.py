"""Fits the confidences of `runtime.curves` on the tune rows, so new thresholds need no export.

Each curve has two numbers. It starts from the head's temperature, which is all that it has to go by
for a label that the tune rows hardly show.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Curve, Curves
from offramp.runtime.encoder.curves import log_odds, logit
from offramp.runtime.tasks import scores_of
from offramp.runtime.tasks.labels import Classify

# How far the logarithm of the slope, and the intercept, are expected to move from their start.
SPREADS = np.array([1.0, 4.0])


@dataclass(frozen=True)
class CurveFitter:
    task: Classify
    margin: float | None  # where it is less than the one that the heads learned

    def unfitted(self, temperature: float | None) -> Curves:
        """Gives curves that have seen no row, for graphs that are only timed."""
        nothing = np.zeros((0, self.task.info.num_outputs), np.float32)
        return self.fitted(temperature, nothing, nothing)

    def fitted(self, temperature: float | None, found: Array, original: Array) -> Curves:
        """Fits curves to a head's logits and the original's, both [rows, outputs]."""
        activation = self.task.info.activation
        assert activation != "none"
        finite = np.isfinite(found + original).all(1)
        ours, theirs = (scores_of(each[finite], activation) for each in (found, original))
        rows = found[finite].tolist()

        def curve(output: int | None, boundary: float, happened: Array) -> Curve:
            past = [log_odds(row, activation, output) - boundary for row in rows]
            slope, intercept = _logistic(past, happened, 1 / (temperature or 1))
            return Curve(output=output, boundary=boundary, slope=slope, intercept=intercept)

        limits = self.task.thresholds.items() if self.task.terms.thresholds else ()
        factors = [curve(output, logit(x), theirs[:, output] > x) for output, x in limits]
        if self.margin:
            factors.append(curve(None, 0, np.abs(ours - theirs).max(1) <= self.margin))
        return Curves(activation=activation, factors=tuple(factors))


def _logistic(values: Sequence[float], happened: Array, slope: float) -> tuple[float, float]:
    """The likeliest slope and intercept, given a normal prior around `slope` and 0."""
    start = slope * np.array(values)

    def cost(change: Array) -> tuple[float, Array]:
        stretched = np.exp(change[0]) * start
        odds = stretched + change[1]
        errors = special.expit(odds) - happened
        surprise = (np.logaddexp(0, odds) - happened * odds).sum()
        gradient = np.array([errors @ stretched, errors.sum()])
        return surprise + ((change / SPREADS) ** 2).sum() / 2, gradient + change / SPREADS**2

    change = optimize.minimize(cost, np.zeros(2), jac=True, bounds=[(-8, 8), (-50, 50)]).x
    return slope * float(np.exp(change[0])), float(change[1])
