"""A recalibration keeps every term of the promise that the user does not change."""

import shutil

import pytest

import offramp
from offramp import OfframpError, api
from offramp.calibrate.inherit import inherited, newest
from offramp.runtime.bundle.certificate import Asked
from offramp.runtime.bundle.files import open_bundle
from tests import FORMATS, tiny

QUICK = {"threads": 1, "without": ["exits", "rerun"]}
TEXTS = tiny.texts(120, seed=60)
USERS = [{"text": text, "user": n // 2} for n, text in enumerate(TEXTS)]


def stored(name, tmp_path):
    return shutil.copytree(FORMATS / name / "bundle", tmp_path / "bundle")


@pytest.fixture
def root(tmp_path):
    return stored("4", tmp_path)


def test_an_export_hands_down_its_groups(classifier, tmp_path):
    rows = [{"text": text, "User": n // 2} for n, text in enumerate(tiny.texts(180, seed=61))]
    options = {"columns": {"group": "User"}, "tolerance": 0.3, "without": ["exits", "pruning"]}
    api.export(classifier.checkpoint, root := tmp_path / "bundle", rows, threads=1, **options)
    again = api.calibrate(root, rows, **QUICK)
    assert (again.grouped, again.rows.calibration) == (True, 2 * again.rows.tested)
    assert api.evaluate(root, USERS, check=True, threads=1).check.draws == 60


def test_groups_are_given_up_only_by_name(root):
    api.calibrate(root, USERS, columns={"group": "user"}, group_loss="worst", **QUICK)
    for files in ({"data": TEXTS}, {"data": USERS, "calibration_data": tiny.texts(50, seed=62)}):
        with pytest.raises(OfframpError, match=r"groups of rows, by the column 'user'.*group="):
            api.calibrate(root, **files, **QUICK)
    named = [{"text": row["text"], "group": row["user"]} for row in USERS]
    assert api.calibrate(root, named, **QUICK).worst_in_group
    assert not api.calibrate(root, TEXTS, columns={"group": ""}, group_loss="mean", **QUICK).grouped
    assert api.calibrate(root, named, **QUICK).grouped  # that waiver hid no column
    api.calibrate(root, named, columns={"group": ""}, **QUICK)
    assert not api.calibrate(root, named, **QUICK).grouped


def test_an_older_certificate_does_not_know_its_column(tmp_path):
    with pytest.raises(OfframpError, match="groups of rows, and"):
        api.calibrate(stored("3-classes", tmp_path), USERS, **QUICK)


def test_the_condition_stays_with_its_labels(root):
    results = offramp.load(root, full=True).predict(TEXTS)
    rows = [{"text": text, "gold": x.label} for text, x in zip(TEXTS, results, strict=True)]
    api.calibrate(root, rows, columns={"label": "gold"}, conditional=True, distinct=True, **QUICK)
    again = api.calibrate(root, rows * 2, **QUICK)
    assert (again.conditional, again.distinct, again.rows.calibration) == (True, True, 84)
    assert api.evaluate(root, rows, threads=1).quality.original == 1
    with pytest.raises(OfframpError, match="--no-conditional"):
        api.calibrate(root, TEXTS, **QUICK)
    last = api.calibrate(root, TEXTS, conditional=False, distinct=False, **QUICK)
    assert (last.conditional, last.distinct) == (False, False)


def test_the_method_stays_and_a_refusal_says_so(root):
    api.calibrate(root, TEXTS, method="shared", threads=1)
    assert api.calibrate(root, TEXTS, threads=1).method == "shared"
    with pytest.raises(OfframpError, match=r"use --method ltt.*--method stays as last certified"):
        api.calibrate(root, TEXTS, precision="int8")


def test_the_newest_certificate_counts_whatever_its_backend(root):
    pytest.importorskip("openvino")
    api.calibrate(root, TEXTS, backend="openvino", tolerance=0.4, label_tolerance=0.5, **QUICK)
    found = api.calibrate(root, TEXTS, **QUICK)
    assert (found.tolerance, found.asked.label_tolerance, found.serial) == (0.4, 0.5, 2)


BOTH = {"thresholds": {"red": 0.8}, "margin": 0.1}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, BOTH),
        ({"margin": 0.2}, {"thresholds": {"red": 0.8}}),
        ({"thresholds": {"blue": 0.5}}, {"margin": 0.1}),
        ({"distance": "scores"}, {"margin": 0.1}),
        ({"distance": "label"}, {}),
        ({"distance": "label_set"}, {}),
    ],
    ids=str,
)
def test_thresholds_and_the_margin_are_two_terms(options, kept):
    asked = Asked(label_tolerance=None, distinct=None, columns={})
    last = newest(open_bundle(FORMATS / "4/bundle")).model_copy(update=BOTH | {"asked": asked})
    terms = inherited(last, "classification", options)
    assert {name: terms[name] for name in BOTH if name in terms} == kept
    assert terms.get("distance") is None


def test_a_reranker_keeps_its_top_k_until_the_whole_order_is_asked_for():
    last = newest(open_bundle(FORMATS / "3-ranking/bundle"))
    assert inherited(last, "reranking", {})["top_k"] == 2
    assert "top_k" not in inherited(last, "reranking", {"distance": "order"})
