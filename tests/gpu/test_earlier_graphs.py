"""The GPU graphs of released bundles, which take masks and pixels in fp32, still run."""

import pytest

import offramp
from offramp.runtime.backends import BACKENDS
from offramp.runtime.bundle import open_bundle, reference_name
from tests import tiny, tiny_tasks
from tests.gpu import host
from tests.test_formats import FOLDERS, FORMATS

WITH_GRAPHS = [x for x in FOLDERS if any(x.glob(f"bundle/*/{reference_name('plain')}"))]


@pytest.mark.parametrize("folder", WITH_GRAPHS, ids=lambda folder: folder.name)
def test_the_full_model_answers_as_on_the_cpu(backend, folder):
    info = open_bundle(root := folder / "bundle").info
    ours, theirs = (offramp.load(root, backend=name, full=True) for name in (backend, "cpu"))
    ours.warm_up()
    if info.task == "generation":
        assert ours.generate(tiny.texts(4)) == theirs.generate(tiny.texts(4))
        return
    special = info.task in (*tiny_tasks.TEXT, "image-classification")
    inputs = tiny_tasks.inputs(info.task, 8) if special else tiny.texts(8)
    for a, b in zip(ours.predict(inputs), theirs.predict(inputs), strict=True):
        for name in ("label", "labels", "order", "answer", "score", "embedding"):
            assert getattr(a, name, 0) == pytest.approx(getattr(b, name, 0), abs=1e-3)


def test_a_stored_gpu_target_replays_its_canaries(monkeypatch):
    """It was calibrated as here: the `cuda` backend's graphs and buffers, on the CPU."""
    monkeypatch.setitem(BACKENDS, "cuda", host.backend("fused"))
    model = offramp.load(FORMATS / "7-gpu" / "bundle", backend="cuda")
    assert {result.exit_layer for result in model.predict(tiny.texts(300), 256)} >= {
        *model.certificate.exits
    }
