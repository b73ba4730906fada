"""Promises about thresholds, and about a classifier's scores themselves."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import offramp
from offramp import OfframpError, api
from offramp.calibrate.encoder.curves import CurveFitter
from offramp.cli.commands import cli
from offramp.runtime.audit.monitor import Watch
from offramp.runtime.bundle.files import open_bundle, read_manifest
from offramp.runtime.bundle.schema import FORMAT_VERSION, Terms
from offramp.runtime.encoder.curves import confidences, log_odds
from offramp.runtime.encoder.pipeline import task_of
from offramp.runtime.targets.promises import as_strict
from tests import FORMATS, tiny

FRESH = tiny.texts(1000, seed=31)
THRESHOLDS = {"red": 0.9, "blue": 0.2}


def calibrated(exported, folder, **options):
    bundle = shutil.copytree(exported.bundle, folder / "bundle")
    api.calibrate(bundle, tiny.texts(1500, seed=30), fresh=True, threads=1, **options)
    return bundle


def both(bundle):
    return [offramp.load(bundle, full=x).predict(FRESH) for x in (False, True)]


@pytest.fixture(scope="module")
def decider(classifier, tmp_path_factory):
    folder = tmp_path_factory.mktemp("decider")
    return calibrated(classifier, folder, thresholds=THRESHOLDS, per_class=True, tolerance=0.2)


def test_results_have_every_score_and_print_as_before(classifier):
    results = offramp.load(classifier.bundle, full=True).predict(FRESH[:5])
    for ours, theirs in zip(
        results, tiny.pipeline(classifier.checkpoint, FRESH[:5], top_k=None), strict=True
    ):
        assert ours.scores == pytest.approx({x["label"]: x["score"] for x in theirs}, abs=1e-5)
        assert list(ours.to_dict()) == ["label", "score", "exit_layer"]
    assert len(set(results)) == 5
    line = CliRunner().invoke(
        cli, ["run", str(classifier.bundle), FRESH[0], "--all-scores", "--full"]
    )
    assert json.loads(line.stdout)["scores"] == pytest.approx(results[0].scores, abs=1e-6)


def test_decisions_keep_the_promise_for_each_label_and_rows_exit(decider):
    served, original = both(decider)
    for each in served + original:
        assert set(each.labels) == {x for x, least in THRESHOLDS.items() if each.scores[x] > least}
    differs = np.array([a.labels != b.labels for a, b in zip(served, original, strict=True)])
    assert 0 < differs.mean() <= 0.2
    assert np.mean([a.label != b.label for a, b in zip(served, original, strict=True)]) <= 0.2
    for label in THRESHOLDS:
        assert differs[[label in each.labels for each in original]].mean() <= 0.2
    assert np.mean([each.exit_layer for each in served]) < tiny.LAYERS - 1
    certificate = offramp.load(decider).certificate
    assert [each.label for each in certificate.by_class] == list(THRESHOLDS)
    assert "red above 0.9, blue above 0.2" in certificate.promise


def test_the_confidence_is_about_the_thresholds(decider):
    """A row that the head gives about 0.9 of red is sure of its label, and must not leave."""
    curves = open_bundle(decider).target("cpu")[0].stages[0].curves
    near, far = confidences(curves, np.log([[0.9, 0.099, 0.001], [0.4, 0.599, 0.001]]))
    assert near < 0.9 < far


def test_a_multi_label_model_keeps_its_other_labels_at_a_half(multi_label, tmp_path):
    served, original = both(calibrated(multi_label, tmp_path, thresholds={"green": 0.95}))
    for each in served + original:
        limits = {"red": 0.5, "green": 0.95, "blue": 0.5}
        assert each.labels == tuple(x for x, least in limits.items() if each.scores[x] > least)
    assert np.mean([a.labels != b.labels for a, b in zip(served, original, strict=True)]) <= 0.2


def test_a_margin_bounds_every_score(classifier, tmp_path):
    bundle = calibrated(classifier, tmp_path, margin=0.2, tolerance=0.2)
    served, original = ([list(x.scores.values()) for x in each] for each in both(bundle))
    moved = np.abs(np.subtract(served, original)).max(1) > 0.2
    moved |= np.argmax(served, 1) != np.argmax(original, 1)
    found = api.evaluate(bundle, FRESH)
    assert 0 < found.disagreement == moved.mean() <= 0.2
    assert (found.loss, found.mean_depth < tiny.LAYERS) == ("label", True)


def test_a_promise_stays_until_another_is_named(decider, classifier, tmp_path):
    bundle = shutil.copytree(decider, tmp_path / "bundle")

    def promised(**options):
        found = api.calibrate(bundle, FRESH[:200], per_class=False, without="exits", **options)
        return found.loss, found.thresholds, found.margin

    assert promised() == ("thresholds", THRESHOLDS, 0.25)
    assert promised(margin=0.1) == promised() == ("thresholds", THRESHOLDS, 0.1)
    assert promised(thresholds={"red": 0.5}) == ("thresholds", {"red": 0.5}, 0.1)
    assert promised(loss="label") == ("label", {}, 0.25)
    assert not hasattr(offramp.load(bundle, full=True).predict("kan")[0], "labels")


def test_where_nothing_passes_the_reference_decides_by_the_thresholds(classifier, tmp_path):
    options = {"thresholds": THRESHOLDS, "precision": "fp32", "without": "exits"}
    model = offramp.load(calibrated(classifier, tmp_path, **options))
    assert not model.certificate.certified
    assert {each.labels for each in model.predict(FRESH)} >= {("red",), ("blue",), ()}


def test_a_loss_of_ones_own_sees_the_scores_and_the_labels(classifier, tmp_path):
    def loss(served, original):
        return abs(served.scores["red"] - original.scores["red"]) * bool(original.labels)

    bundle = calibrated(classifier, tmp_path, thresholds=THRESHOLDS, loss=loss, tolerance=0.05)
    assert 0 < api.evaluate(bundle, FRESH, loss=loss).disagreement <= 0.05


def test_the_monitor_watches_each_label_and_all_inputs(decider, until):
    certificate = offramp.load(decider).certificate
    for classes in ((), ("red",), ("blue", "green")):
        watch = Watch.of(certificate)
        for _ in range(200):  # a tenth of the inputs is such, and always differs
            for loss, own in [(1, classes), *[(0, ())] * 9]:
                watch.update(loss, *own)
        assert watch.alarmed == bool(classes)
    check = api.evaluate(decider, FRESH, check=True).check
    assert (check.draws, check.alarmed) == (len(FRESH), False)
    with offramp.load(decider, audit=offramp.Audit(1)) as model:
        model.predict(FRESH[:50])
        until(lambda: model.audit.audits == 50)
        assert model.audit.mean_loss == api.evaluate(decider, FRESH[:50]).disagreement


def test_a_report_shows_the_decisions(decider, tmp_path):
    rows, page = tiny.write_jsonl(tmp_path / "rows.jsonl", FRESH[:80]), tmp_path / "page.html"
    line = ["profile", decider, "--data", rows, "--rows", 20, "--repeats", 1, "--batch-size", 4]
    CliRunner().invoke(cli, list(map(str, [*line, "--report", page])), catch_exceptions=False)
    assert "red above 0.9" in page.read_text()


def test_a_target_with_other_thresholds_is_another_promise(decider):
    certificate = offramp.load(decider).certificate
    assert as_strict(certificate, certificate)
    assert not as_strict(certificate.model_copy(update={"thresholds": {"red": 0.8}}), certificate)


@pytest.mark.parametrize("options", [{"thresholds": {"red": 0.7}}, {"margin": 0.3}])
def test_a_bundle_of_the_first_format_takes_them(tmp_path, options):
    bundle = shutil.copytree(FORMATS / "1/bundle", tmp_path / "bundle")
    assert api.calibrate(bundle, FRESH[:300], tolerance=0.3, threads=1, **options).certified
    assert read_manifest(bundle).format_version == FORMAT_VERSION


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"thresholds": {"RED": 0.5}}, "labels are red, green, blue"),
        ({"thresholds": {"red": 90}}, "between 0 and 1"),
        ({"thresholds": {"red": float("nan")}}, "between 0 and 1"),
        ({"thresholds": ["red=0.5"]}, "must map labels"),
        ({"thresholds": {"red": 0.5}, "conditional": True}, "does not promise"),
        ({"thresholds": {"red": 1 - 1e-9}, "per_class": True}, "'red' on 0"),
    ],
)
def test_mistakes_are_named(classifier, bundle, options, cause):
    with pytest.raises(OfframpError, match=cause):
        api.calibrate(bundle, classifier.data, **options)


@pytest.mark.parametrize("given", [["red"], ["red=x"], ["red=0.5", "red=0.6"]])
def test_the_flag_refuses_what_it_cannot_read(given):
    flags = [part for each in given for part in ("--threshold", each)]
    done = CliRunner().invoke(cli, ["calibrate", "bundle", "--data", "file", *flags])
    assert (done.exit_code, "--threshold" in done.stderr) == (2, True)


@given(st.lists(st.floats(-12, 12), min_size=2, max_size=6))
def test_log_odds_are_those_of_the_scores(logits):
    for activation, scores in (
        ("softmax", special.softmax(logits)),
        ("sigmoid", special.expit(logits)),
    ):
        wanted = special.logit(scores)
        found = [log_odds(logits, activation, output) for output in range(len(logits))]
        assert found == pytest.approx(wanted, abs=1e-4)
        assert log_odds(logits, activation, None) == pytest.approx(abs(wanted).min(), abs=1e-4)


def test_a_fitted_curve_gives_the_chance_of_the_same_decision(classifier):
    """The head is too sure, and leans to red."""
    task = task_of(open_bundle(classifier.bundle), terms=Terms(thresholds={"red": 0.9}))
    rng, rows = np.random.default_rng(0), 6000
    found = np.zeros((rows, 3), np.float32)
    found[:, 0] = rng.normal(3, 4, rows)
    original = found.copy()
    original[:, 0] = found[:, 0] / 2 + rng.logistic(size=rows)
    chances = confidences(CurveFitter(task, None).fitted(0.3, found, original), found)
    same = np.equal(*(special.softmax(x, 1)[:, 0] > 0.9 for x in (found, original)))
    for part in np.array_split(np.argsort(chances), 5):
        assert chances[part].mean() == pytest.approx(same[part].mean(), abs=0.04)
    assert np.isnan(confidences(CurveFitter(task, 0.1).unfitted(1), found[:1] + np.inf)).all()
