"""An int8 spec from an fp32 one. Embeddings, norms and the classifier stay shared, in fp32."""

from functools import cache
from pathlib import Path

import numpy as np

from offramp.graphs.spec import EncoderSpec, Layer, Linear
from offramp.graphs.weights import WeightStore, read_weight
from offramp.runtime.engine import Array

# Seven bits. Without VNNI, x86 sums pairs of u8 * s8 products in 16 bits, and eight would saturate.
LEVELS = 63


def by_column(weight: Array) -> tuple[Array, Array]:
    """[inputs, outputs] to its int8 levels, and a scale for each output."""
    scale = np.maximum(np.abs(weight).max(0), 1e-12) / LEVELS
    return np.rint(weight / scale).astype(np.int8), scale


def quantize(spec: EncoderSpec, folder: Path) -> EncoderSpec:
    store = WeightStore(folder, "weights.int8")

    def linear(fp32: Linear) -> Linear:
        levels, scale = by_column(read_weight(folder, fp32.weight))
        return Linear(weight=store.add(levels), bias=fp32.bias, scale=store.add(scale))

    @cache
    def layer(fp32: Layer) -> Layer:
        blocks = {
            name: block.model_copy(update={k: linear(v) for k, v in block if isinstance(v, Linear)})
            for name, block in (("attention", fp32.attention), ("mlp", fp32.mlp))
        }
        return fp32.model_copy(update=blocks)

    return spec.model_copy(update={"layers": tuple(map(layer, spec.layers))})
