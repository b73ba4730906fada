"""The student answers the inputs that it is sure of, and the exits are chosen for the others."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, Self

from offramp.calibrate.encoder.levers import exits
from offramp.calibrate.encoder.trials import EncoderTrials, TierSetting
from offramp.calibrate.lever import Lever
from offramp.calibrate.plan import Estimate, Guard, Plan
from offramp.calibrate.power import Power
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Policy
from offramp.runtime.encoder.exit_loop import leaves
from offramp.runtime.tasks import TASKS

# The doubt that the first exit accepts, as a multiple of the student's. With 0, there are no exits.
RATIOS = (0, 0.2, 0.5, 1.2, 3)
SPENT = (0.4, 0.55, 0.7, 0.85)  # shares of the tolerance, at which the ratios are compared
HOPELESS = 2  # times the tolerance: no bolder threshold is tried after so much loss


@dataclass(frozen=True)
class Studying(TierSetting):
    threshold: float
    guard: Guard | None = None

    step, order, leaves_early = "student", 85, True

    def __str__(self) -> str:
        return f"the student above {self.threshold:.6g}"

    def in_policy(self, policy: Policy, bench: Any) -> dict[str, Any]:
        return {"student": bench.student_exit(self.threshold, self.guard)}

    @classmethod
    def of(cls, policy: Policy, reference: Policy) -> Self | None:
        return cls(policy.student.threshold) if policy.student else None

    def taken(self, trials: EncoderTrials) -> tuple[Array, int]:
        return leaves(trials.student.confidence(self.guard), self.threshold), 0

    def mend(self, table: Array, trials: EncoderTrials, plan: Plan) -> None:
        answered, _ = self.taken(trials)
        table[answered] = trials.student.table[answered]

    def added_ms(self, trials: EncoderTrials, plan: Plan, reaching: Array) -> float:
        return float(trials.student_ms * reaching.sum() / len(trials.owners))


def propose(found: list[Estimate], tune: EncoderTrials, power: Power) -> list[Estimate]:
    """Loosens the student and the exits together, at the ratio that does best over all.

    One ratio makes each plan bolder than the last in every way, so no chance failure ends a path
    early. Choosing it anew for each threshold would only follow the noise of the tune rows.
    """
    if tune.bench.student is None:
        return found
    ratios = RATIOS if tune.has_heads and "exits" not in tune.settings.without else RATIOS[:1]
    new: list[Estimate] = []
    for base in exits.bases_of(found, tune, power):
        slowest = tune.estimate(base).time
        for plan in exits.ruled(base, tune):
            sweeps = (list(_sweep(plan, ratio, tune)) for ratio in ratios)
            new += min(sweeps, key=partial(_typical_time, tune.settings.tolerance, slowest))
    return found + exits.worth_testing(new, found, tune)


def _sweep(base: Plan, ratio: float, tune: EncoderTrials) -> Iterator[Estimate]:
    recording, costs = tune.recording(base), tune.costs[base.without_exits]
    worst = least = tune.loss(base.without_exits)
    layers = recording.inconsistent.shape[1]
    for threshold in exits.thresholds_of(tune.student.confidence(base.guard), bool(base.guard)):
        student, live = Studying(threshold, base.guard), {}
        if ratio:
            reaching = ~student.taken(tune)[0][tune.owners]
            rule = partial(exits.graded, max(1 - ratio * (1 - threshold), 0), layers)
            live = dict(exits.paying_exits(recording, costs, rule, reaching))
        found = tune.estimate(base.with_exits(live).using(student))
        yield found._replace(loss=(worst := max(worst, found.loss)))
        if worst > least + HOPELESS * tune.settings.tolerance:
            return


def _typical_time(tolerance: float, slowest: float, steps: list[Estimate]) -> float:
    within = ([x.time for x in steps if x.loss <= share * tolerance] for share in SPENT)
    return fmean(min(times, default=slowest) for times in within)


LEVER = Lever("student", propose, Studying, fits=lambda task: TASKS[task].has_student)
