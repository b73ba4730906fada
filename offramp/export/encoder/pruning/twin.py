"""The torch twin of `offramp.graphs.block`, on packed tokens, block by block.

Pruning needs it for gradients, and to run a layer while its weights are being fitted.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from offramp.graphs.ops import ACTIVATIONS, ONE_SIDED_ZERO, ZERO
from offramp.graphs.spec import (
    Attention,
    Dense,
    EncoderSpec,
    Layer,
    Linear,
    Mlp,
    Modules,
    Norm,
    PoolingMode,
    Weight,
)
from offramp.graphs.weights import read_weight

Block = Literal["attention", "mlp"]
BLOCKS: tuple[Block, ...] = ("attention", "mlp")
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}


class Packing:
    """Where each row lies among a batch's packed tokens."""

    def __init__(self, lengths: Tensor) -> None:
        self.lengths, self.starts = lengths, lengths.cumsum(0) - lengths
        self.columns = torch.arange(int(lengths.max()))
        self.mask = self.columns < lengths[:, None]

    def pad(self, x: Tensor) -> Tensor:
        """Pads [tokens, width] to [rows, length, width] with zeros."""
        return x.new_zeros(*self.mask.shape, x.shape[1]).index_put((self.mask,), x)


class Twin:
    """Computes with the weights that a spec points to. It keeps those that it has read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[Weight | None, Tensor] = {}

    def tensor(self, weight: Weight | None) -> Tensor:
        if weight not in self._tensors:
            self._tensors[weight] = torch.from_numpy(read_weight(self._folder, weight)).float()
        return self._tensors[weight]

    def forget(self) -> None:
        self._tensors.clear()

    def operand(self, x: Tensor, layer: Layer, block: Block) -> Tensor:
        """What a block's first maps read of its input."""
        return self.norm(x, _norm_of(layer, block)) if layer.norm_first else x

    def units(self, x: Tensor, layer: Layer, block: Block, rows: Packing) -> Tensor:
        """Gives the heads' contexts side by side, or the neurons' activations, by token."""
        x = self.operand(x, layer, block)
        if block == "attention":
            return self._contexts(x, layer.attention, rows)
        return self._activations(x, layer.mlp)

    def update(self, units: Tensor, layer: Layer, block: Block) -> Tensor:
        """What the block adds to its input."""
        if block == "attention":
            return self.linear(units, layer.attention.output)
        lowest = None if layer.mlp.gate else ACTIVATIONS[layer.mlp.activation].lowest
        return self.linear(units, layer.mlp.down, lowest)

    def output(
        self, total: Tensor, layer: Layer, block: Block, layer_input: Tensor, rows: Packing
    ) -> Tensor:
        """A block's output, from the sum of its input and its update."""
        y = total if layer.norm_first else self.norm(total, _norm_of(layer, block))
        if block == "attention" or (conv := layer.convolution) is None:
            return y
        weight, channels = self.tensor(conv.weight), layer_input.shape[1]
        convolved = functional.conv1d(
            rows.pad(layer_input).mT,
            weight,
            self.tensor(conv.bias),
            padding=weight.shape[2] // 2,
            groups=channels // weight.shape[1],
        )
        return self.norm(FUNCTIONS[conv.activation](convolved.mT[rows.mask]) + y, conv.norm)

    def classify(self, x: Tensor, spec: EncoderSpec, rows: Packing) -> Tensor:
        x = self.norm(x, spec.final_norm)
        if isinstance(head := spec.classifier, Modules):
            return self._modules(x, head, rows)
        if spec.pooling == "first":
            x = x[rows.starts]
        elif spec.pooling == "two":
            x = torch.cat([x[rows.starts], x[rows.starts + 1]], 1)
        elif spec.pooling == "mean":
            x = rows.pad(x).sum(1) / rows.lengths[:, None]
        if isinstance(head, Linear):
            return self.linear(x, head)
        return self.linear(self._activations(x, head), head.down)

    def norm(self, x: Tensor, spec: Norm | None) -> Tensor:
        if spec is None:
            return x
        weight, bias = self.tensor(spec.weight), self.tensor(spec.bias)
        return functional.layer_norm(x, weight.shape, weight, bias, spec.epsilon)

    def linear(self, x: Tensor, spec: Linear, lowest: float | None = None) -> Tensor:
        """An int8 map rounds its inputs as the graphs do."""
        weight, bias = self.tensor(spec.weight), self.tensor(spec.bias)
        if spec.scale is None:
            return torch.addmm(bias, x, weight)
        x = x if spec.factor is None else x * self.tensor(spec.factor)
        if spec.step is not None:
            step, zero = torch.tensor(spec.step), ZERO
        elif lowest is None:
            step, zero = x.abs().amax(1, keepdim=True).clamp(min=1e-12) / (255 - ZERO), ZERO
        else:
            zero = ONE_SIDED_ZERO
            step = (x.amax(1, keepdim=True) / (255 - zero)).clamp(min=max(-lowest / zero, 1e-12))
        levels = (x / step).round_().clamp_(-zero, 255 - zero)
        return (levels @ weight).mul_(step).mul_(self.tensor(spec.scale)).add_(bias)

    def _modules(self, x: Tensor, spec: Modules, rows: Packing) -> Tensor:
        x = torch.cat([_pooled(x, mode, rows) for mode in spec.pooling], 1)
        for step in spec.steps:
            if isinstance(step, Dense):
                y = self.linear(x, step.map)
                y = FUNCTIONS[step.activation](y) if step.activation else y
                x = (
                    y + (self.linear(x, step.shortcut) if step.shortcut else x)
                    if step.residual
                    else y
                )
            else:
                x = self.norm(x, step) if isinstance(step, Norm) else functional.normalize(x)
        return x[:, : spec.outputs]

    def _activations(self, x: Tensor, spec: Mlp) -> Tensor:
        inner = FUNCTIONS[spec.activation](self.linear(x, spec.up))
        return self.norm(inner * self.linear(x, spec.gate) if spec.gate else inner, spec.norm)

    def _contexts(self, x: Tensor, spec: Attention, rows: Packing) -> Tensor:
        query, key, value = (
            rows.pad(self.linear(x, each)).unflatten(2, (spec.num_heads, -1)).transpose(1, 2)
            for each in spec.projections
        )
        query, key = (self._rotated(each, spec) for each in (query, key))
        bias = torch.where(rows.mask, 0.0, -1e30)[:, None, None]
        if spec.positions:
            bias = bias + self._position_scores(query, key, spec, rows.columns)
        contexts = functional.scaled_dot_product_attention(
            query, key, value, bias, scale=spec.scale
        )
        return contexts.transpose(1, 2).flatten(2)[rows.mask]

    def _rotated(self, x: Tensor, spec: Attention) -> Tensor:
        if not (spec.positions and spec.positions.cosines and spec.positions.sines):
            return x
        tables = spec.positions.cosines, spec.positions.sines
        cosines, sines = (self.tensor(each)[: x.shape[2]] for each in tables)
        if cosines.shape[1] < spec.head_size:
            cosines, sines = cosines.repeat(1, 2), torch.cat([-sines, sines], 1)
        return x * cosines + x.roll(spec.head_size // 2, -1) * sines

    def _position_scores(
        self, query: Tensor, key: Tensor, spec: Attention, columns: Tensor
    ) -> Tensor:
        """Computes what `offramp.graphs.positions.attention_bias` does."""
        positions = spec.positions
        assert positions is not None
        length, distances = len(columns), columns[:, None] - columns

        def by_distance(table: Weight, wanted: Tensor) -> Tensor:
            last = table.shape[0] - 1
            return self.tensor(table)[(wanted + last // 2).clamp(0, last)]

        def relative(x: Tensor, table: Weight, own_distances: Tensor) -> Tensor:
            vectors = by_distance(table, torch.arange(-length, length))
            scores: Tensor = x @ vectors.unflatten(1, (spec.num_heads, -1)).permute(1, 2, 0)
            return scores.gather(3, (own_distances + length).expand(*x.shape[:2], -1, -1))

        total = torch.zeros(length, length)
        if positions.window is not None:
            total = total.masked_fill(distances.abs() > positions.window, -1e30)
        if positions.bias:
            total = total + by_distance(positions.bias, distances).permute(2, 0, 1)
        if positions.keys:
            total = total + relative(query, positions.keys, distances)
        if positions.queries:
            total = total + relative(key, positions.queries, distances.T).mT
        return total


def _pooled(x: Tensor, mode: PoolingMode, rows: Packing) -> Tensor:
    if mode in ("cls", "lasttoken"):
        return x[rows.starts + (rows.lengths - 1) * (mode == "lasttoken")]
    if mode == "max":
        return rows.pad(x).masked_fill(~rows.mask[..., None], -1e30).amax(1)
    weights = (rows.mask * (rows.columns + 1 if mode == "weightedmean" else 1))[..., None]
    power = 0.5 if mode == "mean_sqrt_len_tokens" else 1
    return (rows.pad(x) * weights).sum(1) / weights.sum(1).pow(power)


def _norm_of(layer: Layer, block: Block) -> Norm | None:
    return layer.attention_norm if block == "attention" else layer.mlp_norm
