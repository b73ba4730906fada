"""`offramp doctor` passes a backend that works, and names the check that a broken one fails."""

import numpy as np
import pytest
from click.testing import CliRunner

from offramp.cli.commands import cli
from offramp.runtime.backends.gpu.encoder import PaddedBatch
from offramp.runtime.backends.table import BACKENDS
from tests.runtime.backends.gpu import host
from tests.test_project import NOT_IN_BASE, WITHOUT


def doctor(*options):
    return CliRunner().invoke(cli, ["doctor", *options], catch_exceptions=False)


def test_it_reports_the_machine_and_every_backend():
    done = doctor()
    assert done.exit_code == 0, done.stdout
    lines = [line.split(maxsplit=1) for line in done.stdout.splitlines() if line]
    assert {name for name, _ in lines} >= {"CPU", "Instructions", "Libraries", "GPU", *BACKENDS}
    assert sum(text.startswith("passed") for _, text in lines) >= 4  # the CPU's two, twice


def shifted(batch, outputs):
    return {name: values + 0.5 * (name == "logits") for name, values in outputs.items()}


def by_neighbours(batch, outputs):
    return shifted(batch, outputs) if batch._sizes["rows"] == 1 else outputs


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (None, "passed"),
        (shifted, "FAILED parity:"),
        (by_neighbours, "batches:"),
        ("keep", "exits:"),
    ],
)
def test_a_fault_fails_its_check(fault, named, monkeypatch):
    monkeypatch.setitem(BACKENDS, "padded", host.backend("plain"))
    run, keep = PaddedBatch.run, PaddedBatch.keep
    if fault == "keep":
        monkeypatch.setattr(PaddedBatch, "keep", lambda x, staying: keep(x, np.roll(staying, 1)))
    elif fault:
        monkeypatch.setattr(PaddedBatch, "run", lambda x, graph: fault(x, run(x, graph)))
    done = doctor("--backend", "padded")
    assert (done.exit_code, done.stdout.count(named)) == (bool(fault), 3), done.stdout


def test_a_backend_that_was_asked_for_must_be_there(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = doctor("--backend", "cuda")
    assert (done.exit_code, "is not available" in done.stdout) == (1, True)


def test_the_base_install_reports_and_names_the_extra(python):
    said = python(WITHOUT, NOT_IN_BASE, "doctor", "--backend", "cpu")
    assert "Instructions" in said
    assert "NOT CHECKED: the built-in model needs the `calibrate` extra" in said
