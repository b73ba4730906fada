"""A bundle of every released format keeps working. Never regenerate one: add the next beside it."""

import json
import shutil
from pathlib import Path

import pytest

import offramp
from offramp import api
from offramp.runtime.bundle import open_bundle, read_manifest
from offramp.runtime.schema import FORMAT_VERSION
from tests import tiny, tiny_tasks

FORMATS = Path(__file__).with_name("formats")
FOLDERS = sorted(FORMATS.iterdir())


def test_every_format_has_a_bundle():
    found = {read_manifest(folder / "bundle").format_version for folder in FOLDERS}
    assert found == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_it_serves_the_same_answers_and_recalibrates(folder, tmp_path):
    def near(number):
        return pytest.approx(float(number), abs=1e-4)

    lines = (folder / "answers.jsonl").read_text().splitlines()
    expected = [json.loads(line, parse_float=near) for line in lines]
    inputs = [answer.pop("input", None) or answer.pop("text") for answer in expected]
    model, task = offramp.load(folder / "bundle"), open_bundle(folder / "bundle").info.task
    if task == "image-classification":
        inputs = list(map(bytes.fromhex, inputs))
    found = (model.generate if task == "generation" else model.predict)(inputs)
    assert json.loads(json.dumps([result.to_dict() for result in found])) == expected

    bundle = shutil.copytree(folder / "bundle", tmp_path / "bundle")
    if read_manifest(bundle).slim:
        return
    plain = task in ("classification", "generation", "zero-shot", "embedding")
    rows = tiny.texts(300, seed=2) if plain else tiny_tasks.rows(task, 60, 2)
    api.calibrate(bundle, rows, precision="int8", per_class=False, group_loss="mean", threads=1)
    assert offramp.load(bundle).certificate.precision == "int8"


def test_calibration_raises_a_bundles_format_only_if_the_promise_needs_it(tmp_path):
    bundle = shutil.copytree(FOLDERS[0] / "bundle", tmp_path / "bundle")
    rows = [{"text": text, "group": n // 2} for n, text in enumerate(tiny.texts(300, seed=2))]
    for group_loss, version in (("mean", 1), ("worst", 3)):
        api.calibrate(bundle, rows, tolerance=0.3, group_loss=group_loss, threads=1)
        assert read_manifest(bundle).format_version == version
