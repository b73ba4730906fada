"""An exit's early predictor, distilled from the frozen model's own logits."""

import math
from collections.abc import Iterator
from copy import deepcopy
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from offramp.export.encoder.heads.parallel import Noise, seeded
from offramp.export.encoder.heads.readout import STATE_WIDTH, Pooler, with_neighbours
from offramp.export.encoder.heads.states import States
from offramp.export.encoder.heads.teacher import Teacher
from offramp.runtime.backends.engine import Array

WIDTH, TOKEN_WIDTH = STATE_WIDTH, 128
CONVOLUTIONS = 2
NARROWEST = 256  # hidden size: in a smaller model, they would cost too much of a layer
DROPOUT = 0.1
BATCH_SIZE = 64
BATCH_TOKENS = 1024  # where each token has an answer to learn
LEARNING_RATE = 2e-3
TOKENS_SEEN, TOKENS_SEEN_AGAIN = 800_000, 200_000  # in all epochs, within these bounds:
EPOCHS = (2, 12)


class Standardized(nn.Module):
    """A linear map that learns on standardized inputs and is one plain map when stored."""

    def __init__(self, sample: Tensor, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(sample.shape[1], outputs)
        spread = sample.std(0, correction=0)
        self.mean, self.spread = sample.mean(0), spread + 1e-2 * spread.median() + 1e-8

    def folded(self) -> tuple[Tensor, Tensor]:
        weight = self.linear.weight / self.spread
        return weight, self.linear.bias - weight @ self.mean

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, *self.folded())


class Predictor(nn.Module):
    """The torch twin of `offramp.graphs.encoder.heads.predict`, on packed tokens.

    With `own`, a weight and a bias, it starts as that classifier, on a mix of the first token and
    the mean of all, and learns a correction.
    """

    def __init__(
        self,
        sample: Tensor,
        teacher: Teacher,
        own: tuple[Tensor, Tensor] | None = None,
        reads_last: bool = False,
    ) -> None:
        super().__init__()
        self.reads_last = reads_last
        self.pools, self.noise = teacher.starts is None, Noise()
        if self.pools:
            self.tokens = Standardized(sample, WIDTH)
        self.first = Standardized(sample, width := WIDTH if self.pools else TOKEN_WIDTH)
        if self.pools:
            convolves = sample.shape[1] >= NARROWEST and not own  # patches lie in no line
            self.pooler = Pooler(WIDTH, CONVOLUTIONS * convolves)
        else:
            self.neighbours = nn.Linear(3 * width, width)
        self.output = nn.Linear(width, teacher.logits.shape[1])
        self.scale, self.centre = teacher.scale(), teacher.logits.mean(0)
        self.own, self.trust = own, nn.Parameter(torch.zeros(2))
        if own:
            self.centre = torch.zeros_like(self.centre)
            for parameter in self.output.parameters():
                nn.init.zeros_(parameter)

    def mix(self) -> Tensor:
        """Gives how much `own` reads of the first token, and how much of the mean."""
        # Two numbers, which may move faster than the rest. A line search tries very long steps.
        return (10 * self.trust).clamp(-10, 10).exp()

    def folded_skip(self) -> tuple[Tensor, Tensor] | None:
        return self.own and (self.mix().sum() * self.own[0], self.own[1])

    def folded_output(self) -> tuple[Tensor, Tensor]:
        return self.output.weight * self.scale, self.output.bias * self.scale + self.centre

    def forward(self, hidden: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The head's own state [rows or tokens, width], and its logits."""
        if not self.pools:
            state = functional.gelu(self.first(hidden))
            near = self.noise.dropout(with_neighbours(state, lengths), DROPOUT, self.training)
            state = state + functional.gelu(self.neighbours(near))
            dropped = self.noise.dropout(state, DROPOUT, self.training)
            return state, functional.linear(dropped, *self.folded_output())
        tokens = self.noise.dropout(functional.gelu(self.tokens(hidden)), DROPOUT, self.training)
        _, pooled = self.pooler(tokens, lengths)
        first = hidden[lengths.cumsum(0) - (1 if self.reads_last else lengths)] - self.first.mean
        first = self.noise.dropout(first, DROPOUT, self.training) + self.first.mean
        state = functional.gelu(pooled + self.first(first))
        logits = functional.linear(state, *self.folded_output())
        if self.own:
            logits = logits + functional.linear(_summaries(hidden, lengths) @ self.mix(), *self.own)
        return state, logits

    def on(self, states: States, positions: Array) -> tuple[Tensor, Tensor]:
        return self.forward(*_read(states, positions))

    @torch.no_grad()
    def on_all(self, states: States, positions: Array) -> tuple[Tensor, Tensor]:
        parts = [self.eval().on(states, batch) for batch in _batches(positions)]
        state, logits = map(torch.cat, zip(*parts, strict=True))
        return state, logits


def _read(states: States, positions: Array) -> tuple[Tensor, Tensor]:
    return states.read(positions), torch.from_numpy(states.lengths[positions])


def _batches(positions: Array) -> list[Array]:
    return np.array_split(positions, math.ceil(len(positions) / BATCH_SIZE))


def _summaries(hidden: Tensor, lengths: Tensor) -> Tensor:
    """Gives each row's first token and the mean of its tokens, as [rows, hidden, 2]."""
    means = torch.segment_reduce(hidden, "mean", lengths=lengths)
    return torch.stack([hidden[lengths.cumsum(0) - lengths], means], -1)


def train_predictor(
    states: States,
    seen: Array,
    unseen: Array,
    teacher: Teacher,
    own: tuple[Tensor, Tensor] | None,
    start: Predictor | None = None,
    tokens: float = TOKENS_SEEN,
) -> Predictor:
    """`start` was trained on like states, and a copy of it needs less training."""
    if start is None:
        with seeded():
            predictor = Predictor(states.read(seen[:BATCH_SIZE]), teacher, own, states.causal)
    else:
        predictor, tokens = deepcopy(start).train(), TOKENS_SEEN_AGAIN
    epochs = _epochs(predictor, states, seen, teacher, tokens)
    if own is None:
        *_, last = epochs
        return last.eval()

    # Where most classes have no picture, a correction learns to name only those that have one.
    def error(each: Predictor) -> float:
        _, logits = each.on_all(states, unseen)
        return float(teacher.loss(logits, teacher.wanted(unseen), each.scale))

    _fit_mix(predictor, own, states, seen, teacher)
    return min(map(deepcopy, chain([predictor], epochs)), key=error)


def _fit_mix(
    predictor: Predictor,
    own: tuple[Tensor, Tensor],
    states: States,
    positions: Array,
    teacher: Teacher,
) -> None:
    summaries = torch.cat([_summaries(*_read(states, batch)) for batch in _batches(positions)])
    parts, wanted = summaries.mT @ own[0].T, teacher.wanted(positions)  # [rows, 2, labels]

    def step() -> Tensor:
        solver.zero_grad()
        loss = teacher.loss(predictor.mix() @ parts + own[1], wanted, predictor.scale)
        loss = loss + 0.1 * predictor.trust.square().sum()  # keeps an unused part finite
        loss.backward()
        return loss.detach()

    solver = torch.optim.LBFGS([predictor.trust], max_iter=30, line_search_fn="strong_wolfe")
    solver.step(step)


def _epochs(
    predictor: Predictor,
    states: States,
    positions: Array,
    teacher: Teacher,
    tokens: float,
) -> Iterator[Predictor]:
    """Trains it in place, and yields it after each epoch."""
    epochs = int(np.clip(round(tokens / states.lengths[positions].sum()), *EPOCHS))
    steps = math.ceil(len(positions) / BATCH_SIZE)
    if not predictor.pools:
        steps = min(
            max(steps, int(states.lengths[positions].sum()) // BATCH_TOKENS), len(positions)
        )
    optimizer = torch.optim.AdamW(predictor.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, total_steps=max(epochs * steps, 20), pct_start=0.1
    )
    for _ in range(epochs):
        for batch in np.array_split(teacher.shuffled(positions, predictor.noise.rng), steps):
            _, logits = predictor.on(states, batch)
            optimizer.zero_grad()
            found, wanted = (teacher.choices(x, batch) for x in (logits, teacher.wanted(batch)))
            teacher.loss(found, wanted, predictor.scale).backward()
            optimizer.step()
            schedule.step()
        yield predictor
