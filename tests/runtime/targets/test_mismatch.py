"""A certificate that cannot be trusted is not served, and its bundle still opens."""

import json
import shutil

import pytest

import offramp
from offramp import OfframpError, OfframpWarning, api
from offramp.runtime.backends import cpu
from offramp.runtime.bundle.certificate import Asked, ClassLoss
from offramp.runtime.bundle.files import open_bundle, read_manifest
from offramp.runtime.bundle.migrate import UNFAIR
from offramp.runtime.targets.promises import as_strict, shortfalls
from tests import FORMATS, tiny
from tests.runtime.bundle.test_files import edit_certificate, edit_manifest
from tests.runtime.targets.test_selection import invoke

pytestmark = pytest.mark.filterwarnings("error::offramp.OfframpWarning")
ASKED = Asked(label_tolerance=None, distinct=None, columns={}).model_dump()


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(FORMATS / name / "bundle", tmp_path / name)


def assert_mismatch(root, cause, backend="cpu"):
    with pytest.raises(OfframpError, match=f"{cause}.*offramp calibrate .* --backend {backend}"):
        offramp.load(root, backend=backend)
    with pytest.warns(OfframpWarning, match=f"serving the full model.*{cause}"):
        assert offramp.load(root, backend=backend, on_mismatch="full").certificate is None
    assert cause in invoke("inspect", root).stdout
    described = json.loads(invoke("inspect", root, "--json").stdout)
    assert cause in described["targets"][backend]["mismatch"]


@pytest.mark.parametrize(
    ("loose", "strict"),
    [
        ({"tolerance": 0.3}, {"tolerance": 0.1}),
        ({"confidence": 0.9}, {"confidence": 0.95}),
        ({"label_tolerance": None}, {"label_tolerance": 0.5}),
        ({"label_tolerance": 0.2}, {"label_tolerance": 0.1}),
        ({"margin": None}, {"margin": 0.25}),
        ({"margin": 1.0}, {"margin": 0.25}),
        ({"margin": 2.0, "loss": "margin"}, {"margin": 1.0, "loss": "margin"}),
        ({"min_cosine": 0.9}, {"min_cosine": 0.99}),
        ({}, {"by_class": (ClassLoss(label="red", rows=9, loss=0),)}),
        ({}, {"worst_in_group": True}),
        ({"unseen_only": True}, {}),
    ],
    ids=str,
)
def test_only_the_stricter_of_two_levels_keeps_the_other(loose, strict):
    _, plain = open_bundle(FORMATS / "1/bundle").target("cpu")
    loose, strict = (plain.model_copy(update=each) for each in (loose, strict))
    assert as_strict(strict, loose)
    assert len(shortfalls(loose, strict)) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"thresholds": {"red": 0.4}},
        {"labels": ("a", "b")},
        {"hypothesis": "It is {}."},
        {"settings": {"top_k": 3}},
        {"loss": "scores"},
        {"grouped": True},
        {"distinct": True},
        {"conditional": True},
    ],
    ids=str,
)
def test_promises_about_other_things_keep_neither(change):
    _, plain = open_bundle(FORMATS / "1/bundle").target("cpu")
    other = plain.model_copy(update=change)
    assert (as_strict(plain, other), as_strict(other, plain)) == (False, False)
    assert as_strict(plain, plain.model_copy(update={"margin": 1.0}))


def test_another_backend_does_not_stay_on_old_thresholds(stored, tmp_path):
    root, rows, new = stored("7-thresholds"), tiny.texts(150, seed=41), {"red": 0.4, "blue": 0.3}
    options = {"precision": "fp32", "per_class": False, "threads": 1}
    with pytest.warns(OfframpWarning, match="cpu target .* is not served.*thresholds"):
        api.calibrate(root, rows, backend="openvino", thresholds=new, **options)
    assert_mismatch(root, "thresholds {'red': 0.8")
    with pytest.raises(OfframpError, match="newest promise"):
        api.evaluate(root, rows)
    for result in offramp.load(root, full=True).predict(rows):
        assert ("red" in result.labels) == (result.scores["red"] > 0.4)
    with pytest.warns(OfframpWarning, match="cpu target .* is left out"):
        api.slim(root, tmp_path / "slim")
    assert list(read_manifest(tmp_path / "slim").targets) == ["openvino"]

    api.calibrate(root, rows, **options)  # it inherits the newest terms, and not its backend's
    for backend in ("cpu", "openvino"):
        assert offramp.load(root, backend=backend).certificate.thresholds == new


def test_the_serial_says_which_is_newest_and_the_original_keeps_any_level(stored):
    root = stored("5-ranking")
    edit_certificate(root, lambda x: x.update(tolerance=0.4, created="2000-01-01T00:00:00+00:00"))
    assert_mismatch(root, "tolerance 0.4, not 0.3")
    edit_certificate(root, lambda fields: fields.update(certified=False))
    assert offramp.load(root).certificate.tolerance == 0.4
    edit_certificate(root, lambda fields: fields.update(tolerance=0.1, serial=1))
    assert_mismatch(root, "tolerance 0.3, not 0.1", "openvino")


@pytest.mark.parametrize(
    ("name", "rows", "cause"),
    [
        ("4", {"set_aside": 150, "reused": 60, "repeated_share": 0.4}, "fair sample"),
        ("3-entities", {"truncated_share": 0.01}, "only as far as the token limit"),
    ],
)
def test_an_outdated_certificate_is_neither_served_nor_copied(stored, tmp_path, name, rows, cause):
    edit_certificate(root := stored(name), lambda fields: fields["rows"].update(rows))
    assert_mismatch(root, cause)
    with pytest.raises(OfframpError, match=f"would be empty.*{cause}"):
        api.slim(root, tmp_path / "slim")
    assert not (tmp_path / "slim").exists()


def test_a_new_certificate_for_long_texts_with_entities_is_served(stored):
    def edit(fields):
        fields.update(asked=ASKED, rows=fields["rows"] | {"truncated_share": 0.5})

    edit_certificate(root := stored("3-entities"), edit)
    assert offramp.load(root).certificate.certified


def test_a_slim_copy_that_was_made_of_an_unfair_certificate_is_refused(stored):
    note = f"{UNFAIR}, so its promise may not hold; calibrate again"  # as format 7 wrote it
    edit_certificate(root := stored("7-slim"), lambda fields: fields.update(notes=[note]))
    with pytest.raises(OfframpError, match=r"fair sample.*calibrate WHOLE"):
        offramp.load(root)


def test_int8_from_another_architecture_is_not_served_though_it_replays(
    stored, tmp_path, monkeypatch
):
    edit_manifest(root := stored("5-fleet"), earlier_targets={})
    monkeypatch.setattr(cpu, "instructions", lambda: "x86_64 avx2")
    assert_mismatch(root, "calibrated on Arm")
    api.slim(root, slim := tmp_path / "slim")  # for the machines that it was made for
    monkeypatch.setattr(cpu, "instructions", lambda: "arm64")
    assert offramp.load(slim).certificate.precision == "int8"
    assert offramp.load(FORMATS / "1/bundle").certificate.precision == "fp32"
    with pytest.raises(OfframpError, match="calibrated on x86"):
        offramp.load(FORMATS / "4-entities/bundle")
