"""Keeps torch's threads from spinning, so that other work slows an export only in proportion.

By default an OpenMP thread spins while it waits. Where the cores are shared, it spins away the time
that the thread it waits for needs, and training a head takes twenty times as long.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

POLICY, PASSIVE = "OMP_WAIT_POLICY", "PASSIVE"


@cache
def import_torch() -> bool:
    """Returns whether its threads sleep while they wait. OpenMP reads that once, as it loads."""
    if "torch" in sys.modules or POLICY in os.environ:
        return os.environ.get(POLICY, "").upper() == PASSIVE
    os.environ[POLICY] = PASSIVE
    try:
        import torch

        torch.get_num_threads()
    finally:
        del os.environ[POLICY]  # it is not meant for the caller's child processes
    return True


@contextmanager
def small_steps() -> Iterator[None]:
    """Gives thousands of short operations one thread, if a second one would spin."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(threads if import_torch() else 1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
