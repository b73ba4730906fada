"""An encoder's exits: which heads are live, and their thresholds. They are chosen by time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from offramp.calibrate.encoder.recording import Costs, Recording
from offramp.calibrate.paths import frontier
from offramp.calibrate.plan import ORIGINAL, Estimate, Exits, Plan
from offramp.calibrate.power import Power
from offramp.runtime.loop import ALWAYS

if TYPE_CHECKING:
    from offramp.calibrate.encoder.trials import EncoderTrials

THRESHOLDS_TRIED = 150
LEAST_GAIN = 0.01  # a head spends error budget, so it must save this share of the time
FASTER, SURE = 0.8, 0.98  # a share of the original's time, and a chance to pass
# Shares of the tolerance. Where each plan needs engines of its own, only these are tried.
SHORTLISTED = (0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9)


def propose(found: list[Estimate], tune: "EncoderTrials", power: Power) -> list[Estimate]:
    swept = [x.plan for x in found if x.plan != ORIGINAL or _needs_fp32(found, tune, power)]
    with_exits = [each for base in swept for each in (*_sweep(base, tune), *_cuts(base, tune))]
    if tune.replays:
        return found + with_exits
    # The clock decides, since a launch and a wait cost the same however few rows stay.
    bases = {base.plan: base for base in found}
    return found + [
        each._replace(time=tune.time(each.plan, bases[each.plan.without_exits]))
        for each in _shortlist(frontier(found + with_exits, tune.least_gain), tune)
        if each.plan.exits
    ]


def _needs_fp32(found: list[Estimate], tune: "EncoderTrials", power: Power) -> bool:
    """Recording it takes longest, and is of no use if a faster backbone is all but sure to pass."""
    losses = [each.loss for each in found if each.time < FASTER]
    if power.for_curve or not losses:
        return True
    loss = min(losses) / tune.reach
    return bool(power.chances([loss], tune.settings.delta / 10)[0] < SURE)


def _cuts(base: Plan, tune: "EncoderTrials") -> Iterator[Estimate]:
    """Static cuts: every row leaves after one layer, so no confidence is needed."""
    recording = tune.recording(base)
    for depth in range(1, recording.inconsistent.shape[1]) if len(recording.inconsistent) else ():
        if tune.loss(plan := base.with_exits({depth: ALWAYS})) <= tune.settings.tolerance:
            yield tune.estimate(plan)


def _same(threshold: float, layers: int, depths: list[int]) -> Exits:
    return dict.fromkeys(depths, threshold)


def _graded(first: float, layers: int, depths: list[int]) -> Exits:
    """Stricter thresholds for deeper exits, which save fewer layers."""
    return {depth: 1 - (1 - first) * (layers - depth) / (layers - 1) for depth in depths}


RULES = (_same, _graded)


def _sweep(base: Plan, tune: "EncoderTrials") -> Iterator[Estimate]:
    recording, costs = tune.recording(base), tune.costs[base]
    for rule in RULES:
        worst, layers = tune.loss(base), recording.inconsistent.shape[1]
        for threshold in thresholds_of(recording):
            if exits := paying_exits(recording, costs, partial(rule, threshold, layers)):
                found = tune.estimate(base.with_exits(exits))
                # A lower threshold is not safer, whatever a finite sample says.
                yield found._replace(loss=(worst := max(worst, found.loss)))


def _shortlist(steps: list[Estimate], tune: "EncoderTrials") -> list[Estimate]:
    """From the last that is clearly safe to the last that might pass."""
    limits = tune.settings.tolerance * np.array(SHORTLISTED)
    picks = np.searchsorted([each.loss for each in steps], limits, side="right") - 1
    return [steps[index] for index in np.unique(picks.clip(0))]


def paying_exits(
    recording: Recording, costs: Costs, thresholds: Callable[[list[int]], Exits]
) -> Exits:
    """Of the heads that do not guess, drop the least useful while one costs about what it saves."""
    every = thresholds(list(range(1, recording.inconsistent.shape[1])))
    live = [depth for depth, each in every.items() if not _guesses(recording, depth, each)]
    while live:
        fewer = [[depth for depth in live if depth != dropped] for dropped in live]
        times = [costs.mean_ms(recording, thresholds(depths)) for depths in fewer]
        if min(times) > costs.mean_ms(recording, thresholds(live)) * (1 + LEAST_GAIN):
            break
        live = fewer[int(np.argmin(times))]
    return thresholds(live)


def _guesses(recording: Recording, depth: int, threshold: float) -> bool:
    """Whether it spoils most rows that it lets go. A tolerance has room for a few random answers,
    but they are a poor buy: 1% of the time for 1% of the answers."""
    exits = {depth: threshold}
    spoiled = recording.losses(exits).mean() - recording.losses({}).mean()
    return bool(spoiled > (recording.depths(exits) == depth).mean() / 2)


def thresholds_of(recording: Recording) -> list[float]:
    """Descending, and between the observed scores, clear of ties."""
    scores = np.unique(recording.confidence[np.isfinite(recording.confidence)]).astype(np.float64)
    between = (np.r_[0.0, scores][:-1] + scores) / 2
    picks = np.linspace(len(between) - 1, 0, min(len(between), THRESHOLDS_TRIED)).astype(int)
    return list(between[picks].tolist())
