"""A generator's weights in 8 bits. Embeddings and norms stay shared, in fp32.

So does the output embedding: on t5-small, rounding it changes the text five times as much as
rounding every layer does. The screen is what makes it cheap.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from offramp.graphs.generation.spec import Dense, Screen
from offramp.graphs.weights import WeightStore, read_weight
from offramp.runtime.engine import Array
from offramp.runtime.schema import Document

D = TypeVar("D", bound=Document)

# The kernel also rounds each token's activations in blocks of this size. With AVX-512, its
# results for 128 or more change with the number of rows, and those for 64 do not (ONNX Runtime
# 1.32). Calibration checks this on the machine at hand.
BLOCK = 64
ZERO_POINT = 128  # MatMulNBits' default for 8 bits
# Seven bits. Without VNNI, x86 sums pairs of u8 * s8 products in 16 bits, and eight would saturate.
ROW_LEVELS = 63


def quantize(
    part: D, precision: str, folder: Path, store: WeightStore, fitted: Mapping[Dense, Dense]
) -> D:
    """`part`, with every linear map inside it in one of `ROUNDINGS`.

    `fitted` has the maps in `int8-rows` that were rounded with a sample of their inputs.
    """

    def visit(value: Any) -> Any:
        if isinstance(value, Screen):
            expand = value.expand  # which is in blocks from the start
            return value.model_copy(update={"expand": visit(expand)}) if by_rows else value
        if isinstance(value, Dense):
            if by_rows and value in fitted:
                return fitted[value]
            dense = ROUNDINGS[precision](_matrix(value, folder), store)
            return dense.model_copy(update={"bias": value.bias})
        if isinstance(value, Document):
            return value.model_copy(update={name: visit(field) for name, field in value})
        return tuple(map(visit, value)) if isinstance(value, tuple) else value

    by_rows = precision == "int8-rows"
    quantized: D = visit(part)
    return quantized


def _matrix(dense: Dense, folder: Path) -> Array:
    """[outputs, inputs], from fp32 or from blocks."""
    weight = read_weight(folder, dense.weight)
    if dense.scale is None:
        return weight.T
    blocks = (weight - np.float32(ZERO_POINT)) * read_weight(folder, dense.scale)[..., None]
    return blocks.reshape(dense.outputs, -1)[:, : dense.inputs]


def in_blocks(matrix: Array, store: WeightStore) -> Dense:
    """`matrix` is [outputs, inputs]."""
    outputs, inputs = matrix.shape
    blocks = np.pad(matrix, ((0, 0), (0, -inputs % BLOCK))).reshape(outputs, -1, BLOCK)
    scale = np.maximum(np.abs(blocks).max(-1), 1e-12) / (ZERO_POINT - 1)
    levels = (np.rint(blocks / scale[..., None]) + ZERO_POINT).astype(np.uint8)
    return Dense(inputs=inputs, outputs=outputs, weight=store.add(levels), scale=store.add(scale))


def _by_rows(matrix: Array, store: WeightStore) -> Dense:
    """One scale a token. Coarser than blocks, and faster for many tokens."""
    outputs, inputs = matrix.shape
    scale = np.maximum(np.abs(matrix).max(1), 1e-12) / ROW_LEVELS
    levels = np.rint(matrix.T / scale).astype(np.int8)
    return Dense(inputs=inputs, outputs=outputs, weight=store.add(levels), scale=store.add(scale))


# Finest first. `--precision int8` allows both.
ROUNDINGS = {"int8": in_blocks, "int8-rows": _by_rows}
