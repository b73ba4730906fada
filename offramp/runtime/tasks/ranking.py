"""Reranking with a cross-encoder. A candidate leaves once it is far behind the top k."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.inputs.parsing import Query, Text
from offramp.runtime.inputs.tokenizer import Tokens
from offramp.runtime.tasks.base import FLAGS, Item, Result, Task, scores_of

NAMED = 20  # documents in a message
OF_RANKINGS = {
    "order": "INT32",
    "scores": "FP32",
    "exit_layers": "INT32",
    "truncated": "BOOL",
    "truncated_documents": "BOOL",
}


@dataclass(frozen=True, kw_only=True)
class Ranking(Result):
    order: tuple[int, ...]  # the documents' indices, best first
    # The rest are by document. One that left early ranks below all that went on, at any score.
    scores: tuple[Any, ...]  # a float, or None for a document that `top_k` left out of `order`
    exit_layers: tuple[int, ...]
    logits: tuple[Any, ...]  # likewise
    truncated_documents: tuple[bool, ...] = ()  # whether the document or the query was cut

    unprinted = ("logits", "truncated_documents")

    def to_dict(self) -> dict[str, Any]:
        cut = {"truncated_documents": self.truncated_documents} if self.truncated else {}
        return super().to_dict() | cut

    @property
    def score(self) -> float:
        """The score of the best document, which for a plain pair is the only one."""
        return float(self.scores[self.order[0]])

    def with_falling_scores(self) -> Self:
        """Lowers scores to fit the order, so that a caller who sorts by score keeps it."""
        return replace(self, scores=falling(self.scores, self.order))

    def top(self, k: int | None) -> Self:
        """Keeps the first `k` places, and no score of a document below them."""
        if k is None or k >= len(self.order):
            return self
        kept = set(self.order[:k])
        scores, logits = (
            tuple(x if index in kept else None for index, x in enumerate(values))
            for values in (self.scores, self.logits)
        )
        return replace(self, order=self.order[:k], scores=scores, logits=logits)

    def flags_of(self, document: int) -> dict[str, bool]:
        """Gives the flags of one document, each only when true."""
        flags = {name: getattr(self, name) for name in FLAGS}
        flags["truncated"] = self.truncated_documents[document]
        return {name: True for name, flag in flags.items() if flag}

    def cut_note(self, limit: int) -> str | None:
        """Names the documents that were not read whole, whether or not they are in `order`."""
        if not (cut := [str(i) for i, flag in enumerate(self.truncated_documents) if flag]):
            return None
        named = ", ".join(cut[:NAMED]) + f" and {len(cut) - NAMED:,} more" * (len(cut) > NAMED)
        which = "each of the documents" if len(cut) > 1 else "document"
        return f"the query with {which} {named} was cut to {limit} tokens"


def as_asked(given: object, result: Any) -> Any:
    """Cuts a ranking to its query's `top_k`. Any other result stays as it is."""
    return result.top(given.top_k) if isinstance(given, Query) else result


def falling(scores: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    """A head's score that is out of `order` is put just below the one before it.

    The step is one that a float32 can hold. Scores that are all positive stay at 0 or above.
    """
    found, ceiling = list(scores), math.inf
    lowest = np.float32(0 if all(scores[index] >= 0 for index in order) else -np.inf)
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
    row_groups = has_scores = True

    def gap(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> float:
        """Between the last of the top k and its next rival, among those that ran the furthest."""
        last = max(depths)
        found = sorted(
            (x[0] for x, n in zip(logits, depths, strict=True) if n == last), reverse=True
        )
        k = item.top_k
        return float(found[k - 1] - found[k]) if k < len(found) else math.inf

    def sureness(self, confidence: Array, active: Array, top_k: int) -> Array:
        """Says how surely a candidate is not in the top k. It is at most 0 for those in it now."""
        if top_k >= confidence.shape[-1]:
            return np.zeros_like(confidence)
        known = np.where(active & np.isfinite(confidence), confidence, -np.inf)
        kth = np.partition(known, -top_k)[..., -top_k, None]
        with np.errstate(invalid="ignore"):
            return np.asarray(np.tanh((kth - confidence) / 2))

    def leaving(
        self, confidence: Array, active: Array, threshold: float, top_k: int, whole: Any
    ) -> Array:
        """Lets the top k leave too, together with their last rivals."""
        losers = super().leaving(confidence, active, max(threshold, 0), top_k, whole)
        decided = whole & losers.any(-1) & ((active & ~losers).sum(-1) == top_k)
        return np.asarray(losers | (active & decided[..., None]))


class Rank(Compete):
    kind = Kind.QUERIES
    outputs = OF_RANKINGS

    def encode(self, given: Query, where: str = "an input") -> Item:
        """Its `details` are the document that each row is of."""
        rows, documents = list[Tokens](), list[int]()
        for number, row in enumerate(self.tokenizer.pairs(given.text, given.documents, where)):
            own = [row]
            if row.truncated and self.reads_on(f"{where}, with document {number},"):
                own = self.tokenizer.windows(given.text, [given.documents[number]], where)
            rows += own
            documents += [number] * len(own)
        # The exits run as they were certified. A query's own `top_k` only cuts its result.
        return Item(rows, documents, self.top_k or len(rows))

    def texts(self, given: Query) -> list[tuple[str, str | None]]:
        return [(self.info.tokenization.prefix + given.text, each) for each in given.documents]

    def result(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> Ranking:
        """A document counts as its best window."""
        raw, rows = [float(each[0]) for each in logits], item.rows
        if item.details and item.details[-1] + 1 < len(rows):
            best = {item.details[row]: row for row in reversed(order_of(raw, depths))}
            chosen = [best[document] for document in sorted(best)]
            raw, depths = [raw[row] for row in chosen], [depths[row] for row in chosen]
            rows = [rows[row] for row in chosen]
        return Ranking(
            order=order_of(raw, depths),
            scores=tuple(scores_of(np.array(raw, np.float32), self.info.activation).tolist()),
            exit_layers=tuple(depths),
            logits=tuple(raw),
            exit_layer=max(depths, default=0),
            truncated=item.truncated,
            truncated_documents=tuple(row.truncated for row in rows),
        )

    def canary(self, text: Text) -> Query:
        query, document = super().canary(text)
        return Query(query, (document or "",))
