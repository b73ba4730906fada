"""The rerun: an input that ends near another answer is run again, on the unpruned model.

That costs time and saves error, which the exits can then spend.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import numpy as np

from offramp.calibrate.encoder.trials import EncoderTrials, TierSetting
from offramp.calibrate.lever import Lever
from offramp.calibrate.paths import frontier
from offramp.calibrate.plan import Estimate, Plan
from offramp.calibrate.power import Power
from offramp.calibrate.settings import Settings
from offramp.runtime.backends.engine import Array
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.schema import Policy, Rerun
from offramp.runtime.encoder.exit_loop import ALWAYS
from offramp.runtime.tasks import TASKS

SHARES = (0.02, 0.04, 0.07, 0.1, 0.14, 0.2, 0.3)  # of inputs that are rerun, were no exit taken
NARROWER = 0.7
HEADROOM = 3.0  # a rerun that still pays divides a loss by about this much at most
LEAST_GAIN = 1.02  # since it makes the slowest inputs slower
MEMORY_WEIGHT = 0.15  # twice the memory counts as 11% more time


@dataclass(frozen=True)
class Rerunning(TierSetting):
    precision: str
    gap: float  # an input that ends nearer than this to another answer is run again

    step, order = "rerun", 80

    def __str__(self) -> str:
        return f"rerun in {self.precision} below a gap of {self.gap:.3g}"

    def in_policy(self, policy: Policy, bench: Any) -> dict[str, Any]:
        (whole,) = bench.policy(Plan(self.precision)).graphs
        return {"rerun": Rerun(gap=self.gap, precision=self.precision, graph=whole)}

    @classmethod
    def of(cls, policy: Policy, reference: Policy) -> Self | None:
        return cls(policy.rerun.precision, policy.rerun.gap) if policy.rerun else None

    def mend(self, table: Array, trials: EncoderTrials, plan: Plan) -> None:
        trials.endings(plan).mend(table, plan, self.precision, self.gap)

    def added_ms(self, trials: EncoderTrials, plan: Plan, reaching: Array) -> float:
        whole = trials.costs[Plan(self.precision)].through_ms[-1]
        return float(trials.endings(plan).share(plan, self.gap, reaching) * whole)

    def charge(self, trials: EncoderTrials, plan: Plan) -> float:
        return LEAST_GAIN * memory_charge(trials, plan, self.precision)


def memory_charge(trials: EncoderTrials, plan: Plan, precision: str) -> float:
    """Gives the factor on a plan's time for keeping the unpruned model in memory beside it."""
    held = plan.without_exits, Plan(precision), Plan(plan.precision)
    own, finer, unpruned = map(trials.bench.weight_bytes, held)
    return float(((own + finer) / unpruned) ** MEMORY_WEIGHT)


def fits(task: str) -> bool:
    """A score or a vector has no other answer to be near."""
    return task in TASKS and TASKS[task].exits and TASKS[task].objective != "regression"


def headroom(settings: Settings) -> float:
    """Says how many times the tolerance a backbone's own loss may be, since a rerun may mend it.

    On a GPU there is none: one doubtful row would cost its whole batch a second chain of launches.
    """
    offered = "rerun" not in settings.without and BACKENDS[settings.backend].on_host
    return HEADROOM if offered and fits(settings.task) else 1.0


def propose(found: list[Estimate], tune: EncoderTrials, power: Power) -> list[Estimate]:
    """Proposes each backbone's plans once more, for each of a few gaps.

    They join its path, which thus begins with a wide gap. So the test finds a gap that will do even
    where the tune rows are easier than the others.
    """
    if headroom(tune.settings) == 1:
        return found
    backbones = defaultdict(list)
    for each in found:
        backbones[each.plan.without_exits, each.plan.early_steps].append(each)
    return [each for (base, _), own in backbones.items() for each in _of_backbone(base, own, tune)]


def _of_backbone(base: Plan, own: list[Estimate], tune: EncoderTrials) -> list[Estimate]:
    if not _finer(base, tune):  # so fp32 is not recorded for a rerun that it cannot have
        return own
    limit = tune.loss(base) + 1.5 * tune.settings.tolerance
    with_end = (x for x in own if ALWAYS not in x.plan.thresholds.values() and x.loss <= limit)
    steps, found = frontier(with_end, LEAST_GAIN), list(own)
    left: dict[Rerunning | None, float] = {None: tune.loss(base)}  # of its own errors
    for rerun in _reruns(base, tune):
        found += _with(rerun, steps, tune)
        # Few errors lie near any one gap, so a narrower one counts too.
        near = (base.using(replace(rerun, gap=rerun.gap * share)) for share in (1, NARROWER))
        left[rerun] = fmean(map(tune.loss, near))
    if not base.narrowed:
        return found
    # A pruned model's own errors grow faster than its exits' on rows that are harder than the tune
    # rows, and a wider gap costs little. So those errors count twice in choosing the gaps.
    weighed = [x._replace(loss=x.loss + left[x.plan.get(Rerunning)]) for x in found]
    chosen = frontier(weighed, tune.least_gain)
    losses = np.maximum.accumulate([x.loss - left[x.plan.get(Rerunning)] for x in chosen]).clip(0)
    return [x._replace(loss=loss) for x, loss in zip(chosen, losses.tolist(), strict=True)]


def _finer(base: Plan, tune: EncoderTrials) -> Sequence[str]:
    """The precisions in which the unpruned model is finer than `base`."""
    offered = tune.settings.precisions
    return offered[: offered.index(base.precision) + base.narrowed]


def _reruns(base: Plan, tune: EncoderTrials) -> Iterator[Rerunning]:
    gaps = np.sort(tune.endings(base).gaps(base))
    gaps = gaps[np.isfinite(gaps)]
    counts = {round(share * len(tune.items)) for share in SHARES}
    for count in sorted(counts & set(range(1, len(gaps)))):
        if gaps[count - 1] < gaps[count]:  # clear of ties
            gap = float(gaps[count - 1] + gaps[count]) / 2
            yield from (Rerunning(precision, gap) for precision in _finer(base, tune))


def _with(rerun: Rerunning, steps: Sequence[Estimate], tune: EncoderTrials) -> list[Estimate]:
    """Adds the rerun to each step. Bolder exits are not safer, whatever a sample says."""
    found, worst = [], 0.0
    for step in steps:
        own = tune.estimate(step.plan.using(rerun))
        found.append(Estimate(own.plan, worst := max(worst, own.loss), own.time))
    return found


LEVER = Lever("rerun", propose, Rerunning, fits)
