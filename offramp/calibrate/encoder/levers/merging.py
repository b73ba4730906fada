"""Merging: each layer of an image model averages the tokens that are most alike, so later layers
run fewer."""

from collections.abc import Mapping
from dataclasses import dataclass

from offramp.calibrate.encoder.levers.pruning import Pruned
from offramp.calibrate.encoder.levers.rerun import headroom
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.lever import Lever
from offramp.calibrate.plan import Estimate, Plan, Setting
from offramp.calibrate.power import Power
from offramp.graphs.spec import EncoderSpec, Merge
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.tasks import TASKS

SHARES = (0.25, 0.45, 0.65, 0.85)  # of a picture's tokens, that are gone by the last layer
LEAST_GAIN = 1.03


@dataclass(frozen=True)
class Merging(Setting):
    merged: int  # tokens a layer

    step, order, own_path, narrows = "merging", 30, True, True

    def __str__(self) -> str:
        return f"merging {self.merged} tokens a layer"

    def in_spec(self, spec: EncoderSpec, stored: Mapping[str, EncoderSpec]) -> EncoderSpec:
        """Each layer but the last merges that many, or half of its tokens if that is less."""
        assert spec.embedding.positions is not None
        tokens, leading, layers = spec.embedding.positions.shape[0], 1 + (spec.pooling == "two"), []
        for layer in spec.layers[:-1]:
            if (merged := min(self.merged, (tokens - leading - 1) // 2)) > 0:
                merge = Merge(tokens=tokens, merged=merged, leading=leading)
                layer, tokens = layer.model_copy(update={"merge": merge}), tokens - merged
            layers.append(layer)
        return spec.model_copy(update={"layers": (*layers, spec.layers[-1])})


def propose(found: list[Estimate], tune: EncoderTrials, power: Power) -> list[Estimate]:
    """Proposes plans that merge more tokens at each step, until one is too lossy.

    It needs int8, in which a row's states ignore the batch: a last bit can change which merge.
    """
    bench, kept = tune.bench, list(found)
    if not bench.backend.on_host:  # a GPU's graphs have one length
        return kept
    info, tolerance = bench.bundle.info, tune.settings.tolerance
    a_layer = info.tokenization.max_length / max(info.num_layers - 1, 1)
    counts = sorted({round(share * a_layer) for share in SHARES} - {0})
    limit = tolerance * headroom(tune.settings)
    for base in found:
        if base.plan.before(Pruned.order) != Plan("int8") or base.loss > tolerance:
            continue
        for count in counts:
            if tune.loss(plan := base.plan.using(Merging(count))) > limit:
                break
            tune.add_costs(plan, base.plan)
            if (each := tune.estimate(plan)).time * LEAST_GAIN < base.time:
                kept.append(each)
    return kept


LEVER = Lever("merging", propose, Merging, fits=lambda task: TASKS[task].kind is Kind.IMAGES)
