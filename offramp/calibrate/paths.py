"""A path: plans in the order in which they are tested, from the safest to the fastest."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from offramp.calibrate.plan import Estimate
from offramp.calibrate.power import Power

SAFE = 0.25  # of the tolerance: a plan with less loss hardly ever fails
ROOMY = 0.6  # of the tolerance: a plan with less loss has room for another lever


class Path(NamedTuple):
    steps: Sequence[Estimate]
    level: Fraction  # its share of δ


def frontier(
    found: Iterable[Estimate], least_gain: float, to_beat: float = math.inf
) -> list[Estimate]:
    """By loss, each `least_gain` times faster than all before it and than the time `to_beat`."""
    kept = []
    # Among equal losses the slower goes first: it is the safer where the sample cannot tell.
    for each in sorted(found, key=lambda each: (each.loss, -each.time)):
        if each.time * least_gain < to_beat:
            kept.append(each)
            to_beat = each.time
    return kept


def with_room(found: Sequence[Estimate], power: Power) -> Estimate | None:
    """The plan to add a lossy lever to: the fastest that has room for it, or else the safest."""
    tolerance = power.tune.settings.tolerance
    if roomy := [each for each in found if each.loss <= min(ROOMY * tolerance, power.aim())]:
        return min(roomy, key=lambda each: each.time)
    return min((x for x in found if x.loss < tolerance), key=lambda x: x.loss, default=None)


def shortened(steps: Sequence[Estimate], tolerance: float, aim: float) -> list[Estimate]:
    """For tests that take time: no hopeless plan, and of the clearly safe ones only the fastest.

    That one with no exits stays too, since it is served if the exits then measure no faster.
    """
    safe = [each for each in steps if each.loss < min(SAFE * tolerance, aim / 2)]
    needed = {plan for each in safe[-1:] for plan in (each.plan, each.plan.without_exits)}
    return [x for x in steps if x.loss <= tolerance and (x not in safe or x.plan in needed)]
