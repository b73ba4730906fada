"""What a caller may rely on in a ranking, and its quality against labels."""

import json
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional import retrieval

import offramp
from offramp import OfframpWarning, api
from offramp.runtime.tasks.ranking import falling
from tests import tiny, tiny_tasks

QUERIES = [
    (query, list(dict.fromkeys(x))) for query, x in tiny_tasks.inputs("reranking", 60, seed=4)
]


@given(st.lists(st.floats(-50, 50, width=32), max_size=12), st.randoms())
def test_falling_scores_sort_into_the_order(scores, rng):
    order = rng.sample(range(len(scores)), len(scores))
    found = np.array(falling(scores, order), np.float32)[order]
    assert (found <= np.array(scores)[order]).all()
    assert ((np.diff(found) < 0) | (found[1:] == 0)).all()
    assert min(scores, default=0) < 0 or (found >= 0).all()
    distinct = sorted(set(scores), reverse=True)
    assert list(falling(distinct, range(len(distinct)))) == distinct


def test_rank_warns_of_more_than_was_certified_and_its_scores_fall(bundle_for, request):
    model, out_of_order = offramp.load(bundle_for("reranking")), 0
    request.getfixturevalue("careless_exits")  # after the export
    for query in tiny.texts(30, seed=2):
        documents = tiny.texts(12, seed=query)
        with pytest.warns(OfframpWarning, match="more documents are returned"):
            hits = model.rank(query, documents)
        assert hits == sorted(hits, key=lambda hit: hit["score"])[::-1]
        (raw,) = model.predict([(query, documents)])
        assert [hit["corpus_id"] for hit in hits] == list(raw.order)
        out_of_order += [hit["score"] for hit in hits] != [raw.scores[i] for i in raw.order]
    assert out_of_order
    with warnings.catch_warnings(action="error"):
        model.rank(query, documents, top_k=1)
        model.rank(query, documents[:1])
        offramp.load(bundle_for("reranking"), full=True).rank(query, documents)


@pytest.mark.parametrize("form", ["pairs", "lists", "cells"])
def test_evaluate_gives_mrr_and_ndcg(bundle_for, form):
    rng, bundle = np.random.default_rng(0), bundle_for("reranking")
    grades = [rng.choice([0, 0, 0, 1, 2], len(documents)).tolist() for _, documents in QUERIES]
    rows = [
        {
            "query": query,
            "documents": documents,
            "label": json.dumps(own) if form == "cells" else own,
        }
        for (query, documents), own in zip(QUERIES, grades, strict=True)
    ]
    if form == "pairs":
        rows = [
            {"query": row["query"], "document": document, "label": str(grade), "group": number}
            for number, row in enumerate(rows)
            for document, grade in zip(row["documents"], row["label"], strict=True)
        ]
    mrr, ndcg = api.evaluate(bundle, rows).ranking
    assert (mrr.metric, ndcg.metric, mrr.rows) == ("mrr", "ndcg@10", sum(map(any, grades)))
    for side, full in (("served", False), ("original", True)):
        results = zip(offramp.load(bundle, full=full).predict(QUERIES), grades, strict=True)
        judged = [
            (1 / (1 + torch.tensor(x.order).argsort()), torch.tensor(y))
            for x, y in results
            if any(y)
        ]
        wanted = np.mean([retrieval.retrieval_reciprocal_rank(x, y > 0) for x, y in judged])
        assert getattr(mrr, side) == pytest.approx(wanted, abs=1e-5)
        wanted = np.mean([retrieval.retrieval_normalized_dcg(x, y, 10) for x, y in judged])
        assert getattr(ndcg, side) == pytest.approx(wanted, abs=1e-5)


def test_labels_that_are_no_grades_leave_the_rest_of_an_evaluation(bundle_for):
    rows = [{"query": "kan", "document": text, "label": "good"} for text in tiny.texts(3)]
    with pytest.warns(OfframpWarning, match="no MRR or nDCG"):
        assert api.evaluate(bundle_for("reranking"), rows).ranking == ()
    with warnings.catch_warnings(action="error"):
        assert api.evaluate(bundle_for("reranking"), tiny_tasks.rows("reranking", 5)).ranking == ()
