"""What a generator computes, with no trace of its family. Stored in the bundle as JSON."""

from typing import Literal

from pydantic import PositiveFloat

from offramp.graphs.spec import Weight
from offramp.runtime.schema import Document, Large, Small, later


class Dense(Document):
    inputs: Large
    outputs: Large
    weight: Weight  # float32 or int8 [inputs, outputs], or uint8 [outputs, blocks, block size]
    bias: Weight | None = None
    scale: Weight | None = None  # [outputs] for int8, and [outputs, blocks] for uint8
    # In 8 bits, the inputs are multiplied by `factor` and moved by `shift` before they are rounded.
    factor: Weight | None = later(None)
    shift: Weight | None = later(None)
    step: PositiveFloat | None = later(None)  # of that rounding, if it is one for all tokens


class Norm(Document):
    weight: Weight
    bias: Weight | None  # None: an RMS norm, which does not subtract the mean either
    epsilon: float


class SelfAttention(Document):
    norm: Norm
    query_key_value: Dense
    output: Dense
    scale: float
    # Of each head's queries and keys, before their rotation. There are both or neither.
    query_norm: Norm | None = later(None)
    key_norm: Norm | None = later(None)


class CrossAttention(Document):
    norm: Norm
    query: Dense
    key_value: Dense
    output: Dense
    scale: float


class FeedForward(Document):
    norm: Norm
    up: Dense  # when gated, the activated half and then the linear one
    activation: str
    gated: bool
    down: Dense


class Block(Document):
    attention: SelfAttention
    cross: CrossAttention | None
    feed_forward: FeedForward


class Rotary(Document):
    cos: Weight  # [positions, head size / 2]
    sin: Weight


class Stack(Document):
    """An encoder or a decoder."""

    words: Weight
    word_scale: float = 1.0
    positions: Weight | None = None
    padding_id: int | None = later(None)  # an encoder's, whose positions skip such tokens
    rotary: Rotary | None = None
    # [heads, 2 * reach + 1]: added to the scores, by key position minus query position, clipped.
    distances: Weight | None = None
    first_norm: Norm | None = None
    last_norm: Norm | None = None
    norm_first: bool  # False: each norm follows its residual sum
    num_heads: Small
    kv_heads: Small
    head_size: Small
    blocks: tuple[Block, ...]

    @property
    def width(self) -> int:
        return self.words.shape[1]


class Vocabulary(Document):
    """The output embedding. It scores *features*: the last norm's output, or an exit's guess."""

    weight: Weight  # [tokens, width], so that a tied embedding is the same bytes
    bias: Weight | None = None


class Screen(Document):
    """A low-rank stand-in for the vocabulary, which picks the tokens to score exactly."""

    reduce: Dense
    expand: Dense
    candidates: Large


class Exit(Document):
    """An adapter and an exit classifier. docs/generation.md gives the formulas."""

    norm: Norm
    up: Dense
    features: Dense  # reads the normed state and the output of `up`, as does `judge`
    judge: Dense
    verdict: Dense


class GeneratorSpec(Document):
    kind: Literal["generator"] = "generator"
    encoder: Stack | None
    decoder: Stack
    vocabulary: Vocabulary
    screen: Screen | None = None


class Exits(Document):
    by_precision: dict[str, dict[int, Exit]]  # and by the depth that they read
