"""What the report adds: the speed that other tolerances might buy, and answers to look at."""

from typing import NamedTuple

from offramp.calibrate import search
from offramp.calibrate.guarantee.pvalues import expected_tolerance
from offramp.calibrate.kinds import levers_for
from offramp.calibrate.paths import frontier
from offramp.calibrate.power import Power
from offramp.calibrate.trials import Trials
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.inputs.parsing import Text

MOST_SHOWN = 50
WIDER = 3  # the curve runs to this many times the certified tolerance, or to:
LEAST_SHOWN = 0.12


class Point(NamedTuple):
    tolerance: float
    gain: float  # over the original in fp32


class Shown(NamedTuple):
    text: Text
    original: str
    served: list[tuple[str, int]]  # pieces, with their exit layers
    loss: float


class Outlook(NamedTuple):
    rows: int
    differing: int
    curve: list[Point]
    shown: list[Shown]


def widest_tolerance(tolerance: float) -> float:
    return min(max(WIDER * tolerance, LEAST_SHOWN), (1 + tolerance) / 2)


def estimated(certificate: Certificate, trials: Trials) -> list[Point]:
    """Estimates the curve for a calibration with as many rows as the bundle's."""
    draws, points = certificate.sample_size, [Point(0.0, 1.0)]
    power = Power(trials, trials.settings.test(certificate.grouped), draws, for_curve=True)
    for each in frontier(
        search.estimates(levers_for(trials.settings), power), trials.least_gain, 1.0
    ):
        needed = expected_tolerance(each.loss, draws, trials.settings.confidence)
        if needed <= widest_tolerance(certificate.tolerance):
            points.append(Point(needed, 1 / each.time))
    return points
