"""The gate sends unfamiliar text to the finest tier, says so, and warns of a rise."""

import logging
import random
import shutil

import pytest
from fastapi.testclient import TestClient

import offramp
from offramp import api
from offramp.calibrate.encoder.levers import gate as gate_lever
from offramp.calibrate.encoder.levers.pruning import Pruned
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.plan import Estimate, Plan
from offramp.calibrate.settings import Settings
from offramp.data.row import Row
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.encoder.gate import RiseWatch
from offramp.runtime.inputs.parsing import Text
from offramp.serve.app import create_app
from offramp.serve.service import Limits, Service
from tests import tiny
from tests.tiny_students import STRANGE, texts

FAMILIAR_ROWS, STRANGE_ROWS = texts(400, seed=11), texts(60, 12, STRANGE)


@pytest.fixture
def bundle(with_student):
    return with_student("classification").bundle


@pytest.mark.parametrize("kind", ["classification", "zero-shot"])
def test_unfamiliar_text_takes_no_shortcut_and_says_so(with_student, kind):
    model, full = (offramp.load(with_student(kind).bundle, full=x) for x in (False, True))
    found = model.predict(FAMILIAR_ROWS + STRANGE_ROWS, 9)
    familiar, strange = found[: len(FAMILIAR_ROWS)], found[len(FAMILIAR_ROWS) :]
    assert sum(x.unfamiliar for x in familiar) < 0.05 * len(familiar)
    assert all(x.unfamiliar and x.exit_layer == tiny.LAYERS for x in strange)
    assert strange[0].to_dict()["unfamiliar"] is True
    assert sum(map(tiny.differs, strange, full.predict(STRANGE_ROWS))) <= 2
    assert model.submit(STRANGE_ROWS[0]).result() == strange[0]
    assert not any(x.unfamiliar or "unfamiliar" in x.to_dict() for x in full.predict(STRANGE_ROWS))


def test_without_it_such_text_leaves_early(with_student, tmp_path):
    shared = with_student("classification")
    bundle = shutil.copytree(shared.bundle, tmp_path / "bundle")
    assert api.calibrate(bundle, shared.data, without="gate").unfamiliar_share is None
    found = offramp.load(bundle).predict(STRANGE_ROWS)
    assert not any(x.unfamiliar for x in found)
    assert min(x.exit_layer for x in found) < tiny.LAYERS


def test_beside_pruned_layers_it_leads_to_the_unpruned_model(pruned):
    bundle = open_bundle(pruned("classification").bundle)
    policy, _ = bundle.target("cpu")
    assert policy.weights != "original"
    assert policy.gate.graph in policy.graphs
    assert policy.gate.graph not in [stage.graph for stage in policy.stages]
    strange = ["cafe . , cafe . ,"]
    (ours,), (theirs,) = (offramp.load(bundle.root, full=x).predict(strange) for x in (0, 1))
    assert ours.unfamiliar
    assert ours.scores == pytest.approx(theirs.scores, abs=0.05)


def test_a_slim_copy_warns_once_for_each_rise(bundle, tmp_path, caplog):
    api.slim(bundle, tmp_path / "slim")
    model, counts = offramp.load(tmp_path / "slim"), []
    with caplog.at_level(logging.WARNING, "offramp"):
        for rows in FAMILIAR_ROWS, STRANGE_ROWS, STRANGE_ROWS, FAMILIAR_ROWS * 3, STRANGE_ROWS:
            model.predict(rows)
            counts.append(caplog.text.count("unfamiliar"))
    assert counts == [0, 1, 1, 1, 2]


@pytest.mark.parametrize("usual", [0, 0.01, 0.05, 0.3])
def test_chance_alone_gives_no_warning_and_a_clear_rise_does(usual, caplog):
    watch, rng = RiseWatch(usual), random.Random(0)
    for _ in range(100_000):
        watch.count(rng.random() < max(usual, 0.003))
    assert not caplog.records
    for _ in range(1_000):
        watch.count(rng.random() < 0.1 + 2.5 * usual)
    assert caplog.records


def test_the_server_counts_what_it_catches(bundle):
    with offramp.load(bundle) as model:
        client = TestClient(create_app(Service(model, "tiny", Limits()), None))
        answer = client.post("/predict", json={"inputs": STRANGE_ROWS[:3] + FAMILIAR_ROWS[:20]})
        caught = sum(each.get("unfamiliar", False) for each in answer.json()["results"])
        page = client.get("/metrics").text
        outputs = client.get("/v2/models/tiny").json()["outputs"]
    assert caught >= 3
    assert f"offramp_unfamiliar_total {caught}.0" in page
    assert "offramp_inputs_total 23.0" in page
    assert 'offramp_exits_total{layer="0"} 0.0' not in page
    assert 'offramp_exits_total{layer="0"}' in page
    assert "unfamiliar" in [each["name"] for each in outputs]


def test_evaluate_counts_it_and_logs_no_warning(bundle, caplog):
    assert api.evaluate(bundle, STRANGE_ROWS).unfamiliar == len(STRANGE_ROWS)
    assert not caplog.records


def test_a_changed_table_is_refused(bundle, tmp_path):
    opened = open_bundle(shutil.copytree(bundle, tmp_path / "bundle"))
    path = opened.path(opened.info.strangeness)
    assert path.name in opened.target("cpu")[1].artifacts
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(offramp.OfframpError, match="does not match its hash"):
        offramp.load(opened.root)


def test_an_embedding_with_several_prompts_has_none(embedder):
    """Its test reads all prompts at once, so the gate could decide otherwise than in serving."""
    bundle = open_bundle(embedder.bundle)
    bench = EncoderWorkbench(bundle, Settings(threads=1).for_task("embedding"))
    rows = [Row(Text(text), "") for text in tiny.texts(20)]
    found = [Estimate(Plan("int8").using(Pruned("pruned-65")), 0, 0.2)]
    assert bundle.info.strangeness
    assert gate_lever.propose(found, EncoderTrials(bench, rows, "the rows"), None) == found
