"""By default each label is kept, however few calibration rows have it."""

import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import offramp
from offramp import OfframpError, api
from offramp.calibrate.encoder.conditions.guards import NearMissCurve
from offramp.cli.commands import cli
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.encoder.pipeline import task_of
from tests import tiny, tiny_tasks
from tests.runtime.bundle.test_files import edit_certificate

POOL = tiny.texts(5000, seed=40)
ASKED = {"tolerance": 0.1, "fresh": True, "threads": 1, "precision": "fp32"}


def labels_of(bundle, texts, full):
    task = task_of(open_bundle(bundle))
    return [{x[0] for x in task.given(r)} for r in offramp.load(bundle, full=full).predict(texts)]


def traffic_with_few(bundle, label, pool=POOL, rows=1000):
    """Rows of which 0.8% have the label, and other rows that all have it."""
    given = labels_of(bundle, pool, full=True)
    own, others = (
        [t for t, x in zip(pool, given, strict=True) if (label in x) == n] for n in (1, 0)
    )
    few = rows // 125
    assert len(others) >= rows
    assert len(own) > few + 30
    return others[:rows] + own[:few], own[few:][:300]


def kept_share(bundle, label, texts):
    return np.mean([label in each for each in labels_of(bundle, texts, full=False)])


def assert_kept_by_near_misses(bundle, label, pool=POOL, rows=1000, **options):
    traffic, own = traffic_with_few(bundle, label, pool, rows)
    certificate = api.calibrate(bundle, traffic, **ASKED | options)
    condition, *_ = [each for each in certificate.conditions if each.labels == (label,)]
    assert (condition.test, certificate.label_tolerance) == ("near misses", certificate.tolerance)
    assert condition.loss < condition.tolerance
    assert "near misses" in certificate.promise
    assert certificate.exits
    assert kept_share(bundle, label, own) >= 0.9
    return traffic, own


@pytest.fixture(scope="module")
def guarded(classifier, tmp_path_factory):
    bundle = shutil.copytree(classifier.bundle, tmp_path_factory.mktemp("guarded") / "bundle")
    return bundle, *assert_kept_by_near_misses(bundle, "blue")


@pytest.fixture(scope="module")
def waived(guarded, tmp_path_factory):
    bundle = shutil.copytree(guarded[0], tmp_path_factory.mktemp("waived") / "bundle")
    api.calibrate(bundle, guarded[1], label_tolerance=1, margin=1, **ASKED)
    return bundle


def test_a_rare_class_is_lost_only_where_that_is_waived(guarded, waived):
    bundle, _, own = guarded
    common = [x for x in offramp.load(bundle).certificate.conditions if x.labels != ("blue",)]
    assert [(x.test, x.tolerance) for x in common] == [("own rows", 0.1)] * 2
    certificate = offramp.load(waived).certificate
    assert (certificate.conditions, certificate.label_tolerance) == ((), None)
    assert kept_share(waived, "blue", own) < 0.9


def test_the_summary_has_speed_memory_and_a_line_for_each_label(guarded):
    printed = CliRunner().invoke(cli, ["inspect", str(guarded[0])]).stdout
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    for start in (
        "Speed-up",
        "Memory",
        "Label red: kept on",
        "Label green: kept on",
        "Label blue:",
    ):
        assert sum(line.startswith(start) for line in lines) == 1
    assert "near misses ran the whole model (90% promised)" in printed
    assert "plans" not in printed


def test_a_guard_ignores_the_batch_and_holds_in_a_slim_copy(guarded, tmp_path):
    bundle, traffic, own = guarded
    api.slim(bundle, tmp_path / "slim")
    texts, slim = traffic[:40] + own[:10], offramp.load(tmp_path / "slim")
    depths = [each.exit_layer for each in offramp.load(bundle).predict(texts)]
    assert depths == [slim.predict([text])[0].exit_layer for text in texts]
    assert len(set(depths)) > 1


def test_evaluate_counts_each_label_and_its_check_sees_one_that_is_lost(guarded, waived, tmp_path):
    bundle, traffic, own = guarded
    found = api.evaluate(waived, own)
    *others, blue = found.labels
    assert (blue.label, blue.given) == ("blue", len(own))
    assert blue.kept == round(kept_share(waived, "blue", own) * len(own))
    assert not any(each.given for each in others)
    assert sum(each.gained for each in others) == blue.given - blue.kept

    given = zip(own, labels_of(waived, own, full=False), strict=True)
    rows = traffic + [text for text, labels in given if "blue" not in labels][:15]
    assert not api.evaluate(bundle, rows, check=True).check.alarmed
    assert not api.evaluate(waived, rows, check=True).check.alarmed
    promising = shutil.copytree(waived, tmp_path / "bundle")
    conditions = offramp.load(bundle).certificate.model_dump(include={"conditions"})
    edit_certificate(promising, lambda fields: fields.update(conditions))
    assert api.evaluate(promising, rows, check=True).check.alarmed


def test_a_rare_label_among_several(multi_label, tmp_path):
    bundle = shutil.copytree(multi_label.bundle, tmp_path / "bundle")
    assert_kept_by_near_misses(bundle, "green", tolerance=0.2, margin=0.25)


def test_a_threshold_that_few_pass_is_a_rare_label(bundle):
    scores = [each.scores["red"] for each in offramp.load(bundle, full=True).predict(POOL)]
    threshold = round(float(np.quantile(scores, 0.98)), 6)
    api.calibrate(bundle, POOL[:60], thresholds={"red": threshold}, **ASKED | {"tolerance": 0.3})
    assert_kept_by_near_misses(bundle, f"red above {threshold:g}")


def test_a_rare_zero_shot_label(zero_shot, tmp_path):
    bundle = shutil.copytree(zero_shot.bundle, tmp_path / "bundle")
    given = [label for (label,) in labels_of(bundle, POOL[:300], full=True)]
    label = min((x for x in set(given) if given.count(x) > 20), key=given.count)
    assert_kept_by_near_misses(bundle, label, POOL[:1500], 500, tolerance=0.2)


def test_a_rare_type_of_entity(bundle_for, tmp_path):
    bundle = shutil.copytree(bundle_for("token-classification"), tmp_path / "bundle")
    pool = tiny_tasks.inputs("token-classification", 6000, 41)
    given = labels_of(bundle, pool[:300], full=True)
    label = min(("PER", "LOC"), key=lambda kind: sum(kind in each for each in given))
    assert_kept_by_near_misses(bundle, label, pool, 500, tolerance=0.25)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"label_tolerance": 0}, "above 0 and at most 1"),
        ({"label_tolerance": 10}, "0.1 is 10%"),
        ({"label_tolerance": 0.1, "method": "shared"}, "no promise for each label"),
    ],
)
def test_mistakes_are_named(classifier, bundle, options, cause):
    with pytest.raises(OfframpError, match=cause):
        api.calibrate(bundle, classifier.data, **options)


def test_a_task_with_no_labels_refuses_the_option(regressor, tmp_path):
    bundle = shutil.copytree(regressor.bundle, tmp_path / "bundle")
    with pytest.raises(OfframpError, match="--label-tolerance is for labels"):
        api.calibrate(bundle, regressor.data, label_tolerance=0.1)


@given(st.integers(0, 10**6), st.floats(0, 1))
def test_a_ceiling_holds_nearly_all_near_misses_however_little_the_head_knows(seed, knows):
    rng = np.random.default_rng(seed)
    original = rng.normal(size=6000)
    head = np.exp(knows * original + np.sqrt(1 - knows**2) * rng.normal(size=6000))
    near = original > 1.64
    found = NearMissCurve(head[:1500], near[:1500]).ceiling(0.01)
    assert (head[1500:][near[1500:]] > found).mean() > 0.85
    assert knows < 0.95 or (head > found).mean() < 0.35
