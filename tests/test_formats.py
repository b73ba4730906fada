"""A bundle of every released format keeps working. Never regenerate one: add the next beside it."""

import json
import shutil
from pathlib import Path

import pytest

import offramp
from offramp.calibrate.job import calibrate
from offramp.runtime.schema import FORMAT_VERSION
from tests import tiny


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_it_serves_the_same_answers_and_recalibrates(version, tmp_path):
    folder = Path(__file__).with_name("formats") / str(version)
    expected = [json.loads(line) for line in (folder / "answers.jsonl").read_text().splitlines()]
    model = offramp.load(folder / "bundle")
    if "input" in expected[0]:
        texts = [answer.pop("input") for answer in expected]
        assert [result.to_dict() for result in model.generate(texts)] == expected
    else:
        texts = [answer.pop("text") for answer in expected]
        found = [result.to_dict() for result in model.predict(texts)]
        assert found == [pytest.approx(answer, abs=1e-4) for answer in expected]

    bundle = shutil.copytree(folder / "bundle", tmp_path / "bundle")
    data = tiny.write_jsonl(tmp_path / "new.jsonl", tiny.texts(300, seed=2))
    calibrate(bundle, data, None, {}, precision="int8")
    assert offramp.load(bundle).certificate.precision == "int8"
