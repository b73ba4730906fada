"""Trains a decoder's layers, so that the shared output head can read a token from any of them.

The loss is CALM's: a cross-entropy at each layer i, weighted i / sum(j). Half of each target is the
text. The other half is the stock model's distribution for the last layer, which keeps a small file
from being learned by heart, and the last layer's for the others, since exits must agree with it.
"""

import math
import random
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from offramp.data.units import SEED
from offramp.export.finetune.budget import Budget
from offramp.export.generation.adapters import floored
from offramp.export.generation.examples import unit
from offramp.export.generation.forcing import (
    Memories,
    Pair,
    decoder_layers,
    forced,
    output_embedding,
    shared_features,
)
from offramp.progress import Bar

BATCH_TOKENS = 512  # output tokens
RELATIVE_RATE = 4e-3  # of each weight's root mean square, as T5's differ a hundredfold
PROBE_RATE, PROBE_WEIGHT = 1e-3, 1.0
MOST_EPOCHS = 12
WARM_UP = 0.03  # of the budget
RIVALS = 1024  # tokens drawn for each batch to compete with those that it holds
LIKELIEST = 8  # tokens that stand for the stock model's distribution


def train(model: Any, stock: Any, start: int | None, pairs: list[Pair], budget: Budget) -> float:
    """Changes `model` until the budget or `MOST_EPOCHS` are spent, and returns the epochs."""
    layers, batches = decoder_layers(model).requires_grad_(True), _batches(pairs, start)
    loss = _Loss(model, len(layers), pairs).to(model.device)
    groups: list[dict[str, Any]] = [
        {"params": [p], "lr": RELATIVE_RATE * max(float(p.detach().square().mean().sqrt()), 1e-3)}
        for p in layers.parameters()
    ]
    groups.append({"params": list(loss.parameters()), "lr": PROBE_RATE})
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)
    peaks, step = [group["lr"] for group in groups], int(budget.state.get("step", 0))
    parts: dict[str, Any] = {"layers": layers, "loss": loss, "optimizer": optimizer}
    for name in parts.keys() & budget.state.keys():
        parts[name].load_state_dict(budget.state[name])
    began = budget.state.setdefault("began", budget.spent)

    def save() -> None:
        budget.save(step=step, **{name: part.state_dict() for name, part in parts.items()})

    @cache
    @torch.no_grad()
    def likeliest(index: int) -> tuple[Tensor, Tensor]:
        """Gives the stock model's likeliest tokens for a batch, with their probabilities."""
        features = forced(stock, start, batches[index], memories)[1]
        scores, ids = loss.scores(features).topk(LIKELIEST)
        return ids, scores.float().softmax(1)

    def done() -> float:
        by_time = (budget.spent - began) / max(budget.total - began, 1e-9)
        return float(max(by_time, step / (MOST_EPOCHS * len(batches))))

    order, memories = _shuffled(len(batches)), Memories(stock)
    with Bar(f"Fine-tuning on the {model.device.type} device", 100, "part") as progress:
        progress.update(shown := int(100 * done()))
        while (share := done()) < 1:
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * min(0.1 + share / WARM_UP, 1 - share)
            batch = batches[order[step]]
            with _fast_products(model.device):
                states, features = forced(model, start, batch, memories)
                tokens = [x for _, output in batch for x in output[start is None :]]
                exits = [shared_features(model, state) for state in states[:-1]]
                value = loss(states, [*exits, features], likeliest(order[step]), tokens, batch)
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
            step += 1
            if budget.tick():
                save()
            progress.update(int(100 * share) - shown)
            shown = int(100 * share)
    save()
    layers.requires_grad_(False)
    return step / len(batches)


def _fast_products(device: torch.device) -> torch.autocast:
    """Makes a context with matrix products in bf16, where the hardware has instructions for it."""
    native = (
        torch.cuda.is_bf16_supported(including_emulation=False)
        if device.type == "cuda"
        else torch.cpu._is_avx512_bf16_supported()
    )
    return torch.autocast(device.type, torch.bfloat16, enabled=native)


class _Loss(nn.Module):
    """CALM's loss, on a sample of the vocabulary.

    A linear probe at each layer also learns whether that layer names the last one's token. The
    probes are thrown away, but they leave that fact in the states, for an exit classifier to find.
    """

    chances: Tensor
    shares: Tensor

    def __init__(self, model: Any, layers: int, pairs: Sequence[Pair]) -> None:
        super().__init__()
        weight, self._bias = output_embedding(model)
        self._weight = weight - weight.mean(0)  # scores near 0 lose least in bf16
        size, width = self._weight.shape
        odds = torch.tensor([x for _, output in pairs for x in output]).bincount(minlength=size)
        odds = odds.sqrt() + 0.3 * odds.sqrt().mean()  # unwritten tokens compete too
        self.register_buffer("chances", (RIVALS * odds / odds.sum()).clamp(max=1), False)
        self.register_buffer(
            "shares", torch.arange(1, layers + 1) / math.comb(layers + 1, 2), False
        )
        self.probes = nn.ModuleList(nn.Linear(width, 1) for _ in range(layers - 1))

    def scores(self, features: Tensor) -> Tensor:
        return functional.linear(features, self._weight, self._bias)

    def forward(
        self,
        states: list[Tensor],
        features: list[Tensor],
        stock: tuple[Tensor, Tensor],
        tokens: list[int],
        batch: Sequence[Pair],
    ) -> Tensor:
        chances, written = self.chances.clone(), self.chances.new_tensor(tokens, dtype=torch.int64)
        chances[[x for source, output in batch for x in (*source, *output)]] = 1
        chances[stock[0]] = 1
        ids = torch.bernoulli(chances).nonzero()[:, 0]
        # A token that is seldom drawn stands for all those that were not.
        weight, bias = self._weight[ids], self._bias[ids]
        surplus, places = -chances[ids].log(), torch.searchsorted(ids, written)
        *early, last = (functional.linear(x, weight).float() + bias for x in features)
        text = torch.zeros_like(last).scatter_(1, places[:, None], 0.5)
        of_stock = text.scatter_add(1, torch.searchsorted(ids, stock[0]), stock[1] / 2)
        of_last, best = (last.detach() + surplus).softmax(1), last.argmax(1)
        of_last = text + of_last * (of_last > 1e-9) / 2
        terms = []
        for scores, state, probe in zip(early, states, self.probes, strict=False):
            agrees, guess = (scores.argmax(1) == best).float(), probe(unit(state))[:, 0].float()
            doubt = functional.binary_cross_entropy_with_logits(guess, agrees)
            entropy = functional.cross_entropy(floored(scores + surplus), of_last)
            terms.append(entropy + PROBE_WEIGHT * doubt)
        terms.append(functional.cross_entropy(floored(last + surplus), of_stock))
        return (torch.stack(terms) * self.shares).sum()


def _batches(pairs: Sequence[Pair], start: int | None) -> list[list[Pair]]:
    """Puts rows of like length together, with a bound on the inputs' tokens too."""
    batches: list[list[Pair]] = []
    room = 0.0
    for source, output in sorted(pairs, key=lambda pair: (len(pair[1]), len(pair[0]))):
        if room <= 0:
            batches.append([])
            room = BATCH_TOKENS
        batches[-1].append((source, output))
        room -= max(len(output), len(source) / (2 if start is None else 8))
    return batches


def _shuffled(count: int) -> list[int]:
    rng = random.Random(SEED)
    return [index for _ in range(MOST_EPOCHS) for index in rng.sample(range(count), count)]
