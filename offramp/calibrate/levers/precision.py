"""Precision: the whole model, or a generator's decoder and encoder, in fewer bits."""

from dataclasses import replace
from typing import TYPE_CHECKING

from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.plan import Estimate, Plan
from offramp.calibrate.power import Power
from offramp.calibrate.settings import Settings

if TYPE_CHECKING:
    from offramp.calibrate.encoder.trials import EncoderTrials

# Precisions of a generator's decoder and encoder, from the finest rounding to the coarsest.
LADDER = (
    ("fp16", "fp32"),
    ("fp16", "fp16"),
    ("bf16", "fp32"),
    ("bf16", "bf16"),
    ("int8", "fp32"),
    ("int8", "int8"),
    ("int8", "int8-rows"),
    ("int8-rows", "int8-rows"),
)
LEVEL = 0.9  # of the last rung's speed is enough for `int8-rows`, which gains more from drafts


def for_encoder(found: list[Estimate], tune: "EncoderTrials", power: Power) -> list[Estimate]:
    kept = [
        each
        if precision == each.plan.precision
        else tune.estimate(replace(each.plan, precision=precision))
        for each in found
        for precision in tune.settings.precisions
    ]
    if spare := _spare(kept, tune.settings):
        tune.add_costs(Plan(spare), Plan("fp16"))
        kept.append(tune.estimate(Plan(spare)))
    return kept


def _spare(found: list[Estimate], settings: Settings) -> str | None:
    failed = any(x.plan.precision == "fp16" and x.loss > settings.tolerance / 2 for x in found)
    return settings.spare if failed else None


def for_generator(found: list[Estimate], tune: GeneratorTrials, power: Power) -> list[Estimate]:
    """It climbs the ladder until the loss is too high. A rung that is no faster is not decoded."""
    settings, has_encoder = tune.settings, tune.bench.specs["fp32"].encoder is not None
    ladder = LADDER if has_encoder else dict.fromkeys((p, "fp32") for p, _ in LADDER)
    kept: list[Estimate] = []
    for base in found:
        rival, own = base, [base] if "fp32" in settings.precisions else []
        for of_decoder, of_encoder in ladder:
            plan = replace(base.plan, precision=of_decoder, encoder_precision=of_encoder)
            if of_decoder == _spare(own, settings):
                rival = next((x for x in own if x.plan.precision == of_decoder), base)
            elif plan.number_format not in settings.precisions:
                continue
            if rival.loss > settings.tolerance:
                continue
            needed = LEVEL if of_decoder == "int8-rows" else tune.least_gain
            if (time := tune.time(plan, rival)) * needed <= rival.time or not own:
                own.append(rival := Estimate(plan, tune.loss(plan), time))
        kept += own
    return kept
