"""A static exit: every token leaves after one layer, so the later ones are not served at all.

It needs no check, gains as much in a batch as alone, and can be combined with drafts.
"""

from dataclasses import dataclass
from typing import Any, Self

from offramp.calibrate.generation.levers.exits import with_room
from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.lever import Lever
from offramp.calibrate.plan import Estimate, Setting
from offramp.calibrate.power import Power
from offramp.runtime.generation.schema import DecodingPolicy


@dataclass(frozen=True)
class StaticExit(Setting):
    layers: int

    step, order = "exits", 65

    def __str__(self) -> str:
        return f"a static exit after layer {self.layers}"

    def in_policy(self, policy: DecodingPolicy, bench: Any) -> dict[str, Any]:
        return {"stages": (policy.stages[-1].model_copy(update={"depth": self.layers}),)}

    @classmethod
    def of(cls, policy: DecodingPolicy, reference: DecodingPolicy) -> Self | None:
        return cls(policy.depth) if policy.depth < reference.depth else None


def propose(found: list[Estimate], tune: GeneratorTrials, power: Power) -> list[Estimate]:
    """Drops ever more layers of a decoder whose own output head can read the earlier ones."""
    bench, settings = tune.bench, tune.settings
    base = with_room([x for x in found if bench.is_greedy(x.plan) and not x.plan.exits], power)
    if base is None or settings.measure or "exits" in settings.without or not bench.backend.on_host:
        return found
    shorter = []
    for depth in sorted(
        (n for n, x in bench.heads["fp32"].items() if not x.features), reverse=True
    ):
        if (loss := tune.loss(plan := base.plan.using(StaticExit(depth)))) > settings.tolerance:
            break
        shorter.append(Estimate(plan, loss, tune.time(plan, base)))
    return found + shorter


LEVER = Lever("static exit", propose, StaticExit, optional=False)
