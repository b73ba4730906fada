"""Every lever follows the recipe in docs/extending.md."""

import inspect
import shutil
from pathlib import Path

import pytest

import offramp
from offramp import api
from offramp.calibrate.encoder.levers.fp32_layers import Fp32Layers
from offramp.calibrate.encoder.levers.gate import Gating
from offramp.calibrate.encoder.levers.rerun import Rerunning
from offramp.calibrate.encoder.levers.student import Studying
from offramp.calibrate.encoder.trials import TierSetting
from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.generation.levers.static_exit import StaticExit
from offramp.calibrate.generation.workbench import GeneratorWorkbench
from offramp.calibrate.kinds import kind_for, plan_of
from offramp.calibrate.plan import EXITS, Plan
from offramp.calibrate.settings import Settings
from offramp.runtime.bundle.files import open_bundle
from tests import FORMATS, tiny, tiny_generators
from tests.plans import plan_with

QUICK = {"threads": 1, "tolerance": 0.3}
# A stored bundle, a plan for it, and the steps of its report.
CASES = [
    ("4", Plan("int8").using(Fp32Layers((2,))), "precision"),
    ("6-images", plan_with("int8", merged=1), "precision merging"),
    (
        "6-pruned",
        plan_with("int8", weights="pruned-65").with_exits({1: 0.9}).using(Rerunning("fp32", 1)),
        "precision pruning exits rerun",
    ),
    (
        "8-student",
        Plan("int8").using(Studying(0.9), Gating(1.5, 2.5, None)),
        "precision student gate",
    ),
    ("6-drafts", plan_with("int8", "int8-rows"), "precision"),
    ("6-drafts", plan_with(copied=(1, 2)).using(StaticExit(1)), "drafts exits"),
    ("6-beams", plan_with(beams=1), "beams"),
    (
        "6-drafts",
        plan_with("int8", "int8", screen=True, copied=(1, 2)),
        "precision screen drafts",
    ),
]


@pytest.mark.parametrize("task", ["classification", "generation"])
def test_each_file_holds_one_whole_lever(task):
    levers = kind_for(task).levers
    names = [each.name for each in levers]
    files = [Path(inspect.getfile(each.propose)) for each in levers]
    assert sorted(files) == sorted(files[0].parent.glob("[!_]*.py"))
    for lever, file in zip(levers, files, strict=True):
        if setting := lever.setting:
            assert Path(inspect.getfile(setting)) == file
            assert setting.step
            assert "__str__" in vars(setting)
            assert any(plan.get(setting) for _, plan, _ in CASES)
            assert (setting.order > EXITS) == issubclass(setting, TierSetting)
            if "in_spec" in vars(setting):
                assert names.index("precision") < names.index(lever.name) < names.index("exits")
        else:
            assert lever.name in ("precision", "exits")


@pytest.mark.parametrize(("stored", "plan", "steps"), CASES)
def test_a_setting_is_stored_read_back_and_reported(stored, plan, steps, tmp_path):
    bundle = open_bundle(shutil.copytree(FORMATS / stored / "bundle", tmp_path / "bundle"))
    bench = GeneratorWorkbench if bundle.info.task == "generation" else EncoderWorkbench
    found = plan_of(bundle, bench(bundle, Settings(threads=1)).policy(plan))
    assert (found.precision, found.settings) == (plan.precision, plan.settings)
    assert found.exits == plan.exits
    assert " ".join(plan.by_step) == steps
    assert all(str(each) in str(plan) for each in plan.settings)


def test_an_encoder_exported_without_exits_has_no_heads(tmp_path):
    source, root = tiny.checkpoint(tmp_path / "checkpoint"), tmp_path / "bundle"
    api.export(source, root, tiny.texts(200), without="exits", **QUICK)
    heads = [name for name in open_bundle(root).manifest.files if name.startswith("head_")]
    assert heads == [f"head_{tiny.LAYERS:02}.onnx"]
    found = api.calibrate(root, tiny.texts(200, seed=5), **QUICK)
    assert any("exported with no exit heads" in note for note in found.notes)
    assert offramp.load(root).predict(["kan lon"])[0].exit_layer == tiny.LAYERS


def test_a_generator_exported_without_them_has_no_adapters_or_screen(tmp_path, capsys):
    source, root = tiny_generators.checkpoint(tmp_path / "checkpoint", "gpt2"), tmp_path / "bundle"
    options = {"max_new_tokens": 4, "without": ["exits", "screen", "drafts", "pruning"], **QUICK}
    api.export(source, root, tiny.texts(80), **options)
    assert "adapters" not in capsys.readouterr().err
    bench = GeneratorWorkbench(open_bundle(root), Settings(threads=1))
    assert not bench.heads["fp32"]
    assert bench.specs["fp32"].screen is None


def test_an_export_refuses_a_lever_that_its_model_lacks(tmp_path):
    source = tiny_generators.checkpoint(tmp_path / "checkpoint", "gpt2")
    with pytest.raises(offramp.OfframpError, match="generation has no lever 'rerun'"):
        api.export(source, tmp_path / "bundle", tiny.texts(80), without="rerun", **QUICK)
    assert not (tmp_path / "bundle").exists()
