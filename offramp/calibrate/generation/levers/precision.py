"""Precision: a generator's decoder, and then its encoder, run in fewer bits."""

from dataclasses import dataclass, replace

from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.lever import Lever
from offramp.calibrate.plan import PRECISION, Estimate, Plan, Setting
from offramp.calibrate.power import Power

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


@dataclass(frozen=True)
class EncoderPrecision(Setting):
    encoder_precision: str

    step, order = "precision", PRECISION

    def __str__(self) -> str:
        return f"{self.encoder_precision} encoder"


def in_precisions(plan: Plan, of_decoder: str, of_encoder: str) -> Plan:
    plan = replace(plan, precision=of_decoder)
    return plan if of_encoder == "fp32" else plan.using(EncoderPrecision(of_encoder))


def propose(found: list[Estimate], tune: GeneratorTrials, power: Power) -> list[Estimate]:
    """Tries ever coarser precisions until the loss is too high, and decodes the faster ones."""
    settings, has_encoder = tune.settings, tune.bench.specs["fp32"].encoder is not None
    ladder = LADDER if has_encoder else dict.fromkeys((p, "fp32") for p, _ in LADDER)
    kept: list[Estimate] = []
    for base in found:
        rival, own = base, [base] if "fp32" in settings.precisions else []
        for of_decoder, of_encoder in ladder:
            plan = in_precisions(base.plan, of_decoder, of_encoder)
            if of_decoder == settings.fallback_precision(own):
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


LEVER = Lever("precision", propose, EncoderPrecision, optional=False)
