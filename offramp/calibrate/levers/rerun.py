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
from offramp.runtime.tasks import Task

if TYPE_CHECKING:
    from offramp.calibrate.encoder.trials import EncoderTrials

SHARES = (0.02, 0.04, 0.07, 0.1, 0.14, 0.2, 0.28)  # of inputs that are rerun, were no exit taken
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
    """For each backbone, its plans once more, with the one rerun that is expected to be fastest."""
    if reach(tune.bench.task, tune.settings) == 1:
        return found
    backbones, kept, to_beat = defaultdict(list), list(found), 1.0
    for each in found:
        backbones[each.plan.without_exits].append(each)
    for base, own in backbones.items():
        limit = tune.loss(base) + 1.5 * tune.settings.tolerance if _finer(base, tune) else 0
        steps = [each for each in frontier(own, tune.least_gain) if each.loss <= limit]
        plain = power.expected_time(frontier(own, tune.least_gain), to_beat)
        variants = [_with(each, steps, tune) for each in _reruns(base, tune)] if steps else []
        times = [power.expected_time(frontier(x, tune.least_gain), to_beat) for x in variants]
        if power.for_curve:
            kept += [each for variant in variants for each in variant]
        elif times and min(times) * LEAST_GAIN < plain:
            kept += variants[int(np.argmin(times))]
        if base == Plan(base.precision):  # what is served if a pruned path fails
            to_beat = min([plain, *times])
    return kept


def _finer(base: Plan, tune: "EncoderTrials") -> Sequence[str]:
    """The precisions in which the unpruned model is finer than `base`."""
    offered, narrowed = (
        tune.settings.precisions,
        base != replace(Plan(base.precision), options=base.options),
    )
    return offered[: offered.index(base.precision) + narrowed]


def _reruns(base: Plan, tune: "EncoderTrials") -> Iterator[tuple[str, float]]:
    if not tune.loss(base):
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
    """Bolder exits are not safer, whatever a finite sample says."""
    found = [tune.estimate(replace(each.plan, rerun=rerun)) for each in steps]
    losses = np.maximum.accumulate([each.loss for each in found]).tolist()
    return [each._replace(loss=loss) for each, loss in zip(found, losses, strict=True)]
