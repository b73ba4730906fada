"""What all mappers share: the options that they accept, and copying modules into a spec."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from offramp.export.stacked import DENSE_ACTIVATIONS, Stacked
from offramp.graphs.spec import (
    Attention,
    Dense,
    Embedding,
    EncoderSpec,
    Layer,
    Linear,
    Mlp,
    Modules,
    Norm,
    Positions,
    Weight,
)
from offramp.graphs.weights import WeightStore
from offramp.runtime.errors import OfframpError

# transformers' names, to the spec's.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}

# Options that a checkpoint may set, with the values that the mappers implement.
OPTIONS: dict[str, tuple[object, ...]] = {
    "hidden_act": tuple(ACTIVATIONS),
    "activation": tuple(ACTIVATIONS),
    "hidden_activation": tuple(ACTIVATIONS),
    "classifier_activation": tuple(ACTIVATIONS),
    "pooler_hidden_act": tuple(ACTIVATIONS),
    "conv_act": tuple(ACTIVATIONS),
    "classifier_pooling": ("cls", "mean"),
    "num_channels": (3,),
    "is_decoder": (False,),
    "add_cross_attention": (False,),
    "position_embedding_type": ("absolute",),
    "inner_group_num": (1,),
    "quantization_config": (None,),
}


def check_options(config: Any) -> None:
    found = {name: getattr(config, name, accepted[0]) for name, accepted in OPTIONS.items()}
    refused = [
        f"{name}={value!r} (supported: {', '.join(map(str, OPTIONS[name]))})"
        for name, value in found.items()
        if value not in OPTIONS[name]
    ]
    if refused:
        raise OfframpError(f"unsupported {config.model_type} options: {'; '.join(refused)}")


class Mapper:
    """Copies torch modules into a weight store."""

    def __init__(self, store: WeightStore, processor: Any = None) -> None:
        self._store, self.processor = store, processor  # of an image model

    def array(self, tensor: Any) -> Weight:
        return self._store.add(tensor.detach().numpy())

    def affine(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """From torch's layout, [outputs, inputs]."""
        return Linear(weight=self.array(weight.T), bias=self._bias(bias, len(weight)))

    def linear(self, module: nn.Linear) -> Linear:
        return self.affine(module.weight, module.bias)

    def parts(self, module: Any, count: int) -> list[Linear]:
        """Of several maps that are stored as one."""
        biases = [None] * count if module.bias is None else module.bias.chunk(count)
        return list(map(self.affine, module.weight.chunk(count), biases))

    def norm(self, module: nn.LayerNorm) -> Norm:
        weight = self.array(module.weight)
        return Norm(weight=weight, bias=self._bias(module.bias, *weight.shape), epsilon=module.eps)

    def _bias(self, bias: Tensor | None, size: int) -> Weight:
        return self.array(torch.zeros(size) if bias is None else bias)

    def mlp(self, up: nn.Linear, activation: str, down: nn.Linear) -> Mlp:
        return Mlp(up=self.linear(up), activation=ACTIVATIONS[activation], down=self.linear(down))

    def attention(
        self, num_heads: int, *modules: nn.Linear, positions: Positions | None = None
    ) -> Attention:
        query, key, value, output = map(self.linear, modules)
        return Attention(
            query=query,
            key=key,
            value=value,
            output=output,
            num_heads=num_heads,
            positions=positions,
        )

    def embedding(
        self, module: Any, padding_id: int | None = None, projection: nn.Linear | None = None
    ) -> Embedding:
        types = getattr(module, "token_type_embeddings", None)
        return Embedding(
            words=self.array(module.word_embeddings.weight),
            positions=self.array(module.position_embeddings.weight),
            types=None if types is None else self.array(types.weight),
            padding_id=padding_id,
            norm=self.norm(module.LayerNorm),
            projection=None if projection is None else self.linear(projection),
        )

    def encoder(
        self,
        model: Any,
        embedding: Embedding,
        layers: Iterable[Layer],
        of_sequences: Callable[[], Mlp],
    ) -> EncoderSpec:
        """A model that answers for each token ends in one linear map, whatever its family."""
        parts: dict[str, Any] = {"embedding": embedding, "layers": tuple(layers)}
        if isinstance(model, Stacked):
            return self.stacked(model, **parts)
        if last := last_map(model):
            return EncoderSpec(**parts, classifier=self.linear(last), pooling="tokens")
        return EncoderSpec(**parts, classifier=of_sequences())

    def stacked(self, model: Stacked, **parts: Any) -> EncoderSpec:
        """`parts` are those of the spec that come before sentence-transformers' modules."""
        steps = tuple(map(self._step, model.steps))
        modules = Modules(pooling=model.pooling_modes, steps=steps, outputs=model.outputs)
        alone = modules.pooling == ("cls",)
        return EncoderSpec(**parts, classifier=modules, pooling="first" if alone else "modules")

    def _step(self, module: Any) -> Dense | Norm | Literal["normalize"]:
        if type(module).__name__ != "Dense":
            return self.norm(module.norm) if hasattr(module, "norm") else "normalize"
        return Dense(
            map=self.linear(module.linear),
            activation=DENSE_ACTIVATIONS[type(module.activation_function).__name__],
            residual=module.use_residual,
            shortcut=self.linear(module.residual) if hasattr(module, "residual") else None,
        )


def last_map(model: Any) -> Any:
    """Of a model that answers for each token, or None."""
    if type(model).__name__.endswith(("ForTokenClassification", "ForQuestionAnswering")):
        return getattr(model, "qa_outputs", None) or model.classifier
    return None


def distances(positions: int) -> Tensor:
    """The lines of a table by distance."""
    return torch.arange(1 - positions, positions)
