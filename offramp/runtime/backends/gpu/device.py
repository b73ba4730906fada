"""What the runners need of a device: one thread, one stream, and memory at fixed addresses."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.backends.gpu.shapes import Sizes
from offramp.runtime.errors import OfframpError
from offramp.runtime.threads import resolve

T = TypeVar("T")

BFLOAT16 = np.dtype("uint16")  # NumPy has none. Such a tensor never comes to the host.


class Tensor(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # -1 for a size that varies, until it is placed
    address: int = 0


class Program(Protocol):
    """One loaded graph. Its methods run on the device's thread."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]

    def scratch(self, sizes: Sizes) -> int:
        """The bytes that it needs while it runs."""

    def save_kernels(self) -> None:
        """Keep for later processes whatever it has compiled."""

    def bind(self, sizes: Sizes, placed: Mapping[str, Tensor], scratch: int) -> Callable[[], None]:
        """A function that queues one run with these shapes and addresses."""


class Device(ABC):
    """All work runs on its own thread, as ONNX Runtime replays a CUDA graph only on the thread
    that captured it. Copies and runs are queued on one stream, so they happen in order."""

    has_bf16 = False

    def __init__(self) -> None:
        self._pid = os.getpid()
        # Not an executor: a finalizer may post from any point, which only this queue allows.
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="offramp-device", daemon=True)
        self._thread.start()

    def call(self, work: Callable[[], T]) -> T:
        self._check_process()
        if threading.current_thread() is self._thread:
            return work()
        return self.post(work).result()

    def in_turn(self, works: Iterable[Callable[[], None]]) -> None:
        """While one work runs, the caller's thread draws the next from `works`."""
        self._check_process()
        if threading.current_thread() is self._thread:  # as in a future's callback
            for work in works:
                work()
            return
        running: Future[None] | None = None
        try:
            for work in works:
                if running:
                    running.result()
                running = self.post(work)
        finally:
            if running:
                running.result()

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise OfframpError("the GPU was in use before a fork; first use it in each worker")

    def post(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._queue.put((work, future))
        return future

    def _serve(self) -> None:
        while True:
            resolve(*self._queue.get())  # a function, so that an idle thread holds nothing

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, source: Array) -> None:
        """`source` may be changed as soon as this returns."""

    @abstractmethod
    def download(self, target: Array, address: int) -> None:
        """Returns once the stream is idle."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int) -> None: ...

    @abstractmethod
    def clear(self, address: int, size: int) -> None: ...

    @abstractmethod
    def wait(self) -> None: ...
