"""What all mappers share: the options that they accept, and copying modules into a spec."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from offramp.export.encoder.stacked import DENSE_ACTIVATIONS, Stacked
from offramp.graphs.spec import (
    Attention,
    Dense,
    EncoderSpec,
    InputEmbedding,
    Layer,
    Linear,
    Mlp,
    Modules,
    Norm,
    Positions,
    Weight,
)
from offramp.graphs.weights import WeightStore
from offramp.runtime.errors import OfframpError, look_up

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
    "attn_logit_softcapping": (None,),
}
# transformers 4 read `position_embedding_type` in these families and in ALBERT. Version 5 does not,
# and so runs a checkpoint that sets it otherwise than it was trained.
_OF_BERT = ("hidden_act", "is_decoder", "add_cross_attention", "position_embedding_type")
# The options that each family's code reads. A config may carry others, which change nothing.
READ: dict[str, tuple[str, ...]] = {
    "albert": ("hidden_act", "inner_group_num", "position_embedding_type"),
    "bart": (),
    "bert": _OF_BERT,
    "camembert": _OF_BERT,
    "deberta-v2": ("hidden_act", "pooler_hidden_act", "conv_act"),
    "deit": ("hidden_act", "num_channels"),
    "distilbert": ("activation",),
    "electra": _OF_BERT,
    "gemma3_text": ("hidden_activation", "attn_logit_softcapping"),
    **dict.fromkeys(("gte", "llama", "nomic_bert", "qwen2", "qwen3"), ("hidden_act",)),
    "modernbert": ("hidden_activation", "classifier_activation", "classifier_pooling"),
    "mpnet": ("hidden_act",),
    "roberta": _OF_BERT,
    "vit": ("hidden_act", "num_channels"),
    "xlm-roberta": _OF_BERT,
}
# Those whose angles do not change with the length of the text.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def check_options(config: Any) -> None:
    """A family that `READ` does not list is taken to read every option."""
    read = (*READ.get(config.model_type, OPTIONS), "quantization_config")
    found = {name: getattr(config, name, OPTIONS[name][0]) for name in read}
    refused = [
        f"{name}={value!r} (supported: {', '.join(map(str, OPTIONS[name]))})"
        for name, value in found.items()
        if value not in OPTIONS[name]
    ]
    if refused:
        raise OfframpError(f"unsupported {config.model_type} options: {'; '.join(refused)}")


class Mapper:
    """Copies torch modules into a weight store.

    With `joined`, as for a generator, the maps that read one input lie side by side as one.
    Otherwise they stay apart and all have a bias, which int8 and pruning then refit.
    """

    def __init__(
        self,
        store: WeightStore,
        processor: Any = None,
        max_length: int = 0,
        joined: bool = False,
        opening: Sequence[int] = (),
    ) -> None:
        self.opening = opening  # the tokens that every row of a decoder begins with
        self.store, self.processor = store, processor  # of an image model
        self._max_length, self._joined = max_length, joined
        self.readers: dict[Linear, Any] = {}  # a module that has the same input as the map

    def longest(self, config: Any) -> int:
        """Returns the number of tokens for which rotary or relative positions are tabulated."""
        return max(self._max_length, int(config.max_position_embeddings))

    def rotary(
        self, body: Any, kind: str | None = None, first: int = 0, **fields: Any
    ) -> Positions:
        """Tabulates the rotary embedding of that `kind` of layer, from the `first` position on."""
        named, rope = [kind] * bool(kind), body.rotary_emb.rope_type
        look_up(dict.fromkeys(ROPE_TYPES), rope[kind] if kind else rope, "rope_type")
        places = torch.arange(first, self._max_length or body.config.max_position_embeddings)
        angles = body.rotary_emb(torch.zeros(1), places[None], *named)
        cosines, sines = (self.array(table[0, :, : table.shape[2] // 2]) for table in angles)
        return Positions(cosines=cosines, sines=sines, **fields)

    def array(self, tensor: Any) -> Weight:
        return self.store.add(tensor.detach().numpy())

    def affine(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Stores a map from torch's layout, [outputs, inputs]."""
        bias = torch.zeros(len(weight)) if bias is None and not self._joined else bias
        return Linear(weight=self.array(weight.T), bias=None if bias is None else self.array(bias))

    def linear(self, *modules: Any) -> Linear:
        """Stores maps of one input side by side. GPT-2's Conv1D is [inputs, outputs] already."""
        weight = torch.cat([x.weight if isinstance(x, nn.Linear) else x.weight.T for x in modules])
        bias = None if modules[0].bias is None else torch.cat([x.bias for x in modules])
        self.readers[found := self.affine(weight, bias)] = modules[0]
        return found

    def parts(self, module: Any, count: int) -> list[Linear]:
        """Splits a module that holds several maps as one."""
        biases = [None] * count if module.bias is None else module.bias.chunk(count)
        return list(map(self.affine, module.weight.chunk(count), biases))

    def norm(self, module: Any, scale: float = 1.0) -> Norm:
        if type(module).__name__.startswith("Gemma"):  # it stores each weight less one
            return Norm(weight=self.array(1 + module.weight), bias=None, epsilon=module.eps)
        weight = self.array(module.weight * scale)
        if not isinstance(module, nn.LayerNorm):
            return Norm(weight=weight, bias=None, epsilon=module.variance_epsilon)
        bias = torch.zeros(weight.shape) if module.bias is None else module.bias
        return Norm(weight=weight, bias=self.array(bias), epsilon=module.eps)

    def mlp(self, up: Any, activation: str, down: Any, gate: Any = None, **fields: Any) -> Mlp:
        joined = self._joined and gate is not None
        return Mlp(
            up=self.linear(up, gate) if joined else self.linear(up),
            activation=look_up(ACTIVATIONS, activation, "activation"),
            down=self.linear(down),
            gate=None if joined or gate is None else self.linear(gate),
            joined_gate=joined,
            **fields,
        )

    def attention(
        self, num_heads: int, *modules: Any, cross: bool = False, **fields: Any
    ) -> Attention:
        """`modules` make the queries, the keys and the values, and then the output."""
        *inputs, output = modules
        groups = [[module] for module in inputs]
        if self._joined:
            groups = [inputs[:1], inputs[1:]] if cross else [inputs]
        projections = tuple(self.linear(*group) for group in groups)
        return Attention(
            projections=projections, output=self.linear(output), num_heads=num_heads, **fields
        )

    def embedding(
        self, module: Any, padding_id: int | None = None, projection: nn.Linear | None = None
    ) -> InputEmbedding:
        types, positions = (
            getattr(module, f"{name}_embeddings", None) for name in ("token_type", "position")
        )
        return InputEmbedding(
            words=self.array(module.word_embeddings.weight),
            positions=None if positions is None else self.array(positions.weight),
            types=None if types is None else self.array(types.weight),
            padding_id=padding_id,
            norm=self.norm(module.LayerNorm),
            projection=None if projection is None else self.linear(projection),
        )

    def encoder(
        self,
        model: Any,
        embedding: InputEmbedding,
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
    """Gives the last map of a model that answers for each token, or None."""
    if type(model).__name__.endswith(("ForTokenClassification", "ForQuestionAnswering")):
        return getattr(model, "qa_outputs", None) or model.classifier
    return None


def distances(positions: int) -> Tensor:
    """The lines of a table by distance."""
    return torch.arange(1 - positions, positions)
