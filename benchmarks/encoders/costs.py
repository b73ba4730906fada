"""What offramp itself costs: the chain, memory, loading and scale. See docs/benchmarks.md."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import figures
import numpy as np
from encoders.works import Work

from offramp.profile.job import profile
from offramp.profile.schema import SERVED
from offramp.profile.systems import unsplit
from offramp.runtime.bundle.files import open_bundle

PROFILED_ROWS = 128
SCALES = (1, 10)
RUN_ROWS, EXPORT_ROWS = 600, 90


def overheads(works: Sequence[Work]) -> None:
    """From `offramp profile`, whose JSON stays in each task's folder."""
    rows = []
    for work in works:
        bundle, options = work.bundle(), {"threads": [work.threads], "batch_sizes": [1, 32]}
        if work is works[0]:  # the README's picture
            options["report"] = work.folder / "report.html"
        found = profile(bundle, work.test_file, {}, rows=PROFILED_ROWS, **options)
        (work.folder / "profile.json").write_text(found.model_dump_json(indent=1))
        _, certificate = open_bundle(bundle).target("cpu")
        cells = [work.task.title, len(certificate.exits)]
        for run in found.runs:
            whole = run.systems[unsplit(certificate.precision)]
            chain = run.systems.get(f"{certificate.precision}, no exit taken", whole)
            slower = whole.rows_per_second / chain.rows_per_second - 1
            cells.append(slower)
            if run.batch_size == 1:  # the other has too few calls
                cells.append(chain.latency_ms.p99 / whole.latency_ms.p99 - 1)
        ours, theirs = (found.footprints[n] for n in (SERVED, unsplit(certificate.precision)))
        memory = ours.loaded_mb, ours.loaded_mb / theirs.loaded_mb
        rows.append([*cells, memory, ours.load_ms / 1000])
    slower = dict.fromkeys(["No exit taken, batch 1", "its p99", "batch 32"], "{:+.0%}")
    columns = {"Live exits": "{}", **slower, "Memory": "{:.0f} MB, {:.2f}x", "Load": "{:.1f} s"}
    figures.table("Overheads", columns, rows)
    seconds = np.median([measured("--help")[0] for _ in range(9)])
    print(f"\n`offramp --help` takes {seconds:.2f} s.")


def scale(work: Work) -> None:
    lines, found = work.fit_file.read_text().splitlines(keepends=True), {}
    with tempfile.TemporaryDirectory() as temporary:
        data, bundle = Path(temporary) / "rows.jsonl", Path(temporary) / "bundle"
        common = ["--data", data, "--threads", work.threads]
        for factor in SCALES:
            data.write_text("".join(islice(cycle(lines), count := factor * RUN_ROWS)))
            found.setdefault("run", []).append((count, *measured("run", work.bundle(), *common)))
            data.write_text("".join(lines[: (count := factor * EXPORT_ROWS)]))
            shutil.rmtree(bundle, ignore_errors=True)
            for command in (["export", work.model()], ["calibrate"]):
                cost = measured(*command, bundle, *common, "--tolerance", 0.1)
                found.setdefault(command[0], []).append((count, *cost))
    columns = dict.fromkeys(["Rows", "Seconds", "Peak MB"], "{:,.0f}, {:,.0f}")
    rows = ([f"`{name}`", *zip(*costs, strict=True)] for name, costs in found.items())
    figures.table(f"Scale, on {work.task.title}", columns, rows)


def measured(*arguments: Any) -> tuple[float, float]:
    """A command's seconds and peak megabytes."""
    line = [sys.executable, "-c", _WATCHER, sys.executable, "-m", "offramp", *map(str, arguments)]
    seconds, kilobytes = json.loads(subprocess.check_output(line))
    return seconds, kilobytes * 1024 / 1e6


# From a small process, since a child's peak starts at its parent's.
_WATCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print([time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss])
"""
