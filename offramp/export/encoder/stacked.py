"""A bare encoder with sentence-transformers' modules after it: an embedding model or a reranker."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.modeling_outputs import SequenceClassifierOutput

from offramp.runtime.errors import OfframpError

# By torch's class name, the spec's.
DENSE_ACTIVATIONS = {
    "Identity": None,
    "GELU": "gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "Tanh": "tanh",
}
POOLED = "sentence_embedding"  # the name under which a Pooling module leaves its vector
STEPS = ("Dense", "LayerNorm", "Normalize")


class Stacked(nn.Module):
    """A stack of modules that answers as a sequence classifier, so that export takes it.

    The modules are sentence-transformers' own, from its pooling on. `result` names the value that
    it returns, and `kept` how many of that value's numbers, if not all.
    """

    def __init__(
        self, source: str, body: Any, modules: Sequence[Any], result: str, kept: int | None = None
    ) -> None:
        super().__init__()
        used = [each for each in modules if type(each).__name__ != "Dropout"]
        if causes := _unsupported(used, result):
            raise OfframpError(f"{source} has {'; '.join(causes)}: not supported")
        self.base_model, self.config, self._result = body, body.config, result
        self.pooling, *self.steps = used
        mode = self.pooling.pooling_mode
        self.pooling_modes: Any = (mode,) if isinstance(mode, str) else tuple(mode)
        sizes = [each.linear.out_features for each in self.steps if hasattr(each, "linear")]
        size = [len(self.pooling_modes) * self.config.hidden_size, *sizes][-1]
        self.outputs: int = min(size, kept or size)
        self.normalized = self.outputs == size and type(used[-1]).__name__ == "Normalize"

    def get_input_embeddings(self) -> Any:
        return self.base_model.get_input_embeddings()

    def forward(self, input_ids: torch.Tensor, **options: Any) -> Any:
        """Runs rows that have no padding."""
        found = self.base_model(input_ids=input_ids, **options)
        features = {"token_embeddings": found[0], "attention_mask": torch.ones_like(input_ids)}
        for module in (self.pooling, *self.steps):
            features = module(features)
        logits: Any = features[self._result][:, : self.outputs]
        return SequenceClassifierOutput(logits=logits, hidden_states=found.hidden_states)


def _unsupported(modules: Sequence[Any], result: str) -> list[str]:
    """Each module must read what the one before it wrote."""
    names = [type(each).__name__ for each in modules]
    causes = [
        f"the module {x}" for at, x in enumerate(names) if x not in (STEPS if at else ["Pooling"])
    ]
    if causes or not modules:
        return causes or ["no Pooling module"]
    latest = POOLED
    for name, module in zip(names[1:], modules[1:], strict=True):
        if (read := getattr(module, "module_input_name", POOLED)) != latest:
            causes.append(f"a {name} module that reads {read!r}, and not {latest!r}")
        latest = getattr(module, "module_output_name", POOLED)
        if (
            name == "Dense"
            and (used := type(module.activation_function).__name__) not in DENSE_ACTIVATIONS
        ):
            causes.append(f"a Dense module with the activation {used}")
    return causes + [f"modules that end in {latest!r}, and not {result!r}"] * (latest != result)
