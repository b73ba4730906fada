"""An encoder's int8 spec, fitted to its states on the user's rows.

The table of words is in fp16. Other embeddings, norms and the classifier stay shared, in fp32.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch

from offramp import store
from offramp.export.rounding import Steps, balanced, plain, rounded, smoothed
from offramp.graphs.encoder.stages import tapped_graph
from offramp.graphs.spec import EncoderSpec, InputEmbedding, Layer, Linear, with_maps, with_parts
from offramp.graphs.weights import WeightStore, read_weight
from offramp.progress import Bar
from offramp.runtime.backends.cpu import CpuEngine
from offramp.runtime.backends.engine import Array
from offramp.runtime.encoder.packed import batches
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.tokenizer import Tokens

SAMPLE_TOKENS = 6_000
BATCH_SIZE = 64
FP16_MAX = 65_504


# After a norm, a few channels are many times the size of the others. After an activation, large
# values are rare, and few lie below zero. After a gate they are rarer still, and have either sign.
OperandKind = Literal["plain", "normed", "activated", "gated"]


class Operand(NamedTuple):
    """A value inside a layer."""

    readers: tuple[Linear, ...]
    kind: OperandKind


def fit_int8(spec: EncoderSpec, folder: Path, rows: Iterable[Tokens], threads: int) -> EncoderSpec:
    states = [state for _, state in batches(list(_sample(rows)), BATCH_SIZE)]
    weights = WeightStore(folder, "weights.int8")
    maps: dict[Linear, Linear] = {}
    seen: dict[Operand, list[Array]] = defaultdict(list)
    with Bar("Fitting int8 weights", len(spec.layers), "layer") as progress:
        for depth, layer in enumerate(spec.layers, 1):
            operands, uses = _operands(layer), spec.layers.count(layer)  # ALBERT's layers are one
            graph = tapped_graph(spec, depth, [each.readers[0] for each in operands])
            engine = passing_engine(folder, graph, threads)
            for state in states:
                state["hidden"], *values = engine.run(state).values()
                for operand, value in zip(operands, values, strict=True):
                    seen[operand].append(value[depth % uses :: uses].copy())
            if layer not in spec.layers[depth:]:
                for operand in operands:
                    exact = [
                        (read_weight(folder, x.weight), read_weight(folder, x.bias))
                        for x in operand.readers
                    ]
                    found = int8_maps(
                        np.concatenate(seen.pop(operand)), operand.kind, exact, weights
                    )
                    maps |= zip(operand.readers, found, strict=True)
            progress.update()
    halved = with_parts(
        spec, lambda x: _halved(x, folder, weights) if isinstance(x, InputEmbedding) else None
    )
    return with_maps(halved, maps.__getitem__)


def _halved(spec: InputEmbedding, folder: Path, weights: WeightStore) -> InputEmbedding:
    """Stores the table of words in fp16, since it would be most of a slim copy otherwise."""
    if not spec.words or np.abs(words := read_weight(folder, spec.words)).max() > FP16_MAX:
        return spec
    return spec.model_copy(update={"words": weights.add(words, "float16")})


def passing_engine(folder: Path, graph: bytes, threads: int) -> CpuEngine:
    """A graph must lie beside its weights while it is loaded, and no longer."""
    engine = CpuEngine(path := folder / store.put(folder, "passing.onnx", graph), threads)
    path.unlink()
    return engine


def _sample(rows: Iterable[Tokens]) -> Iterator[Tokens]:
    tokens = 0
    for row in rows:
        yield row
        if (tokens := tokens + len(row.ids)) >= SAMPLE_TOKENS:
            return


def _operands(layer: Layer) -> list[Operand]:
    attention, mlp = layer.attention, layer.mlp
    found = [
        Operand(attention.projections, "normed"),
        Operand((attention.output,), "plain"),
        Operand((mlp.up, mlp.gate) if mlp.gate else (mlp.up,), "normed"),
        Operand((mlp.down,), "gated" if mlp.gate else "activated"),
    ]
    if cross := layer.cross:
        found += [Operand(x, "normed") for x in (cross.projections[:1], cross.projections[1:])]
        found += [Operand((cross.output,), "plain")]
    return found


def int8_maps(
    sample: Array, kind: OperandKind, exact: Sequence[tuple[Array, Array]], weights: WeightStore
) -> list[Linear]:
    """Rounds and stores maps that read one operand. `exact` has each one's weight and bias."""
    if not np.isfinite(sample).all():
        raise OfframpError("the model's own outputs are not finite on some rows")
    matrices, biases = zip(*exact, strict=True)
    x, weight, stored = torch.from_numpy(sample), torch.from_numpy(np.hstack(matrices)), None
    if kind in ("activated", "gated"):
        factor, step = Steps(balanced(x, weight) if kind == "gated" else None, None)
    else:
        factor, step = smoothed(x, weight) if kind == "normed" else plain(x)
    if factor is not None:
        x, weight, stored = x * factor, weight / factor[:, None], weights.add(factor.numpy())
    ends = np.cumsum([matrix.shape[1] for matrix in matrices])[:-1]
    parts = (np.split(each.numpy(), ends, axis=-1) for each in rounded(x, weight))
    return [
        Linear(
            weight=weights.add(levels),
            bias=weights.add(bias + shift),
            scale=weights.add(scale),
            factor=stored,
            step=step,
        )
        for bias, levels, scale, shift in zip(biases, *parts, strict=True)
    ]
