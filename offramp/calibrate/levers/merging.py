"""Merging: each layer of an image model averages the tokens that are most alike, so later layers
run fewer."""

from dataclasses import replace
from typing import TYPE_CHECKING

from offramp.calibrate.plan import Estimate
from offramp.calibrate.power import Power
from offramp.graphs.spec import EncoderSpec, Merge

if TYPE_CHECKING:
    from offramp.calibrate.encoder.trials import EncoderTrials

SHARES = (0.25, 0.45, 0.65, 0.85)  # of a picture's tokens, that are gone by the last layer
LEAST_GAIN = 1.03


def propose(found: list[Estimate], tune: "EncoderTrials", power: Power) -> list[Estimate]:
    """Ever more, until it is too lossy. A GPU's graphs have one length, so it is for CPUs.

    It needs int8, in which a row's states ignore the batch: a last bit can change which merge.
    """
    bench, kept = tune.bench, list(found)
    if bench.task.kind != "images" or not bench.backend.on_host:
        return kept
    info, tolerance = bench.bundle.info, tune.settings.tolerance
    a_layer = info.tokenization.max_length / max(info.num_layers - 1, 1)
    counts = sorted({round(share * a_layer) for share in SHARES} - {0})
    limit = tolerance * tune.reach
    for base in found:
        if base.plan.precision != "int8" or base.plan.options or base.loss > tolerance:
            continue
        for count in counts:
            if tune.loss(plan := replace(base.plan, merged=count)) > limit:
                break
            tune.add_costs(plan, base.plan)
            if (each := tune.estimate(plan)).time * LEAST_GAIN < base.time:
                kept.append(each)
    return kept


def apply(spec: EncoderSpec, count: int) -> EncoderSpec:
    """Each layer but the last merges that many, or half of its tokens if that is less."""
    assert spec.embedding.positions is not None
    tokens, leading, layers = spec.embedding.positions.shape[0], 1 + (spec.pooling == "two"), []
    for layer in spec.layers[:-1]:
        if (merged := min(count, (tokens - leading - 1) // 2)) > 0:
            merge = Merge(tokens=tokens, merged=merged, leading=leading)
            layer, tokens = layer.model_copy(update={"merge": merge}), tokens - merged
        layers.append(layer)
    return spec.model_copy(update={"layers": (*layers, spec.layers[-1])})
