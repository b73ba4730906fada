"""A path: plans in the order in which they are tested, from the safest to the fastest."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from offramp.calibrate.plan import Estimate

SAFE = 0.25  # of the tolerance: a plan with less loss hardly ever fails


class Path(NamedTuple):
    steps: Sequence[Estimate]
    level: Fraction  # its share of δ


def frontier(
    found: Iterable[Estimate], least_gain: float, to_beat: float = math.inf
) -> list[Estimate]:
    """Keeps, by loss, each plan that is `least_gain` times faster than all safer ones."""
    kept = []
    # Among equal losses the slower goes first: it is the safer where the sample cannot tell.
    for each in sorted(found, key=lambda each: (each.loss, -each.time)):
        if each.time * least_gain < to_beat:
            kept.append(each)
            to_beat = each.time
    return kept


def shortened(steps: Sequence[Estimate], tolerance: float, aim: float) -> list[Estimate]:
    """Shortens a slow test: it drops hopeless plans, and all safe ones but the fastest.

    That one with no exits stays too, since it is served if the exits then measure no faster.
    """
    safe = [each for each in steps if each.loss < min(SAFE * tolerance, aim / 2)]
    needed = {plan for each in safe[-1:] for plan in (each.plan, each.plan.without_exits)}
    return [x for x in steps if x.loss <= tolerance and (x not in safe or x.plan in needed)]
