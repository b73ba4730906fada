import numpy as np
import pytest

import offramp
from offramp.calibrate import job
from offramp.calibrate.encoder import costs as encoder_costs
from offramp.calibrate.encoder.recording import Costs
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.settings import Settings
from offramp.cli.reports.bundle import bundle_as_json, describe_bundle
from offramp.evaluate.job import evaluate
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.encoder.packed import PackedBatch
from offramp.runtime.encoder.pipeline import task_of
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import Text
from tests import tiny

FRESH = tiny.texts(1000, seed=7)


@pytest.fixture
def fresh(tmp_path):
    return tiny.write_jsonl(tmp_path / "fresh.jsonl", FRESH)


def calibrate(bundle, data, calibration_data=None, **options):
    return job.calibrate(bundle, data, calibration_data, {}, threads=1, **options)


def held_out(bundle, tmp_path):
    return evaluate(bundle, tiny.write_jsonl(tmp_path / "new.jsonl", tiny.texts(1000, seed=8)), {})


def test_recalibrating_changes_only_the_target(bundle, fresh):
    before = open_bundle(bundle)
    old = before.target("cpu")[1]
    new = calibrate(bundle, fresh, tolerance=0.3)
    assert new.mean_depth < old.mean_depth
    assert "at most 30%" in offramp.load(bundle).certificate.promise
    after = open_bundle(bundle)
    changed = set(before.manifest.files.items()) ^ set(after.manifest.files.items())
    kinds = {"policy", "certificate", "rows"}
    if (new.precision, new.exits) != (old.precision, old.exits):  # a threshold is in no graph
        kinds.add("stage")
    assert {n.split(".")[0].split("_")[0] for n, _ in changed} == kinds
    assert {path.name for path in after.folder.iterdir()} == set(after.manifest.files)


def test_the_exports_own_file_loses_its_fit_rows_and_reuse_is_recorded(classifier, bundle):
    rows = (found := calibrate(bundle, classifier.data)).rows
    assert (rows.fit, rows.set_aside, rows.tune + rows.calibration) == (600, 600, 600)
    assert rows.reused > 200
    assert any("earlier calibration" in note for note in found.notes)


def test_a_promise_that_leaves_out_fitted_inputs_says_so(bundle, tmp_path):
    data = tiny.write_jsonl(tmp_path / "mixed.jsonl", FRESH + tiny.texts(100))
    assert "other than those that trained its heads" in calibrate(bundle, data).promise
    assert "like the calibration rows." in calibrate(bundle, data, fresh=True).promise


def test_levels_that_are_left_out_stay_as_certified(bundle, fresh):
    calibrate(bundle, fresh, confidence=0.9)
    found = calibrate(bundle, fresh)
    assert (found.tolerance, found.confidence) == (0.1, 0.9)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "shared"},
        {"method": "independent"},
        {"measure": "softmax"},
        {"precision": "fp32"},
        {"precision": "int8", "batch_size": 8},
    ],
    ids=str,
)
def test_each_choice_exits_early_and_holds_on_new_rows(bundle, fresh, tmp_path, options):
    found = calibrate(bundle, fresh, tolerance=0.15, **options)
    assert found.certified
    assert found.precision == options.get("precision", "fp32" if "method" in options else "int8")
    assert (found.confidence is None) == ("method" in options)
    assert open_bundle(bundle).target("cpu")[0].measure == options.get("measure", "meta")
    checked = held_out(bundle, tmp_path)
    assert checked.mean_depth < tiny.LAYERS
    assert checked.interval[0] < 0.15


def test_the_certificate_reports_what_the_served_bundle_does(classifier, bundle, tmp_path):
    fresh = tiny.write_jsonl(tmp_path / "few.jsonl", FRESH[:399])  # too few for any to tune
    found = calibrate(bundle, classifier.data, fresh)
    again = evaluate(bundle, fresh, {})
    assert again.rows == found.rows.calibration
    assert again.mean_depth == pytest.approx(found.mean_depth, abs=0.01)
    assert again.disagreement == pytest.approx(found.observed_loss, abs=0.003)
    assert found.p_value <= 0.05


@pytest.mark.parametrize("method", ["ltt", "shared", "independent"])
def test_conditional_tests_only_rows_that_the_original_gets_right(bundle, tmp_path, method):
    labels = [r.label for r in offramp.load(bundle, full=True).predict(FRESH)]
    labels[::4] = [tiny.LABELS[tiny.LABELS.index(label) - 1] for label in labels[::4]]
    labelled = tiny.write_jsonl(tmp_path / "labelled.jsonl", FRESH, label=labels)
    found = calibrate(bundle, labelled, method=method, conditional=True, tolerance=0.2)
    assert found.rows.tested / found.rows.calibration == pytest.approx(0.75, abs=0.04)
    assert "at least 80% of its accuracy" in found.promise
    checked = evaluate(bundle, labelled, {})
    assert not checked.comparable
    quality = checked.quality
    assert quality.original == 0.75
    assert quality.served >= 0.8 * quality.original


def test_groups_count_once(bundle, tmp_path):
    groups = [i // 2 for i in range(len(FRESH))]
    found = calibrate(bundle, tiny.write_jsonl(tmp_path / "g.jsonl", FRESH, group=groups))
    assert (found.test, found.rows.calibration) == ("betting", 2 * found.rows.tested)
    assert "every group" in found.promise


def test_repeats_and_truncation_are_reported(bundle, tmp_path):
    data = tiny.write_jsonl(tmp_path / "twice.jsonl", tiny.texts(300, seed=9, longest=60) * 2)
    with pytest.raises(OfframpError, match="looks like copies"):
        calibrate(bundle, data)
    notes = " ".join(calibrate(bundle, data, distinct=False).notes)
    assert "--distinct" in notes
    assert "cut to 40 tokens" in notes
    once = calibrate(bundle, data, distinct=True)
    assert (once.rows.repeated_share, once.rows.calibration) == (0, 210)
    assert "distinct inputs" in once.promise


def test_if_nothing_passes_the_full_model_is_served(regressor, tmp_path):
    import shutil

    bundle = shutil.copytree(regressor.bundle, tmp_path / "bundle")
    found = calibrate(bundle, regressor.data, precision="int8", margin=1e-7)
    assert (found.certified, found.precision, found.exits) == (False, "fp32", ())
    assert "Nothing was certified" in found.promise
    inputs = tiny.pairs(20, seed=3)
    assert offramp.load(bundle).predict(inputs) == offramp.load(bundle, full=True).predict(inputs)
    assert calibrate(bundle, regressor.data, margin=0.2).certified  # and it can leave that state


def test_exits_that_do_not_pay_are_turned_off(bundle, fresh, monkeypatch):
    layers = np.arange(1.0, tiny.LAYERS + 1)
    dear = {"fp32": Costs(3 * layers, 50), "int8": Costs(layers, 50)}
    monkeypatch.setattr(encoder_costs, "measure_costs", lambda *_: dear)
    found = calibrate(bundle, fresh)
    assert (found.certified, found.precision, found.exits) == (True, "int8", ())
    assert any("no exit" in note for note in found.notes)


def test_an_artifact_that_depends_on_its_batch_is_not_certified(bundle, fresh, monkeypatch):
    run = PackedBatch.run

    def unsteady(self, graph):
        found = run(self, graph)
        return found | {"logits": -found["logits"]} if len(found["logits"]) == 1 else found

    monkeypatch.setattr(PackedBatch, "run", unsteady)
    before = open_bundle(bundle).manifest
    with pytest.raises(OfframpError, match="change with their batch"):
        calibrate(bundle, fresh)
    after = open_bundle(bundle)
    assert after.manifest == before
    assert len(list(after.folder.iterdir())) == len(before.files)


def test_a_plan_that_measures_no_faster_than_a_safer_one_is_never_served(
    bundle, fresh, monkeypatch
):
    def served(ms, **options):
        monkeypatch.setattr(
            EncoderTrials, "clock", lambda _, plans, step: {x: ms(x) for x in plans}
        )
        return calibrate(bundle, fresh, tolerance=0.2, **options)

    found = served(lambda plan: (3 if plan.precision == "fp32" else 1) + 0.03 * bool(plan.exits))
    assert (found.precision, found.exits, found.paths[0].passed > 1) == ("int8", (), True)
    assert "measured no faster than the full model" in served(lambda plan: 1).promise
    assert not served(lambda plan: 1, method="shared").certified
    asked = served(lambda plan: 1, method="ltt", precision="int8")
    assert asked.precision == "int8"


def test_the_certificate_says_what_was_tested_and_where_it_stopped(bundle, fresh):
    found = calibrate(bundle, fresh)
    assert sum(path.level for path in found.paths) == pytest.approx(0.05)
    lead = found.paths[0]
    assert (lead.base.partition(",")[0], lead.draws) == ("int8", 700)
    assert 0 < lead.passed < lead.plans
    assert found.p_value <= lead.level < lead.p_value
    assert found.observed_loss <= lead.loss
    assert calibrate(bundle, FRESH[:100]).more_rows_gain > found.more_rows_gain
    said = describe_bundle(open_bundle(bundle))
    assert bundle_as_json(open_bundle(bundle))["targets"]["cpu"]["certificate"]["paths"]
    assert "4 times as many to calibrate would make it about" in said


@pytest.mark.parametrize("without", ["exits", ["exits", "pruning"]])
def test_a_lever_can_be_left_unused(bundle, fresh, without):
    found = calibrate(bundle, fresh, without=without)
    assert (found.certified, found.precision, found.exits) == (True, "int8", ())
    assert not any("exit" in note for note in found.notes)


def test_the_original_is_the_reference_whatever_the_specs_hold(bundle, fresh, monkeypatch):
    spoil(monkeypatch, "fp32", 4)
    found = calibrate(bundle, fresh, precision="fp32", tolerance=0.02)
    assert not found.certified
    assert found.observed_loss == 0


def spoil(monkeypatch, precision, depth):
    """The workbench then has the first layer's weights at that depth."""
    real = EncoderWorkbench.__init__

    def init(bench, *arguments):
        real(bench, *arguments)
        specs = bench.backbones._specs["original"]
        layers = list(specs[precision].layers)
        layers[depth - 1] = layers[0]
        specs[precision] = specs[precision].model_copy(update={"layers": layers})

    monkeypatch.setattr(EncoderWorkbench, "__init__", init)


def test_where_int8_fails_as_a_whole_its_worst_layer_stays_in_fp32(
    bundle, fresh, tmp_path, monkeypatch
):
    spoil(monkeypatch, "int8", 3)
    found = calibrate(bundle, fresh, without=["exits", "rerun"])
    assert (found.certified, found.precision) == (True, "int8")
    assert open_bundle(bundle).target("cpu")[0].options == {"fp32 layers": (3,)}
    assert "int8 (fp32 layers 3) on cpu" in describe_bundle(open_bundle(bundle))
    assert held_out(bundle, tmp_path).disagreement < 0.1
    assert not calibrate(bundle, fresh, without="exits", precision="int8").certified


def test_measured_costs_are_positive_and_cover_every_layer(bundle, fixed_costs):
    opened = open_bundle(bundle)
    rows = [task_of(opened).encode(Text(text)) for text in FRESH[:20]]
    costs = fixed_costs(EncoderWorkbench(opened, Settings(threads=1)), rows)
    assert set(costs) == {"fp32", "int8"}
    for found in costs.values():
        assert found.through_ms.shape == (tiny.LAYERS,)
        assert min(found.exit_ms, *found.through_ms) > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "shared", "precision": "int8"}, "needs fp32"),
        ({"method": "shared", "confidence": 0.9}, "has no --confidence"),
        ({"precision": "fp16"}, "unsupported cpu precision 'fp16'"),
        ({"backend": "tpu"}, "unsupported backend 'tpu'"),
        ({"backend": "cuda", "precision": "int8"}, "unsupported cuda precision 'int8'"),
        ({"tolerance": float("nan")}, "--tolerance must lie between"),
        ({"confidence": 95}, "--confidence must lie between"),
        ({"without": ["wheels"]}, "no lever 'wheels'"),
        ({"without": ["screen"]}, "no lever 'screen' to leave out; --without takes pruning, exits"),
        ({"without": ["merging"]}, "no lever 'merging'"),
        ({"without": ["precision"]}, "no lever 'precision'"),
        ({"without": ["exits"], "method": "shared"}, "certifies only exits"),
        ({"conditional": True}, "no label"),
        ({"tolerance": 0.001}, "needs at least 4,279"),
    ],
)
def test_refusals(bundle, fresh, options, message):
    with pytest.raises(OfframpError, match=message):
        calibrate(bundle, fresh, **options)
