"""The torch model's states while it reads a given output (teacher forcing)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from offramp.export.families import GENERATORS
from offramp.export.families.seq2seq import t5_output_scale

REMEMBERED_BYTES = 2 << 30

Pair = tuple[list[int], list[int]]  # the input's tokens, and the output's


def decoder_layers(model: Any) -> Any:
    return model.get_submodule(GENERATORS[model.config.model_type].layers)


def output_embedding(model: Any) -> tuple[Tensor, Tensor]:
    weight = model.lm_head.weight
    return weight, getattr(model, "final_logits_bias", weight.new_zeros(1, len(weight)))[0]


def shared_features(model: Any, states: Tensor) -> Tensor:
    """Turns any layer's states into what the output embedding reads, as it does the last one's."""
    config = model.config
    if norm := GENERATORS[config.model_type].final_norm:
        states = model.get_submodule(norm)(states)
    return states * t5_output_scale(config)


class _Tap(nn.Module):
    """Stands in for the output embedding, whose scores are the costliest part and not needed."""

    def forward(self, features: Tensor) -> Tensor:
        self.features = features
        return features[..., :1]


class Memories:
    """A frozen encoder's states for the inputs that it has read, while there is room."""

    def __init__(self, model: Any) -> None:
        self._model, self._room = model, REMEMBERED_BYTES
        self._kept: dict[tuple[int, ...], Tensor] = {}

    @torch.no_grad()
    def of(self, sources: Sequence[list[int]]) -> BaseModelOutput:
        keys, device = list(map(tuple, sources)), self._model.device
        found = {key: self._kept[key] for key in keys if key in self._kept}
        if new := [key for key in keys if key not in found]:
            mask = padded([[1] * len(key) for key in new], device)
            read = self._model.get_encoder()(input_ids=padded(new, device), attention_mask=mask)
            halved = torch.is_autocast_enabled(device.type)  # as the products will read them
            for key, states in zip(new, read.last_hidden_state, strict=True):
                found[key] = (states.bfloat16() if halved else states)[: len(key)].clone()
                if found[key].nbytes <= self._room:
                    self._kept[key], self._room = found[key], self._room - found[key].nbytes
        states = pad_sequence([found[key] for key in keys], batch_first=True)
        return BaseModelOutput(last_hidden_state=states)


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.int64) for row in rows]
    return pad_sequence(tensors, batch_first=True).to(device)


def forced(
    model: Any, start: int | None, pairs: Sequence[Pair], memories: Memories | None = None
) -> tuple[list[Tensor], Tensor]:
    """Gives each decoder layer's output, and the features, for the tokens that may exit.

    Those are all output tokens in order, less each row's first in a decoder-only model.
    """
    on_device = partial(padded, device=model.device)
    leads = [source if start is None else [start] for source, _ in pairs]
    ids = [lead + output[:-1] for lead, (_, output) in zip(leads, pairs, strict=True)]
    unread = [len(lead) if start is None else 0 for lead in leads]
    marks = [[0] * n + [1] * (len(x) - n) for n, x in zip(unread, ids, strict=True)]
    wanted = on_device(marks).bool()
    sources = ids if start is None else [source for source, _ in pairs]
    inputs: dict[str, Any] = {
        "input_ids": on_device(sources),
        "attention_mask": on_device([[1] * len(x) for x in sources]),
    }
    if start is not None:
        inputs |= {"encoder_outputs": memories.of(sources)} if memories else {}
        inputs["decoder_input_ids"] = on_device(ids)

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
