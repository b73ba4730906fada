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
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.inputs.parsing import parse_inputs
from offramp.runtime.model import pipeline_of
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
        plan = pipeline_of(offramp.load(bundle, full=full))
        results = zip(plan.predict(parse_inputs(QUERIES, Kind.QUERIES), 32), grades, strict=True)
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
