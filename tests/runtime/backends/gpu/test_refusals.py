"""Where a GPU, a driver or a library is missing, offramp says so and never uses the CPU instead."""

import importlib.metadata
import shutil

import onnxruntime
import pytest

import offramp
from offramp.runtime.backends.gpu import cuda
from offramp.runtime.bundle.files import open_bundle
from tests.test_project import WITHOUT

no_provider = pytest.mark.skipif(
    cuda.PROVIDER in onnxruntime.get_available_providers(), reason="onnxruntime-gpu is installed"
)


@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_no_gpu_is_one_line_and_leaves_the_bundle(
    backend, classifier, bundle, command, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    before, data = (bundle / "manifest.json").read_bytes(), ["--data", classifier.data]
    for line in (
        ["run", bundle, "kan", "--full"],
        ["calibrate", bundle, *data],
        ["export", classifier.checkpoint, bundle, *data],
    ):
        done = command(*line, "--backend", backend, ok=False)
        assert not done.stdout
        (said,) = done.stderr.splitlines()
        assert any(x in said for x in ("no usable GPU", "onnxruntime-gpu", "is not installed"))
    assert (bundle / "manifest.json").read_bytes() == before


def test_a_missing_library_names_its_extra(classifier, python):
    said = python(WITHOUT, "tensorrt,tensorrt_rtx", "build", classifier.bundle)
    assert "`tensorrt-rtx` extra" in said
    run = ["run", classifier.bundle, "kan", "--full", "--backend", "tensorrt"]
    assert "`cuda` or `tensorrt` extra" in python(WITHOUT, "cuda", *run)


@no_provider
def test_two_onnxruntimes_are_named(classifier, monkeypatch, tmp_path):
    (folder := tmp_path / "onnxruntime_gpu-1.32.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.32.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.metadata.version("onnxruntime-gpu")
    with pytest.raises(offramp.OfframpError, match=r"both installed.*pip uninstall"):
        offramp.load(classifier.bundle, backend="cuda", full=True)


@no_provider
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtimes_own_fallback_is_refused(classifier):
    with pytest.raises(offramp.OfframpError, match="CUDA"):
        cuda.Session(
            open_bundle(classifier.bundle).folder / "whole.fp32.plain.onnx", cuda.PROVIDER, {}
        )


@no_provider
def test_a_missing_cudnn_fails_the_library_check(monkeypatch):
    """ONNX Runtime's own check passes over it."""
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda.PROVIDER])
    monkeypatch.setattr(cuda, "CUDNN", "libcudnn.so.0")  # which no machine has
    with pytest.raises(offramp.OfframpError, match=r"cannot load libcudnn\.so\.0; run .*cudnn"):
        cuda.environment()


def test_an_older_bundle_names_the_command_that_adds_gpu_graphs(tmp_path):
    root = shutil.copytree("tests/formats/1/bundle", tmp_path / "bundle")
    with pytest.raises(offramp.OfframpError, match=r"no graphs for a GPU; run `offramp calibrate"):
        offramp.load(root, backend="cuda", full=True)
