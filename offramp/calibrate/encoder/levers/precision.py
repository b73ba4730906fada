"""Precision: the whole encoder runs in fewer bits."""

from dataclasses import replace

from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.lever import Lever
from offramp.calibrate.plan import Estimate, Plan
from offramp.calibrate.power import Power


def propose(found: list[Estimate], tune: EncoderTrials, power: Power) -> list[Estimate]:
    kept = [
        each
        if precision == each.plan.precision
        else tune.estimate(replace(each.plan, precision=precision))
        for each in found
        for precision in tune.settings.precisions
    ]
    if fallback := tune.settings.fallback_precision(kept):
        tune.add_costs(Plan(fallback), Plan("fp16"))
        kept.append(tune.estimate(Plan(fallback)))
    return kept


LEVER = Lever("precision", propose, optional=False)
