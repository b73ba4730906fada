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

from offramp.calibrate.pvalues import p_value, passes
from offramp.calibrate.trials import Trials
from offramp.runtime.engine import Array

QUANTILES = (np.arange(32) + 0.5) / 32


@dataclass(frozen=True)
class Power:
    tune: Trials
    test: str
    draws: int  # that the test will have

    def chances(self, losses: Sequence[float], level: Fraction) -> Array:
        """For plans with these mean losses, as if each loss were either zero or of one size."""
        size = 1.0 if self.test == "binomial" else self.tune.loss_size
        if not level or (most := self._most_losses(size, level)) < 0:
            return np.zeros(len(losses))
        rows = len(self.tune.items)
        seen = rows * np.minimum(np.array(losses) / size, 1)[:, None]
        rates = special.betaincinv(seen + 0.5, rows - seen + 0.5, QUANTILES)  # Jeffreys's prior
        return np.asarray(special.bdtr(most, self.draws, rates).mean(1))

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
