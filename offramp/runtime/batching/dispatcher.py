"""Prepared requests in their order of arrival, and the thread that runs them in batches."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from offramp.runtime.batching.request import Request
from offramp.runtime.pipeline import Pipeline
from offramp.runtime.threads import Pool


class Scheduler(Protocol):
    """Holds one pipeline's running requests, and decides which batch runs next."""

    def room(self, queued: int) -> int:
        """The most that the next step takes, when so many are queued."""

    @property
    def busy(self) -> bool: ...

    def step(self, new: list[Request]) -> None:
        """A short piece of work. `new` is empty only while it is busy."""


@dataclass(eq=False)
class Work:
    """Requests that have the same work share batches."""

    pipeline: Pipeline
    scheduler: Callable[[], Scheduler]


class Dispatcher:
    def __init__(self, name: str) -> None:
        self.pool = Pool(name)
        self._queue: deque[tuple[Work, Request]] = deque()
        self._lock = threading.Lock()
        self._working = False

    def __len__(self) -> int:
        return len(self._queue)

    def put(self, work: Work, requests: Sequence[Request]) -> None:
        with self._lock:
            if not self._working:
                self.pool.submit(self._work)
                self._working = True
            self._queue.extend((work, request) for request in requests)

    def drop_settled(self) -> None:
        with self._lock:
            self._queue = deque(entry for entry in self._queue if not entry[1].settled)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._working = False
                    return
                work, _ = self._queue[0]
            self._serve(work)

    def _serve(self, work: Work) -> None:
        scheduler, held = work.scheduler(), list[Request]()
        try:
            while (new := self._take(work, scheduler.room(len(self)))) or scheduler.busy:
                held = [request for request in held if request.wanted()] + new
                scheduler.step(new)
        except BaseException:  # tokenizers' panics are no Exception, and each future needs an end
            for request in held:
                _serve_alone(work.scheduler(), request)

    def _take(self, work: Work, room: int) -> list[Request]:
        """A request must settle outside the lock, since its callbacks may queue another."""
        taken: list[Request] = []
        with self._lock:
            while self._queue and len(taken) < room:
                owner, request = self._queue[0]
                if owner is not work or (
                    taken and request.max_new_tokens != taken[0].max_new_tokens
                ):
                    break
                taken.append(self._queue.popleft()[1])
        return [request for request in taken if request.wanted()]


def _serve_alone(scheduler: Scheduler, request: Request) -> None:
    """Runs a request alone after its batch has failed, so that only the one at fault fails."""
    try:
        if request.wanted():
            scheduler.step([request])
        while scheduler.busy:
            scheduler.step([])
    except BaseException as error:
        request.fail(error)
