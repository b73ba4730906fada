import shutil

import numpy as np
import pytest
import torch

from offramp import api
from offramp.calibrate.encoder.levers import merging
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.settings import Settings
from offramp.data.rows import read_rows, source_of
from offramp.export.encoder.backbone import write_backbone
from offramp.graphs.encoder.stages import embedding_graph, last_stage, layer_graph
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.bundle.schema import Kind
from tests import tiny, tiny_tasks
from tests.plans import plan_with

TASK = "image-classification"


def merged_by_torch(model, x, count, leading):
    """One picture through transformers' own modules, as Bolya et al. describe the method."""
    sizes = torch.ones(len(x), 1)
    for number, block in enumerate(layers := model.base_model.layers, 1):
        a, normed = block.attention, block.layernorm_before(x)
        key = normed @ a.k_proj.weight.T
        q, k, v = (
            y.unflatten(1, (4, 8)).transpose(0, 1)
            for y in (a.q_proj(normed), key, a.v_proj(normed))
        )
        chances = (q @ k.mT / 8**0.5 + sizes.T.log()).softmax(-1)
        x = x + a.o_proj((chances @ v).transpose(0, 1).flatten(1))
        if number < len(layers):
            keys = torch.nn.functional.normalize(k.mean(0))[leading:]
            best, matches = (keys[::2] @ keys[1::2].T).max(1)
            going, staying = best.argsort(descending=True).tensor_split([count])
            sums = torch.cat([x * sizes, sizes], 1)
            firsts, seconds = sums[leading::2], sums[leading + 1 :: 2]
            seconds = seconds.index_add(0, matches[going], firsts[going])
            sums = torch.cat([sums[:leading], firsts[staying], seconds])
            x, sizes = sums[:, :-1] / sums[:, -1:], sums[:, -1:]
        x = x + block.mlp(block.layernorm_after(x))
    return model.base_model.layernorm(x)


@pytest.mark.parametrize("taught", [False, True])
@torch.no_grad()
def test_the_graph_merges_as_the_paper_does(tmp_path, taught):
    model, processor = tiny_tasks._for_images("deit" if taught else "vit", {}, taught)
    backbone = write_backbone(model, tmp_path, 1, processor)
    tokens, spec = 17 + taught, merging.Merging(3).in_spec(backbone.spec, {})
    state = {"patches": np.random.default_rng(0).normal(size=(3 * tokens, 48)).astype(np.float32)}
    state["lengths"] = np.full(3, tokens)
    embedded = torch.from_numpy(backbone.engine(embedding_graph(spec)).run(state)["hidden"])
    ends = torch.stack(
        [merged_by_torch(model, x, 3, 1 + taught)[:2] for x in embedded.split(tokens)]
    )
    if taught:
        wanted = (model.cls_classifier(ends[:, 0]) + model.distillation_classifier(ends[:, 1])) / 2
    else:
        wanted = model.classifier(ends[:, 0])
    whole = backbone.engine(last_stage(spec, 0)).run(state)["logits"]
    np.testing.assert_allclose(whole, wanted, atol=1e-5)

    for depth in (1, 2):
        state |= backbone.engine(layer_graph(spec, depth)).run(state)
    assert state["lengths"].tolist() == [tokens - 6] * 3
    assert state["sizes"].reshape(3, -1).sum(1).tolist() == [tokens] * 3
    split = backbone.engine(last_stage(spec, 2)).run(state)["logits"]
    np.testing.assert_allclose(split, wanted, atol=1e-5)


def test_no_layer_merges_more_than_half_of_its_tokens(tmp_path):
    model, processor = tiny_tasks._for_images("vit", {})
    spec = merging.Merging(100).in_spec(write_backbone(model, tmp_path, 1, processor).spec, {})
    assert [x.merge and x.merge.merged for x in spec.layers] == [7, 4, 2, None]


@pytest.mark.parametrize("backend", ["cpu", "openvino"])
def test_a_picture_does_not_depend_on_its_batch(pruned, tmp_path, backend):
    bundle = open_bundle(shutil.copytree(pruned(TASK).bundle, tmp_path / "bundle"))
    bench = EncoderWorkbench(bundle, Settings(threads=1, backend=backend))
    rows = list(read_rows(source_of(tiny_tasks.pictures(40, 3)), {}, Kind.IMAGES))
    trials, base = EncoderTrials(bench, rows, "the rows"), plan_with("int8", merged=3)
    middle = float(np.median(trials.recording(base).confidence[:, 1]))
    chain = bench.load(bench.policy(base.with_exits({2: middle})))
    alone, batched = (bench.run(chain, trials.items, size) for size in (1, 8))
    assert [x.depths for x in alone] == [x.depths for x in batched]
    assert {x.depths[0] for x in alone} == {2, tiny.LAYERS}
    np.testing.assert_allclose(*([x.logits for x in each] for each in (alone, batched)), atol=1e-4)


def test_calibration_serves_it_unless_told_not_to(pruned, tmp_path):
    bundle = shutil.copytree(pruned(TASK).bundle, tmp_path / "bundle")
    rows, others = tiny_tasks.pictures(200, 5), ["exits", "pruning"]
    guarded = api.calibrate(bundle, rows, without=others, label_tolerance=0.15, threads=1)
    assert "near misses" in guarded.promise  # which no merged tokens may stand in for
    assert open_bundle(bundle).target("cpu")[0].merged is None
    found = api.calibrate(bundle, rows, without=others, label_tolerance=1, threads=1)
    assert open_bundle(bundle).target("cpu")[0].merged
    assert found.speed.gains["merging"] > 1.1
    assert api.evaluate(bundle, rows[:20], threads=1).flops_saved > 0.3
    api.calibrate(bundle, rows, without=[*others, "merging"], threads=1)
    assert open_bundle(bundle).target("cpu")[0].merged is None
