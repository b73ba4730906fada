"""Pruning: the narrower copies of the layers that export has fitted, each with its own heads."""

from typing import TYPE_CHECKING

from offramp.calibrate.plan import Estimate, Plan
from offramp.calibrate.power import Power

if TYPE_CHECKING:
    from offramp.calibrate.encoder.trials import EncoderTrials


def propose(found: list[Estimate], tune: "EncoderTrials", power: Power) -> list[Estimate]:
    """In the coarsest precision, from the widest level on, until one is too lossy."""
    unpruned, kept = Plan(tune.settings.precisions[-1]), list(found)
    limit = tune.settings.tolerance * tune.reach
    for name in tune.bench.backbones.levels(unpruned.precision) if tune.settings.prunes else ():
        if tune.loss(plan := Plan(unpruned.precision, weights=name)) > limit:
            break
        tune.add_costs(plan, unpruned)
        kept.append(tune.estimate(plan))
    return kept
