"""An encoder's exits: which heads are live, and their thresholds. They are chosen by time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from offramp.calibrate.encoder.levers.rerun import headroom
from offramp.calibrate.encoder.recording import Costs, Recording
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.lever import Lever
from offramp.calibrate.paths import frontier
from offramp.calibrate.plan import ORIGINAL, Estimate, Exits, Guard, Plan
from offramp.calibrate.power import Power
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.certificate import FIRST_PLACE
from offramp.runtime.encoder.exit_loop import ALWAYS
from offramp.runtime.tasks import TASKS

THRESHOLDS_TRIED, TRIED_UNDER_A_RULE = 150, 24
CHANCES = (0.003, 0.008, 0.015, 0.025, 0.04, 0.06, 0.085, 0.12, 0.17, 0.25, 0.4)  # of a guard
HOPELESS = 3  # times the tolerance: under a rule, no bolder exits are tried after so much loss
LEADERS = (2, 4, 8)  # candidates that stay, where the promise is about more than the first place
LEAST_GAIN = 0.01  # a head spends error budget, so it must save this share of the time
FASTER, SURE = 0.8, 0.98  # a share of the original's time, and a chance to pass
# Shares of the tolerance. Where each plan needs engines of its own, only these are tried.
SHORTLISTED = (0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9)


def propose(found: list[Estimate], tune: EncoderTrials, power: Power) -> list[Estimate]:
    if not tune.has_heads:
        return found
    swept = bases_of(found, tune, power)
    with_exits = [x for base in swept for each in ruled(base, tune) for x in _sweep(each, tune)]
    with_exits += [each for base in swept for each in _cuts(base, tune)]
    return found + worth_testing(with_exits, found, tune)


def bases_of(found: list[Estimate], tune: EncoderTrials, power: Power) -> list[Plan]:
    """Lists the plans with no exits that are worth recording."""
    bases = [each for each in found if each.plan == each.plan.without_exits]
    return [x.plan for x in bases if x.plan != ORIGINAL or _needs_fp32(bases, tune, power)]


def worth_testing(
    new: list[Estimate], found: list[Estimate], tune: EncoderTrials
) -> list[Estimate]:
    """Keeps all new plans where a recording stands in for them. On a GPU it keeps and times a few.

    There the clock decides, since a launch and a wait cost the same however few rows stay.
    """
    if tune.replays:
        return new
    bases = {each.plan: each for each in found if each.plan == each.plan.without_exits}
    return [
        each._replace(time=tune.time(each.plan, bases[each.plan.without_exits]))
        for each in _shortlist(frontier([*bases.values(), *new], tune.least_gain), tune)
        if each.plan not in bases
    ]


def _needs_fp32(found: list[Estimate], tune: EncoderTrials, power: Power) -> bool:
    """Recording it takes longest, and is of no use if a faster backbone is all but sure to pass."""
    losses = [each.loss for each in found if each.time < FASTER]
    if power.for_curve or not losses:
        return True
    loss = min(losses) / headroom(tune.settings)
    return bool(power.chances([loss], tune.settings.delta / 10)[0] < SURE)


def ruled(base: Plan, tune: EncoderTrials) -> Iterator[Plan]:
    """The backbone under each exit rule that is worth a sweep.

    A label that rests on its near misses is always guarded. Without that, a head could let go of
    the very rows that have the label, which are too few among the near misses to fail the test.
    """
    needed = tuple(each.labels for each in tune.conditions.near_misses)
    optional = tuple(each.labels for each in tune.conditions.optional)
    if not needed:
        yield base
    for pools in filter(None, dict.fromkeys([needed, needed + optional])):
        yield from (replace(base, guard=Guard(pools, chance)) for chance in CHANCES)
    if any(each.test == FIRST_PLACE for each in tune.conditions.criteria):
        listed = tune.settings.top_k or max(LEADERS)
        yield from (replace(base, leaders=n) for n in sorted({min(x, listed) for x in LEADERS}))


def _cuts(base: Plan, tune: EncoderTrials) -> Iterator[Estimate]:
    """Static cuts: every row leaves after one layer, so no confidence is needed."""
    recording = tune.recording(base)
    for depth in range(1, recording.inconsistent.shape[1]) if len(recording.inconsistent) else ():
        if tune.loss(plan := base.with_exits({depth: ALWAYS})) <= tune.settings.tolerance:
            yield tune.estimate(plan)


def _same(threshold: float, layers: int, depths: list[int]) -> Exits:
    return dict.fromkeys(depths, threshold)


def graded(first: float, layers: int, depths: list[int]) -> Exits:
    """Gives stricter thresholds to deeper exits, which save fewer layers."""
    return {depth: 1 - (1 - first) * (layers - depth) / (layers - 1) for depth in depths}


RULES = (_same, graded)


def _sweep(base: Plan, tune: EncoderTrials) -> Iterator[Estimate]:
    recording, costs = tune.recording(base), tune.costs[base.without_exits]
    least, layers = tune.loss(base.without_exits), recording.inconsistent.shape[1]
    has_rule = base != base.without_exits
    for rule in RULES:
        worst = least
        for threshold in thresholds_of(recording.confidence, has_rule):
            if exits := paying_exits(recording, costs, partial(rule, threshold, layers)):
                found = tune.estimate(base.with_exits(exits))
                # A lower threshold is not safer, whatever a finite sample says.
                yield found._replace(loss=(worst := max(worst, found.loss)))
            if has_rule and worst > least + HOPELESS * tune.settings.tolerance:
                break


def _shortlist(steps: list[Estimate], tune: EncoderTrials) -> list[Estimate]:
    """Picks plans from the last that is clearly safe to the last that might pass."""
    limits = tune.settings.tolerance * np.array(SHORTLISTED)
    picks = np.searchsorted([each.loss for each in steps], limits, side="right") - 1
    return [steps[index] for index in np.unique(picks.clip(0))]


def paying_exits(
    recording: Recording,
    costs: Costs,
    thresholds: Callable[[list[int]], Exits],
    reaching: Array | None = None,
) -> Exits:
    """Keeps the heads that do not guess, less those that cost about what they save.

    `reaching` marks the rows that enter the chain, if not all do.
    """
    every = thresholds(list(range(1, recording.inconsistent.shape[1])))
    live = [depth for depth, each in every.items() if not _guesses(recording, depth, each)]
    while live:
        fewer = [[depth for depth in live if depth != dropped] for dropped in live]
        times = [costs.mean_ms(recording, thresholds(depths), reaching) for depths in fewer]
        if min(times) > costs.mean_ms(recording, thresholds(live), reaching) * (1 + LEAST_GAIN):
            break
        live = fewer[int(np.argmin(times))]
    return thresholds(live)


def _guesses(recording: Recording, depth: int, threshold: float) -> bool:
    """Whether it spoils most rows that it lets go. A tolerance has room for a few random answers,
    but they are a poor buy: 1% of the time for 1% of the answers."""
    exits = {depth: threshold}
    spoiled = recording.losses(exits).mean() - recording.losses({}).mean()
    return bool(spoiled > (recording.depths(exits) == depth).mean() / 2)


def thresholds_of(confidence: Array, has_rule: bool = False) -> list[float]:
    """Lists thresholds in descending order. They lie between the scores, clear of ties."""
    scores = np.unique(confidence[np.isfinite(confidence)]).astype(np.float64)
    tried = TRIED_UNDER_A_RULE if has_rule else THRESHOLDS_TRIED
    between = (np.r_[0.0, scores][:-1] + scores) / 2
    picks = np.linspace(len(between) - 1, 0, min(len(between), tried)).astype(int)
    return list(between[picks].tolist())


LEVER = Lever("exits", propose, fits=lambda task: TASKS[task].exits)
