"""Fixes what will be tested, from the tune rows alone: the paths, and their shares of δ."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from itertools import combinations_with_replacement

import numpy as np

from offramp.calibrate.lever import Lever
from offramp.calibrate.paths import Path, frontier, shortened
from offramp.calibrate.plan import ORIGINAL, Estimate
from offramp.calibrate.power import Power

PARTS = 10  # δ is divided in tenths
MOST_PATHS = 6
# Pruned and merged paths all fail where the tune rows flatter them, as training rows do. So the
# best of the others gets this many parts in any case.
RESERVED = 4


def estimates(levers: Sequence[Lever], power: Power) -> list[Estimate]:
    """Collects the plans that the levers propose. Each starts from what the last one left."""
    found = [Estimate(ORIGINAL, 0.0, 1.0)]
    for lever in levers:
        found = [x for x in lever.propose(found, power.tune, power) if x.loss < np.inf]
    return found


def paths(found: Sequence[Estimate], power: Power) -> list[Path]:
    """A path for each backbone, so that a chance failure of one does not block another.

    Along a path only the thresholds and the rerun grow bolder, so a plan that fails rarely hides
    one that would pass.
    """
    tune, backbones = power.tune, defaultdict(list)
    for each in found:
        backbones[each.plan.backbone].append(each)
    # The original is no rival where the user asked for another precision.
    to_beat = 1.0 if "fp32" in tune.settings.precisions else np.inf
    steps = [frontier(own, tune.least_gain, to_beat) for own in backbones.values()]
    if not tune.replays:
        steps = [shortened(own, tune.settings.tolerance, power.aim()) for own in steps]
    steps = _likeliest([own for own in steps if own], power)
    levels, _ = divided(steps, power)
    chosen = [Path(own, level) for own, level in zip(steps, levels, strict=True) if level]
    return sorted(chosen, key=lambda path: (-path.level, path.steps[-1].time))


def _likeliest(steps: list[list[Estimate]], power: Power) -> list[list[Estimate]]:
    """The two finest backbones, which the others fall back on, and the most promising of those."""
    ranked = sorted(steps[2:], key=lambda own: power.expected_time(own, 1.0))
    return steps[:2] + ranked[: MOST_PATHS - 2]


def divided(steps: Sequence[Sequence[Estimate]], power: Power) -> tuple[list[Fraction], float]:
    """The shares of δ that give these paths the least expected time, and that time."""
    if not steps:
        return [], 1.0
    levels = [power.tune.settings.delta * Fraction(n, PARTS) for n in range(PARTS + 1)]
    times = np.unique([each.time for own in steps for each in own])
    times = np.r_[times, max(1.0, 2 * times[-1] - 1)]  # the last is for the fallback
    slower = [[power.slower(own, level, times[:-1]) for level in levels] for own in steps]

    def expected(parts: tuple[int, ...]) -> float:
        on_all = np.prod([own[n] for own, n in zip(slower, parts, strict=True)], axis=0)
        return float(times[0] + np.diff(times) @ on_all)

    whole, reserved = [n for n, own in enumerate(steps) if not own[0].plan.narrowed], []
    if 0 < len(whole) < len(steps):
        by_themselves, _ = divided([steps[n] for n in whole], power)
        reserved = [whole[by_themselves.index(max(by_themselves))]] * RESERVED
    dealt = combinations_with_replacement(range(len(steps)), PARTS - len(reserved))
    divisions = sorted(tuple(map([*reserved, *x].count, range(len(steps)))) for x in dealt)
    best = min(divisions, key=lambda parts: (round(expected(parts), 6), -max(parts)))
    return [levels[n] for n in best], expected(best)
