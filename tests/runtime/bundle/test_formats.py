"""A bundle of every released format keeps working. Never regenerate one: add the next beside it."""

import json
import shutil

import pytest

import offramp
from offramp import api
from offramp.runtime.bundle.files import open_bundle, read_manifest
from offramp.runtime.bundle.schema import FORMAT_VERSION
from tests import FORMATS, tiny, tiny_tasks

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
    if k := model.certificate.settings.get("top_k"):  # such a certificate covers only that list
        inputs = [{"query": query, "documents": each, "top_k": k} for query, each in inputs]
        for answer in expected:
            answer["order"] = top = answer["order"][:k]
            answer["scores"] = [x if i in top else None for i, x in enumerate(answer["scores"])]
    found = (model.generate if task == "generation" else model.predict)(inputs)
    printed = json.loads(json.dumps([result.to_dict() for result in found]))
    for answer in printed if k else ():  # the stored answers predate this field
        assert any(answer.pop("truncated_documents", ())) == ("truncated" in answer)
    assert printed == expected

    bundle = shutil.copytree(folder / "bundle", tmp_path / "bundle")
    if read_manifest(bundle).slim:
        return
    plain = task in ("classification", "generation", "zero-shot", "choice", "embedding")
    rows = tiny.texts(300, seed=2) if plain else tiny_tasks.rows(task, 60, 2)
    waived = {"per_class": False, "group_loss": "mean", "columns": {"group": ""}}
    fresh = read_manifest(bundle).format_version >= 8  # the key to its rows is on another machine
    api.calibrate(bundle, rows, precision="int8", tolerance=0.5, threads=1, fresh=fresh, **waived)
    assert offramp.load(bundle).certificate.precision == "int8"
    assert read_manifest(bundle).format_version == FORMAT_VERSION
