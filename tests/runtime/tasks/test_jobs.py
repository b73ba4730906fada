"""The whole job, for each task beyond plain labels and scores."""

import asyncio
import base64
import json
import shutil

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st

import offramp
from offramp import OfframpError, api
from offramp.calibrate.encoder.judge import depths_of
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.data.row import Row
from offramp.profile.job import profile
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.encoder import packed as batches
from offramp.runtime.inputs.parsing import parse_inputs
from offramp.runtime.tasks.ranking import Rank
from tests import tiny, tiny_tasks
from tests.runtime.backends.gpu import host
from tests.runtime.tasks.conftest import NEW
from tests.runtime.tasks.test_oracles import saved
from tests.serve.conftest import start  # noqa: F401
from tests.serve.test_inference import read, tensor

every_task = pytest.mark.parametrize("task", NEW)


@pytest.fixture
def copy(bundle_for, tmp_path):
    return lambda task: shutil.copytree(bundle_for(task), tmp_path / "bundle")


def answers(results):
    """All but the scores, which rounding moves."""
    text = json.dumps([r if isinstance(r, dict) else r.to_dict() for r in results])
    return json.loads(text, parse_float=lambda _: 0)


def file_of(task, folder, count, seed):
    rows = tiny_tasks.rows(task, count, seed)
    if task != "image-classification":
        return tiny.write_jsonl(folder / "rows.jsonl", rows)
    for index, picture in enumerate(rows):
        picture.save(folder / f"{index:03}.PNG")
    return folder


@every_task
def test_exits_are_certified_and_the_promise_holds_on_new_rows(bundle_for, task):
    found = api.evaluate(bundle_for(task), tiny_tasks.rows(task, 300, 5), check=True)
    assert found.rows > 295  # two queries may share a text
    assert not found.check.alarmed
    assert 0 < found.disagreement < 0.25
    assert found.mean_depth < tiny.LAYERS - 1


@every_task
def test_no_answer_depends_on_its_batch_or_the_queue(bundle_for, task, until):
    model = offramp.load(bundle_for(task), audit=offramp.Audit(1))
    inputs = tiny_tasks.inputs(task, 60, 6)
    queued = asyncio.run(model.apredict(inputs))
    until(lambda: not model.audit.pending)
    wanted = api.evaluate(bundle_for(task), tiny_tasks.rows(task, 60, 6)).disagreement
    assert model.audit.mean_loss == pytest.approx(wanted)
    alone = answers(model.predict([each])[0] for each in inputs)
    assert answers(queued) == answers(model.predict(inputs[::-1], 7)[::-1]) == alone


@pytest.mark.parametrize(
    ("task", "leaders"), [("reranking", None), ("reranking", 2), ("question-answering", None)]
)
@pytest.mark.parametrize("together", [3, 128])
def test_the_replay_of_row_groups_is_what_is_served(copy, task, leaders, together, monkeypatch):
    monkeypatch.setattr(batches, "MOST_TOGETHER", together)
    asked = Settings(threads=1, precision="fp32", top_k=2 if task == "reranking" else None)
    bench = EncoderWorkbench(open_bundle(copy(task)), asked.for_task(task))
    given = parse_inputs(tiny_tasks.inputs(task, 80, 7), bench.bundle.info.kind)
    trials = EncoderTrials(bench, [Row(each, "") for each in given], "")
    base = Plan("fp32", leaders=leaders)
    items, recorded, judge = trials.items, trials.recording(base), trials.judge
    for share in (0.2, 0.7):
        threshold = float(np.nanquantile(recorded.confidence, share)) - 1e-4
        chain = bench.load(bench.policy(base.with_exits(exits := {1: threshold, 3: threshold / 2})))
        chain.runner.most_tokens = 64  # so that a row group runs in slices
        served = bench.run(chain, items, 8)
        assert depths_of(served).tolist() == recorded.depths(exits).tolist()
        assert judge.losses(served) == pytest.approx(recorded.losses(exits))
        assert len(set(depths_of(served))) > 1


@every_task
@pytest.mark.parametrize("lowering", ["plain", "fused"])
def test_padded_graphs_give_the_cpus_answers(copy, task, lowering, monkeypatch):
    monkeypatch.setitem(BACKENDS, "host", host.backend(lowering))
    bundle, inputs = open_bundle(copy(task)), tiny_tasks.inputs(task, 40, 8)
    exits = {s.depth: s.threshold for s in bundle.target("cpu")[0].stages[:-1]}
    benches = (
        EncoderWorkbench(bundle, Settings(backend=x, threads=1).for_task(task))
        for x in ("cpu", "host")
    )
    on_cpu, padded = (
        answers(
            x.pipeline(x.policy(Plan("fp32").with_exits(exits))).predict(
                parse_inputs(inputs, bundle.info.kind), 8
            )
        )
        for x in benches
    )
    assert padded == on_cpu


def test_a_reranker_is_calibrated_on_a_padded_backend(copy, monkeypatch):
    monkeypatch.setitem(BACKENDS, "host", host.backend("plain"))
    bundle = copy("reranking")
    api.calibrate(
        bundle, tiny_tasks.rows("reranking", 40, 9), backend="host", precision="fp32", tolerance=0.5
    )
    assert len(offramp.load(bundle, backend="host").rank("kan", tiny.texts(70))) == 70


@every_task
def test_run_inspect_and_profile(bundle_for, task, tmp_path, command):
    bundle, data = bundle_for(task), file_of(task, tmp_path, 24, 10)
    lines = list(map(json.loads, command("run", bundle, "--data", data).stdout.splitlines()))
    wanted = offramp.load(bundle).predict(tiny_tasks.inputs(task, 24, 10))
    if task == "reranking":
        assert [x["rank"] for x in lines] == [
            r.order.index(i) + 1 for r in wanted for i in range(len(r.order))
        ]
    else:
        names = [x.pop("id", None) for x in lines]
        assert names[0] == ("000.PNG" if "image" in task else None)
        assert answers(lines) == answers(wanted)
    described = command("inspect", bundle).stdout
    assert task in described
    assert ("mean loss" in described) == (task in ("question-answering", "reranking"))
    found = profile(
        bundle,
        data,
        {},
        threads=[1],
        batch_sizes=[2],
        rows=8,
        repeats=1,
        report=tmp_path / "p.html",
    )
    assert found.runs[0].split_ms["tokenization"] > 0
    assert "differ from the original" in (tmp_path / "p.html").read_text()


@every_task
def test_over_http(bundle_for, task, start):  # noqa: F811
    client, inputs = start(bundle_for(task)), tiny_tasks.inputs(task, 5, 11)
    wanted = offramp.load(bundle_for(task)).predict(inputs)
    files = [saved(x, "PNG") for x in inputs] if "image" in task else []
    sent = [base64.b64encode(x).decode() for x in files] or inputs
    assert answers(client.post("/predict", json={"inputs": sent}).json()["results"]) == answers(
        wanted
    )
    described = client.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]
    assert client.post(
        "/predict", json=described["content"]["application/json"]["example"]
    ).is_success

    if task == "reranking":
        tensors, name = [tensor("text", inputs[0][:1]), tensor("text_pair", inputs[0][1])], "order"
    elif task == "question-answering":
        tensors = [tensor(x, [y]) for x, y in zip(["question", "context"], inputs[0], strict=True)]
        name = "answer"
    else:
        tensors, name = (
            ([tensor("image", files)], "label") if files else ([tensor("text", inputs)], "entities")
        )
    found = read(
        triton.InferenceServerClient(client.base_url.netloc.decode()).infer("bundle", tensors), name
    )[0]
    assert (
        answers([{name: json.loads(found) if name == "entities" else found}])[0][name]
        == answers(wanted)[0][name]
    )


def test_the_server_reads_no_path(bundle_for, tmp_path, start):  # noqa: F811
    tiny_tasks.pictures(1)[0].save(tmp_path / "a.png")
    client = start(bundle_for("image-classification"))
    for given_ in (str(tmp_path / "a.png"), {"image": str(tmp_path / "a.png")}):
        assert "base64" in client.post("/predict", json={"inputs": [given_]}).json()["error"]


def test_rank_and_its_route(bundle_for, start):  # noqa: F811
    model, texts = offramp.load(bundle_for("reranking")), tiny.texts(20, 3)
    ranked, client = model.rank("kan", texts, return_documents=True), start(bundle_for("reranking"))
    assert [x["text"] for x in ranked] == [texts[x["corpus_id"]] for x in ranked]
    assert sorted(depths := [x["exit_layer"] for x in ranked], reverse=True) == depths
    (first,), (top,) = model.rank("kan", iter(texts), 1), model.predict([("kan", texts)], top_k=1)
    assert (first["corpus_id"], first["score"]) == (*top.order, top.score)
    assert model.rank("kan", []) == []
    assert model.predict([("kan", "lon")])[0].exit_layer == tiny.LAYERS

    def post(**more):
        return client.post("/rerank", json={"query": "kan", "texts": texts} | more)

    found, raw = post(return_text=True).json(), post(raw_scores=True).json()
    assert [(x["index"], x["text"]) for x in found] == [(x["corpus_id"], x["text"]) for x in ranked]
    assert [x["score"] for x in found] == pytest.approx(
        [1 / (1 + np.exp(-x["score"])) for x in raw]
    )
    three = post(top_k=3)
    assert [x["index"] for x in three.json()] == [x["corpus_id"] for x in ranked[:3]]
    assert "offramp-warning" not in three.headers
    refused = [post(texts=[]), post(texts=["a"] * 257), post(texts=["kan " * 99], truncate=False)]
    assert [x.status_code for x in refused] == [400, 413, 413]


@settings(max_examples=200)
@given(
    st.lists(st.floats(-9, 9) | st.just(np.nan), min_size=1, max_size=9),
    st.integers(1, 4),
    st.floats(0, 1),
    st.booleans(),
)
def test_no_leader_leaves_while_it_has_a_rival(scores, top_k, threshold, whole):
    scores, active = np.array(scores), np.ones(len(scores), bool)
    leaving = Rank.__new__(Rank).leaving(scores, active, threshold, top_k, whole)
    if leaving.all():
        assert whole
        assert len(scores) > top_k
    elif leaving.any():
        assert not np.isnan(scores[leaving]).any()
        assert (scores[~leaving] > scores[leaving].max()).sum() >= top_k


def test_top_k_and_exact_match_can_be_chosen_and_stay(copy, tmp_path):
    bundle, rows = copy("reranking"), tiny_tasks.rows("reranking", 200, 12)
    api.calibrate(bundle, rows, top_k=3)
    again = api.calibrate(bundle, rows)
    assert (again.settings["top_k"], again.test, again.rows.tested) == (3, "betting", 140)
    assert "top 3" in again.promise
    shutil.rmtree(bundle)
    bundle, rows = copy("question-answering"), tiny_tasks.rows("question-answering", 200, 12)
    assert offramp.load(bundle).certificate.loss == "f1"
    api.calibrate(bundle, rows, distance="exact")
    again = api.calibrate(bundle, rows)
    assert (again.loss, again.test) == ("exact", "binomial")


def people(served, original):
    found, wanted = (
        {(x.start, x.end) for x in r.entities if x.entity_group == "PER"}
        for r in (served, original)
    )
    return len(found ^ wanted) / max(len(found | wanted), 1)


def test_a_loss_of_ones_own(copy, until):
    bundle, rows = copy("token-classification"), tiny_tasks.rows("token-classification", 300, 13)
    certificate = api.calibrate(bundle, rows, loss=people, tolerance=0.1)
    assert (certificate.loss, certificate.test) == ("custom:people", "betting")
    fresh, audit = tiny_tasks.rows("token-classification", 200, 14), offramp.Audit(1, loss=people)
    model = offramp.load(bundle, audit=audit)
    wanted = np.mean(
        list(map(people, model.predict(fresh), offramp.load(bundle, full=True).predict(fresh)))
    )
    until(lambda: not model.audit.pending)
    assert (
        api.evaluate(bundle, fresh, loss=people).disagreement
        == pytest.approx(wanted)
        == model.audit.mean_loss
    )
    assert wanted < 0.1
    for call in (api.evaluate, api.calibrate):
        with pytest.raises(OfframpError, match="certified with the function people"):
            call(bundle, rows)
    with pytest.raises(OfframpError, match="returned 2"):
        api.calibrate(bundle, rows, loss=lambda *_: 2)
    with pytest.raises(OfframpError, match="unsupported option 'tolerence'"):
        api.calibrate(bundle, rows, tolerence=0.1)
    with pytest.raises(OfframpError, match="label is not for token-classification; give entities"):
        api.calibrate(bundle, rows, loss="label")
    assert api.calibrate(bundle, rows[:100], loss="entities").test == "binomial"


def test_a_query_is_gathered_from_anywhere_and_printed_in_place(bundle_for, tmp_path, command):
    (data := tmp_path / "x.csv").write_text("id;Text;text_pair\na;kan;lon\nb;min;sun\nc;kan;ten\n")
    lines = list(
        map(json.loads, command("run", bundle_for("reranking"), "--data", data).stdout.splitlines())
    )
    assert [x.pop("id") for x in lines] == ["a", "b", "c"]
    assert (lines[1]["rank"], {lines[0]["rank"], lines[2]["rank"]}) == (1, {1, 2})
    typed = command(
        "run", bundle_for("reranking"), "kan", "--text-pair", "lon", "--text-pair", "ten"
    )
    assert answers(map(json.loads, typed.stdout.splitlines())) == answers(lines[::2])


def test_a_list_of_pictures_names_a_bad_one_by_its_line(bundle_for, tmp_path, command):
    tiny_tasks.pictures(1)[0].save(tmp_path / "a.png")
    (tmp_path / "b.png").write_text("text")
    for second, cause in (("b.png", "line 3 is not an image"), ("c.png", "line 3: no image file")):
        (tmp_path / "x.csv").write_text(f"Image\na.png\n{second}\n")
        said = command(
            "run", bundle_for("image-classification"), "--data", tmp_path / "x.csv", ok=False
        )
        assert cause in said.stderr


def test_what_does_not_fit_is_refused_before_any_work(tmp_path):
    tagger = tiny_tasks.checkpoint(tmp_path / "model", "token-classification")
    for rows, options, cause in [
        (tiny.texts(90), {"task": "classification"}, "does not fit a BertForTokenClassification"),
        (tiny.pairs(90), {}, "takes single texts"),
        (tiny.texts(90), {"per_class": True}, "--per-class is for classification"),
        (tiny.texts(90), {"aggregation": "none"}, "supported: simple"),
        (tiny.texts(90), {"distance": "f1"}, "--loss f1 is not for"),
    ]:
        with pytest.raises(OfframpError, match=cause):
            api.export(tagger, tmp_path / "bundle", rows, tolerance=0.2, **options)
    (tagger / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(OfframpError, match=r"holds a LoRA.*merge_and_unload"):
        api.export(tagger, tmp_path / "bundle", tiny.texts(90), tolerance=0.2)
    assert not (tmp_path / "bundle").exists()
