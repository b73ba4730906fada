import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import offramp
from offramp import api
from offramp.calibrate.encoder.levers.exits import thresholds_of
from offramp.calibrate.encoder.levers.pruning import Pruned
from offramp.calibrate.encoder.levers.rerun import Rerunning
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.cli.reports.bundle import describe_bundle
from offramp.data.rows import read_rows, source_of
from offramp.profile.footprint import _measure
from offramp.profile.job import profile
from offramp.profile.schema import EXITS_ALONE, SERVED
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.loaded import Loaded
from offramp.runtime.loading import Options
from offramp.runtime.model import Model
from offramp.runtime.targets import canaries
from tests import tiny, tiny_tasks
from tests.plans import plan_with
from tests.serve.conftest import start  # noqa: F401
from tests.tiny_pruned import FAMILIES, pruning_tiny_models


def same(result):
    fields = result.to_dict()
    kept = {k: v for k, v in fields.items() if k not in ("score", "scores", "entities")}
    return kept, [(x["entity_group"], x["start"], x["end"]) for x in fields.get("entities", ())]


def scores(result):
    return [each.score for each in getattr(result, "entities", [result])]


@pytest.mark.parametrize("task", ["classification", *FAMILIES])
def test_serving_does_what_calibration_worked_out(pruned, tmp_path, task):
    bundle = open_bundle(shutil.copytree(pruned(task).bundle, tmp_path / "bundle"))
    given = tiny.texts(80, 3) if task == "classification" else tiny_tasks.rows(task, 50, 3)
    rows = list(read_rows(source_of(given), {}, bundle.info.kind))
    bench = EncoderWorkbench(bundle, Settings(threads=1).for_task(task))
    trials = EncoderTrials(bench, rows, "the rows")
    base = plan_with("int8", weights=[*bundle.info.pruned][-1])
    thresholds = thresholds_of(trials.recording(base).confidence)
    plan = base.with_exits({2: thresholds[len(thresholds) // 6]})
    gaps = np.unique(trials.endings(plan).gaps(plan))
    middle = np.isfinite(gaps).sum() // 2
    rerun = Rerunning("fp32", float(gaps[middle - 1 : middle + 1].mean()))
    without, plan = plan, plan.using(rerun)

    run = trials.run(plan)
    np.testing.assert_allclose(run.losses, next(trials.losses(plan))[:, 0])
    assert 0 < run.reruns < len(rows)
    assert trials.loss(plan) <= trials.loss(without)
    trials.add_costs(base, Plan("int8"))
    assert trials.mean_ms(plan) > trials.mean_ms(without)

    inputs = [row.input for row in rows]
    with Model(Loaded(bench.pipeline(bench.policy(plan))), Options(1)) as model:
        alone, batched = (model.predict(inputs, size) for size in (1, 32))
        queued = [each.result(20) for each in [model.submit(x) for x in inputs]]
        if task == "reranking":
            flags = [model.rank(x.text, x.documents, 1)[0].get("rerun", False) for x in inputs]
            assert flags == [x.rerun for x in alone]
    assert list(map(same, alone)) == list(map(same, batched)) == list(map(same, queued))
    assert sum(x.rerun for x in alone) == run.reruns
    assert all(("rerun" in x.to_dict()) == x.rerun for x in alone)
    if task != "reranking":  # whose candidates that left early keep their scores
        again = [(x, y) for x, y in zip(alone, trials.judge.results, strict=True) if x.rerun]
        assert [scores(x) for x, _ in again] == [
            pytest.approx(scores(y), abs=1e-5) for _, y in again
        ]


@pytest.fixture(scope="module")
def rerunning(pruned, tmp_path_factory):
    """At a tolerance that its levels cannot meet by themselves."""
    bundle = shutil.copytree(pruned("classification").bundle, tmp_path_factory.mktemp("r") / "b")
    with pruning_tiny_models():
        api.calibrate(bundle, tiny.texts(2000, seed=4), tolerance=0.06, without="exits", threads=1)
    return bundle


def test_it_makes_a_coarse_plan_certifiable(rerunning, tmp_path):
    bundle = open_bundle(rerunning)
    policy, certificate = bundle.target("cpu")
    assert (policy.weights != "original", bool(policy.rerun)) == (True, True)
    assert policy.rerun.graph in certificate.artifacts
    assert certificate.speed.gains["rerun"] < 1 < certificate.speed.gains["pruning"]
    assert f"{certificate.rerun_share:.1%} rerun in " in describe_bundle(bundle)
    found = api.evaluate(rerunning, tiny.texts(500, seed=6), threads=1)
    assert found.disagreement < 0.07
    assert found.reruns / 500 == pytest.approx(certificate.rerun_share, abs=0.05)

    other = shutil.copytree(rerunning, tmp_path / "bundle")
    without = api.calibrate(other, tiny.texts(2000, seed=4), without=["exits", "rerun"], threads=1)
    assert without.rerun_share is None
    assert without.speed.served_ms > certificate.speed.served_ms


def test_its_memory_counts_in_the_choice(rerunning, tmp_path, monkeypatch):
    """Its tiny model gains little from a rerun, and holds two sets of layers for it."""
    sizes = {Plan("int8").using(Pruned("pruned-40")): 40, Plan("fp32"): 217, Plan("int8"): 73}
    trials = SimpleNamespace(bench=SimpleNamespace(weight_bytes=sizes.get))
    assert Rerunning("fp32", 1).charge(trials, next(iter(sizes))) > 1.2
    bundle = shutil.copytree(rerunning, tmp_path / "bundle")
    monkeypatch.setattr("offramp.calibrate.encoder.levers.rerun.MEMORY_WEIGHT", 1)
    found = api.calibrate(bundle, tiny.texts(2000, seed=4), without="exits", threads=1)
    assert (found.certified, found.rerun_share) == (True, None)


def test_the_canaries_cover_its_graph(rerunning):
    model, certificate = (x := offramp.load(rerunning))._loaded.pipeline, x.certificate
    assert canaries.replay(certificate, model)
    (whole,), first = model.chain.finest, model.chain.stages[0]
    model.chain.finest = (whole.model_copy(update={"graph": first.graph}),)
    assert not canaries.replay(certificate, model)


def test_the_profile_shows_what_it_costs(rerunning, tmp_path, monkeypatch):
    def in_this_process(root, backend, threads, policy, texts):
        return _measure(str(root), backend, threads, policy and policy.model_dump(), texts)

    monkeypatch.setattr("offramp.profile.job.footprint", in_this_process)
    data, page = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.texts(64, 7)), tmp_path / "a.html"
    found = profile(rerunning, data, {}, batch_sizes=[1], repeats=1, report=page)
    (run,) = found.runs
    assert {SERVED, EXITS_ALONE} <= run.systems.keys() & found.footprints.keys()
    assert (found.reruns > 0, run.split_ms["rerun"] > 0) == (True, True)
    assert f"pruning {found.gains['pruning']:.2f}" in page.read_text()


def test_the_server_says_when_it_happened(rerunning, start):  # noqa: F811
    client, texts = start(rerunning), tiny.texts(60, 7)
    wanted = [result.rerun for result in offramp.load(rerunning).predict(texts)]
    tensor = {"name": "text", "shape": [60], "datatype": "BYTES", "data": texts}
    *_, last = client.post("/v2/models/bundle/infer", json={"inputs": [tensor]}).json()["outputs"]
    assert (last["name"], last["data"], any(wanted)) == ("rerun", wanted, True)
    assert f"offramp_reruns_total {sum(wanted)}.0" in client.get("/metrics").text
