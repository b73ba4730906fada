"""Fewer beams than the original searches with, or none."""

from dataclasses import replace

from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.plan import Estimate
from offramp.calibrate.power import Power


def propose(found: list[Estimate], tune: GeneratorTrials, power: Power) -> list[Estimate]:
    """It halves the beams of the fastest plan that may pass, until the loss is too high.

    Rounding and a narrower search mostly change the same close calls, so their losses do not add.
    """
    tolerance, beams, narrower = tune.settings.tolerance, tune.bench.info.num_beams, []
    hopeful = [each for each in found if each.loss <= tolerance]
    rival = min(hopeful, key=lambda each: (each.loss > power.aim(), each.time), default=None)
    while rival and (beams := beams // 2):
        if (loss := tune.loss(plan := replace(rival.plan, beams=beams))) > tolerance:
            break
        narrower.append(rival := Estimate(plan, loss, tune.time(plan, rival)))
    return found + narrower
