"""The padded graphs against transformers, run by ONNX Runtime on the CPU."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from offramp.calibrate.gpu_graphs import parts
from offramp.doctor.model import random_bundle
from offramp.export.encoder.backbone import write_backbone
from offramp.graphs.encoder.stages import head_graph
from offramp.graphs.lowerings import encoder_graphs
from offramp.graphs.spec import EncoderSpec, ExitHeads
from offramp.runtime.backends.cpu import CpuEngine
from offramp.runtime.backends.gpu.encoder import padded
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.bundle.schema import PADDED
from offramp.runtime.encoder.packed import pack
from offramp.runtime.generation.pipeline import prompter_of
from offramp.runtime.inputs.parsing import Text
from tests import tiny
from tests.graphs.test_stages import VARIANTS, token_rows

ROWS = token_rows([2, tiny.MAX_LENGTH, 7, 13])
FEED = padded(ROWS, {"rows": 4, "length": 64}) | {"keep": np.arange(4)}


def run(folder, graph, feed):
    (folder / "graph.onnx").write_bytes(graph)
    session = onnxruntime.InferenceSession(folder / "graph.onnx")
    types = {"tensor(int32)": "int32", "tensor(float16)": "float16", "tensor(float)": "float32"}
    given = {x.name: feed[x.name].astype(types[x.type]) for x in session.get_inputs()}
    return dict(zip([x.name for x in session.get_outputs()], session.run(None, given), strict=True))


@pytest.mark.parametrize(("family", "options"), VARIANTS, ids=str)
def test_every_layer_matches_transformers(tmp_path, family, options):
    model = tiny.model(family, **options)
    spec = write_backbone(model, tmp_path, threads=1).spec
    with torch.no_grad():
        expected = [
            model(
                torch.tensor([row.ids]),
                output_hidden_states=True,
                **{} if family == "distilbert" else {"token_type_ids": torch.tensor([row.types])},
            )
            for row in ROWS
        ]
    logits = torch.cat([e.logits for e in expected])
    for lowering in PADDED:
        for precision, atol in (("fp32", 2e-5), ("fp16", 2e-2)):
            graphs, feed = encoder_graphs(lowering, precision), dict(FEED)
            for depth in range(1, len(spec.layers) + 1):
                feed["hidden"] = run(tmp_path, graphs.layer_graph(spec, depth), feed)["next_hidden"]
                assert feed["hidden"].dtype == precision.replace("fp", "float")
                for ours, theirs in zip(feed["hidden"], expected, strict=True):
                    (states,) = theirs.hidden_states[depth]
                    if depth < len(spec.layers) or not spec.final_norm:
                        np.testing.assert_allclose(ours[: len(states)], states, atol=atol)
            for graph in (graphs.classifier_graph(spec), graphs.last_stage(spec, 0)):
                np.testing.assert_allclose(run(tmp_path, graph, feed)["logits"], logits, atol=atol)


@pytest.mark.parametrize("lowering", PADDED)
def test_a_head_with_convolutions_matches_the_cpus(lowering, tmp_path):
    bundle = random_bundle(tmp_path, 64, [(1, 64), (1, 64)], 10, 64)
    spec = bundle.read(bundle.manifest.specs["fp32"], EncoderSpec)
    head, folder = bundle.read(bundle.info.heads, ExitHeads).heads[1], bundle.folder
    hidden = np.random.default_rng(0).standard_normal((4, 64, 64), np.float32)
    given = spec, head, "classification", "softmax"
    (folder / "packed.onnx").write_bytes(head_graph(*given))
    packed = np.concatenate([x[: len(row.ids)] for x, row in zip(hidden, ROWS, strict=True)])
    expected = CpuEngine(folder / "packed.onnx", 1).run(pack(ROWS) | {"hidden": packed})["logits"]
    assert head.context
    for precision, atol in (("fp32", 1e-4), ("fp16", 5e-2)):
        graph = encoder_graphs(lowering, precision).head_graph(*given)
        found = run(folder, graph, FEED | {"hidden": hidden})["logits"]
        np.testing.assert_allclose(found, expected, atol=atol)


@pytest.mark.parametrize("lowering", PADDED)
@pytest.mark.parametrize("task", ["classifier", "regressor", "multi_label"])
def test_every_head_matches_the_cpus(task, lowering, request, copied):
    bundle = open_bundle(copied(request.getfixturevalue(task).bundle))
    feed, state, compared = dict(FEED), pack(ROWS), 0
    for name, depth, graph in parts(bundle, lowering, "fp32", "meta"):
        ours = run(bundle.folder, graph, feed)
        if name.startswith("layer"):
            feed["hidden"] = ours["next_hidden"]
            state |= CpuEngine(bundle.folder / f"layer_{depth:02}.fp32.onnx", 1).run(state)
            continue
        theirs = CpuEngine(bundle.folder / f"head_{depth:02}.onnx", 1).run(state)
        assert ours.keys() == theirs.keys()
        for output in ours:
            np.testing.assert_allclose(ours[output], theirs[output], atol=1e-3)
        compared += 1
    assert compared == tiny.LAYERS


def types_at(graph, kinds):
    """The element types that nodes of these kinds read."""
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph), True, True)
    types = {v.name: v.type.tensor_type.elem_type for v in model.graph.value_info}
    types |= {v.name: v.type.tensor_type.elem_type for v in model.graph.input}
    return {types[node.input[0]] for node in model.graph.node if node.op_type in kinds}


@pytest.mark.parametrize("family", ["bert", "modernbert", "deberta-v2"])
def test_fused_attention_has_the_form_whose_cuda_kernels_hold_no_scores(tmp_path, family):
    spec = write_backbone(tiny.model(family, num_hidden_layers=2), tmp_path, threads=1).spec
    nodes = onnx.load_from_string(encoder_graphs("fused", "fp32").last_stage(spec, 0)).graph.node
    assert not {"Softmax", "MultiHeadAttention"} & {node.op_type for node in nodes}
    assert [bool(x.input[6]) for x in nodes if x.op_type == "Attention"] == [True, True]  # lengths


@pytest.mark.parametrize("variant", ["encoder", "t5", "llama"])
def test_plain_fp16_keeps_norms_and_softmax_in_fp32(variant, classifier, plain):
    bundle = open_bundle((classifier if variant == "encoder" else plain(variant)).bundle)
    layers = [p.graph for p in parts(bundle, "plain", "fp16", "meta") if "layer" in p.name]
    for graph in layers:
        assert {node.domain for node in onnx.load_from_string(graph).graph.node} == {""}
        sums = types_at(graph, ("Softmax", "LayerNormalization", "RMSNormalization"))
        assert sums == {onnx.TensorProto.FLOAT}
        assert onnx.TensorProto.FLOAT16 in types_at(graph, ("MatMul",))


def evaluated(bundle, graph, feed):
    """By ONNX's own evaluator, which rounds after every node, as the CPU provider does not."""
    model = onnx.load_from_string(graph)
    onnx.load_external_data_for_model(model, str(bundle.folder))
    return ReferenceEvaluator(model).run(None, feed, intermediate=True)


def test_bf16_stays_near_fp32(classifier):
    bundle = open_bundle(classifier.bundle)
    spec = bundle.read(bundle.manifest.specs["fp32"], EncoderSpec)
    feed = {name: values.astype(np.int32) for name, values in FEED.items()}
    wide, narrow = (
        evaluated(bundle, encoder_graphs("plain", each).last_stage(spec, 0), feed)
        for each in ("fp32", "bf16")
    )
    assert any(getattr(x, "dtype", None) == "bfloat16" for x in narrow.values())
    assert 0 < np.abs(narrow["logits"] - wide["logits"]).mean() < 0.2 * wide["logits"].std()


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_t5_survives_states_beyond_fp16s_range(exported):
    export = exported("t5-1.1", checkpoint={"encoder_gain": 1e5}, precision="fp32")
    bundle = open_bundle(export.bundle)
    rows = [prompter_of(bundle).encode(Text(text)) for text in tiny.texts(2)]
    feed = {k: v.astype(np.int32) for k, v in padded(rows, {"rows": 2, "length": 32}).items()}

    def values(precision):
        return evaluated(bundle, next(parts(bundle, "plain", precision, "meta")).graph, feed)

    wide, narrow = values("fp32"), values("fp16")
    assert max(x.max() for name, x in wide.items() if name.startswith("add")) > 65504
    np.testing.assert_allclose(narrow["memory"], wide["memory"], atol=0.1)
