"""The real CUDA provider over the stand-in: `run.py FOLDER pytest tests/gpu/standin/checks.py`.

Nothing is computed. These show that every node has a CUDA kernel, that every shape is captured and
then only replayed, and how much memory is held.
"""

import ctypes
import shutil
import subprocess
import sys
from functools import partial

import pytest
from click.testing import CliRunner

from offramp import api
from offramp.calibrate.encoder import workbench
from offramp.calibrate.float_levels import with_float_levels
from offramp.calibrate.generation.workbench import Workbench
from offramp.calibrate.gpu_graphs import with_references
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.cli.commands import cli
from offramp.runtime.bundle import GeneratorBundle, open_bundle
from offramp.runtime.errors import OfframpError
from offramp.runtime.gpu.driver import gpu
from offramp.runtime.inputs import Text
from offramp.runtime.loop import NEVER
from offramp.runtime.schema import UNPRUNED
from tests import tiny
from tests.test_project import ROOT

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


def test_so_is_debertas(tmp_path):
    source = tiny.checkpoint(tmp_path / "model", "deberta-v2", num_hidden_layers=2)
    api.export(source, tmp_path / "bundle", tiny.texts(80), tolerance=0.5, precision="fp32")
    encoder_only_replays(open_bundle(tmp_path / "bundle"))


def encoder_only_replays(bundle):
    bundle = with_float_levels(with_references(bundle))
    bench = workbench.Workbench(bundle, Settings(backend="cuda").for_task(bundle.info.task))
    (row,) = bench.task.encode(
        bench.task.canary(Text("kan", "lon" if bundle.info.pairs else None))
    ).rows
    for precision in PRECISIONS:
        plan = Plan(precision, weights=[UNPRUNED, *bundle.info.pruned][-1])
        chain = bench.load(bench.policy(plan.with_exits({1: NEVER} if bench.task.exits else {})))
        only_replays(chain.runner, partial(chain.run, [row] * 11, 4))


@pytest.mark.parametrize("variant", ["bart", "gpt2"])
def test_the_other_generators_and_the_rules_are_too(variant, exported):
    rules = {"repetition_penalty": 1.2, "no_repeat_ngram_size": 2}
    made = exported(variant, checkpoint={"generation": rules}, precision="fp32")
    generator_only_replays(open_bundle(made.bundle))


def generator_only_replays(bundle):
    bench = Workbench(with_references(bundle), Settings(backend="cuda"))
    rows = [bench.prompter.encode(Text("kan"))] * 5
    for precision in PRECISIONS:
        plan = Plan(precision, encoder_precision=precision).with_exits({1: NEVER}, "softmax")
        decoder = bench.load(bench.policy(plan))
        only_replays(decoder.runner, partial(decoder.run, rows, 4, bench.info.max_new_tokens))


@pytest.mark.parametrize(("case", "gigabytes"), [("calibrating", 6), ("serving", 2), ("llama", 6)])
def test_real_sizes_fit(case, gigabytes):
    said = subprocess.check_output([sys.executable, ROOT / "benchmarks/gpu_memory.py", case])
    assert 0.2 < float(said.split(b"|")[-2]) < gigabytes
