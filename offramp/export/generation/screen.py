"""Fits the vocabulary screen: the low-rank factor that best keeps the scores on real features."""

import torch
from torch import Tensor

from offramp.export.families import Mapper
from offramp.export.generation.examples import TokenExamples
from offramp.export.generation.int8 import in_rows
from offramp.export.rounding import plain
from offramp.graphs.generation.quantize import BLOCK, in_blocks
from offramp.graphs.spec import Linear, Screen

CANDIDATES = (32, 64, 96, 128, 192, 256, 384, 512)
# The share of tokens whose true best may lie outside the candidates. In `int8-rows` the rounding
# changes more tokens than that, and the screen is a larger part of a batch's time.
MISSES, MISSES_BY_ROWS = 0.0005, 0.001
# A sample has few such tokens, so their places are also estimated from those of a larger share.
# Ten times the candidates miss about a twentieth as many.
MEASURED, TAIL = 0.01, 0.75
CHECKED = 8192


def fit_screen(
    examples: TokenExamples, weight: Tensor, bias: Tensor, m: Mapper
) -> tuple[Screen, Screen]:
    """The screen, and a faster one for `int8-rows`."""
    size, width = weight.shape
    rank = min(width, BLOCK * max(2, width // (4 * BLOCK)))
    features = examples.features[: examples.seen]
    mean = features.mean(0)
    # Whiten the features, with a floor for directions that this sample did not explore.
    spread, axes = torch.linalg.eigh(torch.cov(features.T, correction=0).double())
    spread = spread.clamp(min=float(1e-3 * spread.median().abs() + 1e-9 * spread.max() + 1e-12))
    colour, whiten = (axes * spread.sqrt()).float(), (axes / spread.sqrt()).float()
    # Tokens that the model writes count for more. A shift common to all scores counts for nothing.
    counts = examples.tokens[: examples.seen].bincount(minlength=size).sqrt() + 0.1
    centred = weight - counts @ weight / counts.sum()
    scores = centred @ colour
    kept = torch.linalg.eigh((scores * counts[:, None]).T @ scores)[1][:, -rank:]
    # The kernel rounds a block by its peak, so both factors get columns of like size.
    balance = (scores @ kept).square().mean(0).clamp(min=1e-12) ** 0.25
    reduce, expand = whiten @ kept * balance, scores @ kept / balance
    offset = centred @ mean + bias

    places = []
    for part in examples.features[examples.seen :][:CHECKED].split(512):
        rough = (part - mean) @ reduce @ expand.T + offset
        best = (part @ weight.T + bias).argmax(1, keepdim=True)
        places.append((rough > rough.gather(1, best)).sum(1))
    place = torch.cat(places)

    def enough(misses: float) -> int:
        least = float(place.float().quantile(1 - MEASURED)) * (MEASURED / misses) ** TAIL
        counts = (n for n in CANDIDATES if n >= least and (place >= n).float().mean() <= misses)
        return min(size, next(counts, CANDIDATES[-1]))

    first = Linear(weight=m.array(reduce), bias=m.array(-mean @ reduce))
    blocks = in_blocks(expand.numpy(), m.store).model_copy(update={"bias": m.array(offset)})
    reduced = (features[:CHECKED] - mean) @ reduce
    rows = in_rows(reduced, expand.T, m.store, plain(reduced).step, bias=offset)
    return (
        Screen(reduce=first, expand=blocks, candidates=enough(MISSES)),
        Screen(reduce=first, expand=rows, candidates=enough(MISSES_BY_ROWS)),
    )
