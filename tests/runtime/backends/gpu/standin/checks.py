"""The real CUDA provider over the stand-in. Run it as `run.py FOLDER pytest THIS_FILE`.

Nothing is computed. These show that every node has a CUDA kernel, that every shape is captured and
then only replayed, and how much memory is held.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
from click.testing import CliRunner

from offramp import api
from offramp.calibrate.encoder import workbench
from offramp.calibrate.encoder.float_levels import with_float_levels
from offramp.calibrate.generation.workbench import GeneratorWorkbench
from offramp.calibrate.gpu_graphs import with_references
from offramp.calibrate.settings import Settings
from offramp.cli.commands import cli
from offramp.runtime.backends.gpu.driver import gpu
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.files import GeneratorBundle, open_bundle
from offramp.runtime.bundle.schema import UNPRUNED
from offramp.runtime.encoder.exit_loop import NEVER
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.tokenizer import Tokens
from tests import ROOT, tiny
from tests.plans import plan_with

LIBRARY = ctypes.CDLL("libcuda.so.1")
PRECISIONS = ("fp32", "fp16", "bf16")
BUNDLES = (
    "1",
    "2",
    "3-answers",
    "3-entities",
    "4-images",
    "5-chat",
    "6-drafts",
    "6-pruned",
    "7-embedding",
)


def count(name):
    return ctypes.c_size_t.in_dll(LIBRARY, f"standin_{name}").value


@pytest.fixture(autouse=True)
def no_new_fault():
    before = count("faults")
    yield
    assert count("faults") == before


def test_the_stand_in_refuses_what_a_capture_cannot_hold():
    device, faults = gpu(), ctypes.c_size_t.in_dll(LIBRARY, "standin_faults")
    address, host, stream = device.allocate(64), (ctypes.c_char * 128)(), ctypes.c_void_p(8)

    def upload(size):
        target = ctypes.c_void_p(address)
        return LIBRARY.cudaMemcpyAsync(target, host, ctypes.c_size_t(size), 1, stream)

    assert (upload(64), bool(upload(65))) == (0, True)
    LIBRARY.cudaStreamBeginCapture(stream, 0)
    for work in (lambda: device.allocate(64), device.wait, lambda: device.clear(address, 64)):
        with pytest.raises(OfframpError, match="CAPTURE"):
            work()
    assert upload(64)
    LIBRARY.cudaStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))
    faults.value -= 5


def test_the_doctor_is_not_fooled():
    done = CliRunner().invoke(cli, ["doctor", "--backend", "cuda"])
    assert (done.exit_code, done.stdout.count("FAILED parity")) == (1, 3)


def test_a_missing_cudnn_is_named_before_any_graph_is_loaded(tmp_path):
    own, *others = os.environ["LD_LIBRARY_PATH"].split(os.pathsep)
    shutil.copytree(own, tmp_path / "lib", ignore=shutil.ignore_patterns("libcudnn*"))
    variables = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join([str(tmp_path / "lib"), *others])}
    line = [sys.executable, "-m", "offramp", "run", ROOT / "tests/formats/7-gpu/bundle", "kan"]
    done = subprocess.run(
        [*line, "--backend", "cuda"], env=variables, capture_output=True, text=True
    )
    assert "the cuda backend cannot load libcudnn.so.9; run `pip install" in done.stderr


def test_the_graphs_of_a_stored_target_are_still_captured():
    bundle = open_bundle(ROOT / "tests/formats/7-gpu/bundle")
    chain = BACKENDS["cuda"].chain(bundle, bundle.target("cuda")[0], 1)
    only_replays(chain.runner, partial(chain.run, [Tokens([1] * 9, [0] * 9)] * 11, 4))


def only_replays(runner, serve):
    captures = count("captures")
    runner.warm_up(4)
    assert count("captures") > captures
    before = count("captures"), count("used"), count("replays")
    serve()
    assert (count("captures"), count("used")) == before[:2]
    assert count("replays") > before[2]


@pytest.mark.parametrize("name", BUNDLES)
def test_every_shape_is_captured_once(name, tmp_path):
    bundle = open_bundle(shutil.copytree(ROOT / "tests/formats" / name / "bundle", tmp_path / "b"))
    if isinstance(bundle, GeneratorBundle):
        generator_only_replays(bundle)
    else:
        encoder_only_replays(bundle)


@pytest.mark.parametrize("family", ["deberta-v2", "modernbert"])
def test_so_is_attention_with_a_bias_and_a_head_with_convolutions(family, tmp_path, monkeypatch):
    monkeypatch.setattr("offramp.export.encoder.heads.predictor.NARROWEST", 0)
    source = tiny.checkpoint(tmp_path / "model", family, num_hidden_layers=2)
    api.export(source, tmp_path / "bundle", tiny.texts(80), tolerance=0.5, precision="fp32")
    encoder_only_replays(open_bundle(tmp_path / "bundle"))


def encoder_only_replays(bundle):
    bundle = with_float_levels(with_references(bundle))
    bench = workbench.EncoderWorkbench(bundle, Settings(backend="cuda").for_task(bundle.info.task))
    (row,) = bench.task.encode(
        bench.task.canary(Text("kan", "lon" if bundle.info.pairs else None))
    ).rows
    for precision in PRECISIONS:
        plan = plan_with(precision, weights=[UNPRUNED, *bundle.info.pruned][-1])
        chain = bench.load(bench.policy(plan.with_exits({1: NEVER} if bench.task.exits else {})))
        only_replays(chain.runner, partial(chain.run, [row] * 11, 4))


@pytest.mark.parametrize("variant", ["bart", "gpt2"])
def test_the_other_generators_and_the_rules_are_too(variant, exported):
    rules = {"repetition_penalty": 1.2, "no_repeat_ngram_size": 2}
    made = exported(variant, checkpoint={"generation": rules}, precision="fp32")
    generator_only_replays(open_bundle(made.bundle))


def generator_only_replays(bundle):
    bench = GeneratorWorkbench(with_references(bundle), Settings(backend="cuda"))
    rows = [bench.prompter.encode(Text("kan"))] * 5
    for precision in PRECISIONS:
        plan = plan_with(precision, encoder_precision=precision).with_exits({1: NEVER}, "softmax")
        decoder = bench.load(bench.policy(plan))
        only_replays(decoder.runner, partial(decoder.run, rows, 4, bench.info.max_new_tokens))


@pytest.mark.parametrize(
    ("case", "gigabytes"),
    [("calibrating", 3), ("serving", 2), ("long", 1.5), ("windows", 1.5), ("llama", 6)],
)
def test_real_sizes_fit(case, gigabytes):
    said = subprocess.check_output([sys.executable, ROOT / "benchmarks/gpu_memory.py", case])
    assert 0.2 < float(said.split(b"|")[-2]) < gigabytes
