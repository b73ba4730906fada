"""What a task is: how an input becomes rows of tokens, and their logits a result."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from offramp.runtime.engine import Array
from offramp.runtime.inputs import Text
from offramp.runtime.schema import NO_TERMS, Activation, Kind, ModelInfo, Terms
from offramp.runtime.tokenizer import Tokenizer, Tokens

Objective = Literal["softmax", "sigmoid", "regression", "ranking", "span", "embedding"]
SEQUENCE = "ForSequenceClassification"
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

    unprinted: ClassVar[tuple[str, ...]] = ()

    def to_dict(self) -> dict[str, Any]:
        """The fields as `offramp run` prints them: `truncated` and `rerun` only when true."""
        answer = {name: x for name, x in vars(self).items() if name not in self.unprinted}
        last = {name: answer.pop(name) for name in ("score", "exit_layer") if name in answer}
        flags = {name: True for name in ("truncated", "rerun") if answer.pop(name)}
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
    exits: ClassVar[bool] = True  # a head can foresee its answer
    windows: ClassVar[bool] = False  # a long input is read in windows, and not cut
    aggregates: ClassVar[bool] = False  # it joins tokens into entities
    # An input may have several rows, and whether one leaves depends on the others: see `leaving`.
    row_groups: ClassVar[bool] = False

    def __init__(
        self, info: ModelInfo, path: Path, top_k: int | None = None, terms: Terms = NO_TERMS
    ) -> None:
        self.info, self.top_k, self.terms = info, top_k, terms
        self.open(path)

    def open(self, path: Path) -> None:
        self.tokenizer = Tokenizer(path, self.info.tokenization)

    def encode(self, given: Any, where: str = "an input") -> Item:
        return Item([self.tokenizer.encode(given, where)])

    def encode_for_test(self, given: Any, where: str) -> Item:
        """With a row for every way in which the promise lets this input be asked."""
        return self.encode(given, where)

    def texts(self, given: Any) -> list[tuple[str, str | None]]:
        """What transformers' tokenizer is given for each row of `encode_for_test`."""
        return [(self.info.tokenization.prefix + given.text, given.text_pair)]

    @property
    def labels(self) -> tuple[str, ...]:
        """Those that results name."""
        return self.info.labels

    @property
    def classes(self) -> tuple[str, ...]:
        """The labels by which losses are counted."""
        return tuple(dict.fromkeys(self.labels)) if self.one_label else ()

    def classes_of(self, result: Any) -> tuple[str, ...]:
        return (result.label,) if self.one_label else ()

    def probed(self, logits: Array) -> Array:
        """[rows, outputs], on the scale at which canaries are compared."""
        return logits

    def pixels(self, given: Any) -> int:
        """That `encode` would decode."""
        return 0

    @abstractmethod
    def result(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> Any:
        """From the finite logits of each of its rows, and the layers that they left after."""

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
        """[..., rows of a row group] from 0 to 1: what a threshold is held against."""
        raise NotImplementedError

    def leaving(
        self, confidence: Array, active: Array, threshold: float, top_k: int, whole: Any
    ) -> Array:
        """Which `active` rows of a row group leave. It is `whole` if the input has no others.

        Serving calls it for one row group, and calibration for many at once.
        """
        return np.asarray(active & (self.sureness(confidence, active, top_k) > threshold))


def trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """A span without the white space around it, which SentencePiece counts to a token."""
    span = text[start:end]
    if span.isspace():
        return start, end
    return end - len(span.lstrip()), start + len(span.rstrip())


def scores_of(logits: Array, activation: Activation) -> Array:
    """[..., labels] to the same shape."""
    if activation == "softmax":
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        return np.asarray(weights / weights.sum(-1, keepdims=True))
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))
    return logits
