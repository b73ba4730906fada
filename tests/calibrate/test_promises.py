"""Promises by class and by group, and `evaluate --check`."""

import json

import numpy as np
import pytest

import offramp
from offramp import OfframpError
from offramp.calibrate.guarantee.sample import make_sample
from offramp.calibrate.job import calibrate
from offramp.calibrate.settings import Settings
from offramp.evaluate.job import evaluate
from offramp.runtime.bundle.files import open_bundle
from tests import tiny
from tests.runtime.bundle.test_files import edit_certificate


@pytest.fixture(scope="module")
def skewed(classifier, drifted, tmp_path_factory):
    """Traffic in which one class is rare, and is made of the texts that the exits get wrong."""
    original = offramp.load(classifier.bundle, full=True)
    wrong, right = (
        {t: r.label for t, r in zip(x, original.predict(x), strict=True)} for x in drifted
    )
    rare = max(tiny.LABELS, key=list(wrong.values()).count)
    texts = [t for t, label in wrong.items() if label == rare] * 2
    texts += [t for t, label in right.items() if label != rare] * 2
    return rare, tiny.write_jsonl(tmp_path_factory.mktemp("skewed") / "rows.jsonl", texts)


def test_each_class_is_held_to_the_tolerance_itself_on_request(bundle, skewed, command):
    rare, data = skewed
    asked = {"tolerance": 0.15, "label_tolerance": 1}
    plain = calibrate(bundle, data, None, {}, fresh=True, distinct=False, **asked)
    assert "by_class" not in plain.model_dump()

    strong = calibrate(bundle, data, None, {}, fresh=True, per_class=True)
    assert "each label" in strong.promise
    assert [each.label for each in strong.by_class] == tiny.LABELS
    assert max(each.loss for each in evaluate(bundle, data, {}).by_class) <= 0.15
    assert strong.mean_depth > plain.mean_depth
    assert f"Class         {rare}:" in command("inspect", bundle).stdout

    assert calibrate(bundle, data, None, {}, fresh=True).by_class
    command("calibrate", bundle, "--data", data, "--no-per-class")
    assert not offramp.load(bundle).certificate.by_class


def test_a_class_with_too_few_rows_is_named_and_the_bundle_kept(bundle, skewed):
    (rare, data), before = skewed, open_bundle(bundle).manifest
    with pytest.raises(
        OfframpError, match=f"needs 299 calibration rows of each class.*{rare!r} on"
    ):
        calibrate(bundle, data, None, {}, per_class=True, distinct=False, tolerance=0.01)
    assert open_bundle(bundle).manifest == before


def test_the_test_by_class_rarely_passes_a_class_at_its_tolerance():
    rng, settings = np.random.default_rng(0), Settings(tolerance=0.1)
    whole = make_sample([1] * 600, np.ones(600, bool), False, settings)

    def passes(risks):
        classes = rng.choice(3, 600, p=[0.45, 0.45, 0.1])
        sample = type(whole)(
            whole.rows, whole.units, False, parts=tuple(whole.part(classes == n) for n in range(3))
        )
        return (
            sample.p_value(rng.random(600) < np.array(risks)[classes], settings, settings.delta)
            <= 0.05
        )

    assert sum(passes([0, 0, 0.101]) for _ in range(1000)) <= 86
    assert sum(passes([0.02, 0.02, 0.005]) for _ in range(200)) >= 180


def test_a_groups_worst_row_can_be_bounded(bundle, tmp_path):
    texts = tiny.texts(1600, seed=12)
    data = tiny.write_jsonl(tmp_path / "x.jsonl", texts, group=[i // 4 for i in range(1600)])
    mean = calibrate(bundle, data, None, {}, tolerance=0.2)
    worst = calibrate(bundle, data, None, {}, group_loss="worst")
    assert (mean.test, worst.test, worst.rows.tested) == ("betting", "binomial", 280)
    assert "20% of groups" in worst.promise
    assert worst.mean_depth > mean.mean_depth
    served, original = (offramp.load(bundle, full=x).predict(texts) for x in (False, True))
    differs = np.array(list(map(tiny.differs, served, original)))
    checked = evaluate(bundle, data, {}, check=True).check
    assert checked.mean_loss == pytest.approx(differs.reshape(-1, 4).any(1).mean())
    assert (checked.draws, checked.alarmed) == (400, False)
    with pytest.raises(OfframpError, match="no `group` column"):
        calibrate(bundle, data, None, {"group": ""})


@pytest.mark.parametrize(
    ("given", "task", "cause"),
    [
        ({"per_class": True}, "regression", "is for classification"),
        ({"per_class": True, "method": "shared"}, "classification", "use --method ltt"),
        ({"group_loss": "worst"}, "generation", "not for generation"),
        ({"group_loss": "max"}, "classification", "supported: mean, worst"),
    ],
)
def test_what_has_no_stronger_promise(given, task, cause):
    with pytest.raises(OfframpError, match=cause):
        Settings(**given).for_task(task)


def test_check_tells_a_ci_by_its_exit_code(classifier, drifted, tmp_path, command):
    def check(texts, ok):
        data = tiny.write_jsonl(tmp_path / "x.jsonl", texts)
        return command("evaluate", classifier.bundle, "--data", data, "--check", "--json", ok=ok)

    wrong, right = drifted
    # Sorted so that its first rows alone would raise the alarm.
    assert json.loads(check(wrong + right, True).stdout)["check"]["draws"] == 1500
    done = check(right[: 2 * len(wrong)] + wrong, False)
    assert (done.returncode, json.loads(done.stdout)["check"]["alarmed"]) == (3, True)
    done = check(wrong[:3], False)
    assert (done.returncode, "too few rows for --check" in done.stderr) == (1, True)


def test_check_counts_the_rows_that_the_promise_is_about(classifier, bundle, drifted, tmp_path):
    both = (offramp.load(bundle, full=x).predict(drifted[0]) for x in (False, True))
    wrong = [t for t, a, b in zip(drifted[0], *both, strict=True) if a.label != b.label][:30]
    right = drifted[1][:100]
    labels = [r.label for r in offramp.load(bundle).predict(wrong + right)]
    data = tiny.write_jsonl(tmp_path / "x.jsonl", (wrong + right) * 2, label=labels * 2)
    assert evaluate(bundle, data, {}, check=True).check.alarmed
    edit_certificate(
        bundle, lambda certificate: certificate.update(conditional=True, distinct=True)
    )
    found = evaluate(bundle, data, {}, check=True).check
    assert (found.draws, found.mean_loss) == (100, 0)
    with pytest.raises(OfframpError, match="no row has labels"):
        evaluate(bundle, data, {"label": ""}, check=True)
    edit_certificate(bundle, lambda fields: fields.update(conditional=False, unseen_only=True))
    assert 590 < evaluate(bundle, classifier.data, {}, check=True).check.draws <= 600


def test_check_for_a_generator(translator, tmp_path):
    data = tiny.write_jsonl(tmp_path / "x.jsonl", tiny.texts(80, seed=13))
    found = evaluate(translator.bundle, data, {}, check=True)
    assert (found.check.mean_loss, found.check.alarmed) == (pytest.approx(found.loss), False)
    with pytest.raises(OfframpError, match="whose loss is rouge-l"):
        evaluate(translator.bundle, data, {}, check=True, distance="exact")
