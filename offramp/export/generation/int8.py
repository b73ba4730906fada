"""A generator's maps in `int8-rows`, fitted to what they read on the user's rows."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offramp.export.generation.forcing import Pair, forced
from offramp.export.rounding import Steps, plain, rounded, smoothed
from offramp.graphs.generation.spec import Dense, GeneratorSpec
from offramp.graphs.weights import WeightStore, read_weight
from offramp.progress import bar

MOST_TOKENS, FEWEST_TOKENS = 4096, 512  # in each map's sample, and between those as many as fit in:
MOST_BYTES = 1 << 30
FEWEST_ROWS = 16  # that the tokens come from
MOST_READ = 8  # times the sample's tokens, in the inputs that are run for it


class Reading(NamedTuple):
    """A model, its modules by the map that each has the input of, and the rows to run."""

    model: Any
    start: int | None
    readers: Mapping[Dense, Any]
    pairs: Sequence[Pair]


def fit_rows(
    spec: GeneratorSpec,
    reading: Reading,
    folder: Path,
    weights: WeightStore,
    known: Mapping[Dense, Dense],
) -> dict[Dense, Dense]:
    """By the fp32 map: the `known` ones, and the rest of the spec's."""
    kinds, found = {x: kind for x, kind in _maps(spec) if x not in known}, dict(known)
    samples = _samples(list(kinds), reading)
    with bar("Fitting int8 weights", len(kinds), "map") as progress:
        for exact, kind in kinds.items():
            x = torch.cat(samples.pop(exact)).float()
            weight, stored = torch.from_numpy(read_weight(folder, exact.weight)), None
            factor, step = Steps(None, None)
            if kind != "activated":
                factor, step = smoothed(x, weight) if kind == "normed" else plain(x)
            if factor is not None:
                x, weight, stored = (
                    x * factor,
                    weight / factor[:, None],
                    weights.add(factor.numpy()),
                )
            levels, scale, _ = rounded(x, weight, shifts=False)
            fields = {"weight": weights.add(levels.numpy()), "scale": weights.add(scale.numpy())}
            found[exact] = exact.model_copy(update=fields | {"factor": stored, "step": step})
            progress.update()
    return found


def _maps(spec: GeneratorSpec) -> Iterator[tuple[Dense, str]]:
    """With the `Kind` of each one's input."""
    for block in (*(spec.encoder.blocks if spec.encoder else ()), *spec.decoder.blocks):
        yield from ((block.attention.query_key_value, "normed"), (block.attention.output, "plain"))
        if cross := block.cross:
            yield from (
                (cross.query, "normed"),
                (cross.key_value, "normed"),
                (cross.output, "plain"),
            )
        yield from ((block.feed_forward.up, "normed"), (block.feed_forward.down, "activated"))


@torch.no_grad()
def _samples(maps: list[Dense], reading: Reading) -> dict[Dense, list[Tensor]]:
    """Each map's inputs. Rows run one at a time, so that none of them is padding."""
    fitting = MOST_BYTES // (2 * sum(each.inputs for each in maps))
    tokens, samples = (
        max(FEWEST_TOKENS, min(MOST_TOKENS, fitting)),
        {x: list[Tensor]() for x in maps},
    )
    wanted = dict.fromkeys(maps, tokens)

    def keep(dense: Dense, _: Any, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].flatten(0, -2)
        if wanted[dense] > 0:  # with each row's first token, which is often the largest
            samples[dense].append(x[:: -(-len(x) * FEWEST_ROWS // tokens)].bfloat16())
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
