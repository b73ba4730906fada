"""A head's confidence where the promise is about thresholds, or about the scores themselves.

Each curve with an output gives the chance that the original's score lies above that output's
threshold. The confidence is the chance that it lies on the head's side of them all. A curve with no
output gives the chance that all scores are within the margin.

It works on lists, for the reason that `ExitLoop` gives.
"""

import math
from collections.abc import Sequence

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Curves
from offramp.runtime.errors import OfframpError


def logit(chance: float) -> float:
    return math.log(chance / (1 - chance))


def log_odds(logits: Sequence[float], activation: str, output: int | None) -> float:
    """Gives an output's log-odds or, with none named, the least distance of any from zero."""
    if output is None:
        if activation == "sigmoid":
            return min(map(abs, logits))
        return abs(log_odds(logits, activation, logits.index(max(logits))))
    if activation == "sigmoid":
        return logits[output]
    others = [*logits[:output], *logits[output + 1 :]]
    top = max(others)
    return logits[output] - top - math.log(sum(math.exp(x - top) for x in others))


def confidences(curves: Curves, logits: Array) -> Array:
    """Gives each row's confidence, which is NaN where a logit is not finite."""
    if any((curve.output or 0) >= logits.shape[1] for curve in curves.factors):
        raise OfframpError("damaged bundle: its policy has a curve for an output that it lacks")
    return np.array([_confidence(curves, row) for row in logits.tolist()], np.float32)


def _confidence(curves: Curves, logits: list[float]) -> float:
    if not math.isfinite(sum(logits)):
        return math.nan
    chance = 1.0
    for curve in curves.factors:
        past = log_odds(logits, curves.activation, curve.output) - curve.boundary
        odds = curve.slope * past + curve.intercept
        chance *= (1 + math.tanh((odds if past >= 0 else -odds) / 2)) / 2
    return chance
