"""One label, a set of labels or a score, as transformers' text-classification pipeline gives."""

import heapq
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import NO_TERMS, Activation, Kind, ModelInfo, Terms
from offramp.runtime.encoder.curves import log_odds, logit
from offramp.runtime.errors import OfframpError
from offramp.runtime.tasks.base import (
    OF_SCORES,
    Item,
    Objective,
    Result,
    Task,
    columns_by_name,
    log_softmax,
    scores_of,
)

OF_SETS = {"label": "BYTES", "labels": "BYTES"} | OF_SCORES
FEW = 32  # labels
NAMED = 10  # labels in one message


@dataclass(frozen=True, kw_only=True)
class Score(Result):
    score: float


@dataclass(frozen=True, kw_only=True)
class Classification(Score):
    label: str
    scores: dict[str, float] = field(default_factory=dict, compare=False, repr=False)  # by label

    unprinted: ClassVar[tuple[str, ...]] = ("scores",)


@dataclass(frozen=True, kw_only=True)
class MultiLabel(Classification):
    labels: tuple[
        str, ...
    ]  # all above their thresholds; `label` is the highest, even below its own


def printed(result: Any, all_scores: bool) -> dict[str, Any]:
    return dict(result.to_dict()) | ({"scores": result.scores} if all_scores else {})


def _scores(logits: Sequence[float], activation: Activation) -> list[float]:
    """Does what `scores_of` does. On a few numbers, NumPy takes several times as long."""
    if activation != "softmax" or len(logits) > FEW:
        return list(scores_of(np.array(logits, np.float32), activation).tolist())
    top = max(logits)
    total = sum(weights := [math.exp(each - top) for each in logits])
    return array("f", [each / total for each in weights]).tolist()


class Regress(Task):
    objective: ClassVar[Objective] = "regression"
    outputs = OF_SCORES
    labelled = has_scores = has_student = True

    def result(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> Score:
        scores = _scores(self._joined(logits), self.info.activation)
        return self._of(scores, exit_layer=max(depths), truncated=item.rows[0].truncated)

    def _joined(self, windows: Sequence[Any]) -> Any:
        """Gives the logits of each label's highest score in a set, and else of the mean scores."""
        if len(windows) == 1:
            return windows[0]
        logits, activation = np.array(windows, np.float64), self.info.activation
        if self.objective == "sigmoid":
            return logits.max(0).tolist()
        if activation == "none":
            return logits.mean(0).tolist()
        if activation == "softmax":
            return np.logaddexp.reduce(log_softmax(logits)).tolist()
        above, below = (np.logaddexp.reduce(-np.logaddexp(0, x)) for x in (-logits, logits))
        return (above - below).tolist()

    def _of(self, scores: list[float], **common: Any) -> Score:
        return Score(score=scores[0], **common)


class Classify(Regress):
    objective: ClassVar[Objective] = "softmax"
    outputs = {"label": "BYTES"} | OF_SCORES
    one_label = scored = True
    usual_threshold: ClassVar[float | None] = None  # of a label that is given none

    def __init__(
        self, info: ModelInfo, path: Path, top_k: int | None = None, terms: Terms = NO_TERMS
    ) -> None:
        super().__init__(info, path, top_k, terms)
        if strays := [label for label in terms.thresholds if label not in info.labels]:
            known = ", ".join(info.labels[:NAMED]) + ", ..." * (len(info.labels) > NAMED)
            raise OfframpError(f"a threshold for {strays[0]!r}, and the model's labels are {known}")
        if terms.thresholds:
            self.outputs = OF_SETS

    @cached_property
    def thresholds(self) -> dict[int, float]:
        """The thresholds by output, for the outputs that have one."""
        found = (self.terms.thresholds.get(x, self.usual_threshold) for x in self.info.labels)
        return {output: each for output, each in enumerate(found) if each}

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.terms.thresholds) or super().classes

    def classes_of(self, result: Any) -> tuple[str, ...]:
        return result.labels if self.terms.thresholds else super().classes_of(result)

    @cached_property
    def promised(self) -> dict[str, list[int]]:
        """Where one label wins, passing a threshold is a label of its own, and often a rare one."""
        found = columns_by_name(self.labels)
        if not self.one_label:
            return found
        return found | {self._above(label): found[label] for label in self.terms.thresholds}

    def given(self, result: Any) -> set[tuple[Any, ...]]:
        if not self.one_label:
            return {(label,) for label in result.labels}
        return {(result.label,), *((self._above(x),) for x in getattr(result, "labels", ()))}

    def _above(self, label: str) -> str:
        return f"{label} above {self.terms.thresholds[label]:.10g}"

    def log_scores(self, logits: Sequence[Any] | Array, rows: Sequence[int]) -> Array:
        found = np.asarray(logits, np.float64)
        return log_softmax(found) if self.one_label else found

    def gap(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> float:
        if not math.isfinite(sum(map(sum, logits))):
            return math.nan
        row = self._joined(logits)
        if not self.thresholds:
            first, second = heapq.nlargest(2, row)
            return float(first - second)
        activation, limits = self.info.activation, self.thresholds.items()
        return min(abs(log_odds(row, activation, output) - logit(x)) for output, x in limits)

    def _of(self, scores: list[float], **common: Any) -> Classification:
        labels, top = self.info.labels, max(scores)
        by_name = dict(zip(labels, scores, strict=True))
        if len(by_name) < len(labels):  # two classes with one name count as the likelier one
            by_name |= sorted(zip(labels, scores, strict=True), key=lambda each: each[1])
        common |= {"label": labels[scores.index(top)], "score": top, "scores": by_name}
        if not self.thresholds:
            return Classification(**common)
        above = (labels[output] for output, x in self.thresholds.items() if scores[output] > x)
        return MultiLabel(labels=tuple(dict.fromkeys(above)), **common)


class Choose(Classify):
    """A chat model under a prompt. Its logits are those of the labels' first tokens."""

    kind = Kind.TEXTS


class ClassifyMany(Classify):
    objective = "sigmoid"
    outputs = OF_SETS
    one_label = False
    usual_threshold = 0.5
