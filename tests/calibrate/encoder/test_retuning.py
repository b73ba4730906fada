"""With two files, a part of the calibration file tunes the search if the other is unlike it."""

import shutil

import pytest

import offramp
from offramp import api
from tests import tiny
from tests.tiny_students import texts

ROWS = 480


@pytest.fixture
def gated(with_student, tmp_path):
    return shutil.copytree(with_student("classification").bundle, tmp_path / "bundle")


def counts(bundle, data, calibration_data):
    rows = api.calibrate(bundle, data, calibration_data=calibration_data, fresh=True).rows
    assert rows.tested == rows.calibration
    return rows.tune, rows.calibration


def test_the_rows_that_were_compared_are_never_tested(gated):
    assert counts(gated, texts(200, 1), texts(ROWS, 2)) == (200 + ROWS / 8, ROWS * 7 / 8)
    assert counts(gated, texts(200, 1), texts(ROWS // 2, 2)) == (200, ROWS / 2)


def test_easier_rows_do_not_tune(bundle, capsys):
    """This bundle has no gate, which might tell the files apart too."""
    rows = tiny.texts(600, 3)
    scores = [x.score for x in offramp.load(bundle, full=True).predict(rows)]
    easy = [row for _, row in sorted(zip(scores, rows, strict=True))[-200:]]
    assert counts(bundle, easy, tiny.texts(ROWS, 4)) == (ROWS / 4, ROWS * 3 / 4)
    assert "are easier than" in capsys.readouterr().err


def test_the_gate_is_set_by_traffic_that_is_unlike_the_fit_rows(gated):
    assert counts(gated, texts(200, 5), tiny.texts(ROWS, 6)) == (ROWS / 4, ROWS * 3 / 4)
    assert offramp.load(gated).certificate.unfamiliar_share < 0.06
