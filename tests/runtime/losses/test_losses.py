"""The default loss of each task looks at every field of its result."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.losses.differences import PERSISTENCE, order_distance
from offramp.runtime.losses.table import MARGIN, certified_loss, loss_for
from offramp.runtime.tasks.answers import Answer
from offramp.runtime.tasks.embeddings import Embedding
from offramp.runtime.tasks.entities import Entities, Entity
from offramp.runtime.tasks.labels import Classification, MultiLabel
from offramp.runtime.tasks.ranking import Ranking
from tests import FORMATS

COMMON = {"exit_layer": 1, "truncated": False}


def scored(kind=Classification, labels=None, **scores):
    label, own = max(scores, key=scores.get), {} if labels is None else {"labels": labels}
    return kind(label=label, score=scores[label], scores=scores, **own, **COMMON)


def entities(score):
    return Entities(entities=(Entity("LOC", score, "porto", 0, 5),), **COMMON)


def answer(start, score):
    return Answer(answer="porto", start=start, end=start + 5, score=score, **COMMON)


def ranking(*logits):
    order = tuple(np.argsort(logits)[::-1].tolist())
    return Ranking(order=order, scores=logits, logits=logits, exit_layers=(), **COMMON)


def vector(*numbers):
    return Embedding(embedding=numbers, tokens=1, **COMMON)


@pytest.mark.parametrize(
    ("task", "original", "near", "far"),
    [
        ("classification", scored(a=0.9, b=0.1), scored(a=0.7, b=0.3), scored(a=0.6, b=0.4)),
        (
            "zero-shot",
            scored(a=0.6, b=0.4, c=0),
            scored(a=0.6, b=0.2, c=0.2),
            scored(a=0.6, b=0.1, c=0.3),
        ),
        (
            "multi-label",
            scored(MultiLabel, (), a=0.4, b=0.01),
            scored(MultiLabel, (), a=0.3, b=0.01),
            scored(MultiLabel, (), a=0.1, b=0.01),
        ),
        ("token-classification", entities(0.9), entities(0.7), entities(0.6)),
        ("question-answering", answer(0, 0.9), answer(0, 0.7), answer(0, 0.6)),
        ("reranking", ranking(4.0, 2.0, -9.0), ranking(9.0, 1.0, -5.0), ranking(4.0, -1.0, -9.0)),
    ],
)
def test_a_score_that_moves_counts_unless_that_is_waived(task, original, near, far):
    loss, waived = loss_for(task, MARGIN, None), loss_for(task, 1, None)
    assert [loss(x, original) for x in (original, near, far)] == [0, 0, 1]
    assert waived(far, original) == 0
    assert ("0.25" in loss.words, "score" in waived.words) == (True, False)


@pytest.mark.parametrize(
    ("task", "thresholds"), [("multi-label", {}), ("classification", {"a": 0.9})]
)
def test_the_top_label_counts_beside_a_set_of_labels(task, thresholds):
    ours, theirs = scored(MultiLabel, (), a=0.45, b=0.4), scored(MultiLabel, (), a=0.4, b=0.45)
    assert loss_for(task, 1, None, None, thresholds)(ours, theirs) == 1


def test_the_same_words_in_another_passage_are_another_answer():
    loss = loss_for("question-answering", MARGIN, None)
    assert loss(answer(40, 0.9), answer(0, 0.9)) == 1
    assert loss(*[replace(answer(0, 0), answer="", end=0)] * 2) == 0


def test_a_vectors_length_counts():
    loss = loss_for("embedding", None, None)
    assert [loss(vector(3 * x, 4 * x), vector(3, 4)) for x in (1.1, 1.2, 0.8)] == [0, 1, 1]
    assert loss(vector(0, 0), vector(0, 0)) == 0


def test_top_k_narrows_a_rankings_loss():
    ours, theirs = ranking(3.0, 2.0, -9.0, 1.0), ranking(3.0, 2.0, 1.0, -9.0)
    assert [loss_for("reranking", MARGIN, k)(ours, theirs) for k in (1, 2, 3, None)] == [0, 0, 1, 1]


@given(st.permutations(range(8)), st.integers(0, 8))
def test_the_distance_of_orders_is_one_less_their_rank_biased_overlap(order, length):
    depths = np.arange(1, length + 1)
    missed = [len(set(range(depth)) - set(order[:depth])) / depth for depth in depths]
    wanted = np.average(missed, weights=PERSISTENCE**depths) if length else 0
    assert order_distance(order[:length], range(length)) == pytest.approx(wanted)


def test_an_older_certificate_is_audited_by_the_loss_that_it_bounds():
    def loss(name):
        bundle = open_bundle(FORMATS / name / "bundle")
        return certified_loss(bundle.info.task, bundle.target("cpu")[1], None)

    assert loss("4")(scored(a=0.6, b=0.4), scored(a=0.99, b=0.01)) == 0
    assert loss("3-ranking")(ranking(2.0, 3.0, 1.0), ranking(3.0, 2.0, 1.0)) == 0
    assert loss("3-ranking")(ranking(1.0, 3.0, 2.0), ranking(3.0, 2.0, 1.0)) == 0.5
