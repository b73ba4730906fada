import shutil

import numpy as np
import pytest
import torch

import offramp
from offramp import api
from offramp.calibrate.encoder.backbones import Backbones
from offramp.calibrate.encoder.float_levels import with_float_levels
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.plan import ORIGINAL
from offramp.export.encoder.backbone import write_backbone
from offramp.export.encoder.heads.teacher import Teacher
from offramp.export.encoder.pruning import sample, widths
from offramp.export.encoder.pruning.gradients import observe
from offramp.export.encoder.pruning.refit import refit
from offramp.export.encoder.pruning.scores import removal_errors
from offramp.export.encoder.pruning.twin import BLOCKS, Twin
from offramp.export.encoder.pruning.widths import attention_share as timed_share
from offramp.graphs.encoder.stages import last_stage
from offramp.graphs.flops import layer_flops
from offramp.runtime.backends.cpu import CpuEngine
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.encoder.packed import pack
from tests import tiny
from tests.graphs.test_stages import VARIANTS, token_rows
from tests.plans import plan_with
from tests.tiny_pruned import TOLERANCE, pruning_tiny_models

DISTINCT = [x for x in VARIANTS if x[0] in ("bert", "mpnet", "modernbert", "deberta-v2")]


def twin_logits(backbone, spec, rows):
    twin, ((x, packing),) = Twin(backbone.folder), sample.embedded(backbone, rows)
    for layer in spec.layers:
        first = x
        for block in BLOCKS:
            update = twin.update(twin.units(x, layer, block, packing), layer, block)
            x = twin.output(x + update, layer, block, first, packing)
    return twin.classify(x, spec, packing).numpy()


def graph_logits(backbone, spec, rows):
    return backbone.engine(last_stage(spec, 0)).run(pack(rows))["logits"]


@pytest.mark.parametrize(("family", "options"), DISTINCT, ids=str)
def test_the_twin_computes_what_the_graphs_do(tmp_path, family, options):
    backbone = write_backbone(tiny.model(family, **options), tmp_path, threads=1)
    rows = token_rows([tiny.MAX_LENGTH, 13, 7, 2])
    found, wanted = (f(backbone, backbone.spec, rows) for f in (twin_logits, graph_logits))
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_units_that_do_nothing_go_first_in_every_family(tmp_path, family, monkeypatch):
    model = tiny.model(family)
    with torch.no_grad():  # heads 0 and 2 and every other neuron feed nothing
        for name, module in model.base_model.named_modules():
            if isinstance(module, torch.nn.Linear) and module.weight.shape == (32, 64):
                module.weight[:, ::2] = 0
            elif name.endswith(("output.dense", "out_lin", "attn.o", "attn.Wo", "attention.dense")):
                module.weight.view(32, 4, 8)[:, ::2] = 0
    backbone, rows = write_backbone(model, tmp_path, threads=1), token_rows([24, 9] * 30)
    spec, batches, twin = backbone.spec, sample.embedded(backbone, rows), Twin(tmp_path)
    teacher = Teacher("classification", "softmax", None, torch.randn(9, 3))
    observed, errors = observe(backbone, batches, teacher, {}, {tiny.LAYERS: 1.0}), {}
    for (depth, block), seen in observed.items():
        layer = spec.layers[depth - 1]
        last, size = (layer.attention.output, 8) if block == "attention" else (layer.mlp.down, 1)
        weight = twin.tensor(last.weight)
        errors[depth, block] = removal_errors(seen.covariance(), seen.gradients, weight, size)
    kept = {place: x.topk(len(x) // 2).indices.sort().values for place, x in errors.items()}
    assert all((units % 2 == 1).all() for units in kept.values())

    half, others = refit(backbone, batches, observed, kept, "half"), token_rows([30, 11, 5], 1)
    assert {(x.attention.num_heads, x.mlp.up.weight.shape[1]) for x in half.layers} == {(2, 32)}
    found = graph_logits(backbone, half, others)
    np.testing.assert_allclose(found, graph_logits(backbone, spec, others), atol=0.04)
    np.testing.assert_allclose(found, twin_logits(backbone, half, others), atol=0.01)

    def timed(runs, feeds, *_):
        for run in runs.values():
            run(feeds)
        return {"whole": 10, "attention": 7, "mlp": 8}  # with one head, and with few neurons

    monkeypatch.setattr(widths, "interleaved", timed)
    assert timed_share(backbone.with_int8(rows[:8]), rows[:4], 1) == 0.6


def test_a_unit_that_another_can_stand_in_for_is_cheap():
    torch.manual_seed(0)
    units = torch.randn(2000, 6) * torch.tensor([3, 3, 1, 1, 1, 1])
    units[:, 1] = units[:, 0]
    errors = removal_errors(units.T.cov(), torch.eye(6), torch.eye(6), 1)
    assert {int(errors.argmin()), int(errors.argmax())} == {0, 1}


def test_the_work_goes_where_it_is_worth_most(tmp_path):
    spec = write_backbone(tiny.model(), tmp_path, threads=1).spec
    errors = {
        (depth, block): torch.rand(4 if block == "attention" else 64) * (100 if depth == 2 else 1)
        for depth in range(1, 5)
        for block in BLOCKS
    }
    counts = {k: len(x) for k, x in widths.allot(spec, errors, 0.5, [1] * 4, 0.5).items()}
    assert counts[2, "mlp"] > counts[1, "mlp"] >= 16
    assert all(n % 16 == 0 for (_, block), n in counts.items() if block == "mlp")
    assert min(counts.values()) == 1
    assert [widths.neuron_step(n) for n in (1152, 1536, 3072, 4096)] == [16, 32, 64, 64]


def test_a_pruned_bundle_is_certified_against_the_original(pruned):
    made = pruned("classification")
    bundle, held_out = open_bundle(made.bundle), tiny.texts(600, seed=5)
    (policy, certificate), backbones = bundle.target("cpu"), Backbones(bundle)
    assert policy.weights in bundle.info.pruned
    assert certificate.speed.gains["pruning"] > 1.2
    assert np.prod([*certificate.speed.gains.values()]) == pytest.approx(
        certificate.speed.reference_ms / certificate.speed.served_ms
    )
    assert {level.spec for level in bundle.info.pruned.values()} < certificate.artifacts.keys()
    whole, narrow = (
        sum(layer_flops(backbones.spec(plan), np.array([12])))
        for plan in (ORIGINAL, plan_with("int8", weights=policy.weights))
    )
    assert narrow < 0.75 * whole
    theirs = [each["label"] for each in tiny.pipeline(made.checkpoint, held_out, batch_size=64)]
    ours, full = (offramp.load(made.bundle, full=x).predict(held_out) for x in (False, True))
    assert [each.label for each in full] == theirs
    differing = np.mean([a.label != b for a, b in zip(ours, theirs, strict=True)])
    assert 0 < differing <= TOLERANCE + 0.02
    assert api.evaluate(made.bundle, held_out, threads=1).disagreement == pytest.approx(differing)


def test_a_level_that_fails_its_test_leaves_the_unpruned_path(pruned, tmp_path, monkeypatch):
    """As if the tune rows had flattered it."""
    bundle = shutil.copytree(pruned("classification").bundle, tmp_path / "bundle")
    loss = EncoderTrials.loss
    monkeypatch.setattr(EncoderTrials, "loss", lambda self, x: loss(self, x) * (not x.narrowed))
    found = api.calibrate(bundle, tiny.texts(900, seed=8), tolerance=0.04, without="rerun")
    assert (found.certified, found.precision) == (True, "int8")
    assert any("pruned" in path.base and not path.passed for path in found.paths)
    assert open_bundle(bundle).target("cpu")[0].weights == "original"


def test_openvino_serves_a_level(pruned, tmp_path):
    bundle = shutil.copytree(pruned("classification").bundle, tmp_path / "bundle")
    with pruning_tiny_models():
        found = api.calibrate(bundle, tiny.texts(300, seed=8), backend="openvino", without="exits")
    assert "pruning" in found.speed.gains
    assert api.evaluate(bundle, tiny.texts(200, 9), backend="openvino").interval[0] < TOLERANCE


def test_levels_as_floats_answer_as_in_int8(pruned, tmp_path):
    bundle = open_bundle(shutil.copytree(pruned("classification").bundle, tmp_path / "bundle"))
    name = next(iter(bundle.info.pruned))
    (bundle.folder / f"weights.{name}.fp32.0.bin").write_bytes(b"left by a crash")
    backbones, found = Backbones(with_float_levels(bundle)), []
    for precision in ("int8", "fp32"):
        graph = last_stage(backbones.spec(plan_with(precision, weights=name)), 0)
        (path := bundle.folder / "whole.onnx").write_bytes(graph)
        found.append(CpuEngine(path, 1).run(pack(token_rows([12] * 20)))["logits"])
    assert np.abs(found[0] - found[1]).mean() < 0.05 * found[0].std()


@pytest.mark.parametrize(
    ("rows", "options"), [(300, {"without": "pruning"}), (80, {}), (300, {"precision": "fp32"})]
)
def test_export_fits_no_level_that_could_not_be_used(tmp_path, rows, options):
    source = tiny.checkpoint(tmp_path / "checkpoint", num_hidden_layers=2)
    with pruning_tiny_models():
        api.export(source, tmp_path / "bundle", tiny.texts(rows), tolerance=0.15, **options)
    assert not list((tmp_path / "bundle").glob("*/*pruned*"))


def test_an_input_with_more_tokens_than_the_heads_read_is_exported(tmp_path, monkeypatch):
    monkeypatch.setattr("offramp.export.encoder.heads.examples.MOST_TOKENS", 2)
    source = tiny.checkpoint(tmp_path / "checkpoint", num_hidden_layers=2)
    assert api.export(source, tmp_path / "bundle", tiny.texts(90), tolerance=0.3).rows.fit == 20
