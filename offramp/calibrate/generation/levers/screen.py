"""The vocabulary screen: a generator scores only the tokens that a cheap guess ranks highest."""

from dataclasses import dataclass

from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.lever import Lever
from offramp.calibrate.paths import SAFE
from offramp.calibrate.plan import Estimate, Setting
from offramp.calibrate.power import Power


@dataclass(frozen=True)
class Screened(Setting):
    screen: bool = True

    step, order = "screen", 40

    def __str__(self) -> str:
        return "screen"


def propose(found: list[Estimate], tune: GeneratorTrials, power: Power) -> list[Estimate]:
    """A plan without it stays only if the screen costs a real part of the budget."""
    if tune.bench.specs["fp32"].screen is None or not tune.bench.backend.on_host:
        return found
    kept = []
    for base in found:
        plan = base.plan.using(Screened())
        kept.append(Estimate(plan, tune.loss(plan), tune.time(plan, base)))
        kept += [base] if kept[-1].loss > SAFE * tune.settings.tolerance else []
    return kept


LEVER = Lever("screen", propose, Screened)
