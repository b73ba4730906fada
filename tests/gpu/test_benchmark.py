import runpy

from click.testing import CliRunner

from tests.gpu.conftest import on_one_host
from tests.test_project import ROOT


@on_one_host
def test_the_gpu_benchmark_runs(backend):
    main = runpy.run_path(str(ROOT / "benchmarks" / "gpu.py"))["main"]
    line = f"--backend {backend} --shape tiny --rows 24 --batch-size 8"
    done = CliRunner().invoke(main, line, catch_exceptions=False)
    assert done.stdout.splitlines()[-1].startswith("| tiny | 8 |")
