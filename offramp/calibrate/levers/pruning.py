"""Pruning: the narrower copies of an encoder's or a decoder's layers that export has fitted."""

from dataclasses import replace
from typing import TYPE_CHECKING

from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.paths import with_room
from offramp.calibrate.plan import Estimate, Plan
from offramp.calibrate.power import Power

if TYPE_CHECKING:
    from offramp.calibrate.encoder.trials import EncoderTrials


def for_encoder(found: list[Estimate], tune: "EncoderTrials", power: Power) -> list[Estimate]:
    """In the fastest precision but fp32, from the widest level on, until one is too lossy."""
    coarser = [Plan(each) for each in tune.settings.precisions if each != "fp32"]
    if not coarser:
        return found
    unpruned, kept = min(coarser, key=lambda plan: tune.costs[plan].through_ms[-1]), list(found)
    limit = tune.settings.tolerance * tune.reach
    for name in tune.bench.backbones.levels(unpruned.precision) if tune.settings.prunes else ():
        if tune.loss(plan := Plan(unpruned.precision, weights=name)) > limit:
            break
        tune.add_costs(plan, unpruned)
        kept.append(tune.estimate(plan))
    return kept


def for_generator(found: list[Estimate], tune: GeneratorTrials, power: Power) -> list[Estimate]:
    """On the fastest plan that has room for it. One that is no faster is not decoded."""
    if (base := with_room([each for each in found if not each.plan.exits], power)) is None:
        return found
    kept = list(found)
    for name in tune.bench.levels(base.plan.precision):
        time = tune.time(plan := replace(base.plan, weights=name), base)
        if time * tune.least_gain <= base.time:
            kept.append(Estimate(plan, tune.loss(plan), time))
    return kept
