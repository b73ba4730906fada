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

import numpy as np
from works import Work

from offramp.profile.job import profile
from offramp.profile.schema import SERVED
from offramp.profile.systems import unsplit
from offramp.runtime.bundle import open_bundle

PROFILED_ROWS = 128
SCALES = (1, 10)
RUN_ROWS, EXPORT_ROWS = 600, 90


def overheads(works: Sequence[Work]) -> None:
    """From `offramp profile`, whose JSON stays in each task's folder."""
    print("\n| | Live exits | No exit taken, batch 1 | its p99 | batch 32 | Memory | Load |")
    print(f"|---|{'--:|' * 6}")
    for work in works:
        bundle, options = work.bundle(), {"threads": [work.threads], "batch_sizes": [1, 32]}
        if work is works[0]:  # the README's picture
            options["report"] = work.folder / "report.html"
        found = profile(bundle, work.test_file, {}, rows=PROFILED_ROWS, **options)
        (work.folder / "profile.json").write_text(found.model_dump_json(indent=1))
        _, certificate = open_bundle(bundle).target("cpu")
        cells = [work.task.title, str(len(certificate.exits))]
        for run in found.runs:
            whole = run.systems[unsplit(certificate.precision)]
            chain = run.systems.get(f"{certificate.precision}, no exit taken", whole)
            slower = whole.rows_per_second / chain.rows_per_second - 1
            cells.append(f"{slower:+.0%}")
            if run.batch_size == 1:  # the other has too few calls
                cells.append(f"{chain.latency_ms.p99 / whole.latency_ms.p99 - 1:+.0%}")
        ours, theirs = (found.footprints[n] for n in (SERVED, unsplit(certificate.precision)))
        cells.append(f"{ours.loaded_mb:.0f} MB, {ours.loaded_mb / theirs.loaded_mb:.2f}x")
        print(f"| {' | '.join(cells)} | {ours.load_ms / 1000:.1f} s |", flush=True)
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
    print(f"\n| {work.task.title} | Rows | Seconds | Peak MB |\n|---|--:|--:|--:|")
    for name, costs in found.items():
        cells = (", ".join(f"{x:,.0f}" for x in column) for column in zip(*costs, strict=True))
        print(f"| `{name}` | {' | '.join(cells)} |")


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
