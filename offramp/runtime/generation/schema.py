"""The JSON documents of a generator's bundle that the runtime reads."""

from collections.abc import Iterable
from functools import cached_property
from itertools import chain
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from offramp.runtime.bundle.certificate import Certificate, Share
from offramp.runtime.bundle.schema import (
    UNPRUNED,
    Commit,
    Document,
    FileName,
    Kind,
    Large,
    MostRows,
    Prompt,
    Small,
    Stage,
    Tokenization,
    optional,
)

MEASURES = ("softmax", "saturation", "classifier")
MOST_DRAFTED = 16  # tokens of a row in one pass
MOST_BEAMS = 16


class Rules(Document):
    """The checkpoint's generation config, under transformers' names."""

    eos_token_id: tuple[int, ...] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    min_length: NonNegativeInt = 0  # counts the prompt, or an encoder-decoder's start token
    min_new_tokens: NonNegativeInt = 0
    repetition_penalty: PositiveFloat = 1.0
    no_repeat_ngram_size: NonNegativeInt = 0
    encoder_no_repeat_ngram_size: NonNegativeInt = 0
    bad_words_ids: tuple[Annotated[tuple[int, ...], Field(min_length=1)], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1

    @cached_property
    def bans(self) -> bool:
        """Whether any rule can forbid a token."""
        return bool(self.model_dump(exclude_defaults=True).keys() - _NO_BANS)


_NO_BANS = {"eos_token_id", "repetition_penalty"}


def stray_token(rules: Rules, start: int | None, size: int) -> str | None:
    """A message about the first setting that names a token outside a vocabulary of that size."""
    named: dict[str, Iterable[int | None]] = {
        "decoder_start_token_id": [start],
        "forced_bos_token_id": [rules.forced_bos_token_id],
        "forced_eos_token_id": [rules.forced_eos_token_id],
        "eos_token_id": rules.eos_token_id,
        "bad_words_ids": chain(*rules.bad_words_ids),
        "suppress_tokens": rules.suppress_tokens + rules.begin_suppress_tokens,
    }
    for name, tokens in named.items():
        for token in tokens:
            if token is not None and not 0 <= token < size:
                return f"{name} has the token {token}, and the vocabulary has {size:,}"
    return None


class Beams(Document):
    """The original's beam search, under transformers' names."""

    num_beams: int = Field(gt=1, le=MOST_BEAMS)
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False


class GeneratorInfo(Document):
    """What was exported. Fixed at export."""

    source: str
    family: str
    task: Literal["generation"] = "generation"
    pairs: bool  # a question and its context
    num_layers: Small  # of the decoder
    kv_heads: Small
    head_size: Small
    vocabulary_size: Large
    positions: Large | None  # the most that the decoder can hold; None for no limit
    start_token: int | None  # None for a decoder-only model
    max_new_tokens: Large
    tokenization: Tokenization
    prompt: Prompt
    rules: Rules
    ignored: tuple[str, ...]  # settings of the generation config that the reference does not use
    heads: FileName
    parity_error: float  # largest relative difference from transformers' states seen at export
    beams: Beams | None = optional(None)  # None: the original is greedy
    revision: Commit | None = optional(None)  # of a model from the hub
    finetuned: bool = optional(False)  # its exits run a second decoder, which no export now makes
    vectors: ClassVar[None] = None  # an embedding model's info has them

    @model_validator(mode="after")
    def _within_the_vocabulary(self) -> Self:
        if stray := stray_token(self.rules, self.start_token, self.vocabulary_size):
            raise ValueError(stray)
        return self

    @property
    def num_beams(self) -> int:
        return self.beams.num_beams if self.beams else 1

    @property
    def decoding(self) -> str:
        """How the original chooses its text, as words before a noun."""
        return f"{self.num_beams}-beam" if self.beams else "greedy"

    @property
    def kind(self) -> Kind:
        return Kind.of_texts(self.pairs)


class Drafts(Document):
    """Where the guesses come from that a pass checks."""

    # The tokens to copy after a match of one token, of two, and so on. The last is for longer ones.
    copied: tuple[Annotated[int, Field(ge=0, le=MOST_DRAFTED)], ...] = ()
    confidence: float | None = (
        None  # the first stage's head drafts while its classifier is above it
    )


class DecodingPolicy(Document):
    precision: str  # of the decoder
    encoder_precision: str | None
    screen: bool
    measure: Literal["softmax", "saturation", "classifier"] | None = None  # None: no live exit
    decay: float | None = None  # the temperature of the decaying threshold
    encoder: FileName | None
    cross: FileName | None
    stages: tuple[Stage, ...] = Field(min_length=1)
    vocabulary: FileName | None  # None where one graph holds it and all the stages
    # Its graphs take rows at different positions, and several new tokens of a row.
    ragged: bool = optional(False)
    drafts: Drafts | None = optional(None)
    beams: Annotated[int, Field(gt=0, le=MOST_BEAMS)] = optional(1)
    weights: FileName = optional(UNPRUNED)  # or the name of a pruned decoder
    most_rows: MostRows | None = optional(None)
    fp32_blocks: tuple[NonNegativeInt, ...] = optional(())  # no calibration now keeps any
    # Of stages that are not joined, by depth: the graph for the features of a token that leaves.
    adapters: dict[int, FileName] = optional({})

    @model_validator(mode="after")
    def _one_way_to_decode(self) -> Self:
        ways = [self.measure is not None, self.drafts is not None, self.beams > 1]
        if sum(ways) > 1 or (any(ways[1:]) and not self.ragged):
            raise ValueError("exits, drafts and beams exclude each other, and need ragged graphs")
        if self.drafts and len(self.stages) != 1 + (self.drafts.confidence is not None):
            raise ValueError("drafts take one stage, or two if a head makes them")
        return self

    @property
    def depth(self) -> int:
        """The last layer that it runs. With a static exit, that is not the model's last."""
        return self.stages[-1].depth

    @property
    def joined(self) -> bool:
        """Whether its exits lie within one graph, which all the stages name."""
        return self.vocabulary is None and len(self.stages) > 1

    @property
    def graphs(self) -> list[str]:
        names = [self.encoder, self.cross, *(s.graph for s in self.stages), self.vocabulary]
        return list(dict.fromkeys(filter(None, (*names, *self.adapters.values()))))

    @property
    def all_graphs(self) -> list[str]:
        return self.graphs

    @property
    def tables(self) -> list[str]:
        return []

    @property
    def is_plain_fp32(self) -> bool:
        """A screen's factors may be in 8 bits."""
        return {self.precision, self.encoder_precision} <= {"fp32", None} and not self.screen


class Gains(Document):
    """How many times faster a token gets with three of the levers. `Speed.gains` has them all."""

    precision: float
    screen: float
    exits: float


class GenerationCertificate(Certificate):
    """A generator's certificate. Its `speed` and `mean_depth` are for a generated token."""

    consistency: Literal["textual", "risk"]
    gains: Gains
    # With drafts, on the calibration rows.
    tokens_a_pass: PositiveFloat | None = optional(None)
    accepted_share: Share | None = optional(None)  # of the drafted tokens

    @property
    def lever_gains(self) -> dict[str, float]:
        return self.speed.gains or dict(self.gains)
