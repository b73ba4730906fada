"""The GPU graphs of released bundles, which take masks and pixels in fp32, still run."""

import json
import shutil
from dataclasses import replace

import pytest

import offramp
from offramp import api
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.files import open_bundle, reference_name, sha256
from tests import FORMATS, tiny, tiny_tasks
from tests.runtime.backends.gpu import host
from tests.runtime.bundle.test_files import replace_file
from tests.runtime.bundle.test_formats import FOLDERS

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


def test_a_target_from_before_the_row_buckets_asks_for_a_calibration(monkeypatch, tmp_path):
    """Its policy has no `most_rows`, as before format 7."""
    made = host.backend("fused")
    here = replace(made, environment=lambda: made.environment() | {"gpu": "a stand-in"})
    monkeypatch.setitem(BACKENDS, "cuda", here)
    opened = open_bundle(root := shutil.copytree(FORMATS / "7-gpu" / "bundle", tmp_path / "bundle"))
    target = opened.manifest.targets["cuda"]
    policy, certificate = (json.loads(opened.path(name).read_text()) for _, name in target)
    del policy["most_rows"]
    replace_file(root, target.policy, json.dumps(policy).encode())
    certificate["artifacts"][target.policy] = sha256(opened.path(target.policy))
    certificate["environment"] = here.environment()
    replace_file(root, target.certificate, json.dumps(certificate).encode())

    with pytest.raises(offramp.OfframpError, match=r"other batches on a GPU.*offramp calibrate"):
        offramp.load(root, backend="cuda")
    with pytest.warns(offramp.OfframpWarning, match="serving the full model"):
        assert offramp.load(root, backend="cuda", on_mismatch="full").predict(["kan lon"])
    options = {"tolerance": 0.3, "without": "exits", "threads": 1}
    api.calibrate(root, tiny.texts(100, seed=9), backend="cuda", **options)
    assert not open_bundle(root).manifest.earlier_targets
    assert offramp.load(root, backend="cuda").certificate.withdrawn is None
