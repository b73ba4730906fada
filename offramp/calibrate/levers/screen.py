"""The vocabulary screen: a generator scores only the tokens that a cheap guess ranks highest."""

from dataclasses import replace

from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.paths import SAFE
from offramp.calibrate.plan import Estimate
from offramp.calibrate.power import Power


def propose(found: list[Estimate], tune: GeneratorTrials, power: Power) -> list[Estimate]:
    """A plan without it stays only if the screen costs a real part of the budget."""
    if tune.bench.specs["fp32"].screen is None or not tune.bench.backend.on_host:
        return found
    kept = []
    for base in found:
        plan = replace(base.plan, screen=True)
        kept.append(Estimate(plan, tune.loss(plan), tune.time(plan, base)))
        kept += [base] if kept[-1].loss > SAFE * tune.settings.tolerance else []
    return kept
