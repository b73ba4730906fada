"""Background threads that also work once the main thread has returned.

`ThreadPoolExecutor` refuses work from then on, and cannot even be imported, though a service's
other threads may run for months.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

IDLE_SECONDS = 0.1  # before a thread ends, which is also how long it can delay the process's exit


class Pool:
    """Runs tasks in order, on up to `size` threads that start on demand and end when idle."""

    def __init__(self, name: str, size: int = 1) -> None:
        self._name, self._size = name, size
        self._tasks: deque[Callable[[], object]] = deque()
        self._threads: set[threading.Thread] = set()
        self._running, self._closed = 0, False
        self._changed = threading.Condition()

    def submit(self, task: Callable[[], object]) -> None:
        """The task must handle its own errors."""
        with self._changed:
            if len(self._threads) < min(self._size, self._running + len(self._tasks) + 1):
                thread = threading.Thread(target=self._work, name=self._name, daemon=False)
                thread.start()
                self._threads.add(thread)
            self._tasks.append(task)
            self._changed.notify_all()

    def is_current(self) -> bool:
        """Whether one of its tasks is the caller."""
        return threading.current_thread() in self._threads

    def close(self) -> None:
        """Waits for all tasks and threads to end, unless one of those tasks is the caller."""
        with self._changed:
            self._closed, threads = True, list(self._threads)
            self._changed.notify_all()
        if threading.current_thread() not in threads:
            for thread in threads:
                thread.join()

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A method of its own, so that an idle thread holds nothing of its last task."""
        with self._changed:
            self._changed.wait_for(lambda: self._tasks or self._closed, IDLE_SECONDS)
            if not self._tasks:
                self._threads.remove(threading.current_thread())
                return False
            task = self._tasks.popleft()
            self._running += 1
        try:
            task()
        except BaseException as error:  # the thread must live, or later tasks would never run
            report = [type(error), error, error.__traceback__, threading.current_thread()]
            threading.excepthook(threading.ExceptHookArgs(report))
        del task
        with self._changed:
            self._running -= 1
        return True


def resolve(work: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def map_in_threads(function: Callable[[T], R], items: Sequence[T], count: int) -> list[R]:
    """Maps on threads that have ended when it returns, so that the caller may fork."""
    futures = [Future[R]() for _ in items]
    coming = deque(zip(items, futures, strict=True))

    def work() -> None:
        with suppress(IndexError):
            while True:
                item, future = coming.popleft()
                resolve(partial(function, item), future)

    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [future.result() for future in futures]


def keep_forever(*owners: object) -> None:
    """Stops a forked child from freeing objects that own threads, even as it exits.

    The child has none of those threads, and a destructor would wait for them.
    """
    for owner in owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
