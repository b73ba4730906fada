"""The torch model's states while it reads a given output (teacher forcing)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from offramp.export.generation.families import GENERATORS

Pair = tuple[list[int], list[int]]  # the input's tokens, and the output's


def decoder_layers(model: Any) -> Any:
    return model.get_submodule(GENERATORS[model.config.model_type].layers)


class _Tap(nn.Module):
    """Stands in for the output embedding, whose scores are the costliest part and not needed."""

    def forward(self, features: Tensor) -> Tensor:
        self.features = features
        return features[..., :1]


def forced(model: Any, start: int | None, pairs: Sequence[Pair]) -> tuple[list[Tensor], Tensor]:
    """Each decoder layer's output, and the features: [tokens, width] for the tokens that may exit.

    Those are all output tokens in order, less each row's first in a decoder-only model.
    """

    def padded(rows: Sequence[Sequence[int]]) -> Tensor:
        tensors = [torch.tensor(row, dtype=torch.int64) for row in rows]
        return pad_sequence(tensors, batch_first=True).to(model.device)

    leads = [source if start is None else [start] for source, _ in pairs]
    ids = [lead + output[:-1] for lead, (_, output) in zip(leads, pairs, strict=True)]
    unread = [len(lead) if start is None else 0 for lead in leads]
    wanted = padded([[0] * n + [1] * (len(x) - n) for n, x in zip(unread, ids, strict=True)]).bool()
    sources = ids if start is None else [source for source, _ in pairs]
    inputs = {
        "input_ids": padded(sources),
        "attention_mask": padded([[1] * len(x) for x in sources]),
    }
    if start is not None:
        inputs["decoder_input_ids"] = padded(ids)

    states: list[Tensor] = []

    def keep(_: nn.Module, __: Any, output: Any) -> None:
        states.append((output[0] if isinstance(output, tuple) else output)[wanted])

    hooks = [layer.register_forward_hook(keep) for layer in decoder_layers(model)]
    head, model.lm_head = model.lm_head, _Tap()
    try:
        model(**inputs, use_cache=False)
        return states, model.lm_head.features[wanted]
    finally:
        model.lm_head = head
        for hook in hooks:
            hook.remove()
