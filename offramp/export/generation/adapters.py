"""Trains each exit's adapter by distillation, and then its exit classifier."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from offramp.export.families import Mapper
from offramp.export.generation.examples import TokenExamples
from offramp.export.openmp import small_steps
from offramp.graphs.spec import Linear, Norm, TokenExit
from offramp.progress import Bar

BATCH_SIZE = 512
LEARNING_RATE = 1.5e-3
MOST_EPOCHS = 6
MOST_FLOPS = 1.4e13
RIDGE_TOKENS = 30_000
RIVALS = 1024  # tokens drawn for each batch to compete with those that the model wrote in it
JUDGE_WIDTH = 64
JUDGE_EPOCHS, JUDGE_STEPS = 4, 200


class TokenTeacher(nn.Module):
    """Compares guessed features with the original's through the shared output embedding."""

    weight: Tensor
    bias: Tensor
    odds: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, tokens: Tensor) -> None:
        super().__init__()
        odds = tokens.bincount(minlength=len(weight)).sqrt()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.register_buffer("odds", odds + 0.15 * odds.mean())  # unwritten tokens compete too

    def losses(self, guesses: Iterable[Tensor], features: Tensor, tokens: Tensor) -> list[Tensor]:
        """Cross-entropy with the original's distribution, on a sample of the vocabulary."""
        drawn = torch.multinomial(self.odds, min(RIVALS, len(self.odds)))
        ids = torch.cat([tokens, drawn]).unique()
        weight, bias = self.weight[ids], self.bias[ids]
        wanted = functional.linear(features, weight, bias).softmax(1)
        # A softmax's far tail is denormal, which slows a CPU many times over.
        scores = (functional.linear(guess, weight, bias) for guess in guesses)
        floored = (x.clamp(min=x.detach().amax(1, keepdim=True) - 40) for x in scores)
        wanted = wanted * (wanted > 1e-9)
        return [functional.cross_entropy(x, wanted) for x in floored]

    def best(self, features: Tensor, among: Tensor) -> Tensor:
        weight, bias = self.weight[among], self.bias[among]
        parts = features.split(BATCH_SIZE)
        return torch.cat([functional.linear(part, weight, bias).argmax(1) for part in parts])


class Adapter(nn.Module):
    """The torch twin of the exit in `offramp.graphs.generation.stages`. It reads `unit` states."""

    gain: Tensor
    centre: Tensor
    mean: Tensor
    spread: Tensor

    def __init__(self, states: Tensor, features: Tensor) -> None:
        """Starts as the ridge regression of `features` on `states`."""
        super().__init__()
        width = states.shape[1]
        self.up, self.features = nn.Linear(width, width), nn.Linear(2 * width, width)
        self.judge, self.verdict = nn.Linear(2 * width, JUDGE_WIDTH), nn.Linear(JUDGE_WIDTH, 1)
        size = states.square().mean(0).sqrt()
        self.register_buffer("gain", 1 / (size + 0.1 * size.median() + 1e-8))
        self.register_buffer("centre", (states * self.gain).mean(0))
        self.register_buffer("mean", features.mean(0))
        self.register_buffer("spread", features.std(0, correction=0) + 1e-8)
        x, y = states * self.gain - self.centre, (features - self.mean) / self.spread
        solved = torch.linalg.solve(x.T @ x + 1e-3 * len(x) * torch.eye(width), x.T @ y)
        with torch.no_grad():
            self.features.weight.copy_(functional.pad(solved.T, (0, width)))
            self.features.bias.zero_()

    def inner(self, states: Tensor) -> Tensor:
        x = states.float() * self.gain - self.centre
        return torch.cat([x, self.up(x).relu()], 1)

    def forward(self, states: Tensor) -> Tensor:
        return torch.addcmul(self.mean, self.features(self.inner(states)), self.spread)

    def logit(self, inner: Tensor) -> Tensor:
        judged = self.judge(functional.dropout(inner, 0.2, self.training)).relu()
        return torch.squeeze(self.verdict(judged), 1)

    def stored(self, m: Mapper) -> TokenExit:
        def folded(module: nn.Linear, scale: Any = 1.0, shift: Any = 0.0) -> Linear:
            bias = module.bias - module.weight[:, : len(self.centre)] @ self.centre
            return Linear(
                weight=m.array(module.weight.T * scale),
                bias=m.array(bias * scale + shift),
            )

        return TokenExit(
            norm=Norm(weight=m.array(self.gain), bias=None, epsilon=1e-6),
            up=folded(self.up),
            features=folded(self.features, self.spread, self.mean),
            judge=folded(self.judge),
            verdict=m.linear(self.verdict),
        )


@small_steps()
def train_adapters(examples: TokenExamples, teacher: TokenTeacher) -> dict[int, Adapter]:
    seen, features = examples.seen, examples.features
    first = slice(min(seen, RIDGE_TOKENS))
    adapters = {d: Adapter(x[first].float(), features[first]) for d, x in examples.states.items()}
    width = features.shape[1]
    per_token = len(adapters) * width * (16 * width + 4 * (RIVALS + BATCH_SIZE // 2))
    steps = math.ceil(min(MOST_EPOCHS * seen, MOST_FLOPS / per_token) / BATCH_SIZE)
    parameters = [p for adapter in adapters.values() for p in adapter.parameters()]
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=0.05, fused=True)
    with Bar("Training the adapters", steps, "step") as progress:
        for _, batch in zip(descent(optimizer, steps), shuffled(seen, BATCH_SIZE), strict=False):
            guesses = (adapters[d](states[batch]) for d, states in examples.states.items())
            losses = teacher.losses(guesses, features[batch], examples.tokens[batch])
            torch.stack(losses).sum().backward()
            progress.update()
    return adapters


@small_steps()
def train_classifiers(
    adapters: Mapping[int, Adapter],
    states: Mapping[int, Tensor],
    features: Tensor,
    teacher: TokenTeacher,
) -> None:
    """Each learns whether its adapter names the last layer's token, on rows new to the adapter."""
    among = teacher.odds.topk(min(len(teacher.odds), 8192)).indices
    wanted = teacher.best(features, among)
    steps = max(JUDGE_STEPS, JUDGE_EPOCHS * len(features) // 256)
    with Bar("Training the exit classifiers", len(adapters), "exit") as progress:
        for depth, adapter in adapters.items():
            with torch.no_grad():
                inner = adapter.inner(states[depth])
                agrees = (teacher.best(adapter(states[depth]), among) == wanted).float()
            parameters = [*adapter.judge.parameters(), *adapter.verdict.parameters()]
            optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=0.3, fused=True)
            for _, batch in zip(descent(optimizer, steps), shuffled(len(inner), 256), strict=False):
                logit = adapter.logit(inner[batch])
                functional.binary_cross_entropy_with_logits(logit, agrees[batch]).backward()
            progress.update()


def descent(optimizer: torch.optim.Optimizer, steps: int) -> Iterator[None]:
    """Steps after each turn of the caller's loop, with a rate that rises briefly and then falls."""
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.05 * steps + 1), 1 - step / steps)
    )
    for _ in range(steps):
        optimizer.zero_grad()
        yield
        optimizer.step()
        schedule.step()


def shuffled(count: int, size: int) -> Iterator[Tensor]:
    """Yields batches of indices, epoch after epoch."""
    while True:
        yield from torch.randperm(count).tensor_split(math.ceil(count / size))
