"""The conformal thresholds of CATs (Schuster, Fisch, Jaakkola and Barzilay, 2021).

`scores` and `inconsistent` are [rows, exits]. Both methods bound the chance of a changed answer,
averaged over the request and the calibration rows. An infinite threshold closes its exit.
"""

import math
from fractions import Fraction

import numpy as np

from offramp.runtime.backends.engine import Array


def independent(scores: Array, inconsistent: Array, tolerance: Fraction) -> Array:
    """A threshold per exit, from the rows it gets wrong, at its Bonferroni share."""
    exits, ranked = scores.shape[1], _nan_lowest(scores)
    return np.array(
        [quantile(ranked[inconsistent[:, k], k], tolerance / exits) for k in range(exits)]
    )


def shared(
    scores: Array, inconsistent: Array, tolerance: Fraction, last_differs: Array | None = None
) -> Array:
    """Sets one threshold for all exits, from each row's most confident mistake.

    A row in `last_differs` [rows] is wrong even with no exit, so no threshold saves it.
    """
    worst = np.where(inconsistent, _nan_lowest(scores), -np.inf).max(1, initial=-np.inf)
    entering = inconsistent.any(1)
    if last_differs is not None:
        worst, entering = np.where(last_differs, np.inf, worst), entering | last_differs
    return np.full(scores.shape[1], quantile(worst[entering], tolerance))


def quantile(scores: Array, level: Fraction) -> float:
    return float(np.r_[np.sort(scores), np.inf][rank(level, len(scores)) - 1])


def rank(level: Fraction, count: int) -> int:
    return math.ceil((1 - level) * (count + 1))


def _nan_lowest(scores: Array) -> Array:
    return np.where(np.isnan(scores), -np.inf, scores)
