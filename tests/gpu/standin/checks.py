"""The real CUDA provider over the stand-in: `run.py FOLDER pytest tests/gpu/standin/checks.py`.

Nothing is computed. These show that every node has a CUDA kernel, that every shape is captured and
then only replayed, and how much memory is held.
"""

import ctypes
import subprocess
import sys

import pytest
from click.testing import CliRunner
from tests.gpu.shaped import ENCODERS, encoder_graph

from offramp.cli.commands import cli
from offramp.runtime.errors import OfframpError
from offramp.runtime.gpu.driver import gpu
from tests.test_project import ROOT

LIBRARY = ctypes.CDLL("libcuda.so.1")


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


def only_replays(warm_up, serve):
    captures = count("captures")
    warm_up()
    assert count("captures") > captures
    before = count("captures"), count("used"), count("replays")
    serve()
    assert (count("captures"), count("used")) == before[:2]
    assert count("replays") > before[2]


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_is_captured(name, tmp_path):
    for precision in ("fp32", "fp16", "bf16"):
        replayed(*encoder_graph(name, tmp_path, "fused", precision))


@pytest.mark.parametrize(("case", "gigabytes"), [("calibrating", 6), ("serving", 2), ("llama", 6)])
def test_real_sizes_fit(case, gigabytes):
    said = subprocess.check_output([sys.executable, ROOT / "benchmarks/gpu_memory.py", case])
    assert 0.2 < float(said.split(b"|")[-2]) < gigabytes
