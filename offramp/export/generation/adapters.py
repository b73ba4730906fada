"""Trains each exit's adapter by distillation, and its exit classifier."""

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
COMMON = 4096  # tokens among which an exit is compared with the last layer
JUDGE_WIDTH = 64
JUDGE_EPOCHS, JUDGE_STEPS = 4, 200


def floored(scores: Tensor) -> Tensor:
    """Lifts a softmax's far tail, which would be denormal and slow a CPU many times over."""
    return scores.clamp(min=scores.detach().amax(1, keepdim=True) - 40)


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
        scores = (floored(functional.linear(guess, weight, bias)) for guess in guesses)
        wanted = wanted * (wanted > 1e-9)
        return [functional.cross_entropy(x, wanted) for x in scores]

    def likeliest(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Gives each line's best token of the commoner ones, and its lead over the second."""
        among = self.odds.topk(min(len(self.odds), COMMON)).indices
        weight, bias = self.weight[among], self.bias[among]
        found = [functional.linear(x, weight, bias).topk(2) for x in features.split(BATCH_SIZE)]
        scores, tokens = map(torch.cat, zip(*found, strict=True))
        return tokens[:, 0], scores[:, 0] - scores[:, 1]


class Standardizer(nn.Module):
    """Gives the dimensions of `unit` states a like size, and no mean."""

    gain: Tensor
    centre: Tensor

    def __init__(self, states: Tensor) -> None:
        super().__init__()
        size = states.square().mean(0).sqrt()
        self.register_buffer("gain", 1 / (size + 0.1 * size.median() + 1e-8))
        self.register_buffer("centre", (states * self.gain).mean(0))

    def forward(self, states: Tensor) -> Tensor:
        return states.float() * self.gain - self.centre

    def folded(self, m: Mapper, module: nn.Linear, scale: Any = 1.0, shift: Any = 0.0) -> Linear:
        """Stores a map that reads these states first, with the mean in its bias."""
        bias = module.bias - module.weight[:, : len(self.centre)] @ self.centre
        return Linear(weight=m.array(module.weight.T * scale), bias=m.array(bias * scale + shift))


class Adapter(nn.Module):
    """The torch twin of the exit in `offramp.graphs.generation.stages`. It reads `unit` states."""

    mean: Tensor
    spread: Tensor

    def __init__(self, states: Tensor, features: Tensor) -> None:
        """Starts as the ridge regression of `features` on `states`."""
        super().__init__()
        width, self.standard = states.shape[1], Standardizer(states)
        self.up, self.features = nn.Linear(width, width), nn.Linear(2 * width, width)
        self.register_buffer("mean", features.mean(0))
        self.register_buffer("spread", features.std(0, correction=0) + 1e-8)
        x, y = self.standard(states), (features - self.mean) / self.spread
        solved = torch.linalg.solve(x.T @ x + 1e-3 * len(x) * torch.eye(width), x.T @ y)
        with torch.no_grad():
            self.features.weight.copy_(functional.pad(solved.T, (0, width)))
            self.features.bias.zero_()

    def forward(self, states: Tensor) -> Tensor:
        x = self.standard(states)
        inner = torch.cat([x, self.up(x).relu()], 1)
        return torch.addcmul(self.mean, self.features(inner), self.spread)

    def stored(self, m: Mapper) -> dict[str, Linear]:
        features = self.standard.folded(m, self.features, self.spread, self.mean)
        return {"up": self.standard.folded(m, self.up), "features": features}


def ridge_adapters(examples: TokenExamples) -> dict[int, Adapter]:
    first, features = slice(min(examples.seen, RIDGE_TOKENS)), examples.features
    return {d: Adapter(x[first].float(), features[first]) for d, x in examples.states.items()}


@small_steps()
def train_adapters(
    adapters: Mapping[int, Adapter], examples: TokenExamples, teacher: TokenTeacher
) -> None:
    seen, features = examples.seen, examples.features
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


@small_steps()
def train_classifier(
    standard: Standardizer, states: Tensor, agrees: Tensor, m: Mapper
) -> TokenExit:
    """Learns from a layer's states alone whether its exit names the last layer's token."""
    judge, verdict = nn.Linear(states.shape[1], JUDGE_WIDTH), nn.Linear(JUDGE_WIDTH, 1)
    network = nn.Sequential(standard, nn.Dropout(0.2), judge, nn.ReLU(), verdict)
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=0.3, fused=True)
    steps = max(JUDGE_STEPS, JUDGE_EPOCHS * len(states) // 256)
    for _, batch in zip(descent(optimizer, steps), shuffled(len(states), 256), strict=False):
        logit = network(states[batch])[:, 0]
        functional.binary_cross_entropy_with_logits(logit, agrees[batch].float()).backward()
    return TokenExit(
        norm=Norm(weight=m.array(standard.gain), bias=None, epsilon=1e-6),
        judge=standard.folded(m, judge),
        verdict=m.linear(verdict),
    )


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
