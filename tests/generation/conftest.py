import shutil
from functools import cache

import pytest

from offramp.calibrate.generation.workbench import Workbench
from offramp.calibrate.settings import Settings
from offramp.export.job import export
from offramp.runtime.bundle import open_bundle
from tests import tiny, tiny_generators
from tests.conftest import Exported


@pytest.fixture(scope="session")
def exported(tmp_path_factory, real_sized_times):
    """Exports a tiny generator."""

    def make(variant, rows=80, checkpoint=None, **options):
        folder = tmp_path_factory.mktemp(variant)
        source = tiny_generators.checkpoint(folder / "checkpoint", variant, **checkpoint or {})
        data = tiny.write_jsonl(folder / "data.jsonl", tiny.texts(rows))
        options = {"tolerance": 0.3, "max_new_tokens": 12, "threads": 1} | options
        export(str(source), folder / "bundle", data, None, {}, **options)
        return Exported(source, data, folder / "bundle")

    return make


@pytest.fixture(scope="session")
def plain(exported):
    """One export for each variant, shared."""
    return cache(exported)


@pytest.fixture(scope="session")
def translator(exported):
    """A T5 whose exits pay."""
    return exported("t5-1.1", 900, {"damping": 0.05}, tolerance=0.2, prefix="kan lora ")


@pytest.fixture
def copy(translator, tmp_path):
    return shutil.copytree(translator.bundle, tmp_path / "bundle")


@pytest.fixture
def bench_of(tmp_path):
    def make(bundle):
        opened = open_bundle(shutil.copytree(bundle, tmp_path / "bench"))
        return Workbench(opened, Settings(threads=1))

    return make
