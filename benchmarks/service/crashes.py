"""Kills `export` and `calibrate`, and fills their disk. The bundle must load after each time.

For the disk it runs itself in a mount namespace: crashes.py BUNDLE FOLDER STEPS COMMAND...
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

import offramp
from offramp.runtime.bundle.files import read_manifest

HERE = "{}"  # in a command, the bundle
UNSHARE = ["unshare", "--map-root-user", "--mount"]


def killed(bundle: Path, command: list[Any], times: int) -> Counter[str]:
    """Half of the moments are in the last fifth of a run, where the bundle is replaced."""
    rng, outcomes = random.Random(0), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(bundle, Path(folder) / "bundle")
        began = perf_counter()
        subprocess.run(_line(command, copy), check=True, capture_output=True)
        seconds = perf_counter() - began
        for number in range(times):
            before = read_manifest(copy)
            with suppress(subprocess.TimeoutExpired):  # `run` then sends SIGKILL
                moment = seconds * rng.uniform(0.8 * (number % 2), 1)
                subprocess.run(_line(command, copy), capture_output=True, timeout=moment)
            outcomes[_state(copy, before)] += 1
    return outcomes


def disk_full(bundle: Path, command: list[Any], steps: int) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        line = [*UNSHARE, sys.executable, __file__, bundle, folder, steps, *command]
        return dict(json.loads(subprocess.check_output(list(map(str, line)))))


def _on_small_disks(bundle: Path, folder: Path, steps: int, command: list[str]) -> Counter[str]:
    """The free space starts at nothing, and grows towards the size of the bundle."""
    size = sum(path.stat().st_size for path in bundle.rglob("*"))
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={3 * size}", "none", folder], check=True)
    copy, outcomes = shutil.copytree(bundle, folder / "bundle"), Counter[str]()
    for step in range(steps):
        spare, filler = int(size ** (0.5 + step / steps / 2)) * bool(step), folder / "filler"
        filler.write_bytes(bytes(shutil.disk_usage(folder).free - spare))
        before = read_manifest(copy)
        done = subprocess.run(_line(command, copy), capture_output=True, text=True)
        named = "No space left" in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr
        outcome = "it fitted" if done.returncode == 0 else "error" if named else done.stderr
        outcomes[f"{outcome}, {_state(copy, before)}"] += 1
        filler.unlink()
    return outcomes


def _state(bundle: Path, before: object) -> str:
    with offramp.load(bundle, threads=1) as model:
        model.predict(["Yes."])
    return "the earlier bundle loads" if read_manifest(bundle) == before else "the new one loads"


def _line(command: list[Any], bundle: Path) -> list[str]:
    return [sys.executable, "-m", "offramp", *(str(bundle if x == HERE else x) for x in command)]


if __name__ == "__main__":
    source, mounted, count, *arguments = sys.argv[1:]
    print(json.dumps(_on_small_disks(Path(source), Path(mounted), int(count), arguments)))
