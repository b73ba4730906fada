import runpy

from click.testing import CliRunner

from tests import ROOT
from tests.runtime.backends.gpu.conftest import on_one_host


@on_one_host
def test_the_gpu_benchmark_runs(backend):
    main = runpy.run_path(str(ROOT / "benchmarks" / "gpu.py"))["main"]
    line = f"--backend {backend} --shape tiny --rows 24 --batch-size 8"
    done = CliRunner().invoke(main, line, catch_exceptions=False)
    assert done.stdout.splitlines()[-1].startswith("| tiny | 8 |")
