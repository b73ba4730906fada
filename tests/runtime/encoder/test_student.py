"""The student answers before the first layer, under the same promise as every other tier."""

import asyncio
import json
import shutil

import numpy as np
import pytest

import offramp
from offramp import api
from offramp.calibrate import calibration
from offramp.calibrate.encoder.levers.student import Studying
from offramp.calibrate.kinds import plan_of
from offramp.runtime.backends.cpu import CpuEngine
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.encoder.packed import PackedBatch
from tests import tiny, tiny_students
from tests.tiny_students import KINDS, TOLERANCE, inputs


@pytest.fixture
def own(with_student, tmp_path):
    shared = with_student("classification")
    return shutil.copytree(shared.bundle, tmp_path / "bundle"), shared.data


@pytest.mark.parametrize("kind", KINDS)
def test_it_answers_at_layer_zero_and_the_promise_holds_on_new_rows(with_student, kind):
    bundle, rows = with_student(kind).bundle, inputs(kind, 500, seed=5)
    found, certificate = api.evaluate(bundle, rows), offramp.load(bundle).certificate
    assert found.interval[0] <= TOLERANCE
    assert found.exits[0] / sum(found.exits.values()) == pytest.approx(
        certificate.student_share, abs=0.1
    )
    assert certificate.student_share > 0.1
    assert certificate.lever_gains["student"] > 1
    for label in found.labels:
        assert label.given < 50 or label.kept >= (1 - certificate.label_tolerance) * label.given


@pytest.mark.parametrize("kind", KINDS)
def test_its_answers_ignore_the_batch_and_the_queue(with_student, kind):
    rows = inputs(kind, 300, seed=6)
    with offramp.load(with_student(kind).bundle) as model:
        alone = [model.predict([row])[0] for row in rows]
        for found in model.predict(rows, 7), asyncio.run(model.apredict(rows)):
            assert [x.exit_layer for x in found] == [x.exit_layer for x in alone]
            assert [x.score for x in found] == pytest.approx([x.score for x in alone], abs=1e-4)


def test_zero_shot_reads_a_text_once_and_runs_no_layer(with_student, monkeypatch):
    model, rows = offramp.load(with_student("zero-shot").bundle), inputs("zero-shot", 50, seed=7)
    easy = [row for row, x in zip(rows, model.predict(rows), strict=True) if x.exit_layer == 0]
    read, real = [], CpuEngine.run
    monkeypatch.setattr(CpuEngine, "run", lambda x, feed: read.append(feed) or real(x, feed))
    monkeypatch.delattr(PackedBatch, "run")
    results = model.predict(easy)
    assert sum(len(feed["lengths"]) for feed in read) == len(easy) > 0
    assert all(sum(x.scores.values()) == pytest.approx(1) for x in results)


def test_a_student_of_other_labels_is_not_served(with_student, tmp_path):
    shared = with_student("zero-shot")
    bundle = shutil.copytree(shared.bundle, tmp_path / "bundle")
    labels = offramp.load(bundle).certificate.labels
    assert api.calibrate(bundle, shared.data, labels=labels[::-1]).student_share is None
    assert api.calibrate(bundle, shared.data, labels=labels, precision="fp32").student_share > 0


def test_either_of_student_and_exits_can_be_left_out(own):
    bundle, rows = own[0], inputs("classification", 200, seed=8)

    def depths(lever):
        api.calibrate(*own, without=lever)
        return {x.exit_layer for x in offramp.load(bundle).predict(rows)}

    assert depths("exits") == {0, tiny.LAYERS}
    assert 0 not in depths("student")


def test_calibration_refuses_a_student_that_is_wrong(own, monkeypatch):
    """It is right on the tune rows, so only the test can find it out."""
    real, testing = CpuEngine.run, []

    def run(engine, feed):
        found = real(engine, feed)
        if engine._graph.name.startswith("student") and testing:
            found["logits"] = -found["logits"]
        return found

    def certify(*arguments, real=calibration.certify):
        testing.append(True)
        return real(*arguments)

    monkeypatch.setattr(CpuEngine, "run", run)
    monkeypatch.setattr(calibration, "certify", certify)
    certificate = api.calibrate(*own)
    assert (certificate.student_share or 0) < TOLERANCE
    assert certificate.observed_loss < TOLERANCE


def test_a_rare_labels_near_misses_pass_the_student(own):
    bundle, rows = own[0], inputs("classification", 1500, seed=9)
    scores = np.array([x.scores["red"] for x in offramp.load(bundle, full=True).predict(rows)])
    rule = {"red": round(float(np.quantile(scores, 0.985)), 4)}
    certificate = api.calibrate(*own, thresholds=rule)
    student = open_bundle(bundle).target("cpu")[0].student
    assert certificate.student_share > 0.1
    assert student.curves
    assert any(label.startswith("red above") for label in student.ceilings)
    flagged = [row for row, x in zip(rows, scores, strict=True) if x > rule["red"]]
    assert all(x.exit_layer == tiny.LAYERS for x in offramp.load(bundle).predict(flagged))


@pytest.mark.parametrize("options", [{"backend": "openvino"}, {"measure": "softmax", "margin": 1}])
def test_it_runs_beside_another_backend_and_with_either_confidence(own, options):
    assert api.calibrate(*own, **options).student_share > 0.1
    model = offramp.load(own[0], backend=options.get("backend", "cpu"))
    assert 0 in {x.exit_layer for x in model.predict(inputs("classification", 30, seed=3))}


def test_a_slim_copy_keeps_it_and_its_canaries_watch_it(with_student, tmp_path, monkeypatch):
    bundle, rows = with_student("classification").bundle, inputs("classification", 60, seed=4)
    api.slim(bundle, tmp_path / "slim")
    assert offramp.load(tmp_path / "slim").predict(rows) == offramp.load(bundle).predict(rows)
    opened = open_bundle(bundle)
    assert plan_of(opened, opened.target("cpu")[0]).get(Studying)
    real = CpuEngine.run

    def drifting(engine, feed):
        found, step = real(engine, feed), 0.1 * engine._graph.name.startswith("student")
        return {name: x + step for name, x in found.items()}

    monkeypatch.setattr(CpuEngine, "run", drifting)
    with pytest.raises(offramp.OfframpError, match="canaries"):
        offramp.load(tmp_path / "slim")


def test_the_reports_name_it(with_student, command, tmp_path):
    bundle = with_student("classification").bundle
    assert "by the student" in command("inspect", bundle).stdout
    data = tiny.write_jsonl(tmp_path / "new.jsonl", tiny_students.texts(120, seed=2))
    asked = "--data", data, "--rows", 24, "--batch-size", 1, "--repeats", 1, "--json"
    found = json.loads(command("profile", bundle, *asked, "--report", tmp_path / "x.html").stdout)
    assert found["exits"]["0"] > 0
    assert found["runs"][0]["split_ms"]["student"] > 0
