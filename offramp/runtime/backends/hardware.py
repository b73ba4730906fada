"""What the process runs on."""

import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from offramp.runtime.errors import OfframpError, require_count

MOST_THREADS = 1024
# Those by which ONNX Runtime picks its kernels, as Linux names them.
X86_EXTENSIONS = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8")
ARM_EXTENSIONS = ("asimddp", "i8mm", "sve", "sme")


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
    """Yields the files of the process's group and all above, as a quota may be on any."""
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


def cpu_name() -> str:
    return _cpu_info("model name") or platform.processor() or platform.machine()


def instructions() -> str:
    """The architecture and, on Linux, its extensions."""
    flags = _cpu_info("flags|Features").split()
    found = [name for name in (*X86_EXTENSIONS, *ARM_EXTENSIONS) if name in flags]
    return " ".join([platform.machine(), *found])


def _cpu_info(field: str) -> str:
    with suppress(OSError):
        if found := re.search(rf"^(?:{field})\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return ""


def thread_count(threads: int | None) -> int:
    if threads is not None and require_count("threads", threads) > MOST_THREADS:
        raise OfframpError(f"threads must be at most {MOST_THREADS}, got {threads}")
    return int(threads or usable_cpus())
