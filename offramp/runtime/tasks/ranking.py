"""Reranking with a cross-encoder. A candidate leaves once it is far behind the top k."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from offramp.runtime.engine import Array
from offramp.runtime.inputs import Query, Text
from offramp.runtime.tasks.base import Item, Result, Task, scores_of

OF_RANKINGS = {"order": "INT32", "scores": "FP32", "exit_layers": "INT32", "truncated": "BOOL"}


@dataclass(frozen=True, kw_only=True)
class Ranking(Result):
    order: tuple[int, ...]  # the documents' indices, best first
    # The rest are by document. One that left early ranks below all that went on, at any score.
    scores: tuple[float, ...]
    exit_layers: tuple[int, ...]
    logits: tuple[float, ...]

    unprinted = ("logits",)

    @property
    def score(self) -> float:
        """Of the best document, which for a plain pair is the only one."""
        return self.scores[self.order[0]]

    def with_falling_scores(self) -> Self:
        """So that a caller who sorts by score keeps the order."""
        return replace(self, scores=falling(self.scores, self.order))


def falling(scores: Sequence[float], order: Sequence[int]) -> tuple[float, ...]:
    """A head's score that is out of `order` is put just below the one before it.

    The step is one that a float32 can hold. Scores that are all positive stay at 0 or above.
    """
    found, ceiling = list(scores), math.inf
    lowest = np.float32(0 if min(scores, default=0) >= 0 else -np.inf)
    for index in order:
        if found[index] >= ceiling:
            found[index] = float(np.nextafter(np.float32(ceiling), lowest))
        ceiling = found[index]
    return tuple(found)


def order_of(logits: Sequence[float], depths: Sequence[int]) -> tuple[int, ...]:
    """Best first. A row that left early ranks below all that went on."""
    return tuple(sorted(range(len(logits)), key=lambda i: (-depths[i], -logits[i])))


class Compete(Task):
    """An input's rows compete. A head's `confidence` is its logit, in units of its usual error."""

    objective = "ranking"
    row_groups = True

    def gap(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> float:
        """Between the last of the top k and its next rival, among those that ran the furthest."""
        last = max(depths)
        found = sorted(
            (x[0] for x, n in zip(logits, depths, strict=True) if n == last), reverse=True
        )
        k = item.top_k
        return float(found[k - 1] - found[k]) if k < len(found) else math.inf

    def sureness(self, confidence: Array, active: Array, top_k: int) -> Array:
        """That a candidate is not among the top k. It is at most 0 for those that are now."""
        if top_k >= confidence.shape[-1]:
            return np.zeros_like(confidence)
        known = np.where(active & np.isfinite(confidence), confidence, -np.inf)
        kth = np.partition(known, -top_k)[..., -top_k, None]
        with np.errstate(invalid="ignore"):
            return np.asarray(np.tanh((kth - confidence) / 2))

    def leaving(
        self, confidence: Array, active: Array, threshold: float, top_k: int, whole: Any
    ) -> Array:
        """With their last rivals, the top k leave too."""
        losers = super().leaving(confidence, active, max(threshold, 0), top_k, whole)
        decided = whole & losers.any(-1) & ((active & ~losers).sum(-1) == top_k)
        return np.asarray(losers | (active & decided[..., None]))


class Rank(Compete):
    kind = "queries"
    outputs = OF_RANKINGS

    def encode(self, given: Query, where: str = "an input") -> Item:
        rows = list(self.tokenizer.pairs(given.text, given.documents, where))
        return Item(rows, top_k=given.top_k or self.top_k or len(rows))

    def texts(self, given: Query) -> list[tuple[str, str | None]]:
        return [(self.info.tokenization.prefix + given.text, each) for each in given.documents]

    def result(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> Ranking:
        raw = [float(each[0]) for each in logits]
        return Ranking(
            order=order_of(raw, depths),
            scores=tuple(scores_of(np.array(raw, np.float32), self.info.activation).tolist()),
            exit_layers=tuple(depths),
            logits=tuple(raw),
            exit_layer=max(depths, default=0),
            truncated=item.truncated,
        )

    def canary(self, text: Text) -> Query:
        query, document = super().canary(text)
        return Query(query, (document or "",))
