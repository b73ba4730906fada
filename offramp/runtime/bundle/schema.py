"""The JSON documents of a bundle that the runtime reads. docs/bundle.md describes the format."""

import hashlib
import json
import re
from collections.abc import Mapping
from enum import Enum
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    field_validator,
    model_validator,
)

FORMAT_VERSION = 9  # it is always written, and `migrate` lifts the others
MANIFEST = "manifest.json"
HALF_KEY = 32  # hexadecimal digits: a ledger's key is two such halves
GENERATION = "generation"  # the task of every generator; `TASKS` has those of the encoders
UNPRUNED = "original"  # the name of the checkpoint's own weights
PACKED, QDQ = "packed", "qdq"  # the CPU's lowerings: for ONNX Runtime, and for OpenVINO
PADDED = ("plain", "fused")  # the GPU's: for TensorRT, and for ONNX Runtime

# One path component, so that no name in a bundle can lead out of its folder.
FileName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]
# Far above any real model's sizes, so that an absurd one is refused before it takes the memory.
Small = Annotated[int, Field(gt=0, le=2**12)]
Large = Annotated[int, Field(gt=0, le=2**24)]
Chance = Annotated[float, Field(gt=0, lt=1)]
MostRows = Literal[8, 32, 128, 256]  # in a GPU's batch; see `gpu.shapes.Shapes.top`
Commit = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{40}$")]
Activation = Literal["softmax", "sigmoid", "none"]
Aggregation = Literal["simple", "first", "max", "average"]
Truncation = Literal["longest_first", "only_first", "only_second"]
Long = Literal["truncate", "windows", "error"]  # what becomes of a text past the limit


class Kind(Enum):
    """The kind of input that a model takes."""

    TEXTS = "single texts"
    PAIRS = "pairs of texts"
    QUERIES = "a query and its documents"
    IMAGES = "images"

    @classmethod
    def of_texts(cls, pairs: bool) -> "Kind":
        return cls.PAIRS if pairs else cls.TEXTS


class Document(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def optional(default: Any) -> Any:
    """Declares a field that is written only if it differs from its default."""
    return Field(default=default, exclude_if=lambda value: value == default)


class Prompt(Document):
    """The model reads `opening`, the message and `closing`. A pair is two messages."""

    prefix: str = ""  # the message is this, the caller's text and `suffix`
    chat: bool = False  # `opening` and `closing` are a chat template's, with all special tokens
    opening: str = ""
    closing: str = ""
    strip: bool = False  # the template trims white space from a message
    # Where a message's control tokens are plain text: the ids that spell out each one.
    plain_ids: dict[str, tuple[int, ...]] = optional({})
    suffix: str = optional("")
    middle: str = optional("")  # between two messages
    ending: tuple[int, ...] = optional(())  # an encoder's last tokens, which a cut spares
    system: str | None = optional(None)  # the system message within `opening`

    @property
    def as_given(self) -> str:
        """A choice's `--prompt`. With no chat template, it is all that stands around the text."""
        own = self.prefix + "{}" + self.suffix
        return own if self.prefix or self.suffix else self.opening + own + self.closing

    @cached_property
    def controls(self) -> re.Pattern[str]:
        longest_first = sorted(self.plain_ids, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class Tokenization(Document):
    file: FileName  # the tokenizer or, for images, their preprocessing
    max_length: int = Field(gt=0, lt=2**31)
    truncation_side: Literal["left", "right"]
    token_types: bool  # False: the original is given zeros, even for a pair
    split_special_tokens: bool
    unknown_id: int | None = optional(None)  # for entities
    long: Long = optional("truncate")
    unread_id: int | None = optional(None)  # a decoder's classifier skips it at the end of a row
    templates: dict[str, Prompt] = optional({})  # by the `prefix`, which each has in its own place
    computed: tuple[int, ...] = optional(())  # a template's first tokens, which the graphs hold
    # The rest are a cross-encoder's, as sentence-transformers saves them.
    prefix: str = optional("")  # its default prompt, before the first text
    truncation: Truncation = optional("longest_first")
    empty_pairs: bool = optional(
        False
    )  # an empty second text makes a pair, as it always does to rank


class Level(Document):
    """A pruned copy of the layers, in int8, with exit heads of its own."""

    spec: FileName
    heads: FileName


class Vectors(Document):
    """What an embedding model gives, and the texts that it may put before its input."""

    dimensions: Large
    pooling: tuple[str, ...] = Field(min_length=1)  # as sentence-transformers names the modes
    normalized: bool
    prompts: dict[str, str]  # by name
    default_prompt: str  # its text


class ModelInfo(Document):
    """What was exported. Fixed at export."""

    source: str
    family: str
    task: str
    labels: tuple[str, ...] = Field(min_length=1)
    activation: Activation  # turns logits into `score`
    pairs: bool
    margin: (
        PositiveFloat | None
    )  # the difference that a regression's heads were trained to stay within
    num_layers: Small
    tokenization: Tokenization
    heads: FileName
    parity_error: float  # largest difference from transformers' logits seen at export
    aggregation: Aggregation | None = optional(None)  # of tokens into entities
    pruned: dict[FileName, Level] = optional({})  # by name, the widest first
    revision: Commit | None = optional(None)  # of a model from the hub
    vectors: Vectors | None = optional(None)
    student: FileName | None = optional(None)  # its spec
    strangeness: FileName | None = optional(None)  # the gate's table
    beams: ClassVar[None] = None  # a generator's info has these two
    max_new_tokens: ClassVar[None] = None

    @model_validator(mode="after")
    def _with_vectors_if_it_embeds(self) -> Self:
        if (self.vectors is not None) != (self.task == "embedding"):
            raise ValueError("an embedding model describes its vectors, and no other does")
        return self

    @property
    def num_outputs(self) -> int:
        return self.vectors.dimensions if self.vectors else len(self.labels)

    @property
    def kind(self) -> Kind:
        other = {"reranking": Kind.QUERIES, "image-classification": Kind.IMAGES}
        return other.get(self.task, Kind.of_texts(self.pairs))


class Curve(Document):
    """A logistic curve on the log-odds of a head's score. `curves.py` says what it stands for."""

    output: Annotated[int, Field(ge=0, lt=2**24)] | None  # None: the one that is nearest to 0
    boundary: float  # the log-odds of that output's threshold
    slope: float
    intercept: float


class Curves(Document):
    """A confidence that is worked out from a head's logits. It multiplies its graph's own."""

    activation: Literal["softmax", "sigmoid"]
    factors: tuple[Curve, ...] = Field(min_length=1)


class Stage(Document):
    """A run of layers that ends in a head."""

    graph: FileName
    depth: Small  # its last layer, counted from 1
    threshold: float | None  # None where no row leaves, and on the last stage, where all do
    curves: Curves | None = optional(None)
    # By rare label: a row stays, however sure the head is, if its log score is above this.
    ceilings: dict[str, float] = optional({})
    leaders: Small | None = optional(None)  # of a query's candidates stay; by default its `top_k`


class Rerun(Document):
    """An input that ends this near to another answer is run again, on the unpruned model."""

    gap: PositiveFloat  # as its task measures that
    precision: str
    graph: FileName  # of all layers


class StudentExit(Document):
    """The student answers an input before the first layer, by the rule of a `Stage`."""

    graph: FileName  # it runs on the host, whatever the backend is
    threshold: float
    curves: Curves | None = optional(None)
    ceilings: dict[str, float] = optional({})


class GateRule(Document):
    """An input whose tokens are stranger than this goes straight to the finest tier."""

    table: FileName  # each token's strangeness, in little-endian float16
    mean: float  # of a familiar text's tokens
    limit: float
    graph: FileName | None  # of all layers, unpruned. None: the stages run, and no exit is taken.


class Terms(Document):
    """What a calibration fixes about the results, beyond the model. The reference follows them."""

    thresholds: dict[str, Chance] = optional({})  # by label
    labels: tuple[str, ...] = optional(())  # that a zero-shot classifier chooses among
    hypothesis: str | None = optional(None)  # with `{}` in the place of one of those

    @property
    def terms(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Terms.model_fields}


NO_TERMS = Terms()


class Policy(Terms):
    precision: str
    measure: str | None  # None when no exit is live
    stages: tuple[Stage, ...] = Field(min_length=1)
    top_k: PositiveInt | None = optional(None)  # for a query that names none
    options: dict[str, tuple[Small, ...]] = optional({})  # by lever, the layers that it changed
    weights: FileName = optional(UNPRUNED)  # or the name of a pruned level
    merged: Small | None = optional(None)  # tokens that each layer merges into others
    rerun: Rerun | None = optional(None)
    student: StudentExit | None = optional(None)
    gate: GateRule | None = optional(None)
    most_rows: MostRows | None = optional(None)
    gather: FileName | None = optional(None)  # a GPU's graph that closes the gaps in a batch

    @property
    def graphs(self) -> list[str]:
        """The graphs that the backend runs."""
        own = [each.graph for each in (*self.stages, self.rerun, self.gate) if each]
        return list(dict.fromkeys(filter(None, [*own, self.gather])))

    @property
    def all_graphs(self) -> list[str]:
        return [*self.graphs, self.student.graph] if self.student else self.graphs

    @property
    def tables(self) -> list[str]:
        """The files that it reads and that are no graphs."""
        return [self.gate.table] if self.gate else []

    @property
    def is_plain_fp32(self) -> bool:
        return all(each.precision == "fp32" for each in (self, self.rerun) if each)


class Target(Document):
    policy: FileName
    certificate: FileName


class Manifest(Document):
    """The index of a bundle, and the only file that is ever replaced."""

    format_version: int
    offramp_version: str
    folder: FileName  # holds every other file
    model: FileName
    specs: dict[str, FileName]  # by precision; here, so that adding one changes no certified file
    reference: FileName  # a Policy: the original, in fp32
    ledger: FileName
    targets: dict[str, Target]  # by backend: the newest
    earlier_targets: dict[str, tuple[Target, ...]] = optional(
        {}
    )  # for other machines, newest first
    files: dict[FileName, str]  # SHA-256 by name
    slim: bool = optional(False)  # it lacks the files of `specs`, `reference` and `ledger`
    original: str | None = optional(None)  # in a slim copy: the digest of the model that it lacks

    @field_validator("specs")
    @classmethod
    def _with_the_original(cls, specs: dict[str, str]) -> dict[str, str]:
        if "fp32" not in specs:
            raise ValueError("there is none for fp32")
        return specs

    @model_validator(mode="after")
    def _with_a_newest_target(self) -> Self:
        if strays := self.earlier_targets.keys() - self.targets.keys():
            raise ValueError(f"{min(strays)} has earlier targets and no newest one")
        return self

    @property
    def all_targets(self) -> list[Target]:
        return [target for backend in self.targets for target in self.targets_for(backend)]

    def targets_for(self, backend: str) -> tuple[Target, ...]:
        """Gives a backend's targets, one for each kind of machine, newest first."""
        if backend not in self.targets:
            return ()
        return self.targets[backend], *self.earlier_targets.get(backend, ())

    def with_targets(self, backend: str, newest: Target, *earlier: Target) -> Self:
        by_backend = self.earlier_targets | {backend: earlier}
        update = {
            "targets": self.targets | {backend: newest},
            "earlier_targets": {name: each for name, each in by_backend.items() if each},
        }
        return self.model_copy(update=update)


def checksum(fields: Mapping[str, Any]) -> str:
    """Digest of a manifest's raw JSON fields; white space and key order do not count."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def keyed_hash(content: str, key: str) -> str:
    return hashlib.blake2b(content.encode(), key=key.encode(), digest_size=8).hexdigest()
