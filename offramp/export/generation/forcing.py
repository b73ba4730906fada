"""The torch model's states while it reads a given output (teacher forcing)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from offramp.export.families import GENERATORS

REMEMBERED_BYTES = 2 << 30

Pair = tuple[list[int], list[int]]  # the input's tokens, and the output's


def decoder_layers(model: Any) -> Any:
    return model.get_submodule(GENERATORS[model.config.model_type].layers)


class _Tap(nn.Module):
    """Stands in for the output embedding, whose scores are the costliest part and not needed."""

    def forward(self, features: Tensor) -> Tensor:
        self.features = features
        return features[..., :1]


class Memories:
    """A frozen encoder's states for the batches that it has read, while there is room."""

    def __init__(self, model: Any) -> None:
        self._model, self._room = model, REMEMBERED_BYTES
        self._kept: dict[bytes, Tensor] = {}

    def of(self, inputs: dict[str, Tensor]) -> Tensor:
        key = b"".join(each.numpy(force=True).tobytes() for each in inputs.values())
        if (found := self._kept.get(key)) is None:
            found = self._model.get_encoder()(**inputs).last_hidden_state
            if found.nbytes <= self._room:
                self._kept[key], self._room = found, self._room - found.nbytes
        return found


def forced(
    model: Any, start: int | None, pairs: Sequence[Pair], memories: Memories | None = None
) -> tuple[list[Tensor], Tensor]:
    """Gives each decoder layer's output, and the features, for the tokens that may exit.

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
    inputs: dict[str, Any] = {
        "input_ids": padded(sources),
        "attention_mask": padded([[1] * len(x) for x in sources]),
    }
    if start is not None:
        inputs |= {"encoder_outputs": (memories.of(inputs),)} if memories else {}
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
