"""Drafts: guessed tokens, which one pass checks. They cost no budget, so the clock chooses."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

import numpy as np

from offramp.calibrate.generation.timing import TIMED_TOKENS, Stopwatch
from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.lever import Lever
from offramp.calibrate.plan import ORIGINAL, Estimate, Plan, Setting
from offramp.calibrate.power import Power
from offramp.runtime.backends.engine import Array
from offramp.runtime.generation.copying import LONGEST_MATCH, Copier
from offramp.runtime.generation.schema import MOST_DRAFTED, DecodingPolicy, Drafts

# A token is drafted if it is this likely to be kept. Which is best depends on what a check costs.
CHANCES = (0.2, 0.4, 0.65)
DOUBT = 3  # wrong drafts that each length of match is taken to have made, for the rare ones


@dataclass(frozen=True)
class Copying(Setting):
    copied: tuple[int, ...]  # as in `Drafts`

    step, order = "drafts", 60

    def __str__(self) -> str:
        return f"copying {list(self.copied)} tokens"

    def in_policy(self, policy: DecodingPolicy, bench: Any) -> dict[str, Any]:
        return {"drafts": Drafts(copied=self.copied)}

    @classmethod
    def of(cls, policy: DecodingPolicy, reference: DecodingPolicy) -> Self | None:
        return cls(policy.drafts.copied) if policy.drafts and policy.drafts.copied else None


def propose(found: list[Estimate], tune: GeneratorTrials, power: Power) -> list[Estimate]:
    """Each decoder chooses its own drafts, since an extra token costs more in some than in others.

    They then replace every greedy plan with that decoder.
    """
    if not tune.bench.backend.on_host:
        return found
    texts = zip(tune.items, tune.originals(), strict=True)
    runs = [copy_runs(row.ids, decoded.tokens) for row, decoded in texts]
    choices, drafted = list(map(Copying, copy_lengths(runs, tune.least_gain))), {}
    chosen: list[Copying] = []
    for first, *others in _by_decoder(found, tune):
        if chosen and first.plan.precision == "fp32":  # a fallback, and slow to time
            choices = chosen[-1:]
        best = _fastest(first, [first.plan.using(each) for each in choices], tune)
        if copying := best.plan.get(Copying):
            chosen.append(copying)
            for each in (first, *others):
                time = each.time - (first.time - best.time)
                drafted[each] = Estimate(each.plan.using(copying), each.loss, time)
    original = [each for each in drafted if each.plan == ORIGINAL]
    return [drafted.get(each, each) for each in found] + original


def copy_runs(source: Sequence[int], written: Sequence[int]) -> Array:
    """Gives, for each token, the length of the match before it and the run that a copy gets."""
    copier, found = Copier(source), np.zeros((len(written), 2), int)
    for at in range(1, len(written)):
        copier.extend(written[at - 1 : at])
        length, start = copier.match()
        pairs = zip(
            copier.following(start, MOST_DRAFTED * bool(length)), written[at:], strict=False
        )
        found[at] = length, len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return found


def copy_lengths(runs: Sequence[Array], least_gain: float) -> list[tuple[int, ...]]:
    """Lists values for `Drafts.copied` that write at least `least_gain` tokens a pass."""
    matches, right = np.concatenate(runs).T
    by_match = (right[matches == length, None] for length in range(1, LONGEST_MATCH + 1))
    kept = np.array([(x > range(MOST_DRAFTED)).sum(0) / (len(x) + DOUBT) for x in by_match])
    choices = dict.fromkeys(tuple((kept >= chance).sum(1).tolist()) for chance in CHANCES)
    return [x for x in choices if len(matches) >= least_gain * sum(passes(r, x) for r in runs)]


def passes(runs: Array, lengths: Sequence[int]) -> int:
    """Counts the passes that a text takes when drafts are copied, from its `copy_runs`."""
    steps = 1 + np.minimum(np.r_[0, lengths][runs[:, 0]], runs[:, 1])
    at = count = 0
    while at < len(steps):
        at, count = at + steps[at], count + 1
    return count


def _by_decoder(found: list[Estimate], tune: GeneratorTrials) -> list[list[Estimate]]:
    """The plans that could draft, the fastest first. In a list they differ in the encoder alone."""
    groups = defaultdict(list)
    for each in sorted(found, key=lambda each: each.time):
        plan = each.plan
        if not plan.exits and tune.bench.is_greedy(plan) and each.loss <= tune.settings.tolerance:
            groups[plan.precision, plan.value("screen", False), plan.value("layers", 0)].append(
                each
            )
    return list(groups.values())


def _fastest(rival: Estimate, plans: list[Plan], tune: GeneratorTrials) -> Estimate:
    """Times more rows than other levers do, since drafts do better on some texts than on others."""
    if not plans:
        return rival
    stopwatch = Stopwatch(tune.bench, tune.items, tune.originals(), 2 * TIMED_TOKENS)
    ms = stopwatch.times([rival.plan, *plans], "Timing drafts")
    plan = min(plans, key=ms.__getitem__)
    if ms[plan] * tune.least_gain > ms[rival.plan]:
        return rival
    return Estimate(plan, rival.loss, rival.time * ms[plan] / ms[rival.plan])


LEVER = Lever("drafts", propose, Copying)
