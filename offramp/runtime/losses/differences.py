"""How two results of one task can differ. `losses.py` makes a promise's loss out of these."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from offramp.runtime.tasks import scores_of
from offramp.runtime.tasks.embeddings import cosines
from offramp.runtime.tasks.ranking import falling

PERSISTENCE = 0.8  # each place of a ranking weighs this much of the one before it


def another_label(served: Any, original: Any) -> bool:
    return bool(served.label != original.label)


def other_labels(served: Any, original: Any) -> bool:
    return set(served.labels) != set(original.labels)


def other_entities(served: Any, original: Any) -> bool:
    ours, theirs = (
        {(x.entity_group, x.start, x.end) for x in each.entities} for each in (served, original)
    )
    return ours != theirs


def other_passage(served: Any, original: Any) -> bool:
    """Whether two answers lie apart in their context, though they may have the same words."""
    same = (served.start, served.end) == (original.start, original.end)
    return not same and max(served.start, original.start) >= min(served.end, original.end)


def score_move(served: Any, original: Any) -> float:
    return float(abs(served.score - original.score))


def label_score_move(served: Any, original: Any) -> float:
    """The furthest that any label's score has moved."""
    return float(max(abs(x - original.scores[label]) for label, x in served.scores.items()))


def entity_score_move(served: Any, original: Any) -> float:
    """The furthest that any score has moved, between results with the same entities."""
    return max(map(score_move, served.entities, original.entities), default=0.0)


def document_score_move(served: Any, original: Any, top_k: int | None) -> float:
    """The furthest that a listed document's score has moved, on the scale of its sigmoid.

    A score is served as it is or, where a caller would sort by it, lowered to fit the order.
    """
    logits = np.array([served.logits, falling(served.logits, served.order), original.logits])
    scores = scores_of(logits[:, list(served.order[:top_k])], "sigmoid")
    return float(np.abs(scores[:2] - scores[2]).max(initial=0))


def order_distance(ours: Sequence[int], theirs: Sequence[int]) -> float:
    """Gives one less the rank-biased overlap (Webber, Moffat and Zobel, 2010) of two lists.

    It is the share of the original's first d that is missing from the served first d, averaged over
    every d with falling weights.
    """
    unmatched, weight, missed, total = set[int](), 1.0, 0.0, 0.0
    for depth, (one, other) in enumerate(zip(ours, theirs, strict=True), 1):
        unmatched ^= {one}
        unmatched ^= {other}
        missed, total = missed + weight * len(unmatched) / (2 * depth), total + weight
        weight *= PERSISTENCE
    return missed / total if total else 0.0


def left_out(served: Any, original: Any, top_k: int) -> float:
    """The share of the original's top k that is not among the served top k."""
    wanted = set(original.order[:top_k])
    return len(wanted - set(served.order[:top_k])) / max(len(wanted), 1)


def turned(served: Any, original: Any, least_cosine: float) -> bool:
    return not cosines(_vectors(served), _vectors(original)).min() >= least_cosine


def stretch_allowed(least_cosine: float) -> float:
    """The share by which a vector's length may change: as far as the cosine lets its tip move."""
    return float(f"{math.sqrt(2 * (1 - least_cosine)):.2g}")


def stretched(served: Any, original: Any, share: float) -> bool:
    ours, theirs = (np.linalg.norm(_vectors(each), axis=1) for each in (served, original))
    return bool((np.abs(ours - theirs) > share * theirs).any())


def _vectors(result: Any) -> Any:
    return np.array([result.embedding, *result.others])
