"""One label, a set of labels or a score, as transformers' text-classification pipeline gives."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from offramp.runtime.tasks.base import OF_SCORES, Item, Objective, Result, Task, scores_of


@dataclass(frozen=True, kw_only=True)
class Score(Result):
    score: float


@dataclass(frozen=True, kw_only=True)
class Classification(Score):
    label: str


@dataclass(frozen=True, kw_only=True)
class MultiLabel(Classification):
    labels: tuple[str, ...]  # all that score above 0.5; `label` is the highest, even below it


class Regress(Task):
    objective: ClassVar[Objective] = "regression"
    outputs = OF_SCORES
    labelled = True

    def result(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> Score:
        scores = scores_of(np.array(logits[0], np.float32), self.info.activation).tolist()
        return self._of(scores, exit_layer=depths[0], truncated=item.rows[0].truncated)

    def _of(self, scores: list[float], **common: Any) -> Score:
        return Score(score=scores[0], **common)


class Classify(Regress):
    objective: ClassVar[Objective] = "softmax"
    outputs = {"label": "BYTES"} | OF_SCORES
    one_label = True

    def gap(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> float:
        first, second = heapq.nlargest(2, logits[0])
        return float(first - second)

    def _of(self, scores: list[float], **common: Any) -> Classification:
        top = max(scores)
        return Classification(label=self.info.labels[scores.index(top)], score=top, **common)


class ClassifyMany(Classify):
    objective = "sigmoid"
    outputs = {"label": "BYTES", "labels": "BYTES"} | OF_SCORES
    one_label = False

    def gap(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> float:
        return float(min(map(abs, logits[0])))

    def _of(self, scores: list[float], **common: Any) -> MultiLabel:
        chosen = (label for label, x in zip(self.info.labels, scores, strict=True) if x > 0.5)
        names = tuple(dict.fromkeys(chosen))  # two classes may have one name
        return MultiLabel(labels=names, **vars(super()._of(scores, **common)))
