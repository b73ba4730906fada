"""Beams: the search keeps fewer than the original does, or becomes greedy."""

from dataclasses import dataclass

from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.lever import Lever
from offramp.calibrate.plan import Estimate, Setting
from offramp.calibrate.power import Power


@dataclass(frozen=True)
class FewerBeams(Setting):
    beams: int

    step, order = "beams", 50

    def __str__(self) -> str:
        return "greedy" if self.beams == 1 else f"{self.beams} beams"


def propose(found: list[Estimate], tune: GeneratorTrials, power: Power) -> list[Estimate]:
    """Halves the beams of the fastest plan that may pass, until the loss is too high.

    Rounding and a narrower search mostly change the same close calls, so their losses do not add.
    """
    tolerance, beams, narrower = tune.settings.tolerance, tune.bench.info.num_beams, []
    hopeful = [each for each in found if each.loss <= tolerance]
    rival = min(hopeful, key=lambda each: (each.loss > power.aim(), each.time), default=None)
    while rival and (beams := beams // 2):
        if (loss := tune.loss(plan := rival.plan.using(FewerBeams(beams)))) > tolerance:
            break
        narrower.append(rival := Estimate(plan, loss, tune.time(plan, rival)))
    return found + narrower


LEVER = Lever("beams", propose, FewerBeams, optional=False)
