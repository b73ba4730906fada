"""Precision by layer: where int8 is likely to fail as a whole, its worst layers stay in fp32."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from offramp.calibrate.encoder.judge import count_within
from offramp.calibrate.encoder.recording import Costs
from offramp.calibrate.plan import ORIGINAL, Estimate, Plan
from offramp.calibrate.power import Power
from offramp.graphs.spec import EncoderSpec
from offramp.progress import bar

if TYPE_CHECKING:
    from offramp.calibrate.encoder.trials import EncoderTrials

NAME = "fp32 layers"
INT8 = Plan("int8")
LIKELY = 0.7  # with this chance to pass, a plan needs no more layers in fp32
SAMPLE_TOKENS, BATCH_SIZE = 2_000, 16


def propose(found: list[Estimate], tune: "EncoderTrials", power: Power) -> list[Estimate]:
    """It keeps one layer in fp32, then two, then four, up to half of them."""

    def is_safe(each: Estimate) -> bool:
        return not each.loss or power.chances([each.loss], tune.settings.delta)[0] >= LIKELY

    by_plan, most = {each.plan: each for each in found}, tune.bench.bundle.info.num_layers // 2
    if not tune.bench.backend.on_host:  # whose int8 graphs compute all else in fp16
        return found
    if not {ORIGINAL, INT8} <= by_plan.keys() or is_safe(best := by_plan[INT8]):
        return found
    worst_first = _by_sensitivity(tune)
    for count in sorted({min(2**n, most) for n in range(most)}):
        layers = tuple(sorted(worst_first[:count]))
        tune.costs[plan := _keeping(layers)] = _costs(tune.costs, layers)
        if is_safe(best := min(best, tune.estimate(plan), key=lambda each: each.loss)):
            break
    return found if best.plan == INT8 else [*found, best]


def apply(
    spec: EncoderSpec, layers: tuple[int, ...], specs: Mapping[str, EncoderSpec]
) -> EncoderSpec:
    pairs = enumerate(zip(specs["fp32"].layers, spec.layers, strict=True), 1)
    mixed = tuple(exact if depth in layers else own for depth, (exact, own) in pairs)
    return spec.model_copy(update={"layers": mixed})


def _keeping(layers: tuple[int, ...]) -> Plan:
    return replace(INT8, options=((NAME, layers),))


def _by_sensitivity(tune: "EncoderTrials") -> list[int]:
    """First the layer which, kept in fp32 alone, leaves the least error in the logits.

    Changed answers are too rare to tell the layers apart.
    """
    bench, depths = tune.bench, range(1, tune.bench.bundle.info.num_layers + 1)
    items = tune.items[: max(BATCH_SIZE, count_within(tune.items, SAMPLE_TOKENS))]
    errors = {}
    with bar("Finding the layers that int8 harms", len(depths), "layer") as progress:
        for depth in depths:
            chain = bench.load(bench.policy(_keeping((depth,))))
            both = zip(bench.run(chain, items, BATCH_SIZE), tune.judge.original, strict=False)
            pairs = (x for a, b in both for x in zip(a.logits, b.logits, strict=True))
            errors[depth] = sum(np.abs(np.subtract(*pair)).mean() for pair in pairs)
            progress.update()
    return sorted(depths, key=errors.__getitem__)


def _costs(costs: Mapping[Plan, Costs], layers: tuple[int, ...]) -> Costs:
    exact, rounded = (np.diff(costs[plan].through_ms, prepend=0) for plan in (ORIGINAL, INT8))
    in_fp32 = np.isin(np.arange(1, len(exact) + 1), layers)
    return Costs(np.where(in_fp32, exact, rounded).cumsum(), costs[INT8].exit_ms)
