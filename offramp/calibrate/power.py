"""Estimates from the tune rows how likely a plan is to pass its test.

Nothing here is evidence. A poor estimate can make the result slower, and never less safe.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from scipy import special

from offramp.calibrate.guarantee.pvalues import p_value, passes
from offramp.calibrate.plan import Estimate
from offramp.calibrate.trials import Trials
from offramp.runtime.backends.engine import Array

QUANTILES = (np.arange(32) + 0.5) / 32
TRUST = 0.98  # that the tune rows tell the truth about a path: they may come from another file


@dataclass(frozen=True)
class Power:
    tune: Trials
    test: str
    draws: int  # that the test will have
    for_curve: bool = False  # the plans are wanted for tighter tolerances too

    def chances(self, losses: Sequence[float], level: Fraction) -> Array:
        """Gives each mean loss's chance to pass, as if each loss were zero or of one size."""
        size = 1.0 if self.test == "binomial" else self.tune.loss_size
        if not level or (most := self._most_losses(size, level)) < 0:
            return np.zeros(len(losses))
        rows = len(self.tune.items)
        seen = rows * np.minimum(np.array(losses) / size, 1)[:, None]
        rates = special.betaincinv(seen + 0.5, rows - seen + 0.5, QUANTILES)  # Jeffreys's prior
        return np.asarray(special.bdtr(most, self.draws, rates).mean(1))

    def slower(self, steps: Sequence[Estimate], level: Fraction, times: Array) -> Array:
        """Gives, for each of `times`, the chance that nothing so fast passes on this path."""
        reached = TRUST * np.minimum.accumulate(self.chances([each.loss for each in steps], level))
        first_as_fast = (np.array([each.time for each in steps]) > times[:, None]).sum(1)
        return np.asarray(1 - np.r_[reached, 0][first_as_fast])

    def expected_time(self, steps: Sequence[Estimate], otherwise: float) -> float:
        """Gives a path's expected time with half of δ, beside a plan that takes `otherwise`."""
        times = np.unique([*(each.time for each in steps if each.time < otherwise), otherwise])
        slower = self.slower(steps, self.tune.settings.delta / 2, times[:-1])
        return float(times[0] + np.diff(times) @ slower)

    def aim(self) -> float:
        """The highest mean loss at which a plan is still likely to pass."""
        settings = self.tune.settings
        variance = 0.25 if self.test == "hoeffding" else settings.tolerance * self.tune.loss_size
        margin = math.sqrt(2 * math.log(1 / settings.delta) * variance / self.draws)
        return max(settings.tolerance - margin, 0)

    def _most_losses(self, size: float, level: Fraction) -> int:
        """How many losses of that size a sample may have and pass, or -1 if none can pass."""

        def fails(count: int) -> bool:
            spread = size * np.diff(np.arange(self.draws + 1) * count // self.draws)
            return not passes(p_value(self.test, spread, self.tune.settings.epsilon, level), level)

        return bisect_left(range(self.draws + 1), True, key=fails) - 1
