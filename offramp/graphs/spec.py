"""What a model computes, with no trace of its family. Stored in the bundle as JSON.

A spec holds references into the bundle's weight files, so graphs for any run of layers are
written without reading a weight, and all of them share one copy on disk.
"""

from collections.abc import Callable
from typing import Literal, Self

from pydantic import Field, model_validator

from offramp.runtime.schema import Document, FileName, Large, Small, later

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class Weight(Document):
    """A little-endian, row-major array inside a weight file."""

    file: FileName
    offset: int = Field(ge=0, lt=2**48)
    shape: tuple[Large, ...] = Field(min_length=1)
    dtype: Literal["float32", "float16", "int8", "uint8"]


class Linear(Document):
    weight: Weight  # [inputs, outputs]
    bias: Weight  # [outputs]
    scale: Weight | None = None  # [outputs]; set when `weight` is int8
    factor: Weight | None = later(None)  # [inputs]; multiplies them before they are rounded
    step: float | None = later(None)  # between their levels, unless each token has its own


class Norm(Document):
    weight: Weight
    bias: Weight
    epsilon: float


class Embedding(Document):
    words: Weight | None  # None for images
    positions: Weight | None
    types: Weight | None
    # RoBERTa counts positions from this id plus one, and does not count tokens with this id.
    padding_id: int | None
    norm: Norm | None
    projection: Linear | None  # where the embedding is narrower than the layers
    patches: Linear | None = later(None)  # from centred pixels


class Positions(Document):
    """How attention knows where two tokens are.

    A table *by distance* has a line for each query's place minus key's, with 0 in the middle.
    """

    cosines: Weight | None = None  # [positions, head size], to rotate queries and keys
    sines: Weight | None = None  # negated in the first half
    window: int | None = None  # the furthest that a token sees
    bias: Weight | None = None  # by distance: [distances, heads]
    keys: Weight | None = None  # by distance, [distances, hidden]: a query meets these too
    queries: Weight | None = None  # and a key these
    scale: float | None = None  # of the usual scores, where it is not the usual one


class Attention(Document):
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    num_heads: Small
    positions: Positions | None = later(None)

    @property
    def head_size(self) -> int:
        return self.value.weight.shape[1] // self.num_heads

    @property
    def scale(self) -> float:
        return float((self.positions and self.positions.scale) or self.head_size**-0.5)


class Mlp(Document):
    up: Linear
    activation: str
    down: Linear
    gate: Linear | None = later(None)  # multiplies the activation
    norm: Norm | None = later(None)  # follows it


class Kernel(Document):
    """A linear map of each token and its neighbours in the row. Past its ends lie zeros."""

    weight: Weight  # [channels, channels / groups, tokens]
    bias: Weight


class Convolution(Kernel):
    """Of a layer's input. It is activated, added to the output and normalized."""

    activation: str
    norm: Norm


class Merge(Document):
    """After its attention, a layer merges the tokens that are most like others."""

    tokens: Small  # of each row, before
    merged: Small
    leading: Small  # the first ones, which the classifier reads, stay as they are


class Layer(Document):
    """Each norm follows its residual sum or, with `norm_first`, comes before its block."""

    attention: Attention
    attention_norm: Norm | None
    mlp: Mlp
    mlp_norm: Norm
    norm_first: bool = later(False)
    convolution: Convolution | None = later(None)
    merge: Merge | None = later(None)  # set by a plan, and never stored


class Dense(Document):
    map: Linear
    activation: str | None
    residual: bool  # its input is added, through `shortcut` if the sizes differ
    shortcut: Linear | None


class Modules(Document):
    """What sentence-transformers puts after the layers."""

    pooling: tuple[PoolingMode, ...] = Field(min_length=1)  # their vectors lie side by side
    steps: tuple[Dense | Norm | Literal["normalize"], ...]
    outputs: Large  # the first so many are kept


class EncoderSpec(Document):
    kind: Literal["encoder"] = "encoder"
    embedding: Embedding
    layers: tuple[Layer, ...] = Field(min_length=1)
    classifier: Mlp | Linear | Modules  # the checkpoint's own head
    final_norm: Norm | None = later(None)
    # What the classifier reads: the first token, the first two side by side, their mean, or each.
    # Modules pool by themselves, and have "first" where they read no other token.
    pooling: Literal["first", "two", "mean", "tokens", "modules"] = later("first")

    @property
    def hidden_size(self) -> int:
        return self.layers[0].attention.query.weight.shape[0]

    @property
    def num_outputs(self) -> int:
        if isinstance(self.classifier, Modules):
            return self.classifier.outputs
        return (
            self.classifier.down if isinstance(self.classifier, Mlp) else self.classifier
        ).weight.shape[1]

    @property
    def ends_on_one_token(self) -> bool:
        """Whether the last layer need compute only the first."""
        last = self.layers[-1]
        return self.pooling == "first" and not (last.attention.positions or last.convolution)


def with_maps(spec: EncoderSpec, replaced: Callable[[Linear], Linear]) -> EncoderSpec:
    """With another map in place of each one in its layers."""

    def changed(block: Attention | Mlp) -> Attention | Mlp:
        return block.model_copy(update={k: replaced(v) for k, v in block if isinstance(v, Linear)})

    layers = (
        each.model_copy(update={"attention": changed(each.attention), "mlp": changed(each.mlp)})
        for each in spec.layers
    )
    return spec.model_copy(update={"layers": tuple(layers)})


class ExitHead(Document):
    """An early predictor and its confidence. docs/method.md gives the formulas.

    One that answers for each token has no pooling, and applies `first` to them all.
    """

    tokens: Linear | None  # hidden -> width, on every token
    pooling: Weight | None  # [width, pools]: each pool's attention scores
    pooled: Linear | None  # width -> width
    first: Linear  # hidden -> width, on the first token
    output: Linear  # width -> logits
    meta: Mlp | None  # the meta consistency classifier
    temperature: float | None  # None for a regression; a reranker's usual error
    norm: Norm | None = later(None)  # before all else, where the layers' own output has none
    skip: Linear | None = later(None)  # hidden -> logits, beside `first`
    mean_share: float | None = later(None)  # `skip` reads the tokens' mean for this much
    neighbours: Kernel | None = later(None)  # with no pooling: adds to what `first` gave

    @model_validator(mode="after")
    def _pools_or_not(self) -> Self:
        if len({part is None for part in (self.tokens, self.pooling, self.pooled)}) > 1:
            raise ValueError("a head has all of tokens, pooling and pooled, or none")
        return self


class ExitHeads(Document):
    heads: dict[int, ExitHead]  # by the depth that they read
    measure: str  # the confidence that the single-head graphs return
