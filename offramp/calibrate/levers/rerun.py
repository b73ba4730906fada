"""The rerun: an input that ends near another answer is run again, on the unpruned model.

That costs time and saves error, which the exits can then spend.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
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
    backbones = defaultdict(list)
    for each in found:
        backbones[each.plan.without_exits].append(each)
    return [each for base, own in backbones.items() for each in _of_backbone(base, own, tune)]


def _of_backbone(base: Plan, own: list[Estimate], tune: "EncoderTrials") -> list[Estimate]:
    if not _finer(base, tune):  # so fp32 is not recorded for a rerun that it cannot have
        return own
    limit = tune.loss(base) + 1.5 * tune.settings.tolerance
    with_end = (x for x in own if ALWAYS not in x.plan.thresholds.values() and x.loss <= limit)
    steps, found = frontier(with_end, LEAST_GAIN), list(own)
    left: dict[tuple[str, float] | None, float] = {None: tune.loss(base)}  # of its own errors
    for precision, gap in _reruns(base, tune):
        found += _with((precision, gap), steps, tune)
        # Few errors lie near any one gap, so a narrower one counts too.
        near = (replace(base, rerun=(precision, gap * share)) for share in (1, NARROWER))
        left[precision, gap] = fmean(map(tune.loss, near))
    if not base.narrowed:
        return found
    # A pruned model's own errors grow faster than its exits' on rows that are harder than the tune
    # rows, and a wider gap costs little. So those errors count twice in choosing the gaps.
    weighed = [x._replace(loss=x.loss + left[x.plan.rerun]) for x in found]
    chosen = frontier(weighed, tune.least_gain)
    losses = np.maximum.accumulate([x.loss - left[x.plan.rerun] for x in chosen]).clip(0)
    return [x._replace(loss=loss) for x, loss in zip(chosen, losses.tolist(), strict=True)]


def _finer(base: Plan, tune: "EncoderTrials") -> Sequence[str]:
    """The precisions in which the unpruned model is finer than `base`."""
    offered = tune.settings.precisions
    return offered[: offered.index(base.precision) + base.narrowed]


def _reruns(base: Plan, tune: "EncoderTrials") -> Iterator[tuple[str, float]]:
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
    """Bolder exits are not safer, whatever a finite sample says."""
    found, worst = [], 0.0
    for step in steps:
        own = tune.estimate(replace(step.plan, rerun=rerun))
        found.append(Estimate(own.plan, worst := max(worst, own.loss), own.time * LEAST_GAIN))
    return found
