"""A generator's weights in 8 bits. Embeddings and norms stay shared, in fp32.

So does the output embedding: on t5-small, rounding it changes the text five times as much as
rounding every layer does. The screen is what makes it cheap.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from offramp.graphs.spec import D, Layer, Linear, Screen, with_parts
from offramp.graphs.weights import WeightStore, read_weight
from offramp.runtime.backends.engine import Array

# The kernel also rounds each token's activations in blocks of this size. With AVX-512, its
# results for 128 or more change with the number of rows, and those for 64 do not (ONNX Runtime
# 1.32). Calibration checks this on the machine at hand.
BLOCK = 64
ZERO_POINT = 128  # MatMulNBits' default for 8 bits
# Seven bits. Without VNNI, x86 sums pairs of u8 * s8 products in 16 bits, and eight would saturate.
ROW_LEVELS = 63

Fitted = Mapping[Linear | Screen, Linear | Screen]  # in one precision, by the same in fp32


def quantize(whole: D, precision: str, folder: Path, store: WeightStore, fitted: Fitted) -> D:
    """Rounds every linear map inside `whole` in one of `ROUNDINGS`.

    `fitted` has those that were rounded with a sample of their inputs.
    """

    def rounded(part: Any) -> Linear | Screen | None:
        if isinstance(part, Screen):  # which is in blocks from the start
            return fitted.get(part, part)
        if not isinstance(part, Linear):
            return None
        if part in fitted:
            return fitted[part]
        plain = ROUNDINGS[precision](read_weight(folder, part.weight).T, store)
        return plain.model_copy(update={"bias": part.bias})

    def folded(part: Any) -> Layer | None:
        return _folded(part, folder, store) if isinstance(part, Layer) and part.norm_first else None

    return with_parts(with_parts(whole, rounded), folded)


def _folded(layer: Layer, folder: Path, store: WeightStore) -> Layer:
    """Each norm takes over what it can of its reader's `factor` and `shift`, which saves nodes."""
    readers = {"attention_norm": layer.attention.projections[0], "mlp_norm": layer.mlp.up}
    readers |= {"cross_norm": layer.cross.projections[0]} if layer.cross else {}
    for name, reader in readers.items():
        if reader.factor is None:
            continue
        norm, factor, left = getattr(layer, name), read_weight(folder, reader.factor), reader.shift
        fields = {"weight": store.add(read_weight(folder, norm.weight) * factor)}
        if norm.bias is not None:
            shift, left = 0 if left is None else read_weight(folder, left), None
            fields["bias"] = store.add(read_weight(folder, norm.bias) * factor + shift)
        changed = {reader: reader.model_copy(update={"factor": None, "shift": left})}
        layer = with_parts(layer, changed.get).model_copy(
            update={name: norm.model_copy(update=fields)}
        )
    return layer


def in_blocks(matrix: Array, store: WeightStore) -> Linear:
    """`matrix` is [outputs, inputs]."""
    outputs, inputs = matrix.shape
    blocks = np.pad(matrix, ((0, 0), (0, -inputs % BLOCK))).reshape(outputs, -1, BLOCK)
    scale = np.maximum(np.abs(blocks).max(-1), 1e-12) / (ZERO_POINT - 1)
    levels = (np.rint(blocks / scale[..., None]) + ZERO_POINT).astype(np.uint8)
    return Linear(weight=store.add(levels), scale=store.add(scale), blocked_inputs=inputs)


def _by_rows(matrix: Array, store: WeightStore) -> Linear:
    """Rounds with one scale a token, which is coarser than blocks and faster for many."""
    scale = np.maximum(np.abs(matrix).max(1), 1e-12) / ROW_LEVELS
    levels = np.rint(matrix.T / scale).astype(np.int8)
    return Linear(weight=store.add(levels), scale=store.add(scale))


# Finest first. `--precision int8` allows both.
ROUNDINGS = {"int8": in_blocks, "int8-rows": _by_rows}
