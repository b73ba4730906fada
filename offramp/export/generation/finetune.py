"""Trains the decoder's layers, and the adapters with them, so that early states settle a token.

The loss is CALM's: one term for each layer i, weighted i / sum(j). The target is the original's
own distribution, since the certificate compares with the original and no labels are needed.
"""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offramp.export.generation.adapters import Adapter, TokenTeacher, shuffled
from offramp.export.generation.budget import Timed, counted
from offramp.export.generation.examples import TokenExamples, unit
from offramp.export.generation.forcing import Memories, decoder_layers, forced

BATCH_TOKENS = 512  # output tokens
RELATIVE_RATE = 4e-3  # of each weight's root mean square, as T5's differ a hundredfold
ADAPTER_RATE = 3e-4
MOST_EPOCHS = 4
WARM_UP = 0.05  # of the budget
MOST_FLOPS = {"cpu": 4e13, "cuda": 3e16}


def finetune(
    model: Any,
    start: int | None,
    adapters: Mapping[int, Adapter],
    examples: TokenExamples,
    teacher: TokenTeacher,
    timed: Timed | None,
) -> tuple[dict[int, Tensor], Tensor]:
    """Changes `model`. Returns its new states by exit, and its features, on the held-back rows."""
    key = _digest(model, examples) if timed else ""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    modules = [model, teacher, *adapters.values()]
    for module in modules:
        module.to(device)
    layers = decoder_layers(model).requires_grad_(True)
    groups = [
        {"params": [p], "lr": RELATIVE_RATE * max(float(p.detach().square().mean().sqrt()), 1e-3)}
        for p in layers.parameters()
    ]
    groups += [{"params": list(a.parameters()), "lr": ADAPTER_RATE} for a in adapters.values()]
    optimizer = torch.optim.Adam(groups, fused=True)
    weights = torch.arange(1.0, len(layers) + 1, device=device)
    weights /= weights.sum()
    # A layer with no exit of its own borrows the nearest adapter.
    nearest = [adapters[min(adapters, key=lambda d: abs(d - i))] for i in range(1, len(layers))]

    seen = _batches(examples, range(examples.seen_rows))
    title = f"Fine-tuning the decoder on the {device} device"
    if timed:
        parts = {"layers": layers, "optimizer": optimizer} | {
            str(d): a for d, a in adapters.items()
        }
        shares = timed.shares(parts, key, title)
    else:
        read = sum(len(a) + len(b) for a, b in examples.pairs[: examples.seen_rows])
        epoch = 6 * read * sum(p.numel() for p in layers.parameters())
        shares = counted(math.ceil(len(seen) * min(MOST_EPOCHS, MOST_FLOPS[device] / epoch)), title)
    peaks, memories = [group["lr"] for group in optimizer.param_groups], Memories(model)
    for share, index in zip(shares, shuffled(len(seen), 1), strict=False):
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * min(0.1 + share / WARM_UP, 1 - share)
        rows = seen[int(index)]
        lines = np.concatenate([np.arange(*examples.starts[r : r + 2]) for r in rows])
        states, features = forced(model, start, [examples.pairs[r] for r in rows], memories)
        guesses = [a(unit(state)) for a, state in zip(nearest, states, strict=False)]
        targets = examples.features[lines].to(device), examples.tokens[lines].to(device)
        optimizer.zero_grad()
        (torch.stack(teacher.losses([*guesses, features], *targets)) @ weights).backward()
        optimizer.step()

    found = []
    with torch.no_grad():
        for rows in _batches(examples, range(examples.seen_rows, len(examples.pairs))):
            states, features = forced(model, start, [examples.pairs[r] for r in rows])
            found.append([*(unit(states[d - 1]).cpu() for d in adapters), features.cpu()])
    for module in modules:
        module.cpu()
    *columns, features = map(torch.cat, zip(*found, strict=True))
    return dict(zip(adapters, columns, strict=True)), features


def _digest(model: Any, examples: TokenExamples) -> str:
    """Hashes the model and the inputs. Its texts may differ by a tie on another CPU."""
    digest = hashlib.sha256(repr([source for source, _ in examples.pairs]).encode())
    for parameter in model.parameters():
        digest.update(parameter.detach().contiguous().numpy())
    return digest.hexdigest()


def _batches(examples: TokenExamples, rows: range) -> list[list[int]]:
    """Rows of like length together, with a bound on the inputs' tokens too."""
    counts = np.diff(examples.starts)
    batches: list[list[int]] = []
    room = 0.0
    for row in sorted((r for r in rows if counts[r]), key=lambda r: counts[r]):
        if room <= 0:
            batches.append([])
            room = BATCH_TOKENS
        batches[-1].append(row)
        room -= max(counts[row], len(examples.pairs[row][0]) / 4)
    return batches
