"""What a model computes, with no trace of its family. Stored in the bundle as JSON.

A spec holds references into the bundle's weight files, so graphs for any run of layers are
written without reading a weight, and all of them share one copy on disk.
"""

from typing import Literal

from offramp.runtime.schema import Document, FileName


class Weight(Document):
    """A little-endian, row-major array inside a weight file."""

    file: FileName
    offset: int
    shape: tuple[int, ...]
    dtype: Literal["float32", "int8", "uint8"]


class Linear(Document):
    weight: Weight  # [inputs, outputs]
    bias: Weight  # [outputs]
    scale: Weight | None = None  # [outputs]; set when `weight` is int8


class Norm(Document):
    weight: Weight
    bias: Weight
    epsilon: float


class Embedding(Document):
    words: Weight
    positions: Weight
    types: Weight | None
    # RoBERTa counts positions from this id plus one, and does not count tokens with this id.
    padding_id: int | None
    norm: Norm
    projection: Linear | None  # where the embedding is narrower than the layers


class Attention(Document):
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    num_heads: int


class Mlp(Document):
    up: Linear
    activation: str
    down: Linear


class Layer(Document):
    """Each norm follows its residual sum."""

    attention: Attention
    attention_norm: Norm
    mlp: Mlp
    mlp_norm: Norm


class EncoderSpec(Document):
    kind: Literal["encoder"] = "encoder"
    embedding: Embedding
    layers: tuple[Layer, ...]
    classifier: Mlp  # the checkpoint's own head, on the first token

    @property
    def hidden_size(self) -> int:
        return self.classifier.up.weight.shape[0]

    @property
    def num_outputs(self) -> int:
        return self.classifier.down.weight.shape[1]


class ExitHead(Document):
    """An early predictor and its confidence. docs/method.md gives the formulas."""

    tokens: Linear  # hidden -> width, on every token
    pooling: Weight  # [width, pools]: each pool's attention scores
    pooled: Linear  # width -> width
    first: Linear  # hidden -> width, on the first token
    output: Linear  # width -> logits
    meta: Mlp  # the meta consistency classifier
    temperature: float | None  # None for a regression


class ExitHeads(Document):
    heads: dict[int, ExitHead]  # by the depth that they read
    measure: str  # the confidence that the single-head graphs return
