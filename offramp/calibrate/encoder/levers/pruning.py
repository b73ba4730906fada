"""Pruning: the plan runs one of the narrower copies of the layers that export has fitted."""

from dataclasses import dataclass

from offramp.calibrate.encoder.levers.rerun import headroom
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.lever import Lever
from offramp.calibrate.plan import Estimate, Plan, Setting
from offramp.calibrate.power import Power


@dataclass(frozen=True)
class Pruned(Setting):
    weights: str  # the name of the level

    step, order, own_path, narrows = "pruning", 20, True, True

    def __str__(self) -> str:
        return self.weights


def propose(found: list[Estimate], tune: EncoderTrials, power: Power) -> list[Estimate]:
    """Tries ever narrower levels in the fastest precision but fp32, until one is too lossy."""
    coarser = [Plan(each) for each in tune.settings.precisions if each != "fp32"]
    if not coarser:
        return found
    unpruned, kept = min(coarser, key=lambda plan: tune.costs[plan].through_ms[-1]), list(found)
    limit = tune.settings.tolerance * headroom(tune.settings)
    for name in tune.bench.backbones.levels(unpruned.precision) if tune.settings.prunes else ():
        if tune.loss(plan := unpruned.using(Pruned(name))) > limit:
            break
        tune.add_costs(plan, unpruned)
        kept.append(tune.estimate(plan))
    return kept


LEVER = Lever("pruning", propose, Pruned)
