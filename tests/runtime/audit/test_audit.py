import asyncio
import random
import shutil
import threading

import numpy as np
import pytest

import offramp
from offramp import Audit, OfframpError, OfframpWarning
from offramp.calibrate.job import calibrate
from offramp.evaluate.job import evaluate
from offramp.runtime.audit import auditor as audit
from offramp.runtime.audit.monitor import Monitor, Watch
from offramp.runtime.encoder.pipeline import EncoderPipeline
from tests import tiny
from tests.runtime.bundle.test_files import edit_certificate


@pytest.fixture
def settled(until):
    def wait(model):
        until(lambda: not model.audit.pending)
        return model.audit

    return wait


@pytest.mark.parametrize("kind", ["classifier", "regressor", "multi_label"])
def test_it_measures_the_loss_that_evaluate_does(kind, request, tmp_path, settled):
    bundle = request.getfixturevalue(kind).bundle
    inputs = (tiny.pairs if kind == "regressor" else tiny.texts)(240, seed=9)
    model = offramp.load(bundle, audit=Audit(1))
    model.predict(inputs[:120])
    asyncio.run(model.apredict(inputs[120:]))
    found = settled(model)
    wanted = evaluate(bundle, tiny.write_jsonl(tmp_path / "x.jsonl", inputs), {})
    assert (found.audits, found.alarmed) == (240, False)
    assert found.mean_loss == pytest.approx(wanted.disagreement)
    assert found.mean_loss > 0


def test_a_generator_is_audited_with_its_distance_however_it_is_called(
    translator, tmp_path, settled
):
    texts, model = tiny.texts(15, seed=9), offramp.load(translator.bundle, audit=Audit(1))
    model.generate(texts[:5])
    asyncio.run(model.agenerate(texts[5:10]))
    for text in texts[10:]:
        model.stream(text)
    with pytest.warns(OfframpWarning):
        model.generate(texts, max_new_tokens=2)
    wanted = evaluate(translator.bundle, tiny.write_jsonl(tmp_path / "x.jsonl", texts), {})
    assert (settled(model).audits, model.audit.mean_loss) == (15, pytest.approx(wanted.loss))


def test_a_users_distance_must_be_given_again_and_its_errors_are_counted(
    translator, tmp_path, settled, caplog
):
    copy = shutil.copytree(translator.bundle, tmp_path / "bundle")
    edit_certificate(copy, lambda certificate: certificate.update(loss="custom:mine"))

    def mine(served, original):
        return 7

    with pytest.raises(OfframpError, match="certified with the function mine"):
        offramp.load(copy, audit=Audit(1))
    model = offramp.load(copy, audit=Audit(1, loss=mine))
    for start in range(0, 90, 15):
        model.generate(tiny.texts(90)[start : start + 15])
        settled(model)
    assert model.audit.failed > 1
    assert caplog.text.count("returned 7") == 1


def test_a_bundle_cannot_name_code_to_run(translator, tmp_path):
    copy, ran = shutil.copytree(translator.bundle, tmp_path / "bundle"), tmp_path / "ran"
    (copy / "x.py").write_text(f"open({str(ran)!r}, 'w').close()\nf = min")
    edit_certificate(copy, lambda certificate: certificate.update(loss=f"{copy / 'x.py'}:f"))
    with pytest.raises(OfframpError, match="loss"):
        offramp.load(copy, audit=Audit(1))
    with pytest.raises(OfframpError, match="loss"):
        evaluate(copy, translator.data, {})
    assert not ran.exists()


def test_the_share_is_drawn_without_the_hosts_generator(classifier, settled):
    model, before = offramp.load(classifier.bundle, audit=Audit(0.1)), random.getstate()
    model.predict(["kan"] * 1500)
    assert 90 < settled(model).audits < 215
    assert random.getstate() == before


def test_drift_raises_the_alarm_once_and_may_only_log_it(classifier, drifted, settled, caplog):
    model = offramp.load(classifier.bundle, audit=Audit(1, on_alarm="log"))
    model.predict(drifted[0])
    assert settled(model).alarmed
    assert caplog.text.count("tolerance broken") == 1
    assert model.certificate.certified


def test_an_alarm_switches_to_the_full_model_until_a_new_bundle_comes(
    classifier, bundle, drifted, settled
):
    model = offramp.load(bundle, audit=Audit(1))
    shutil.rmtree(bundle)
    model.predict(drifted[0])
    assert settled(model).alarmed
    assert model.certificate is None
    original = offramp.load(classifier.bundle, full=True).predict(drifted[0], 1)
    assert model.predict(drifted[0], 1) == original
    assert model.submit(drifted[0][0]).result() == original[0]

    model.swap(shutil.copytree(classifier.bundle, bundle))
    assert model.certificate is None  # the same promise, which is still broken
    calibrate(bundle, classifier.data, None, {}, tolerance=0.2)
    model.swap(bundle)
    assert (model.certificate.tolerance, model.audit.audits) == (0.2, 0)


def test_the_monitor_outlives_a_restart(classifier, drifted, tmp_path, settled):
    settings = Audit(1, on_alarm="full", state=tmp_path / "audit.json")
    with offramp.load(classifier.bundle, audit=settings) as model:
        model.predict(drifted[0])
        before = settled(model)
    again = offramp.load(classifier.bundle, audit=settings)
    assert again.audit == model.audit == before
    assert again.certificate is None
    assert drifted[0][0] not in settings.state.read_text()


def test_a_state_file_that_cannot_serve_is_refused_and_kept(classifier, tmp_path):
    (mine := tmp_path / "mine.json").write_text("{}")
    for path, cause in ((mine, "not the state"), (tmp_path / "no" / "x", "cannot write")):
        with pytest.raises(OfframpError, match=cause):
            offramp.load(classifier.bundle, audit=Audit(1, state=path))
    assert mine.read_text() == "{}"


def test_a_slow_audit_delays_no_request_and_its_backlog_is_bounded(
    classifier, monkeypatch, settled
):
    go, answer = threading.Event(), audit.Auditor._once_answered
    monkeypatch.setattr(audit.Auditor, "_once_answered", lambda *x: go.wait(20) and answer(*x))
    model = offramp.load(classifier.bundle, audit=Audit(1))
    assert len(model.predict(["kan"] * 300)) == 300
    assert (model.audit.audits, model.audit.skipped) == (0, 300 - EncoderPipeline.audit_backlog)
    go.set()
    assert settled(model).audits == EncoderPipeline.audit_backlog


def test_requests_that_were_given_up_still_count(classifier, drifted, gate, settled):
    model = offramp.load(classifier.bundle, audit=Audit(1))
    for future in list(map(model.submit, drifted[0][:4])):
        assert future.cancel()
    gate.open()
    assert (settled(model).audits, model.audit.mean_loss) == (4, 1)


def test_promises_that_live_traffic_cannot_test(bundle):
    edit_certificate(bundle, lambda certificate: certificate.update(grouped=True))
    with pytest.warns(OfframpWarning, match="weighs every request the same"):
        offramp.load(bundle, audit=Audit(1))
    edit_certificate(bundle, lambda certificate: certificate.update(conditional=True))
    with pytest.raises(OfframpError, match="needs labels"):
        offramp.load(bundle, audit=Audit(1))


@pytest.mark.parametrize("given", [{"share": 0}, {"share": 5}, {"alpha": 1}, {"on_alarm": "x"}])
def test_bad_settings(given):
    with pytest.raises(OfframpError, match=next(iter(given))):
        Audit(**{"share": 0.5} | given)


def test_monitors_by_class_share_their_false_alarms_and_see_a_rare_class(classifier):
    plain = offramp.load(classifier.bundle).certificate
    assert sum(each.alpha for each in Watch.of(plain).monitors.values()) == pytest.approx(0.05)
    plain = plain.model_copy(update={"conditions": ()})
    by_class = [{"label": label, "rows": 1, "loss": 0} for label in tiny.LABELS]
    certificate, rng = type(plain)(**dict(plain) | {"by_class": by_class}), np.random.default_rng(0)

    def alarms(promise, risks, shares):
        watch, classes = Watch.of(promise), rng.choice(3, 900, p=shares)
        for number, loss in zip(classes, rng.random(900) < np.array(risks)[classes], strict=True):
            watch.update(float(loss), tiny.LABELS[number])
        return watch.alarmed

    assert sum(alarms(certificate, [0.1] * 3, [1 / 3] * 3) for _ in range(200)) <= 16
    assert Watch.of(certificate).monitors["red"] == Monitor(0.1, 0.05 / 3)
    rare = [0.02, 0.02, 0.8], [0.475, 0.475, 0.05]
    assert (alarms(certificate, *rare), alarms(plain, *rare)) == (True, False)
