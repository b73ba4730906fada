"""The rerun: an input that ends near another answer is run again, on the unpruned model.

That costs time and saves error, which the exits can then spend.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from offramp.calibrate.paths import frontier
from offramp.calibrate.plan import Estimate, Plan
from offramp.calibrate.power import Power
from offramp.calibrate.settings import Settings
from offramp.runtime.backends import BACKENDS
from offramp.runtime.loop import ALWAYS
from offramp.runtime.tasks import Task

if TYPE_CHECKING:
    from offramp.calibrate.encoder.trials import EncoderTrials

SHARES = (0.02, 0.04, 0.07, 0.1, 0.14, 0.2, 0.3)  # of inputs that are rerun, were no exit taken
NARROWER = 0.7
REACH = 3.0  # a rerun that still pays divides a loss by about this much at most
LEAST_GAIN = 1.02  # since it needs a second model in memory, and makes the slowest inputs slower


def reach(task: Task, settings: Settings) -> float:
    """How many times the tolerance a backbone's own loss may be, for it to be worth trying.

    A score has no other answer to be near. On a GPU, one doubtful row would cost its whole batch a
    second chain of launches.
    """
    offered = "rerun" not in settings.without and BACKENDS[settings.backend].on_host
    return REACH if offered and task.objective != "regression" else 1.0


def propose(found: list[Estimate], tune: "EncoderTrials", power: Power) -> list[Estimate]:
    """Each backbone's plans once more, for each of a few gaps.

    They join its path, which thus begins with a wide gap. So the test finds a gap that will do even
    where the tune rows are easier than the others.
    """
    if tune.reach == 1:
        return found
    backbones, kept = defaultdict(list), list(found)
    for each in found:
        if ALWAYS not in each.plan.thresholds.values():  # or no row would get so far
            backbones[each.plan.without_exits].append(each)
    for base, own in backbones.items():
        for rerun in _reruns(base, tune):
            limit = tune.loss(base) + 1.5 * tune.settings.tolerance
            steps = [each for each in frontier(own, LEAST_GAIN) if each.loss <= limit]
            kept += _with(rerun, steps, tune)
    return kept


def _finer(base: Plan, tune: "EncoderTrials") -> Sequence[str]:
    """The precisions in which the unpruned model is finer than `base`."""
    offered = tune.settings.precisions
    return offered[: offered.index(base.precision) + base.narrowed]


def _reruns(base: Plan, tune: "EncoderTrials") -> Iterator[tuple[str, float]]:
    if not _finer(base, tune):
        return
    gaps = np.sort(tune.reruns(base).gaps(base))
    gaps = gaps[np.isfinite(gaps)]
    counts = {round(share * len(tune.items)) for share in SHARES}
    for count in sorted(counts & set(range(1, len(gaps)))):
        if gaps[count - 1] < gaps[count]:  # clear of ties
            gap = float(gaps[count - 1] + gaps[count]) / 2
            yield from ((precision, gap) for precision in _finer(base, tune))


def _with(
    rerun: tuple[str, float], steps: Sequence[Estimate], tune: "EncoderTrials"
) -> list[Estimate]:
    """A gap is judged as if it were a little narrower, since few errors lie near any one gap."""
    (precision, gap), found, worst = rerun, [], 0.0
    for step in steps:
        own = tune.estimate(replace(step.plan, rerun=rerun))
        narrower = tune.loss(replace(step.plan, rerun=(precision, NARROWER * gap)))
        worst = max(worst, (own.loss + narrower) / 2)  # bolder exits are not safer
        found.append(Estimate(own.plan, worst, own.time * LEAST_GAIN))
    return found
