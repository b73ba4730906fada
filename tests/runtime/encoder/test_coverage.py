"""A request that the certificate does not cover is answered by the original, or refused."""

import asyncio
import json
import shutil

import numpy as np
import pyarrow
import pytest
import tritonclient.http as triton

import offramp
from offramp import OfframpError, OfframpWarning, api
from offramp.runtime.audit import auditor as audit
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.generation.batch import DecodingBatch
from offramp.runtime.inputs.parsing import parse_inputs
from offramp.runtime.model import pipeline_of
from tests import FORMATS, tiny
from tests.runtime.bundle.test_files import edit_certificate
from tests.runtime.targets.test_selection import invoke
from tests.serve.conftest import start  # noqa: F401
from tests.serve.test_inference import tensor

pytestmark = pytest.mark.filterwarnings("error::offramp.OfframpWarning")
QUERY, DOCUMENTS = "kan lon", tiny.texts(8, seed=4)
LONG = ["kan", "lon " * 99, "mist"]


def ranker(folder, loss, top_k):
    """A stored reranker whose every candidate leaves early, with this promise about it."""

    def edit(fields):
        fields.update(loss=loss, settings={"max_length": 40} | ({"top_k": top_k} if top_k else {}))

    edit_certificate(root := shutil.copytree(FORMATS / "3-ranking/bundle", folder / "bundle"), edit)
    return root


@pytest.mark.parametrize(
    ("loss", "depth", "covered", "uncovered"),
    [  # each request is a number of documents and a top_k
        ("order", None, [(8, None), (8, 3), (8, 20)], []),
        ("order", 3, [(8, 3), (8, 1), (3, None), (2, 9)], [(8, None), (8, 4), (4, None)]),
        ("top_k", 2, [(8, 2), (1, None)], [(8, None), (8, 1), (8, 3), (2, None)]),
        ("custom:f", 2, [(8, 2)], [(8, None), (8, 1)]),
    ],
)
def test_the_original_answers_each_list_that_is_not_covered(
    tmp_path, loss, depth, covered, uncovered
):
    root, requests = ranker(tmp_path, loss, depth), [*uncovered[:1], *covered, *uncovered[1:]]
    api.slim(root, tmp_path / "slim")
    model, original = offramp.load(root), offramp.load(root, full=True)
    shutil.rmtree(root)
    inputs = [{"query": QUERY, "documents": DOCUMENTS[:n], "top_k": k} for n, k in requests]
    by_plan, by_original = (
        pipeline_of(each).predict(parse_inputs(inputs, Kind.QUERIES), 32)
        for each in (model, original)
    )
    assert by_plan[0].exit_layers != by_original[0].exit_layers
    for found in (model.predict(inputs), asyncio.run(model.apredict(inputs))):
        for place, (request, result) in enumerate(zip(requests, found, strict=True)):
            whole = (by_plan if request in covered else by_original)[place]
            assert result.order == whole.order[: request[1]]
            assert result.exit_layers == whole.exit_layers
            scores = [x if i in result.order else None for i, x in enumerate(whole.scores)]
            assert result.scores == pytest.approx(scores, abs=1e-5)
    slim = offramp.load(tmp_path / "slim")
    for request, given in zip(requests, inputs, strict=True):
        if request in covered:
            assert slim.predict([given]) == model.predict([given])
            continue
        for call in (slim.predict, slim.submit):
            with pytest.raises(OfframpError, match=f"slim copy.*top_k.*{depth}"):
                call(given)


def test_top_k_of_a_call_yields_to_a_querys_own_and_is_checked(tmp_path):
    model, asked = offramp.load(ranker(tmp_path, "order", 3)), (QUERY, DOCUMENTS)
    own = {"query": QUERY, "documents": DOCUMENTS, "top_k": 1}
    assert [len(x.order) for x in model.predict([asked, own], top_k=2)] == [2, 1]
    assert len(model.submit(asked, top_k=2).result().order) == 2
    assert model.rank(*asked, top_k=2) == model.rank(*asked, top_k=3)[:2]
    with pytest.raises(OfframpError, match="top_k must be a whole number"):
        model.predict([asked], top_k=0)
    with pytest.raises(OfframpError, match="top_k is for reranking"):
        offramp.load(FORMATS / "1/bundle").predict(["kan"], top_k=1)


def test_the_audit_reads_uncut_results_of_the_plan_alone(tmp_path, monkeypatch, until):
    seen = []

    def loss(served, original):
        seen.append((len(served.order), len(original.order), served.exit_layer))
        return 0

    monkeypatch.setattr(audit, "_certified_loss", lambda *_: loss)
    with offramp.load(ranker(tmp_path, "order", 3), audit=offramp.Audit(1)) as model:
        for top_k in (2, None):
            model.predict([(QUERY, DOCUMENTS)], top_k=top_k)
            model.submit((QUERY, DOCUMENTS), top_k=top_k).result()
        until(lambda: not model.audit.pending)
        assert (seen, model.audit.skipped) == ([(8, 8, 1)] * 2, 2)


def test_run_keeps_a_line_for_each_document_and_marks_the_cut_one(tmp_path):
    root = ranker(tmp_path, "order", 2)
    pairs = [x for document in LONG for x in ("--text-pair", document)]
    lines = list(
        map(json.loads, invoke("run", root, QUERY, *pairs, "--top-k", 2).stdout.splitlines())
    )
    assert sorted(x["rank"] or 0 for x in lines) == [0, 1, 2]
    assert [x["score"] is None for x in lines] == [x["rank"] is None for x in lines]
    assert [x.get("truncated") for x in lines] == [None, True, None]
    assert "for reranking" in invoke("run", FORMATS / "1/bundle", "kan", "--top-k", 2).stderr


def test_python_says_which_document_was_cut():
    model = offramp.load(FORMATS / "3-ranking/bundle")
    (found,) = model.predict([(QUERY, LONG)])
    assert found.to_dict()["truncated_documents"] == (False, True, False)
    assert [x["corpus_id"] for x in model.rank(QUERY, LONG) if x.get("truncated")] == [1]
    with pytest.warns(OfframpWarning, match="left out a document that was cut"):
        model.rank(QUERY, [LONG[1]] * 2, top_k=1)


def test_every_route_cuts_the_list_and_says_which_document_was_cut(tmp_path, start):  # noqa: F811
    api.slim(ranker(tmp_path, "order", 2), slim := tmp_path / "slim")
    http, note = start(slim), "the query with document 1 was cut to 40 tokens"
    (wanted,) = offramp.load(slim).predict([(QUERY, LONG)], top_k=2)
    for route, body, name in [
        ("/predict", {"inputs": [[QUERY, LONG]]}, "top_k"),
        ("/rerank", {"query": QUERY, "texts": LONG}, "top_k"),
        ("/v1/rerank", {"query": QUERY, "documents": LONG}, "top_n"),
        ("/v2/rerank", {"query": QUERY, "documents": LONG}, "top_n"),
    ]:
        refused, response = (http.post(route, json=body | more) for more in ({}, {name: 2}))
        assert (refused.status_code, "top_k" in refused.text) == (400, True)
        found = response.json()
        if route == "/predict":
            assert found["results"][0]["order"] == list(wanted.order)
            assert found["results"][0]["scores"].count(None) == 1
            assert found["results"][0]["truncated_documents"] == [False, True, False]
            continue
        hits = found if route == "/rerank" else found["results"]
        assert [(x["index"], "truncated" in x) for x in hits] == [(i, i == 1) for i in wanted.order]
        assert note in (response.headers.get("Offramp-Warning") or found["meta"]["warnings"])

    client = triton.InferenceServerClient(http.base_url.netloc.decode())
    inputs = [tensor("text", [QUERY]), tensor("text_pair", LONG)]
    found = client.infer("bundle", inputs, parameters={"top_k": 2})
    assert tuple(found.as_numpy("order")[0]) == wanted.order
    assert np.isnan(found.as_numpy("scores")[0]).tolist() == [x is None for x in wanted.scores]
    assert found.as_numpy("truncated_documents").tolist() == [[False, True, False]]
    assert found.get_response()["parameters"]["warning"] == note


def test_rays_batch_job_cuts_the_list_and_says_which_document_was_cut():
    from offramp.ray import _Mapper  # what each actor runs, which needs no cluster

    columns = {"text": "text", "text_pair": "documents"}
    mapper = _Mapper(str(FORMATS / "3-ranking/bundle"), columns, "", {"top_k": 2}, {})
    (row,) = mapper(pyarrow.table({"text": [QUERY], "documents": [LONG]})).to_pylist()
    assert (len(row["order"]), row["scores"].count(None)) == (2, 1)
    assert row["truncated_documents"] == [False, True, False]


@pytest.mark.parametrize("name", ["2", "6-drafts"])  # the second has ragged graphs
@pytest.mark.parametrize("covered", [{}, {"batch_size": 1}])
def test_a_certificate_for_one_text_at_a_time_is_served_so(tmp_path, monkeypatch, name, covered):
    root = shutil.copytree(FORMATS / name / "bundle", tmp_path / "bundle")
    edit_certificate(root, lambda fields: fields["settings"].update(covered))
    model, texts, step, sizes = (
        offramp.load(root),
        ["kan lon", "lon kan"] * 3,
        DecodingBatch.step,
        set(),
    )
    monkeypatch.setattr(DecodingBatch, "step", lambda x: sizes.add(len(x.sequences)) or step(x))
    for call in (lambda: model.generate(texts), lambda: asyncio.run(model.agenerate(texts))):
        sizes.clear()
        assert len(call()) == 6
        assert (max(sizes) == 1) == bool(covered)
