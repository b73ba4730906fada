"""An exit's two confidences, fitted on rows that its predictor has not seen."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional

from offramp.export.encoder.heads.predictor import Standardized
from offramp.export.encoder.heads.readout import store_map
from offramp.export.encoder.heads.teacher import Teacher
from offramp.graphs.spec import Mlp
from offramp.graphs.weights import WeightStore

META_WIDTH = 16
META_STEPS = 150


def fit_temperature(logits: Tensor, wanted: Tensor, teacher: Teacher) -> float | None:
    """Temperature scaling (Guo et al., 2017) against the original's answers.

    For a reranker, it is the usual error of a logit.
    """
    if teacher.objective == "regression":
        return None
    if teacher.objective == "ranking":
        return max(float((logits - wanted).std(correction=0)), 1e-6)

    def surprise(temperature: float) -> float:
        if teacher.objective == "sigmoid":
            answers = (wanted > 0).float()
            return float(functional.binary_cross_entropy_with_logits(logits / temperature, answers))
        return float(functional.cross_entropy(logits / temperature, wanted.argmax(1)))

    # Bounded below, since with no mistake in the sample the best temperature is zero.
    grid: list[float] = (teacher.scale() * torch.logspace(-0.7, 1.5, 60)).tolist()
    return min(grid, key=surprise)


def meta_features(state: Tensor, logits: Tensor, teacher: Teacher) -> Tensor:
    """Lays out the features as `graphs.encoder.heads` does. A classifier's last is the gap."""
    if teacher.objective == "regression":
        return torch.cat([state, logits], 1)
    gap = teacher.gaps(logits)[:, None]
    if teacher.objective == "sigmoid":
        return torch.cat([state, logits.sigmoid(), gap.sigmoid(), gap], 1)
    probabilities = logits.softmax(1)
    return torch.cat([state, probabilities, probabilities.amax(1, keepdim=True), gap], 1)


class Meta(nn.Module):
    """A logistic curve on the gap, plus a small network that corrects it.

    A deep exit makes a handful of mistakes, too few to train a network from nothing.
    """

    def __init__(self, features: Tensor, teacher: Teacher) -> None:
        super().__init__()
        self.gap = torch.zeros(features.shape[1])  # picks the gap out, in the teacher's units
        if teacher.objective != "regression":
            self.gap[-1] = 1 / teacher.scale()
        self.curve = nn.Parameter(torch.tensor([1.0, 0.0]))  # slope, intercept
        self.up = Standardized(features, META_WIDTH)
        self.down = nn.Parameter(torch.zeros(META_WIDTH))

    def folded(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """Two linear maps around a ReLU, which the gap passes as it is never negative."""
        weight, bias = self.up.folded()
        up = torch.cat([weight, self.gap[None]]), torch.cat([bias, torch.zeros(1)])
        return up, (torch.cat([self.down, self.curve[:1]])[None], self.curve[1:])

    def stored(self, weights: WeightStore) -> Mlp:
        up, down = (store_map(weights, *each) for each in self.folded())
        return Mlp(up=up, activation="relu", down=down)

    def forward(self, features: Tensor) -> Tensor:
        up, down = self.folded()
        return functional.linear(functional.linear(features, *up).relu(), *down)[:, 0]


def train_meta(features: Tensor, consistent: Tensor, teacher: Teacher) -> Meta:
    meta = Meta(features, teacher)
    prior = meta.curve.detach().clone()

    def loss(rows: Tensor | slice) -> Tensor:
        found, wanted = meta(features[rows]), consistent[rows].float()
        return functional.binary_cross_entropy_with_logits(found, wanted, reduction="sum")

    def curve_step() -> Tensor:
        solver.zero_grad()
        total = loss(slice(None)) + 0.1 * (meta.curve - prior).square().sum()
        total.backward()
        return total.detach()

    solver = torch.optim.LBFGS([meta.curve], max_iter=50, line_search_fn="strong_wolfe")
    solver.step(curve_step)
    if len(features) < features.shape[1]:  # as with a thousand classes: it would learn by heart
        return meta

    # The correction starts at zero, and is kept as it stood when it did best on other rows.
    checking, training = torch.randperm(len(features)).tensor_split([len(features) // 3])
    optimizer = torch.optim.AdamW([*meta.up.parameters(), meta.down], 1e-2, weight_decay=1.0)
    best, kept = torch.inf, meta
    for _ in range(META_STEPS):
        with torch.no_grad():
            if (checked := float(loss(checking))) < best:
                best, kept = checked, deepcopy(meta)
        optimizer.zero_grad()
        loss(training).backward()
        optimizer.step()
    return kept
