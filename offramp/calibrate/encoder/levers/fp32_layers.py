"""Precision by layer: where int8 is likely to fail as a whole, its worst layers stay in fp32."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from offramp.calibrate.encoder.judge import count_within
from offramp.calibrate.encoder.recording import Costs
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.lever import Lever
from offramp.calibrate.plan import ORIGINAL, PRECISION, Estimate, Plan, Setting
from offramp.calibrate.power import Power
from offramp.graphs.spec import EncoderSpec
from offramp.progress import Bar
from offramp.runtime.bundle.schema import Policy

NAME = "fp32 layers"
INT8 = Plan("int8")
LIKELY = 0.7  # with this chance to pass, a plan needs no more layers in fp32
SAMPLE_TOKENS, BATCH_SIZE = 2_000, 16


@dataclass(frozen=True)
class Fp32Layers(Setting):
    depths: tuple[int, ...]

    step, order, own_path = "precision", PRECISION, True

    def __str__(self) -> str:
        return f"{NAME} {list(self.depths)}"

    def in_spec(self, spec: EncoderSpec, stored: Mapping[str, EncoderSpec]) -> EncoderSpec:
        pairs = enumerate(zip(stored["fp32"].layers, spec.layers, strict=True), 1)
        mixed = tuple(exact if depth in self.depths else own for depth, (exact, own) in pairs)
        return spec.model_copy(update={"layers": mixed})

    def in_policy(self, policy: Policy, bench: Any) -> dict[str, Any]:
        return {"options": policy.options | {NAME: self.depths}}

    @classmethod
    def of(cls, policy: Policy, reference: Policy) -> Self | None:
        return cls(policy.options[NAME]) if NAME in policy.options else None


def propose(found: list[Estimate], tune: EncoderTrials, power: Power) -> list[Estimate]:
    """Keeps one layer in fp32, then two, then four, up to half of them."""

    def is_safe(each: Estimate) -> bool:
        return not each.loss or power.chances([each.loss], tune.settings.delta)[0] >= LIKELY

    by_plan, most = {each.plan: each for each in found}, tune.bench.bundle.info.num_layers // 2
    if not tune.bench.backend.on_host:  # a GPU's int8 graphs compute all else in fp16
        return found
    if not {ORIGINAL, INT8} <= by_plan.keys() or is_safe(best := by_plan[INT8]):
        return found
    worst_first = _by_sensitivity(tune)
    for count in sorted({min(2**n, most) for n in range(most)}):
        layers = tuple(sorted(worst_first[:count]))
        tune.costs[plan := INT8.using(Fp32Layers(layers))] = _costs(tune.costs, layers)
        if is_safe(best := min(best, tune.estimate(plan), key=lambda each: each.loss)):
            break
    return found if best.plan == INT8 else [*found, best]


def _by_sensitivity(tune: EncoderTrials) -> list[int]:
    """Orders the layers by the error in the logits that is left when each alone is in fp32.

    Changed answers are too rare to tell the layers apart.
    """
    bench, depths = tune.bench, range(1, tune.bench.bundle.info.num_layers + 1)
    items = tune.items[: max(BATCH_SIZE, count_within(tune.items, SAMPLE_TOKENS))]
    errors = {}
    with Bar("Finding the layers that int8 harms", len(depths), "layer") as progress:
        for depth in depths:
            chain = bench.load(bench.policy(INT8.using(Fp32Layers((depth,)))))
            both = zip(bench.run(chain, items, BATCH_SIZE), tune.judge.original, strict=False)
            pairs = (x for a, b in both for x in zip(a.logits, b.logits, strict=True))
            errors[depth] = sum(np.abs(np.subtract(*pair)).mean() for pair in pairs)
            progress.update()
    return sorted(depths, key=errors.__getitem__)


def _costs(costs: Mapping[Plan, Costs], layers: tuple[int, ...]) -> Costs:
    exact, rounded = (np.diff(costs[plan].through_ms, prepend=0) for plan in (ORIGINAL, INT8))
    in_fp32 = np.isin(np.arange(1, len(exact) + 1), layers)
    return Costs(np.where(in_fp32, exact, rounded).cumsum(), costs[INT8].exit_ms)


LEVER = Lever(NAME, propose, Fp32Layers, optional=False)
