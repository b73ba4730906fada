"""A copy of a decoder with fewer feed-forward neurons, in 8 bits. It needs no training.

Each block keeps the neurons that the others can least make up for (Optimal Brain Surgeon, Hassibi
and Stork, 1992), and its last map is refitted to give what all of them gave.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offramp.calibrate.settings import Settings
from offramp.export.generation.forcing import forced
from offramp.export.generation.int8 import Reading, fitted_map, maps_of, samples_of
from offramp.graphs.generation.quantize import BLOCK, ROUNDINGS
from offramp.graphs.generation.spec import Dense, FeedForward, GeneratorSpec
from offramp.graphs.spec import Weight
from offramp.graphs.weights import WeightStore, read_weight
from offramp.progress import bar

KEPT = 0.75  # of the neurons
NAME = "pruned-75"
LEAST_TOLERANCE = 0.1  # below it, this level and the rounding together are too lossy
TOKENS_A_NEURON, LEAST_A_NEURON = 8, 4  # that the decoder reads, in the sample
MOST_INPUT_TOKENS = 60_000
MOST_BYTES = 1 << 30  # of the neurons' products, which are in memory together
DAMPING = 0.01  # of their mean square


def is_worth_pruning(spec: GeneratorSpec, settings: Settings) -> bool:
    sizes = [block.feed_forward.down.inputs for block in spec.decoder.blocks]
    asked = settings.prunes and settings.tolerance >= LEAST_TOLERANCE
    return asked and min(sizes) >= 4 * BLOCK and sum(4 * size**2 for size in sizes) <= MOST_BYTES


def pruned_maps(
    spec: GeneratorSpec, reading: Reading, folder: Path, store: WeightStore
) -> dict[str, dict[Dense, Dense]]:
    """By precision: narrower maps, by the ones that they replace. None if the rows are too few."""
    blocks = [block.feed_forward for block in spec.decoder.blocks]
    if (products := _products(blocks, reading)) is None:
        return {}
    samples = samples_of([each for block in blocks for each in (block.up, block.down)], reading)
    inputs = dict(maps_of(spec.decoder, many_tokens=False))
    found: dict[str, dict[Dense, Dense]] = {precision: {} for precision in ROUNDINGS}

    def tensor(weight: Weight) -> Tensor:
        return torch.from_numpy(read_weight(folder, weight))

    with bar(f"Fitting {NAME}", len(blocks), "layer") as progress:
        for block in blocks:
            up, down = block.up, block.down
            kept, refitted = narrowed(products.pop(down), tensor(down.weight))
            columns = torch.cat([kept, kept + down.inputs]) if block.gated else kept
            before, within = (torch.cat(samples.pop(each)).float() for each in (up, down))
            up_bias = tensor(up.bias)[columns] if up.bias else None
            narrow = {
                up: (before, tensor(up.weight)[:, columns], up_bias),
                down: (within[:, kept], refitted, tensor(down.bias) if down.bias else None),
            }
            for precision, own in found.items():
                for exact, parts in narrow.items():
                    own[exact] = fitted_map(*parts, inputs[exact], precision == "int8-rows", store)
            progress.update()
    return found


def narrowed(products: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The neurons to keep, and their new rows of `weight` [neurons, outputs]."""
    damped = products + (DAMPING * products.diag().mean() + 1e-8) * torch.eye(len(products))
    errors = weight.square().sum(1) / torch.cholesky_inverse(torch.linalg.cholesky(damped)).diag()
    kept = errors.topk(round(KEPT * len(weight) / BLOCK) * BLOCK).indices.sort().values
    return kept, torch.linalg.solve(damped[kept][:, kept], damped[kept] @ weight)


@torch.no_grad()
def _products(blocks: list[FeedForward], reading: Reading) -> dict[Dense, Tensor] | None:
    """[neurons, neurons] by each block's last map: sums over the tokens that the decoder reads."""
    found = {x.down: torch.zeros(x.down.inputs, x.down.inputs) for x in blocks}
    neurons = max(each.inputs for each in found)

    def add(dense: Dense, _: Any, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].flatten(0, -2)
        found[dense].addmm_(x.T, x)

    pairs, tokens, given = [], 0, 0
    for source, output in reading.pairs:
        if tokens >= TOKENS_A_NEURON * neurons or given >= MOST_INPUT_TOKENS:
            break
        pairs.append((source, output))
        tokens += len(output) + len(source) * (reading.start is None)
        given += len(source)
    if tokens < LEAST_A_NEURON * neurons:
        return None
    hooks = [reading.readers[x].register_forward_pre_hook(partial(add, x)) for x in found]
    with bar("Scoring the decoder's neurons", len(pairs)) as progress:
        for pair in pairs:  # one at a time, so that no token is padding
            forced(reading.model, reading.start, [pair])
            progress.update()
    for hook in hooks:
        hook.remove()
    return found
