import shutil
from functools import cache

import numpy as np
import pytest

from offramp.calibrate.generation import timing
from offramp.calibrate.generation.workbench import Workbench
from offramp.calibrate.settings import Settings
from offramp.export.job import export
from offramp.runtime.bundle import open_bundle
from tests import tiny, tiny_generators
from tests.conftest import Exported


@pytest.fixture(scope="package", autouse=True)
def real_sized_times():
    """As `fixed_costs`: calibrations in this process get the times of a real-sized model."""

    def times(watch, candidates, step):
        def time(candidate):
            decoded = watch._load(candidate).run(watch._rows, 32, watch._bench.info.max_new_tokens)
            layers = np.concatenate([row.depths for row in decoded]).mean()
            return layers * (3 if candidate.precision == "fp32" else 1) + 2 * (not candidate.screen)

        return {candidate: time(candidate) for candidate in candidates}

    with pytest.MonkeyPatch.context() as patch:
        measured = timing.Stopwatch.times, timing.Stopwatch.costs
        patch.setattr(timing.Stopwatch, "times", times)
        patch.setattr(timing.Stopwatch, "costs", lambda *_: timing.Costs(4, 1, 0.02, 0.02))
        yield measured


@pytest.fixture(scope="package")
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


@pytest.fixture(scope="package")
def plain(exported):
    """One export for each variant, shared."""
    return cache(exported)


@pytest.fixture(scope="package")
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
