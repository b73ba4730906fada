"""How good a model's answers are: against gold labels, or for vectors against the original's."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from offramp.calibrate.encoder.judge import differs
from offramp.data.rows import Row
from offramp.data.units import SEED
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Document
from offramp.runtime.errors import warn
from offramp.runtime.tasks import TASKS
from offramp.runtime.tasks.embeddings import cosines, unit

TOP = 10  # of a ranking for nDCG, and of a vector's neighbours
MOST_QUERIES, CHUNK = 2_000, 128  # vectors whose neighbours are looked up, and how many at a time
TIED = 1e-6  # two cosines
TRUTH = {"false": 0, "true": 1}


class Quality(Document):
    metric: str  # "accuracy", "pearson", "mrr" or "ndcg@10"
    rows: int
    served: float | None  # None where a correlation is undefined
    original: float | None


class Closeness(Document):
    """How close the served vectors are to the original's."""

    mean_cosine: float
    least_cosine: float
    # The share of a text's ten nearest in an index of the original's vectors that its served vector
    # finds there too. None with too few rows.
    neighbour_overlap: float | None


def of_labels(task: str, served: list[Array], original: list[Array], gold: Array) -> Quality | None:
    labelled = ~np.isnan(gold[:, 0])
    if not labelled.any():
        return None

    def measure(scores: list[Array]) -> float | None:
        found, wanted = np.array(scores)[labelled], gold[labelled]
        if TASKS[task].objective != "regression":
            return 1 - float(differs(task, found, wanted).mean())
        varies = np.ptp(found) > 0 and np.ptp(wanted) > 0
        return float(np.corrcoef(found[:, 0], wanted[:, 0])[0, 1]) if varies else None

    return Quality(
        metric="pearson" if TASKS[task].objective == "regression" else "accuracy",
        rows=int(labelled.sum()),
        served=measure(served),
        original=measure(original),
    )


def of_rankings(
    rows: Sequence[Row], served: Sequence[Any], original: Sequence[Any]
) -> tuple[Quality, ...]:
    """Averages over the queries that have a relevant document, which needs a label."""
    gains = []
    for row in rows:
        try:
            gains.append([_gain(label) for label in row.label])
        except (TypeError, ValueError):
            warn(f"no MRR or nDCG: a label of the query at {row.where} is no number from 0")
            return ()
    judged = [index for index, each in enumerate(gains) if any(each)]

    def mean(metric: Any, results: Sequence[Any]) -> float:
        ranked = ([gains[i][n] for n in getattr(results[i], "order", ())] for i in judged)
        return fmean(metric(each) if each else 0.0 for each in ranked)

    metrics = {"mrr": _reciprocal_rank, f"ndcg@{TOP}": _ndcg} if judged else {}
    return tuple(
        Quality(metric=name, rows=len(judged), served=mean(x, served), original=mean(x, original))
        for name, x in metrics.items()
    )


def _gain(label: Any) -> float:
    gain = float(0 if label is None else TRUTH.get(str(label).casefold(), label))
    if not (math.isnan(gain) or 0 <= gain < math.inf):
        raise ValueError(label)
    return 0.0 if math.isnan(gain) else gain


def _reciprocal_rank(gains: list[float]) -> float:
    return next(1 / rank for rank, gain in enumerate(gains, 1) if gain)


def _ndcg(gains: list[float]) -> float:
    """Computes nDCG with the grades themselves as gains."""
    found, best = (
        sum(gain / math.log2(rank + 1) for rank, gain in enumerate(each[:TOP], 1))
        for each in (gains, sorted(gains, reverse=True))
    )
    return found / best


def of_vectors(served: Array, original: Array) -> Closeness:
    """Compares vectors [rows, dimensions]. One that was not finite is all zeros."""
    found, overlap = cosines(served, original), None
    if len(original) > TOP + 1:
        queries = np.random.default_rng(SEED).permutation(len(original))[:MOST_QUERIES]
        chunks = np.array_split(queries, math.ceil(len(queries) / CHUNK))
        served, index = unit(served), unit(original)
        overlap = float(np.concatenate([_overlaps(served, index, x) for x in chunks]).mean())
    return Closeness(
        mean_cosine=float(found.mean()), least_cosine=float(found.min()), neighbour_overlap=overlap
    )


def _overlaps(served: Array, index: Array, queries: Array) -> Array:
    """A text is not its own neighbour. One that ties with the tenth counts as found."""
    ours, theirs = (each[queries] @ index.T for each in (served, index))
    for each in (ours, theirs):
        each[np.arange(len(queries)), queries] = -np.inf
    found = np.take_along_axis(theirs, np.argpartition(ours, -TOP)[:, -TOP:], 1)
    return np.asarray((found >= np.partition(theirs, -TOP)[:, -TOP, None] - TIED).mean(1))
