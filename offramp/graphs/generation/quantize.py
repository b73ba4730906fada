"""A generator's weights in 8 bits. Embeddings and norms stay shared, in fp32.

So does the output embedding: on t5-small, rounding it changes the text five times as much as
rounding every layer does. The screen is what makes it cheap.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from offramp.graphs.generation.spec import (
    CrossAttention,
    Dense,
    FeedForward,
    Screen,
    SelfAttention,
    Stack,
)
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
# The first map of each part of a layer, which reads that part's norm.
READERS: dict[type, str] = {
    SelfAttention: "query_key_value",
    CrossAttention: "query",
    FeedForward: "up",
}

Fitted = Mapping[Dense | Screen, Dense | Screen]  # in one precision, by the same in fp32


def quantize(part: D, precision: str, folder: Path, store: WeightStore, fitted: Fitted) -> D:
    """`part`, with every linear map inside it in one of `ROUNDINGS`.

    `fitted` has those that were rounded with a sample of their inputs.
    """

    def visit(value: Any, norm_first: bool = False) -> Any:
        if isinstance(value, Screen):  # which is in blocks from the start
            return fitted.get(value, value)
        if isinstance(value, Dense):
            if value in fitted:
                return fitted[value]
            dense = ROUNDINGS[precision](read_weight(folder, value.weight).T, store)
            return dense.model_copy(update={"bias": value.bias})
        if isinstance(value, Document):
            norm_first = value.norm_first if isinstance(value, Stack) else norm_first
            value = value.model_copy(update={k: visit(field, norm_first) for k, field in value})
            return _folded(value, folder, store) if norm_first and type(value) in READERS else value
        return tuple(visit(x, norm_first) for x in value) if isinstance(value, tuple) else value

    quantized: D = visit(part)
    return quantized


def _folded(part: Any, folder: Path, store: WeightStore) -> Any:
    """The norm takes over what it can of its reader's `factor` and `shift`, which saves nodes."""
    name, norm = READERS[type(part)], part.norm
    if (dense := getattr(part, name)).factor is None:
        return part
    factor = read_weight(folder, dense.factor)
    fields = {"weight": store.add(read_weight(folder, norm.weight) * factor)}
    left = dense.shift
    if norm.bias is not None:
        shift, left = 0 if left is None else read_weight(folder, left), None
        fields["bias"] = store.add(read_weight(folder, norm.bias) * factor + shift)
    reader = dense.model_copy(update={"factor": None, "shift": left})
    return part.model_copy(update={"norm": norm.model_copy(update=fields), name: reader})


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
