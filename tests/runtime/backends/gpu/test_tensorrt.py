"""Real TensorRT builds. TensorRT-RTX needs no GPU for them; they say nothing about numerics."""

import logging
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

import offramp.api
from offramp.calibrate.encoder import workbench
from offramp.calibrate.encoder.float_levels import with_float_levels
from offramp.calibrate.generation.workbench import GeneratorWorkbench
from offramp.calibrate.gpu_graphs import parts
from offramp.calibrate.job import calibrate
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.doctor.model import random_bundle
from offramp.export.families import GENERATORS
from offramp.export.job import export
from offramp.runtime.backends.gpu import plans
from offramp.runtime.backends.gpu.builder import Build
from offramp.runtime.backends.gpu.device import BFLOAT16
from offramp.runtime.backends.gpu.shapes import TIERS, Shapes
from offramp.runtime.backends.gpu.tensorrt_api import api
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.cache import caching_in
from offramp.runtime.encoder.exit_loop import ALWAYS
from offramp.runtime.errors import OfframpError
from offramp.ship.build import build
from tests import tiny, tiny_tasks
from tests.plans import plan_with
from tests.runtime.backends.gpu import host

BUILT = set()


@pytest.fixture(scope="module", autouse=True)
def builder():
    try:
        plans.builder_name()
    except OfframpError as error:
        pytest.skip(str(error))


def shapes_of(bundle):
    return Shapes.of(bundle.info)


def configured(bundle, graph, profiles=None):
    return Build(graph, bundle.folder / "graph.onnx", profiles or shapes_of(bundle).profiles)


def tensors(network):
    inputs = map(network.get_input, range(network.num_inputs))
    outputs = map(network.get_output, range(network.num_outputs))
    return [{t.name: api().tensor(t.dtype, t.shape) for t in side} for side in (inputs, outputs)]


def declared(values):
    def tensor(value):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.elem_type)
        dtype = BFLOAT16 if dtype.name == "bfloat16" else dtype
        return dtype, tuple(size.dim_value or -1 for size in value.shape.dim), 0

    return {value.name: tensor(value.type.tensor_type) for value in values}


def built(bundle, graph, every_profile=False):
    """Builds it, and checks that TensorRT infers the tensors that the graph declares.

    A profile takes about a second to build, so most graphs get only the widest. Some families
    share a graph, and it is built once.
    """
    job, model = configured(bundle, graph), onnx.load_from_string(graph).graph
    assert tensors(job.network) == [declared(model.input), declared(model.output)]
    assert job.config.num_optimization_profiles == len(job.profiles) >= 3
    widest = shapes_of(bundle).profiles[-1:]
    if (key := (graph, every_profile, repr(widest))) not in BUILT:
        assert len((job if every_profile else configured(bundle, graph, widest)).run()) > 1000
        BUILT.add(key)
    return job


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_layer_and_head_of_an_encoder_builds(family, tmp_path):
    task = {"roberta": {"num_labels": 1}, "electra": {"problem_type": "multi_label_classification"}}
    source = tiny.checkpoint(
        tmp_path / "model", family, num_hidden_layers=2, **task.get(family, {})
    )
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.texts(80))
    export(str(source), tmp_path / "bundle", data, None, {}, tolerance=0.5, threads=1)
    bundle = open_bundle(tmp_path / "bundle")
    for precision, dtype in (("fp32", np.float32), ("fp16", np.float16)):
        every = parts(bundle, "plain", precision, "meta")
        jobs = [built(bundle, p.graph, (family, precision) == ("bert", "fp16")) for p in every]
        first, head, second, last = (tensors(job.network) for job in jobs)
        assert first[0].keys() - {"token_type_ids"} == {"input_ids", "lengths", "columns"}
        assert first[1]["next_hidden"] == second[0]["hidden"] == (dtype, (-1, -1, 32), 0)
        assert (list(head[1]), list(last[1])) == (["logits", "confidence"], ["logits"])
        boxes = [list(map(tuple, p.get_shape("input_ids"))) for p in jobs[0].profiles]
        assert boxes == [[(1, 32), (rows, 64), (rows, 64)] for rows in TIERS]


@pytest.mark.parametrize(
    ("task", "family", "options"),
    [
        ("reranking", "modernbert", {"classifier_pooling": "mean"}),
        ("token-classification", "deberta-v2", {"conv_kernel_size": 3}),
        ("question-answering", "bert", {}),
        ("image-classification", "vit", {}),
        ("image-classification", "deit", {"taught": True}),
    ],
)
def test_every_other_task_builds(task, family, options, tmp_path):
    source = tiny_tasks.checkpoint(tmp_path / "model", task, family, num_hidden_layers=2, **options)
    offramp.api.export(
        source, tmp_path / "b", tiny_tasks.rows(task, 85), task=task, tolerance=0.5, threads=1
    )
    bundle = open_bundle(tmp_path / "b")
    for precision in ("fp32", "fp16"):
        assert (
            len([built(bundle, part.graph) for part in parts(bundle, "plain", precision, "meta")])
            == 4
        )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("family", GENERATORS)
def test_every_layer_and_head_of_a_generator_builds(family, precision, plain):
    bundle = open_bundle(plain(family).bundle)
    every = parts(bundle, "plain", precision, "")
    jobs = {
        part.name.split(".")[0]: built(bundle, part.graph, part.name.startswith("layer_02.fp16"))
        for part in every
        if not part.name.startswith(("layer_03", "head_02", "head_03"))  # only other weights
    }
    assert jobs.keys() >= {"layer_01", "layer_02", "layer_04", "head_01", "vocabulary"}
    inputs, outputs = tensors(jobs["layer_02"].network)
    shape = (-1, bundle.info.kv_heads, shapes_of(bundle).capacity, bundle.info.head_size)
    assert inputs["key_2"] == outputs["next_key_2"] == (precision.replace("fp", "float"), shape, 0)
    network = jobs["layer_02"].network
    kinds = [network.get_layer(i).type.name for i in range(network.num_layers)]
    assert kinds.count("KV_CACHE_UPDATE") == 2  # the layer that writes in place


@pytest.mark.parametrize("variant", ["t5-1.1", "llama"])
def test_a_generators_merged_stages_build(variant, exported, copied):
    rules = {"repetition_penalty": 1.2, "no_repeat_ngram_size": 2}
    bundle = open_bundle(exported(variant, checkpoint={"generation": rules}).bundle)
    bench = GeneratorWorkbench(bundle, Settings(backend="tensorrt"))
    exits = Plan("fp16").with_exits({2: 0.5}, "saturation")
    for name in {*bench.policy(exits).graphs, *bench.reference.graphs}:
        built(bundle, (bundle.folder / name).read_bytes())


def test_a_pruned_stage_and_a_static_cut_build(pruned, copied):
    bundle = with_float_levels(open_bundle(copied(pruned("classification").bundle)))
    plan = plan_with("fp16", weights=next(iter(bundle.info.pruned))).with_exits({1: ALWAYS})
    first, _, gather = (
        workbench.EncoderWorkbench(bundle, Settings(backend="tensorrt")).policy(plan).graphs
    )
    built(bundle, (bundle.folder / gather).read_bytes())
    job = built(bundle, (bundle.folder / first).read_bytes(), True)
    assert list(tensors(job.network)[1]) == ["next_hidden", "logits", "confidence"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_head_with_convolutions_builds(precision, tmp_path):
    bundle = random_bundle(tmp_path, 64, [(1, 64), (1, 64)], 10, 64)
    _, head, *_ = parts(bundle, "plain", precision, "softmax")
    assert list(tensors(built(bundle, head.graph, True).network)[1]) == ["logits", "confidence"]


def head_of(bundle, precision):
    return list(parts(bundle, "plain", precision, "meta"))[-1].graph


@pytest.fixture
def small(classifier):
    bundle = open_bundle(classifier.bundle)
    return bundle, head_of(bundle, "fp32")


def test_fp32_is_not_tf32(small):
    job, trt = configured(*small), api().trt
    assert not job.config.get_flag(trt.BuilderFlag.TF32)
    assert job.network.get_flag(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)


def test_a_failure_becomes_an_error_with_tensorrts_own_words(small):
    bundle, graph = small
    with pytest.raises(OfframpError, match=r"cannot parse graph\.onnx: .*Tinh"):
        configured(bundle, graph.replace(b"Tanh", b"Tinh"))
    with pytest.raises(OfframpError, match=r"cannot parse graph\.onnx: .*wrights"):
        configured(bundle, graph.replace(b"weights.fp32", b"wrights.fp32"))
    (profile, *_) = shapes_of(bundle).profiles
    with pytest.raises(OfframpError, match="profile"):
        configured(bundle, graph, [replace(profile, least=profile.most, most=profile.least)]).run(
            b""
        )


def test_a_failed_start_of_cuda_is_named(small, monkeypatch):
    def refuse(logger):
        logger.log(api().trt.ILogger.Severity.ERROR, "CUDA initialization failure with error: 35")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(api().trt, "Builder", refuse)
    with pytest.raises(OfframpError, match=r"driver that is too old.*error: 35"):
        configured(*small)


def test_saved_kernels_are_for_one_plan_and_machine_and_never_damaged(tmp_path, caplog):
    plan = tmp_path / "stage.fp16.key.digest.plan"
    for kernels in (b"few", b"more"):
        plans.write_kernels(plan, "a GPU", kernels)
    (file,) = tmp_path.iterdir()
    assert plans.read_kernels(plan, "a GPU") == b"more"
    assert plans.read_kernels(plan, "another") is None
    assert plans.read_kernels(plan.with_stem("other"), "a GPU") is None
    file.write_bytes(b"mare")
    assert plans.read_kernels(plan, "a GPU") is None
    plans.write_kernels(tmp_path / "absent" / plan.name, "a GPU", b"few")
    assert "not saved" in caplog.text


def test_a_plan_is_reused_only_for_what_it_was_built_from(small, tmp_path, monkeypatch, caplog):
    (bundle, graph), folder = small, tmp_path / "plans"
    caplog.set_level(logging.INFO, "offramp")

    def builds(bundle, graph):
        caplog.clear()
        assert plans.plan_for(
            bundle, "head.onnx", graph, Shapes.of(bundle.info, 8), folder
        ).is_file()
        return "Building" in caplog.text

    assert builds(bundle, graph)
    assert not builds(bundle, graph)

    (plan,) = folder.glob("*.plan")
    plan.write_bytes(plan.read_bytes()[:-100])
    assert builds(bundle, graph)
    assert "is damaged" in caplog.text
    assert len(list(folder.glob("*.plan"))) == 1

    assert builds(bundle, head_of(bundle, "fp16"))
    files = bundle.manifest.files | {"weights.fp32.0.bin": "another fine-tune"}
    assert builds(
        type(bundle)(bundle.root, bundle.manifest.model_copy(update={"files": files})), graph
    )
    monkeypatch.setattr(api(), "version", "another release")
    assert builds(bundle, graph)
    monkeypatch.setattr("offramp.runtime.backends.gpu.shapes.TUNED_LENGTH", 32)
    assert builds(bundle, graph)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # TensorRT-RTX's builds use none
def test_a_timing_cache_is_kept_and_a_damaged_one_replaced(small, tmp_path):
    timings = tmp_path / "timings"
    timings.write_bytes(b"damaged" * 100)
    for _ in range(2):
        assert plans.build_with_timings(configured(*small), timings).nbytes > 1000
        assert timings.stat().st_size
        assert b"damaged" not in timings.read_bytes()


def test_build_makes_every_layer_and_head_of_any_released_bundle(command, tmp_path):
    root = shutil.copytree("tests/formats/1/bundle", tmp_path / "bundle")
    before, layers = sorted(root.rglob("*")), open_bundle(root).info.num_layers
    done = command(
        "build",
        root,
        "--backend",
        "tensorrt",
        "--cache-dir",
        tmp_path / "plans",
        "--precision",
        "int8",
    )
    assert set(done.stdout.split()) == set(map(str, (tmp_path / "plans").glob("*.plan")))
    assert len(done.stdout.split()) == 2 * layers
    assert "OFFRAMP_CACHE_DIR" in done.stderr
    assert sorted(root.rglob("*")) == before


def test_build_makes_the_stages_that_are_served(classifier, bundle, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # the same graphs, certified on the host
        patch.setitem(BACKENDS, "tensorrt", host.backend("plain"))
        patch.setattr("offramp.calibrate.encoder.levers.exits.SHORTLISTED", (0.3,))
        found = calibrate(bundle, classifier.data, None, {}, backend="tensorrt", precision="fp16")
    names = [path.name for path in build(bundle, cache_dir=tmp_path / "plans")]
    assert len(names) == len(found.exits) + 2 > 2
    assert [name[:6] for name in names] == ["stage_"] * (len(names) - 1) + ["gather"]
    with pytest.warns(offramp.OfframpWarning, match="not in this machine's cache"):
        offramp.api.slim(bundle, tmp_path / "slim")
    with caching_in(tmp_path / "plans"):
        offramp.api.slim(bundle, tmp_path / "slim")
    monkeypatch.setattr(plans, "Build", None)  # so the copy must find the certified plans
    copies = [path.name for path in build(tmp_path / "slim", cache_dir=tmp_path / "plans")]
    assert [name.split(".")[-2] for name in copies] == [name.split(".")[-2] for name in names]
    with pytest.raises(OfframpError, match="certified in fp16"):
        list(build(bundle, cache_dir=tmp_path / "plans", precision="fp32"))
    with pytest.raises(OfframpError, match="inside the bundle"):
        list(build(bundle, cache_dir=bundle / "plans"))
