"""Load time and memory, which only a new process shows."""

import pickle
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

from offramp.profile.schema import Footprint
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.errors import OfframpError
from offramp.runtime.kinds import open_pipeline
from offramp.runtime.loaded import Loaded
from offramp.runtime.loading import Options
from offramp.runtime.model import Model, answers, load


def footprint(root: Path, backend: str, threads: int, policy: Any, texts: Any) -> Footprint:
    """`policy` is None for what `offramp.load` serves. Either way, every file is hashed."""
    request = [str(root), backend, threads, policy and policy.model_dump(), texts]
    line = [sys.executable, "-m", __name__]
    done = subprocess.run(line, input=pickle.dumps(request), capture_output=True)
    if done.returncode:
        raise OfframpError(
            f"a new process could not load {root}: {done.stderr[-300:].decode(errors='replace')}"
        )
    return Footprint.model_validate_json(done.stdout.splitlines()[-1])


def _measure(root: str, backend: str, threads: int, policy: Any, texts: Any) -> Footprint:
    before, start = _megabytes("VmRSS"), perf_counter()
    if policy is None:
        model = load(root, backend=backend, threads=threads)
    else:
        bundle = open_bundle(root)
        policy = bundle.policy_type.model_validate(policy)
        model = Model(
            Loaded(open_pipeline(bundle, policy, BACKENDS[backend], threads)), Options(threads)
        )
    seconds = perf_counter() - start
    answers(model, texts[:1])
    loaded = _megabytes("VmRSS")
    answers(model, texts, len(texts))
    loaded, peak = (x and before and x - before for x in (loaded, _megabytes("VmHWM")))
    return Footprint(load_ms=1000 * seconds, loaded_mb=loaded, peak_mb=peak)


def _megabytes(field: str) -> float | None:
    with suppress(OSError):
        if found := re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024 / 1e6
    return None


if __name__ == "__main__":
    print(_measure(*pickle.load(sys.stdin.buffer)).model_dump_json())
