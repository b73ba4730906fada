"""Chooses a generator's exit heads by a quick estimate: its own output head, adapters, or none."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offramp.calibrate.generation.levers.exits import LOSS_PER_HARM
from offramp.calibrate.settings import Settings
from offramp.export.families import Mapper
from offramp.export.generation.adapters import (
    TokenTeacher,
    ridge_adapters,
    train_adapters,
    train_classifier,
)
from offramp.export.generation.examples import TokenExamples
from offramp.export.generation.forcing import decoder_layers, output_embedding, shared_features
from offramp.graphs.spec import TokenExit
from offramp.progress import Bar, say

ESTIMATED_TOKENS, JUDGED_TOKENS = 4_000, 40_000
LEAST_SAVING = 0.2  # of the layers, by the estimate, for which exits are worth a search
ADAPTERS_EDGE = 1.1  # times the saving of the model's own head, for which they are trained

Heads = Mapping[int, Callable[[Tensor], Tensor]]  # by depth: from states to features


def learn_exits(
    model: Any, examples: TokenExamples, settings: Settings, mapper: Mapper
) -> dict[int, TokenExit]:
    if not (examples.learnable and examples.states):
        return {}
    teacher = TokenTeacher(*output_embedding(model), examples.tokens[: examples.seen])
    adapters = ridge_adapters(examples)
    shared: Heads = dict.fromkeys(adapters, lambda x: shared_features(model, x.float()))
    estimate = partial(_saving, examples, teacher, settings, len(decoder_layers(model)))
    own, adapted = estimate(shared), estimate(adapters)
    saving = f"By a quick estimate, exits would save {max(own, adapted):.0%} of the layers"
    if max(own, adapted) < LEAST_SAVING and not settings.measure:
        say(f"{saving}, which is too little. For more, see `offramp finetune`")
        return {}
    if adapts := adapted > ADAPTERS_EDGE * own or own < LEAST_SAVING:
        say(f"{saving}, with adapters")
        train_adapters(adapters, examples, teacher)
    else:
        say(f"{saving}, with the checkpoint's own output head")

    # An adapter errs less on the rows that it learned from, so its classifier gets the others.
    lines, exits = slice(examples.seen, None) if adapts else slice(JUDGED_TOKENS), {}
    wanted = teacher.likeliest(examples.features[lines])[0]
    with Bar("Training the exit classifiers", len(adapters), "exit") as progress:
        for depth, adapter in adapters.items():
            states = examples.states[depth][lines]
            with torch.no_grad():
                agrees = teacher.likeliest((adapter if adapts else shared[depth])(states))[0]
            head = train_classifier(adapter.standard, states, agrees == wanted, mapper)
            exits[depth] = head.model_copy(update=adapter.stored(mapper) if adapts else {})
            progress.update()
    return exits


@torch.no_grad()
def _saving(
    examples: TokenExamples, teacher: TokenTeacher, settings: Settings, layers: int, heads: Heads
) -> float:
    """Estimates the share of the layers that the best single exit saves within the tolerance.

    Its surest tokens leave, until the wrong ones among them have spent that. On average, a wrong
    token can change half of its text.
    """
    lines = slice(examples.seen, min(examples.seen + ESTIMATED_TOKENS, len(examples.tokens)))
    rows = int(np.searchsorted(examples.starts, lines.stop)) - examples.seen_rows
    allowed = 2 * rows * settings.tolerance / LOSS_PER_HARM[settings.consistency or "textual"]
    wanted, savings = teacher.likeliest(examples.features[lines])[0], []
    for depth, head in heads.items():
        tokens, leads = teacher.likeliest(head(examples.states[depth][lines]))
        wrong = (tokens != wanted)[leads.argsort(descending=True)].cumsum(0)
        savings.append(float((wrong <= allowed).float().mean()) * (1 - depth / layers))
    return max(savings)
