"""The gate: an input that is unlike the fit rows takes no shortcut.

It buys no time. Every plan that has a shortcut gets one, since unfamiliar text is where a shortcut
is least to be trusted, and it is tested with that plan.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from offramp.calibrate.encoder.levers.rerun import Rerunning, memory_charge
from offramp.calibrate.encoder.trials import EncoderTrials, TierSetting
from offramp.calibrate.lever import Lever
from offramp.calibrate.plan import Estimate, Plan
from offramp.calibrate.power import Power
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import GateRule, Kind, Policy
from offramp.runtime.tasks import TASKS

CAUGHT = 0.01  # of the tune rows
STEPS = 100  # to a unit of the stored numbers: an exact one would identify a row


@dataclass(frozen=True)
class Gating(TierSetting):
    mean: float
    limit: float
    finest: str | None  # the unpruned model's precision. None: the plan's own layers, with no exit.

    step, order = "gate", 90

    def __str__(self) -> str:
        return f"a gate above {self.limit:g}"

    def in_policy(self, policy: Policy, bench: Any) -> dict[str, Any]:
        graph = self.finest and bench.policy(Plan(self.finest)).graphs[0]
        table = bench.bundle.info.strangeness
        return {"gate": GateRule(table=table, mean=self.mean, limit=self.limit, graph=graph)}

    @classmethod
    def of(cls, policy: Policy, reference: Policy) -> Self | None:
        if (gate := policy.gate) is None:
            return None
        return cls(gate.mean, gate.limit, gate.graph and (policy.rerun or policy).precision)

    def taken(self, trials: EncoderTrials) -> tuple[Array, int]:
        return trials.strangeness(self.mean) > self.limit, trials.bench.bundle.info.num_layers

    def mend(self, table: Array, trials: EncoderTrials, plan: Plan) -> None:
        caught = np.flatnonzero(self.taken(trials)[0])
        if not self.finest:
            table[caught] = trials.recording(plan.without_exits).table({})[caught]
        elif len(caught):
            table[caught] = trials.unpruned_losses(self.finest, caught.tolist())

    def added_ms(self, trials: EncoderTrials, plan: Plan, reaching: Array) -> float:
        costs = trials.costs[Plan(self.finest) if self.finest else plan.without_exits]
        heads = 0 if self.finest else len(plan.exits)  # they run, and nothing leaves by them
        share = self.taken(trials)[0][trials.owners].mean()
        return float(share * (costs.through_ms[-1] + heads * costs.exit_ms))

    def charge(self, trials: EncoderTrials, plan: Plan) -> float:
        alone = self.finest and not plan.get(Rerunning)  # which has paid for the same graph
        return memory_charge(trials, plan, plan.precision) if alone else 1.0


def propose(found: list[Estimate], tune: EncoderTrials, power: Power) -> list[Estimate]:
    # An embedding is tested under all of its prompts at once, and would be gated under only one.
    prompts = tune.bench.bundle.info.vectors and len(tune.items[0].rows) > 1
    if tune.bench.strangeness is None or prompts:
        return found
    mean = round(tune.bench.mean_strangeness(tune.items) * STEPS) / STEPS
    scores = np.quantile(tune.strangeness(mean), 1 - CAUGHT, method="higher")
    limit = (math.floor(min(float(scores), 1e9) * STEPS) + 1) / STEPS

    def gated(each: Estimate) -> Estimate:
        """It keeps its loss, which the gate hardly changes and which orders the path."""
        plan, rerun = each.plan, each.plan.get(Rerunning)
        if not (rerun or plan.narrowed or plan.leaves_early):
            return each
        finest = rerun.precision if rerun else plan.precision if plan.narrowed else None
        plan = plan.using(Gating(mean, limit, finest))
        return Estimate(plan, each.loss, each.time * tune.cost(plan) / tune.cost(each.plan))

    return list(map(gated, found))


LEVER = Lever("gate", propose, Gating, fits=lambda task: TASKS[task].kind is not Kind.IMAGES)
