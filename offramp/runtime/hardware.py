"""What the process runs on."""

import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

CACHE_VARIABLE = "OFFRAMP_CACHE_DIR"


def usable_cpus(
    cgroup: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The CPUs this process may keep busy. ONNX Runtime's default ignores container limits."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [count or 1]
    for folder, names in _quota_files(cgroup, membership):
        with suppress(OSError, ValueError, ZeroDivisionError):  # no such file, or a quota of "max"
            quota, period = map(int, " ".join((folder / x).read_text() for x in names).split())
            if quota > 0:
                limits.append(max(1, math.floor(quota / period)))
    return min(limits)


def _quota_files(cgroup: Path, membership: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Of the process's own group and of each above it, as systemd's CPUQuota may be on any."""
    paths = {"": "/", "cpu": "/"}  # by controller; version 2 names none
    with suppress(OSError, ValueError):
        for _, controllers, path in (x.split(":", 2) for x in membership.read_text().splitlines()):
            paths |= dict.fromkeys(controllers.split(","), path)
    for controller, names in (
        ("", ("cpu.max",)),
        ("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")),
    ):
        own = Path(paths[controller].lstrip("/"))
        yield from ((cgroup / controller / each, names) for each in (own, *own.parents))


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("offramp"))


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return platform.processor() or platform.machine()
