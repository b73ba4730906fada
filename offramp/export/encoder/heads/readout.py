"""The torch twin of `offramp.graphs.encoder.heads.read_out`, which heads and the student share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from offramp.graphs.spec import Linear
from offramp.graphs.weights import WeightStore

POOLS = 4
STATE_WIDTH = 64


class Pooler(nn.Module):
    """Convolves packed tokens, pools each row, and maps the pools to a state."""

    def __init__(self, width: int, convolutions: int) -> None:
        super().__init__()
        self.context = nn.ModuleList(nn.Linear(3 * width, width) for _ in range(convolutions))
        self.pooling = nn.Linear(width, POOLS, bias=False)
        self.pooled = nn.Linear(2 * width if convolutions else width, STATE_WIDTH)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the convolved tokens, and each row's state before its activation."""
        for number, convolution in enumerate(self.context):
            x = x + functional.gelu(convolution(with_neighbours(x, lengths, 2**number)))
        rows, owner = len(lengths), torch.repeat_interleave(lengths)
        scores = self.pooling(x)  # [tokens, pools]
        peaks = torch.segment_reduce(scores.detach(), "max", lengths=lengths)
        weights = (scores - peaks[owner]).exp()[..., None]
        weighted = x.view(len(x), POOLS, -1) * weights
        sums = torch.zeros(rows, *weighted.shape[1:]).index_add(0, owner, weighted)
        pools = (sums / torch.zeros(rows, POOLS, 1).index_add(0, owner, weights)).flatten(1)
        if self.context:
            pools = torch.cat([pools, torch.segment_reduce(x, "max", lengths=lengths)], 1)
        return x, self.pooled(pools)

    def stored(self, weights: WeightStore) -> dict[str, Any]:
        """Gives its fields of a `Readout`."""
        return {
            "context": tuple(store_map(weights, *each.parameters()) for each in self.context),
            "pooling": weights.add(self.pooling.weight.T.numpy(force=True)),
            "pooled": store_map(weights, self.pooled.weight, self.pooled.bias),
        }


def with_neighbours(x: Tensor, lengths: Tensor, distance: int = 1) -> Tensor:
    """Puts each token between the two that lie so far away in its row, or between zeros."""
    ends = lengths.cumsum(0).repeat_interleave(lengths)
    after = ends - 1 - torch.arange(len(x))  # the tokens that follow in its row
    before = lengths.repeat_interleave(lengths) - 1 - after
    left = x.roll(distance, 0) * (before >= distance)[:, None]
    return torch.cat([left, x, x.roll(-distance, 0) * (after >= distance)[:, None]], 1)


def store_map(weights: WeightStore, weight: Tensor, bias: Tensor) -> Linear:
    """Stores a linear map that has torch's shapes."""
    return Linear(
        weight=weights.add(weight.T.numpy(force=True)), bias=weights.add(bias.numpy(force=True))
    )
