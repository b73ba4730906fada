"""A generator's maps in 8 bits, fitted to what they read on the user's rows."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from offramp.export.generation.forcing import Pair, forced
from offramp.export.rounding import Steps, balanced, rounded, smoothed
from offramp.graphs.generation.quantize import ROUNDINGS, Fitted, in_blocks
from offramp.graphs.ops import ACTIVATIONS
from offramp.graphs.spec import GeneratorSpec, Linear, Stack
from offramp.graphs.weights import WeightStore, read_weight
from offramp.progress import Bar

MOST_TOKENS, FEWEST_TOKENS = 4096, 512  # in each map's sample, and between those as many as fit in:
MOST_BYTES = 1 << 30
FEWEST_ROWS = 16  # that the tokens come from
# All tokens attend to a row's first or last one, whose inputs are unlike the others'. So each of
# those two counts once more for so many tokens of its row.
ENDS = 20
MOST_READ = 8  # times the sample's tokens, in the inputs that are run for it


class Reading(NamedTuple):
    """A model, its modules by the map that each has the input of, and the rows to run."""

    model: Any
    start: int | None
    readers: Mapping[Linear, Any]
    pairs: Sequence[Pair]


class MapInput(NamedTuple):
    """What a map reads."""

    kind: Literal["normed", "attended", "activated", "bounded"]  # the last must keep its bound
    many_tokens: bool  # in every pass, so that finding each one's own step costs little


def fit_int8(
    spec: GeneratorSpec, reading: Reading, folder: Path, weights: WeightStore
) -> dict[str, Fitted]:
    """Fits the spec's maps in each precision."""
    found, inputs = {name: dict[Any, Linear]() for name in ROUNDINGS}, dict(_maps(spec))
    samples = _samples_of(list(inputs), reading)
    with Bar("Fitting int8 weights", len(inputs), "map") as progress:
        for exact, read in inputs.items():
            x = torch.cat(samples.pop(exact)).float()
            weight, bias = (
                None if each is None else torch.from_numpy(read_weight(folder, each))
                for each in (exact.weight, exact.bias)
            )
            assert weight is not None
            for precision, own in found.items():
                own[exact] = _fitted_map(x, weight, bias, read, precision == "int8-rows", weights)
            progress.update()
    return dict(found)


def _fitted_map(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    read: MapInput,
    by_rows: bool,
    store: WeightStore,
) -> Linear:
    """Inputs give their mean to the bias, and share their size with the weights."""
    mean, steps = None, Steps(None, None)
    if read.kind == "normed" or (read.kind == "attended" and by_rows):
        mean = x.mean(0)
        x, bias = x - mean, mean @ weight + (0 if bias is None else bias)
        may_fix = by_rows and not read.many_tokens
        steps = smoothed(x, weight) if may_fix else Steps(balanced(x, weight), None)
    elif read.kind == "activated":
        steps = Steps(balanced(x, weight), None)
    shift = None
    if (factor := steps.factor) is not None:
        x, weight = x * factor, weight / factor[:, None]
        shift = None if mean is None else -mean * factor
    if by_rows:
        return in_rows(x, weight, store, steps.step, bias=bias, factor=factor, shift=shift)
    dense = in_blocks(weight.T.numpy(), store)
    return dense.model_copy(update=_stored(store, bias=bias, factor=factor, shift=shift))


def in_rows(
    x: Tensor, weight: Tensor, store: WeightStore, step: float | None, **vectors: Tensor | None
) -> Linear:
    """A map in `int8-rows`, for inputs like `x`."""
    levels, scale, _ = rounded(x, weight, shifts=False)
    arrays = _stored(store, weight=levels, scale=scale, **vectors)
    return Linear(step=step, **arrays)


def _stored(store: WeightStore, **tensors: Tensor | None) -> dict[str, Any]:
    return {name: store.add(x.numpy()) for name, x in tensors.items() if x is not None}


def _maps(spec: GeneratorSpec) -> Iterator[tuple[Linear, MapInput]]:
    if spec.encoder:
        yield from _maps_of(spec.encoder, many_tokens=True)
    yield from _maps_of(spec.decoder, many_tokens=False)


def _maps_of(stack: Stack, many_tokens: bool) -> Iterator[tuple[Linear, MapInput]]:
    normed, attended = MapInput("normed", many_tokens), MapInput("attended", many_tokens)
    for layer in stack.layers:
        own, cross, mlp = layer.attention, layer.cross, layer.mlp
        yield from ((own.projections[0], normed), (own.output, attended), (mlp.up, normed))
        if cross:
            yield from ((cross.projections[0], normed), (cross.output, attended))
            yield cross.projections[1], MapInput("normed", True)
        bounded = not mlp.gated and ACTIVATIONS[mlp.activation].lowest
        yield mlp.down, MapInput("bounded" if bounded else "activated", many_tokens)


@torch.no_grad()
def _samples_of(maps: list[Linear], reading: Reading) -> dict[Linear, list[Tensor]]:
    """Samples each map's inputs. Rows run one at a time, so that none has padding."""
    fitting = MOST_BYTES // (2 * sum(each.inputs for each in maps))
    tokens, samples = (
        max(FEWEST_TOKENS, min(MOST_TOKENS, fitting)),
        {x: list[Tensor]() for x in maps},
    )
    wanted = dict.fromkeys(maps, tokens)

    def keep(dense: Linear, _: Any, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].flatten(0, -2)
        if wanted[dense] > 0:
            spread = x[:: -(-len(x) * FEWEST_ROWS // tokens)]
            ends = x[[0, -1]].repeat(-(-len(spread) // ENDS), 1)
            samples[dense].append(torch.cat([spread, ends]).bfloat16())
            wanted[dense] -= len(samples[dense][-1])

    hooks = [reading.readers[x].register_forward_pre_hook(partial(keep, x)) for x in maps]
    left = MOST_READ * tokens
    for pair in reading.pairs:
        forced(reading.model, reading.start, [pair])
        if (left := left - len(pair[0])) <= 0 or max(wanted.values()) <= 0:
            break
    for hook in hooks:
        hook.remove()
    return samples
