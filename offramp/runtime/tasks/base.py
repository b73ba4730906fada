"""What a task is: how an input becomes rows of tokens, and their logits a result."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import NO_TERMS, Activation, Kind, ModelInfo, Terms
from offramp.runtime.errors import OfframpError, TooLargeError
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.templates import TemplatedTokenizer
from offramp.runtime.inputs.tokenizer import Tokenizer, Tokens

Objective = Literal["softmax", "sigmoid", "regression", "ranking", "span", "embedding"]
SEQUENCE = "ForSequenceClassification"
FLAGS = ("truncated", "rerun", "unfamiliar")  # of a result
OF_RESULTS = {"exit_layer": "INT32", "truncated": "BOOL"}
OF_SCORES = {"score": "FP32", **OF_RESULTS}


class Item(NamedTuple):
    """One input, encoded."""

    rows: list[Tokens]
    details: Any = None  # what its task needs for the result
    top_k: int = 0

    @property
    def truncated(self) -> bool:
        return any(row.truncated for row in self.rows)


@dataclass(frozen=True, kw_only=True)
class Result:
    exit_layer: int
    truncated: bool
    rerun: bool = False  # it ended in doubt, and this answer is the unpruned model's
    unfamiliar: bool = False  # it is unlike the fit rows, so it took no shortcut

    unprinted: ClassVar[tuple[str, ...]] = ()

    def to_dict(self) -> dict[str, Any]:
        """The fields as `offramp run` prints them: its flags only when true."""
        answer = {name: x for name, x in vars(self).items() if name not in self.unprinted}
        last = {name: answer.pop(name) for name in ("score", "exit_layer") if name in answer}
        flags = {name: True for name in FLAGS if answer.pop(name)}
        return answer | last | flags


class Task(ABC):
    """Turns an input into rows of tokens, and their logits into a result. Threads can share it.

    Its class variables are the facts that export, calibration and the server go by.
    """

    # How its logits make an answer. That decides what a head learns, and its confidence.
    objective: ClassVar[Objective] = "softmax"
    architecture: ClassVar[str] = SEQUENCE  # the end of transformers' class name
    kind: ClassVar[Kind | None] = None  # of input; None for single texts or pairs, as the data has
    outputs: Mapping[str, str]  # the result's fields, with their KServe data types
    labelled: ClassVar[bool] = False  # a data file's `label` can be set against its answer
    one_label: ClassVar[bool] = False  # the answer is one class, so losses are counted by class
    scored: ClassVar[bool] = False  # one row gives each class a score, which a promise may be about
    has_scores: ClassVar[bool] = False  # its results have some, which `--margin` is about
    exits: ClassVar[bool] = True  # a head can foresee its answer
    has_student: ClassVar[bool] = False  # so can a student, from the tokens of its `distinct_rows`
    windows: ClassVar[bool] = False  # a long input is always read in windows
    aggregates: ClassVar[bool] = False  # it joins tokens into entities
    # An input may have several rows, and whether one leaves depends on the others: see `leaving`.
    row_groups: ClassVar[bool] = False

    def __init__(
        self, info: ModelInfo, path: Path, top_k: int | None = None, terms: Terms = NO_TERMS
    ) -> None:
        self.info, self.top_k, self.terms = info, top_k, terms
        self.long = info.tokenization.long
        self.open(path)

    def open(self, path: Path) -> None:
        settings = self.info.tokenization
        self.tokenizer = (TemplatedTokenizer if settings.templates else Tokenizer)(path, settings)

    def cutting(self) -> Self:
        """Gives the same task, but with the original's cut for a long text."""
        other = copy(self)
        other.long = "truncate"
        return other

    def encode(self, given: Any, where: str = "an input") -> Item:
        return Item(self.rows_of(self.tokenizer, given, where))

    def rows_of(self, tokenizer: Tokenizer, given: Text, where: str) -> list[Tokens]:
        row = tokenizer.encode(given, where)
        if row.truncated and self.reads_on(where):
            return tokenizer.windows(given.text, tokenizer.second_texts(given), where)
        return [row]

    def reads_on(self, where: str) -> bool:
        """Says whether a text that is past the limit gets windows, or refuses it."""
        if self.long == "error":
            raise TooLargeError(
                f"{where} is past the limit of {self.info.tokenization.max_length:,} tokens, and "
                "--long error refuses such a text"
            )
        return self.long == "windows"

    def encode_for_test(self, given: Any, where: str) -> Item:
        """Encodes an input with a row for every way in which the promise lets it be asked."""
        return self.encode(given, where)

    def distinct_rows(self, item: Item) -> Sequence[Tokens]:
        """Gives rows that together hold an input's own text, for the gate and the student."""
        return item.rows

    def texts(self, given: Any) -> list[tuple[str, str | None]]:
        """What transformers' tokenizer is given for each row of `encode_for_test`."""
        return [(self.info.tokenization.prefix + given.text, given.text_pair)]

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels that results name."""
        return self.info.labels

    @property
    def classes(self) -> tuple[str, ...]:
        """The labels by which losses are counted."""
        return tuple(dict.fromkeys(self.labels)) if self.one_label else ()

    def classes_of(self, result: Any) -> tuple[str, ...]:
        return (result.label,) if self.one_label else ()

    @cached_property
    def promised(self) -> dict[str, list[int]]:
        """The labels that a promise keeps, each with the columns of `log_scores` that give it."""
        return columns_by_name(self.labels) if self.one_label or self.scored else {}

    def given(self, result: Any) -> set[tuple[Any, ...]]:
        """What a served result must have too, to keep the labels. Each begins with its label."""
        return {(result.label,)} if self.one_label else set()

    def log_scores(self, logits: Sequence[Any] | Array, rows: Sequence[int]) -> Array:
        """Says how strongly each row's own logits speak for each label, as [rows, columns].

        `rows` are their positions in their inputs.
        """
        raise NotImplementedError

    def nearness(self, logits: Sequence[Any]) -> Array:
        """The same for all rows of one input, after the last layer. It finds the near misses."""
        return self.log_scores(logits, range(len(logits)))

    def held(self, logits: Array, rows: Sequence[int], ceilings: Mapping[str, float]) -> Array:
        """Marks the rows that stay, since a head's log score for a label is above its ceiling.

        Serving and calibration share it.
        """
        found = self.log_scores(logits, rows)
        return np.asarray(~(found <= self.by_column(ceilings, found.shape[1])).all(1))

    def by_column(self, ceilings: Mapping[str, float], columns: int) -> list[float]:
        if not ceilings.keys() <= self.promised.keys():
            raise OfframpError("damaged bundle: its policy has a ceiling for a label that it lacks")
        limits = [math.inf] * columns
        for label, ceiling in ceilings.items():
            for column in self.promised[label]:
                limits[column] = min(limits[column], ceiling)
        return limits

    def probed(self, logits: Array) -> Array:
        """Puts logits [rows, outputs] on the scale at which canaries are compared."""
        return logits

    def pixels(self, given: Any) -> int:
        """Counts the pixels that `encode` would decode."""
        return 0

    @abstractmethod
    def result(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> Any:
        """Makes a result from the finite logits and the exit layer of each of an input's rows."""

    def gap(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> float:
        """How far its result is from being another one. A rerun is for inputs with a small gap."""
        return math.inf

    def canary(self, text: Text) -> Any:
        """A synthetic input, made from a synthetic text."""
        spared = {"only_first": "text_pair", "only_second": "text"}
        if name := spared.get(self.info.tokenization.truncation):  # it must leave the other room
            return text._replace(**{name: getattr(text, name)[:3]})
        return text

    def sureness(self, confidence: Array, active: Array, top_k: int) -> Array:
        """Gives what a threshold is held against: from 0 to 1, for each row of a row group."""
        return confidence

    def leaving(
        self, confidence: Array, active: Array, threshold: float, top_k: int, whole: Any
    ) -> Array:
        """Which `active` rows of a row group leave. If it is `whole`, it may settle the answer.

        Serving calls it for one row group, and calibration for many at once.
        """
        return np.asarray(active & (self.sureness(confidence, active, top_k) > threshold))


def columns_by_name(names: Iterable[str]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for column, name in enumerate(names):
        found.setdefault(name, []).append(column)
    return found


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """A span without the white space around it, which SentencePiece counts to a token."""
    span = text[start:end]
    if span.isspace():
        return start, end
    return end - len(span.lstrip()), start + len(span.rstrip())


def scores_of(logits: Array, activation: Activation) -> Array:
    """Turns logits [..., labels] into scores of the same shape."""
    if activation == "softmax":
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        return np.asarray(weights / weights.sum(-1, keepdims=True))
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))
    return logits
