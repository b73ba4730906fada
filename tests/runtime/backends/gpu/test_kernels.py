"""What TensorRT-RTX makes of the graphs: its kernels, and the scratch memory that it asks for."""

import re
from functools import partial

import pytest
from gpu_memory import llama_shape

from offramp.doctor.model import random_bundle
from offramp.export.encoder.backbone import write_backbone
from offramp.export.families import GENERATORS, Mapper
from offramp.export.generation.backbone import map_model
from offramp.graphs.generation.padded import PaddedGenerator
from offramp.graphs.generation.stages import encoder_graph, stage_graph
from offramp.graphs.layouts.padded import Dialect
from offramp.graphs.lowerings import encoder_graphs, generator_graphs, stored
from offramp.graphs.spec import EncoderSpec
from offramp.graphs.weights import WeightStore
from offramp.runtime.backends.gpu.builder import Build
from offramp.runtime.backends.gpu.shapes import Shapes
from offramp.runtime.backends.gpu.tensorrt_api import api
from offramp.runtime.errors import OfframpError
from tests import tiny, tiny_generators, tiny_tasks

FUSED, SOFTMAX = rb"_gemm_mha_v\d", rb"__myl_\w*MaxrSubExpSum"  # in the names of kernels
ENCODER = Shapes(128, top=256)
WIDE = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}  # real heads, of 64


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Gives a plan's bytes, and the scratch memory of each of its profiles."""
    try:
        trt = api().trt
    except OfframpError as error:
        pytest.skip(str(error))
    if not api().rtx:
        pytest.skip("these are TensorRT-RTX's names")

    class Logger(trt.ILogger):
        def log(self, severity, message):
            scratch.extend(map(int, re.findall(r"^Total Activation Memory: (\d+)", message)))

    def run(graph, profiles, folder=tmp_path):
        scratch.clear()
        return bytes(Build(graph, folder / "graph.onnx", profiles).run()), list(scratch)

    scratch = []
    monkeypatch.setattr(api(), "logger", Logger())
    return run


def assert_fused(built):
    assert re.search(FUSED, built[0])
    assert not re.search(SOFTMAX, built[0])


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "vit", "deit"])
def test_an_encoders_attention_is_fused(family, build, tmp_path):
    if family in tiny.FAMILIES:
        spec = write_backbone(tiny.model(family, **WIDE, pooler_hidden_size=128), tmp_path, 1).spec
    else:
        model, processor = tiny_tasks._for_images(family, {}, **WIDE)
        spec = write_backbone(model, tmp_path, 1, processor).spec
    graphs = encoder_graphs("plain", "fp16")
    assert_fused(build(graphs.last_stage(spec, 0), ENCODER.profiles[-1:]))


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "fp32"])
def test_so_is_a_pruned_layers_in_all_but_fp32(precision, build, tmp_path):
    bundle = random_bundle(tmp_path, 256, [(3, 192), (1, 64)], 10, 128)
    spec = bundle.read(bundle.manifest.specs[stored(precision)], EncoderSpec)
    graph = encoder_graphs("plain", precision).last_stage(spec, 0)
    built = build(graph, ENCODER.profiles[-1:], bundle.folder)
    if precision == "fp32":  # which also shows that the check can fail
        assert re.search(SOFTMAX, built[0])
    else:
        assert_fused(built)


@pytest.mark.parametrize("family", GENERATORS)
def test_a_generators_attention_is_fused(family, build, tmp_path):
    wide = {"d_kv": 64} if "t5" in family else {"head_dim": 64} if family == "qwen3" else {}
    wide |= {"hidden_size": 256} if "t5" not in family else {}
    spec = map_model(
        tiny_generators.model(family, **wide), Mapper(WeightStore(tmp_path, "w"), joined=True)
    )
    dialect, shapes = Dialect("fp16", False), Shapes(128, 64, spec.encoder is None, 32)
    layout = partial(PaddedGenerator, dialect=dialect, capacity=shapes.capacity)
    graphs = [stage_graph(spec, 1, 2, layout=layout)]
    graphs += [encoder_graph(spec.encoder, layout)] if spec.encoder else []
    for graph in graphs:
        assert_fused(build(graph, shapes.profiles[-2:]))


def test_scratch_follows_the_length_that_is_served(build, tmp_path):
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 1152}
    model = tiny.model("modernbert", **sizes, num_hidden_layers=2, max_position_embeddings=8192)
    graph = encoder_graphs("plain", "fp32").layer_graph(write_backbone(model, tmp_path, 1).spec, 2)
    shapes = Shapes(8192, top=256)
    _, scratch = build(graph, shapes.profiles)
    usual = scratch[: len(shapes.largest(shapes.usual))]
    assert max(usual) < 1.2e9 < 5e9 < scratch[-1]


def test_a_llama_shape_has_room_for_32_prompts(build, tmp_path):
    """One of its 16 layers. They share the scratch, and each has 8 heads' keys and values."""
    info, spec = llama_shape(tmp_path, 2048, layers=2)
    shapes = Shapes.of(info, 32)
    graph = generator_graphs("plain", "fp16", info).stage_graph(spec, 1, 2)
    built = build(graph, shapes.profiles[: len(shapes.largest(shapes.usual))][-2:])
    assert_fused(built)
    weights, cache = 1.236e9 * 2, shapes.most_rows(32) * shapes.capacity * 16 * 2 * 8 * 64 * 2
    assert shapes.most_rows(32) == 32
    assert weights + cache + max(built[1]) < 6e9
