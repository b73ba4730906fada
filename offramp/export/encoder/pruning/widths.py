"""Allots heads and neurons across the layers, by their scores and by what they cost here."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from offramp.calibrate.timing import interleaved
from offramp.export.encoder.backbone import Backbone
from offramp.export.encoder.pruning.gradients import Place
from offramp.export.encoder.pruning.twin import Block
from offramp.graphs.encoder.stages import layer_graph
from offramp.graphs.spec import EncoderSpec, Layer, Linear, Weight
from offramp.runtime.backends.engine import Engine
from offramp.runtime.encoder.packed import batches
from offramp.runtime.inputs.tokenizer import Tokens

TIMED_TOKENS, TIMED_ROWS = 600, 4  # whichever is more
STEPS = 48  # a feed-forward block loses at most this many steps of neurons, each a power of two
# A last layer that ends on one token computes little but keys and values.
TRUNCATED: dict[Block, float] = {"attention": 0.5, "mlp": 0.1}


def attention_share(backbone: Backbone, rows: Sequence[Tokens], batch_size: int) -> float:
    """The heads' part of the time that a layer's heads and neurons take, to the nearest tenth."""
    spec = backbone.specs["int8"]
    count = int(np.searchsorted(np.cumsum([len(row.ids) for row in rows]), TIMED_TOKENS))
    feeds = [
        state | {"hidden": np.ones((state["lengths"].sum(), spec.hidden_size), np.float32)}
        for _, state in batches(rows[: max(count, TIMED_ROWS, batch_size)], batch_size)
    ]

    def run(engine: Engine, given: Sequence[Mapping[str, np.ndarray]]) -> None:
        for feed in given:
            engine.run(feed)

    layer = spec.layers[-1]
    variants = {"whole": layer, "attention": _one_head(layer), "mlp": _few_neurons(layer)}
    runs = {
        name: partial(run, backbone.engine(layer_graph(_with_second(spec, each), 2)))
        for name, each in variants.items()
    }
    ms = interleaved(runs, feeds, 1, "Timing heads and neurons")
    of_heads, of_neurons = (max(ms["whole"] - ms[x], 1e-9) for x in ("attention", "mlp"))
    return float(np.clip(round(of_heads / (of_heads + of_neurons), 1), 0.3, 0.8))


def allot(
    spec: EncoderSpec,
    errors: Mapping[Place, Tensor],
    attention: float,
    reached: Sequence[float],
    kept: float,
) -> dict[Place, Tensor]:
    """The heads and neurons that stay, for the share `kept` of a mean row's work.

    `attention` is the heads' share of a layer, and `reached` the share of rows that run each layer.
    Few rows run a deep layer, but they are the hard ones, so its units count as only partly free.
    """
    offers, counts = [], dict.fromkeys(errors, 0)
    for (depth, block), own in errors.items():
        step = 1 if block == "attention" else neuron_step(len(own))
        cost = (attention if block == "attention" else 1 - attention) / len(own)
        cost *= TRUNCATED[block] if depth == len(spec.layers) and spec.ends_on_one_token else 1
        for number, group in enumerate(own.sort(descending=True).values.split(step)):
            worth = float(group.mean()) / (cost * reached[depth - 1] ** 0.25)
            work = cost * len(group) * reached[depth - 1]
            offers.append((worth if number else math.inf, work, (depth, block), len(group)))
    left = kept * sum(work for _, work, *_ in offers)
    for worth, work, place, count in sorted(offers, reverse=True):
        if left > 0 or worth == math.inf:  # no block is left empty
            left, counts[place] = left - work, counts[place] + count
    return {place: errors[place].topk(n).indices.sort().values for place, n in counts.items()}


def neuron_step(neurons: int) -> int:
    """Matrix kernels work on 16 to 64 columns at a time."""
    return int(np.clip(1 << (neurons // STEPS).bit_length() >> 1, 16, 64))


def _with_second(spec: EncoderSpec, layer: Layer) -> EncoderSpec:
    return spec.model_copy(update={"layers": (layer, layer)})


# These point at the start of the real weights. They compute nothing of use, but take as long.
def _one_head(layer: Layer) -> Layer:
    spec, size = layer.attention, layer.attention.head_size
    update: dict[str, object] = {"num_heads": 1, "output": _inputs(spec.output, size)}
    update |= {"projections": tuple(_outputs(each, size) for each in spec.projections)}
    if positions := spec.positions:
        widths = {"bias": 1, "keys": size, "queries": size}
        tables = {n: _narrow(getattr(positions, n), -1, width) for n, width in widths.items()}
        update["positions"] = positions.model_copy(update=tables)
    return layer.model_copy(update={"attention": spec.model_copy(update=update)})


def _few_neurons(layer: Layer) -> Layer:
    spec, count = layer.mlp, max(1, layer.mlp.up.outputs // layer.attention.num_heads)
    update = {"up": _outputs(spec.up, count), "down": _inputs(spec.down, count)}
    update |= {"gate": _outputs(spec.gate, count)} if spec.gate else {}
    return layer.model_copy(update={"mlp": spec.model_copy(update=update)})


def _outputs(spec: Linear, count: int) -> Linear:
    names = "weight", "bias", "scale"
    return spec.model_copy(update={n: _narrow(getattr(spec, n), -1, count) for n in names})


def _inputs(spec: Linear, count: int) -> Linear:
    names = "weight", "factor", "shift"
    return spec.model_copy(update={n: _narrow(getattr(spec, n), 0, count) for n in names})


def _narrow(weight: Weight | None, axis: int, size: int) -> Weight | None:
    if weight is None:
        return None
    shape = list(weight.shape)
    shape[axis] = size
    return weight.model_copy(update={"shape": tuple(shape)})
