"""Trains small networks side by side, one on each core, with results that ignore their timing.

Their steps are so small that a second thread only slows one down. torch's own random numbers are
shared by all threads, so they are used only under a lock.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from offramp.data.units import SEED

T = TypeVar("T")

_seeding = threading.Lock()


def side_by_side(
    jobs: Sequence[Callable[[], T]], threads: int, first: Callable[[], None]
) -> list[T]:
    """Runs so many jobs at a time. The caller runs `first`, so that an interrupt can end that."""
    cores, before = threading.Semaphore(threads - 1), torch.get_num_threads()

    def run(job: Callable[[], T]) -> T:
        with cores:
            return job()

    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(threads)
    try:
        futures = [pool.submit(run, job) for job in jobs]
        try:
            first()
        finally:
            cores.release()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)


@contextmanager
def seeded() -> Iterator[None]:
    """Gives the block torch's random numbers from their start, and then restores the host's."""
    with _seeding, torch.random.fork_rng(devices=[]):
        torch.manual_seed(SEED)
        yield


class Noise:
    """One network's own random numbers."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(SEED)

    def dropout(self, x: Tensor, share: float, training: bool) -> Tensor:
        if not training:
            return x
        kept = self.rng.random(x.shape, np.float32) >= share
        return x * torch.from_numpy(kept * np.float32(1 / (1 - share)))
