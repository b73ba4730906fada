"""Runs systems in processes of their own, and times them in turns."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).parent
SETTLE_SECONDS = 0.15  # for the last system's threads to stop spinning

Results = list[dict[str, Any]]
Worker = subprocess.Popen[str]


def race(
    entrants: dict[str, tuple[Worker, int]], rows: list[Any], rounds: int, size: int
) -> tuple[dict[str, float], dict[str, Results]]:
    """Milliseconds a row, with each turn at its median over the rounds, and the answers.

    An entrant is a worker and its batch size. `size` is the rows in a turn.
    """
    turns = [rows[i : i + size] for i in range(0, len(rows), size)]
    seconds = {name: np.zeros((rounds, len(turns))) for name in entrants}
    results: dict[str, Results] = {name: [] for name in entrants}
    rng = random.Random(0)
    for round_, turn in np.ndindex(rounds, len(turns)):
        for name in rng.sample(list(entrants), len(entrants)):
            time.sleep(SETTLE_SECONDS)
            worker, batch_size = entrants[name]
            seconds[name][round_, turn], found = ask(worker, turns[turn], batch_size)
            if round_ == 0:
                results[name] += found
    return {n: np.median(s, axis=0).sum() * 1000 / len(rows) for n, s in seconds.items()}, results


def start(threads: int, python: Any, kind: str, *arguments: Any) -> Worker:
    command = map(str, [python, HERE / "peers" / "worker.py", kind, threads, *arguments])
    # NumPy's own threads would spin beside a system's.
    environment, pipe = os.environ | {"OPENBLAS_NUM_THREADS": "1"}, subprocess.PIPE
    return subprocess.Popen(list(command), stdin=pipe, stdout=pipe, text=True, env=environment)


def ask(worker: Worker, rows: list[Any], batch_size: int) -> tuple[float, Results]:
    print(json.dumps({"rows": rows, "batch_size": batch_size}), file=worker.stdin, flush=True)
    assert worker.stdout is not None
    answer = json.loads(worker.stdout.readline())
    return answer["seconds"], answer["results"]


def run(*command: Any, figures: bool = False) -> None:
    """Only `figures` go to stdout."""
    sys.stdout.flush()
    subprocess.run(list(map(str, command)), check=True, stdout=None if figures else sys.stderr)


def script(module: str, *arguments: Any) -> None:
    """Runs another benchmark in a process of its own."""
    sys.stdout.flush()
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", module, *map(str, arguments)]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": path})


def offramp(*arguments: Any) -> None:
    run(sys.executable, "-m", "offramp", *arguments, figures=True)
