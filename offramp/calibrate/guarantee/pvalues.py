"""p-values for "the expected loss exceeds the tolerance", and fixed-sequence testing.

Losses are independent draws in [0, 1]. The procedure is Learn-then-Test (Angelopoulos, Bates,
Candès, Jordan and Lei, 2021). Levels are exact fractions, since floats get ties wrong.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from fractions import Fraction

import numpy as np
from scipy import special

from offramp.runtime.backends.engine import Array


def exact(level: float) -> Fraction:
    """The decimal that was typed: 0.1 is one tenth."""
    return Fraction(str(level))


def p_value(test: str, losses: Array, tolerance: Fraction, delta: Fraction) -> float:
    """`losses` must be in a random order that was fixed before they were seen."""
    if not ((losses >= 0) & (losses <= 1)).all():
        raise ValueError("losses must lie in [0, 1]")
    return TESTS[test](losses, float(tolerance), float(delta)) if len(losses) else 1.0


def per_class_p_value(
    test: str, losses: Iterable[Array], tolerance: Fraction, delta: Fraction
) -> float:
    """Tests "some class exceeds the tolerance". All must pass, so it needs no correction."""
    return max(p_value(test, each, tolerance, delta) for each in losses)


def passes(p: float, delta: Fraction) -> bool:
    return p <= float(delta)


def fixed_sequence(p_values: Iterable[float], delta: Fraction) -> int:
    """How many candidates pass before the first failure. Nothing after it is read."""
    passed = 0
    for p in p_values:
        if not passes(p, delta):
            break
        passed += 1
    return passed


def fewest_rows(test: str, tolerance: Fraction, delta: Fraction) -> int:
    """The smallest sample that can pass, which it does only if every loss is zero."""

    def enough(n: int) -> bool:
        return passes(p_value(test, np.zeros(n), tolerance, delta), delta)

    if test == "binomial":  # (1 - tolerance) ** n <= delta
        return math.ceil(math.log(delta) / math.log1p(-tolerance))
    most = 1
    while not enough(most):
        most *= 2
    return bisect_left(range(most), True, lo=1, key=enough)


def binomial_interval(losses: int, n: int, confidence: float) -> tuple[float, float]:
    """The exact two-sided interval of Clopper and Pearson."""
    tail = (1 - confidence) / 2
    low = special.betaincinv(losses, n - losses + 1, tail) if losses else 0
    high = special.betaincinv(losses + 1, n - losses, 1 - tail) if losses < n else 1
    return float(low), float(high)


def expected_tolerance(loss: float, n: int, confidence: float) -> float:
    """The least that `n` rows with this mean loss would certify, if each loss were 0 or 1.

    It is only an estimate. Graded losses vary less, and certify a little less.
    """
    return float(special.betaincinv(loss * n + 1, n - loss * n, confidence)) if loss < 1 else 1.0


def mean_interval(losses: Array, confidence: float) -> tuple[float, float]:
    """The means that neither one-sided betting test rejects. `losses` must be in a random order."""
    tail = (1 - confidence) / 2

    def upper(values: Array) -> float:
        steps = 10_000
        rejected = bisect_left(
            range(steps), True, key=lambda i: _betting(values, i / steps, tail) <= tail
        )
        return rejected / steps

    with np.errstate(divide="ignore"):  # at a mean of 0, a loss of 1 takes all the wealth
        return 1 - upper(1 - losses), upper(losses)


def _binomial(losses: Array, tolerance: float, delta: float) -> float:
    if not ((losses == 0) | (losses == 1)).all():
        raise ValueError("the binomial test needs losses of 0 or 1")
    return float(special.bdtr(np.count_nonzero(losses), len(losses), tolerance))


def _hoeffding(losses: Array, tolerance: float, delta: float) -> float:
    n = len(losses)
    return math.exp(-2 * n * max(0, tolerance - math.fsum(losses) / n) ** 2)


def _betting(losses: Array, tolerance: float, delta: float) -> float:
    """Waudby-Smith and Ramdas (2024). Each bet is sized from the losses before it."""
    n = len(losses)
    seen = np.arange(2, n + 2)
    means = (1 / 2 + np.cumsum(losses)) / seen
    variances = (1 / 4 + np.cumsum((losses - means) ** 2)) / seen
    bets = np.minimum(1, np.sqrt(2 * math.log(1 / delta) / (n * np.r_[1 / 4, variances[:-1]])))
    log_wealth = np.cumsum(np.log1p(bets * (tolerance - losses)))
    return math.exp(-max(0, log_wealth.max()))


TESTS: dict[str, Callable[[Array, float, float], float]] = {
    "binomial": _binomial,
    "hoeffding": _hoeffding,
    "betting": _betting,
}
