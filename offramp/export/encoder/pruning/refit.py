"""Cuts each block to the units that stay, and refits it in int8, from the first to the last.

A block reads what the pruned and rounded blocks before it gave, and its last map is fitted to give
the original's sum. So it makes up for their errors as well as for its own.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from offramp.export.encoder.backbone import Backbone
from offramp.export.encoder.int8 import SAMPLE_TOKENS, OperandKind, int8_maps
from offramp.export.encoder.pruning.gradients import Observed, Place
from offramp.export.encoder.pruning.sample import EmbeddedRows
from offramp.export.encoder.pruning.scores import units_of
from offramp.export.encoder.pruning.twin import BLOCKS, Block, Twin
from offramp.graphs.spec import EncoderSpec, Layer, Positions
from offramp.graphs.weights import WeightStore
from offramp.progress import Bar

RIDGE = 0.15  # of the mean variance: how strongly a map is drawn to its old weights
EVEN = 0.1  # added to every token's weight, whose mean is 1
LAST_MAPS: dict[Block, tuple[str, OperandKind]] = {
    "attention": ("output", "plain"),
    "mlp": ("down", "activated"),
}


@torch.no_grad()
def refit(
    backbone: Backbone,
    sample: Sequence[EmbeddedRows],
    observed: Mapping[Place, Observed],
    kept: Mapping[Place, Tensor],
    name: str,
) -> EncoderSpec:
    twin, weights = Twin(backbone.folder), WeightStore(backbone.folder, f"weights.{name}.int8")
    states, rows, layers = [x.embedded for x in sample], [x.rows for x in sample], []
    with Bar(f"Fitting {name}", len(backbone.spec.layers), "layer") as progress:
        for depth, layer in enumerate(backbone.spec.layers, 1):
            layer_inputs = states
            for block in BLOCKS:
                seen, (last, kind) = observed[depth, block], LAST_MAPS[block]
                x, exact = torch.cat(states), getattr(getattr(layer, block), last)
                size = layer.attention.head_size if block == "attention" else 1
                operand = twin.operand(_some(x), layer, block)
                layer = _narrowed(twin, layer, block, kept[depth, block], operand, weights)
                units = [twin.units(a, layer, block, b) for a, b in zip(states, rows, strict=True)]
                old = twin.tensor(exact.weight)[units_of(kept[depth, block], size)]
                wanted = torch.cat(seen.totals) - x
                weight, bias = _ridge(torch.cat(units), wanted, torch.cat(seen.weights), old)
                fitted = [(weight.numpy(), bias.numpy())]
                (rounded,) = int8_maps(_some(torch.cat(units)).numpy(), kind, fitted, weights)
                layer = _changed(layer, block, {last: rounded})
                states = [
                    twin.output(own + twin.update(each, layer, block), layer, block, first, packing)
                    for own, each, first, packing in zip(
                        states, units, layer_inputs, rows, strict=True
                    )
                ]
            layers.append(layer)
            twin.forget()
            progress.update()
    return backbone.specs.get("int8", backbone.spec).model_copy(update={"layers": tuple(layers)})


def _narrowed(
    twin: Twin, layer: Layer, block: Block, kept: Tensor, operand: Tensor, weights: WeightStore
) -> Layer:
    """Cuts the block's first maps to the `kept` heads or neurons, and rounds them."""
    changes: dict[str, object] = {}
    if block == "attention":
        spec = layer.attention
        columns, changes["num_heads"] = units_of(kept, spec.head_size), len(kept)
        maps = spec.projections
        if spec.positions:
            changes["positions"] = _positions(twin, spec.positions, kept, columns, weights)
    else:
        columns, maps = kept, tuple(filter(None, (layer.mlp.up, layer.mlp.gate)))
    exact = [
        (twin.tensor(each.weight)[:, columns].numpy(), twin.tensor(each.bias)[columns].numpy())
        for each in maps
    ]
    rounded = int8_maps(operand.numpy(), "normed", exact, weights)
    if block == "attention":
        return _changed(layer, block, changes | {"projections": tuple(rounded)})
    return _changed(layer, block, dict(zip(("up", "gate"), rounded, strict=False)))


def _positions(
    twin: Twin, spec: Positions, heads: Tensor, columns: Tensor, weights: WeightStore
) -> Positions:
    tables = {
        name: weights.add(twin.tensor(table)[:, own].numpy())
        for name, own in (("bias", heads), ("keys", columns), ("queries", columns))
        if (table := getattr(spec, name))
    }
    return spec.model_copy(update=tables)


def _ridge(units: Tensor, wanted: Tensor, sizes: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
    """A weight and a bias. Tokens count by the `sizes` of their gradients."""
    shares = sizes / sizes.mean().clamp(min=1e-30) + EVEN
    shares /= shares.sum()
    mean, wanted_mean = shares @ units, shares @ wanted
    weighted = units.sub_(mean) * shares[:, None]
    covariance = weighted.T @ units
    pull = RIDGE * covariance.diagonal().mean() + 1e-12
    covariance.diagonal().add_(pull)
    weight = torch.linalg.solve(covariance, weighted.T @ (wanted - wanted_mean) + pull * old)
    return weight, wanted_mean - mean @ weight


def _changed(layer: Layer, block: Block, changes: Mapping[str, object]) -> Layer:
    return layer.model_copy(update={block: getattr(layer, block).model_copy(update=changes)})


def _some(tokens: Tensor) -> Tensor:
    """Takes as many tokens as int8 is fitted on, from all parts of the sample."""
    return tokens[:: max(1, len(tokens) // SAMPLE_TOKENS)].contiguous()
