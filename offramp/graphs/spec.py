"""What a model computes, with no trace of its family. Stored in the bundle as JSON.

A spec holds references into the bundle's weight files, so graphs for any run of layers are
written without reading a weight, and all of them share one copy on disk.
"""

from collections.abc import Callable
from typing import Any, Literal, Self, TypeVar

from pydantic import Field, PositiveFloat, model_validator

from offramp.runtime.bundle.schema import Document, FileName, Large, Small, Terms, optional

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
D = TypeVar("D", bound=Document)


class Weight(Document):
    """A little-endian, row-major array inside a weight file."""

    file: FileName
    offset: int = Field(ge=0, lt=2**48)
    shape: tuple[Large, ...] = Field(min_length=1)
    dtype: Literal["float32", "float16", "int8", "uint8"]


class Linear(Document):
    weight: Weight  # float32 or int8 [inputs, outputs], or uint8 [outputs, blocks, block size]
    bias: Weight | None = None  # [outputs]
    scale: Weight | None = None  # [outputs] for int8, and [outputs, blocks] for uint8
    # In 8 bits, the inputs are multiplied by `factor` and moved by `shift` before they are rounded.
    factor: Weight | None = None
    shift: Weight | None = None
    step: PositiveFloat | None = None  # between their levels, unless each token has its own
    blocked_inputs: Large | None = None  # the inputs of a uint8 weight, whose last block is padded

    @property
    def inputs(self) -> int:
        return self.blocked_inputs or self.weight.shape[0]

    @property
    def outputs(self) -> int:
        return self.weight.shape[0 if self.blocked_inputs else 1]


class Norm(Document):
    weight: Weight
    bias: Weight | None  # None for an RMS norm, which does not subtract the mean either
    epsilon: float


class InputEmbedding(Document):
    words: Weight | None = None  # None for images
    word_scale: float = 1.0
    positions: Weight | None = None
    types: Weight | None = None
    # RoBERTa counts positions from this id plus one, and does not count tokens with this id.
    padding_id: int | None = None
    norm: Norm | None = None
    projection: Linear | None = None  # where the embedding is narrower than the layers
    patches: Linear | None = None  # from centred pixels


class Positions(Document):
    """How attention knows where two tokens are.

    A table *by distance* has a line for each query's place minus key's, with 0 in the middle.
    """

    causal: bool = False  # no token sees a later one
    # To rotate queries and keys: [positions, head size / 2], or twice as wide with the first
    # half of the sines negated.
    cosines: Weight | None = None
    sines: Weight | None = None
    window: int | None = None  # the furthest that a token sees
    bias: Weight | None = None  # by distance: [distances, heads]
    keys: Weight | None = None  # by distance, [distances, hidden]: a query meets these too
    queries: Weight | None = None  # and a key these
    head_bias: Weight | None = None  # T5's: [heads, distances], by key's place minus query's


class Opening(Document):
    """The keys and values of the tokens that open every row, which no row then holds."""

    tokens: Large
    keys: Weight  # [slots, width], already rotated. The slots after the tokens are never seen.
    values: Weight


class Attention(Document):
    # They make the queries, the keys and the values. A generator joins those that read one input.
    projections: tuple[Linear, ...] = Field(min_length=1, max_length=3)
    output: Linear
    num_heads: Small
    num_kv_heads: Small | None = None  # set where groups of heads share their keys and values
    score_scale: float | None = None  # set where the family has its own
    positions: Positions | None = None
    # These normalize each head's queries and keys before their rotation. There are both or neither.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    opening: Opening | None = optional(None)
    output_norm: Norm | None = optional(None)  # before the residual sum, as in Gemma

    @property
    def slots(self) -> int:
        """The keys that stand before a row's own."""
        return self.opening.keys.shape[0] if self.opening else 0

    @property
    def causal(self) -> bool:
        return bool(self.positions and self.positions.causal)

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def head_size(self) -> int:
        return sum(each.outputs for each in self.projections) // (
            self.num_heads + 2 * self.kv_heads
        )

    @property
    def widths(self) -> list[int]:
        """The sizes of a token's query, key and value."""
        return [heads * self.head_size for heads in (self.num_heads, self.kv_heads, self.kv_heads)]

    @property
    def scale(self) -> float:
        return float(self.score_scale or self.head_size**-0.5)


class Mlp(Document):
    up: Linear
    activation: str
    down: Linear
    gate: Linear | None = None  # multiplies the activation
    joined_gate: bool = False  # the second half of `up` is the gate
    norm: Norm | None = None  # follows the activation
    overflows: bool = False  # its activations pass fp16's largest value, so they stay in fp32
    output_norm: Norm | None = optional(None)  # as in `Attention`

    @property
    def gated(self) -> bool:
        return self.joined_gate or self.gate is not None


class Kernel(Document):
    """A linear map of each token and its neighbours in the row. Past its ends lie zeros."""

    weight: Weight  # [channels, channels / groups, tokens]
    bias: Weight


class Convolution(Kernel):
    """A convolution of a layer's input. It is activated, added to the output and normalized."""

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
    norm_first: bool = False
    cross: Attention | None = None  # to an encoder's states, between the other two blocks
    cross_norm: Norm | None = None
    convolution: Convolution | None = None
    merge: Merge | None = None  # set by a plan, and never stored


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


class Stack(Document):
    """An embedding and the layers after it: an encoder, or a decoder."""

    embedding: InputEmbedding
    layers: tuple[Layer, ...] = Field(min_length=1)
    final_norm: Norm | None = None

    @property
    def hidden_size(self) -> int:
        return self.layers[0].attention.output.outputs


class DecoderInput(Document):
    """What BART's decoder reads: the row's own tokens, one place later."""

    embedding: InputEmbedding
    start_token: int = Field(ge=0, lt=2**24)


class EncoderSpec(Stack):
    """A stack that reads its whole input once, and a head that answers for it."""

    kind: Literal["encoder"] = "encoder"
    classifier: Mlp | Linear | Modules  # the checkpoint's own head
    # What the classifier reads: the first token, the last, the first two side by side, their mean,
    # or each. Modules pool by themselves, and have "first" where they read no other token.
    pooling: Literal["first", "last", "two", "mean", "tokens", "modules"] = "first"
    # With it, the layers that have a cross-attention are a decoder, and those before its encoder.
    decoder_input: DecoderInput | None = optional(None)
    shares_prefixes: bool = optional(False)  # rows begin alike, as one query's do in a decoder

    @property
    def state_size(self) -> int:
        """What passes between layers. Beside a token's state lies that of BART's other stack."""
        return self.hidden_size * (2 if self.decoder_input else 1)

    @property
    def num_outputs(self) -> int:
        if isinstance(self.classifier, Modules):
            return self.classifier.outputs
        return (
            self.classifier.down if isinstance(self.classifier, Mlp) else self.classifier
        ).outputs

    @property
    def ends_on_one_token(self) -> bool:
        """Whether the last layer need compute only the first."""
        last = self.layers[-1]
        plain = not (last.attention.positions or last.attention.key_norm or last.convolution)
        return self.pooling == "first" and plain


class Readout(Document):
    """What an exit head and the student share: from narrow tokens to logits and a confidence."""

    # Residual convolutions, 3 * width -> width. The nth reads the tokens that lie 2**n away.
    context: tuple[Linear, ...] = optional(())
    pooling: Weight | None  # [width, pools]: each pool's attention scores
    pooled: Linear | None  # it reads the pools and, after convolutions, the tokens' maximum
    output: Linear  # to the logits
    meta: Mlp | None  # the meta consistency classifier
    temperature: float | None  # None for a regression; a reranker's usual error


class StudentSpec(Readout):
    """The student. docs/method.md gives the formulas."""

    words: Weight  # [vocabulary, width]: one linear map of the model's own embeddings
    types: Weight | None  # [types, width], for pairs
    terms: Terms  # a zero-shot student knows only the labels that it was taught


class ExitHead(Readout):
    """An early predictor and its confidence. docs/method.md gives the formulas.

    One that answers for each token has no pooling, and applies `first` to them all.
    """

    tokens: Linear | None  # hidden -> width, on every token
    first: Linear  # hidden -> width, on the first token
    reads_last: bool = optional(False)  # `first` reads the last one, as it must under a causal mask
    norm: Norm | None = None  # before all else, where the layers' own output has none
    skip: Linear | None = None  # hidden -> logits, beside `first`
    mean_share: float | None = None  # `skip` reads the tokens' mean for this much
    neighbours: Kernel | None = None  # with no pooling: adds to what `first` gave

    @model_validator(mode="after")
    def _pools_or_not(self) -> Self:
        if len({part is None for part in (self.tokens, self.pooling, self.pooled)}) > 1:
            raise ValueError("a head has all of tokens, pooling and pooled, or none")
        return self


class ExitHeads(Document):
    heads: dict[int, ExitHead]  # by the depth that they read
    measure: str  # the confidence that the single-head graphs return


class Vocabulary(Document):
    """The output embedding. It scores *features*: the last norm's output, or an exit's guess."""

    weight: Weight  # [tokens, width], so that a tied embedding is the same bytes
    bias: Weight | None = None


class Screen(Document):
    """A low-rank stand-in for the vocabulary, which picks the tokens to score exactly."""

    reduce: Linear
    expand: Linear
    candidates: Large


class GeneratorSpec(Document):
    kind: Literal["generator"] = "generator"
    encoder: Stack | None
    decoder: Stack
    vocabulary: Vocabulary
    screen: Screen | None = None

    def up_to(self, depth: int | None) -> "GeneratorSpec":
        """The same model without the decoder's layers after that one."""
        decoder = self.decoder.model_copy(update={"layers": self.decoder.layers[:depth]})
        return self.model_copy(update={"decoder": decoder})


class TokenExit(Document):
    """A generator's exit classifier and adapter. docs/generation.md gives the formulas."""

    norm: Norm
    judge: Linear  # reads the normed state and, if it is twice as wide, the output of `up`
    verdict: Linear
    # Both are None where the checkpoint's own output head reads this layer's state.
    up: Linear | None = None
    features: Linear | None = None  # reads the normed state and the output of `up`


class TokenExits(Document):
    by_precision: dict[str, dict[int, TokenExit]]  # and by the depth that they read


def with_parts(whole: D, changed: Callable[[Any], Document | None]) -> D:
    """Replaces each part, at any depth, for which `changed` gives another."""

    def visit(value: Any) -> Any:
        if not isinstance(value, Document):
            return tuple(map(visit, value)) if isinstance(value, tuple) else value
        return changed(value) or value.model_copy(update={name: visit(x) for name, x in value})

    found: D = visit(whole)
    return found


def with_maps(spec: EncoderSpec, replaced: Callable[[Linear], Linear]) -> EncoderSpec:
    """Replaces each linear map in the spec's layers."""
    layers = (
        with_parts(layer, lambda part: replaced(part) if isinstance(part, Linear) else None)
        for layer in spec.layers
    )
    return spec.model_copy(update={"layers": tuple(layers)})
