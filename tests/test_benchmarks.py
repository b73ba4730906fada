"""The benchmarks' own plumbing. What they measure is no test."""

import importlib
import json

import figures
import numpy as np
import pytest

from tests import ROOT

FOLDERS = ("encoders", "generators", "service", "validity")
MODULES = [
    f"{x}.{path.stem}" for x in FOLDERS for path in sorted((ROOT / "benchmarks" / x).glob("*.py"))
]


@pytest.mark.parametrize("name", ["run", *MODULES])
def test_each_imports_what_the_package_has_today(name):
    assert importlib.import_module(name).__doc__


def test_a_table_is_made_from_its_json(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(figures.FOLDER_VARIABLE, str(tmp_path))
    rows = [["a", np.float32(0.5), (np.int64(1), 4)], ["b", None, "none"]]
    figures.table("SST-2, heat", {"ms": "{:.2f}", "differs": "{} of {}"}, rows)
    stored = json.loads((tmp_path / "sst-2-heat.json").read_text())
    assert stored["rows"] == [["a", 0.5, [1, 4]], ["b", None, "none"]]
    assert capsys.readouterr().out == figures.markdown(stored) + "\n"
    assert figures.markdown(stored).endswith("| a | 0.50 | 1 of 4 |\n| b |  | none |")
