"""The bounded queue: takes a call's requests, has them prepared, and hands them to a dispatcher.

A large call must not hold up the small ones. So it is prepared on a thread of its own and runs on
a second dispatcher, and deadlines are watched by a thread that does nothing else.
"""

import math
import threading
import time
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from offramp.runtime.batching.dispatcher import Dispatcher, Work
from offramp.runtime.batching.request import Request
from offramp.runtime.errors import OfframpError, OverloadError, TooLargeError
from offramp.runtime.inputs.parsing import characters_of
from offramp.runtime.threads import Pool

# Tokenizing this much takes about a millisecond, which is less than is worth handing over.
QUICK_CHARACTERS = 4_096
SMALL_TOKENS = 2_048  # of a call that shares the first dispatcher
PREPARING_THREADS = 4
WATCH_SECONDS = 0.05  # between two looks at all requests, for late and cancelled ones


class Allowance(NamedTuple):
    """The limits on the work that one call may ask for."""

    tokens: float = math.inf
    pixels: float = math.inf


class Batcher:
    def __init__(self, most_waiting: int) -> None:
        self.most_waiting, self.allowance = most_waiting, Allowance()
        self._small = Dispatcher("offramp-batcher")
        self._large = Dispatcher("offramp-batcher-large")
        self._preparer = Pool("offramp-preparer", PREPARING_THREADS)
        self._watcher = Pool("offramp-watcher")
        self._unprepared: set[Request] = set()
        self._watched: list[Request] = []
        self._changed = threading.Condition()
        self._watching = self._closed = False

    def __len__(self) -> int:
        """Inputs that wait for their first layer."""
        return len(self._unprepared) + len(self._small) + len(self._large)

    def put(self, requests: Mapping[Request, Work]) -> None:
        """Queues all of them, or none. Each shares batches with those that have the same work."""
        quick = sum(characters_of(request.text) for request in requests) <= QUICK_CHARACTERS
        with self._changed:
            if self._closed:
                raise OfframpError("this model is closed")
            if len(self) + len(requests) > self.most_waiting:
                raise OverloadError(
                    f"the queue is full: {len(self):,} of at most {self.most_waiting:,} "
                    "inputs are waiting"
                )
            if not self._watching:
                self._watcher.submit(self._watch)
                self._watching = True
            if not quick:
                self._preparer.submit(partial(self._prepare, requests))
            self._unprepared.update(requests)
            self._watched += requests
        if quick:
            self._prepare(requests)

    def close(self) -> None:
        """Returns once every request is settled, unless a future's callback is the caller."""
        pools = self._preparer, self._small.pool, self._large.pool
        with self._changed:
            self._closed = True
            if any(pool.is_current() for pool in (*pools, self._watcher)):
                return
            self._changed.wait_for(lambda: not self._unprepared)
        for pool in (*pools, self._watcher):
            pool.close()

    def _prepare(self, requests: Mapping[Request, Work]) -> None:
        try:
            tokens = self._encode(requests)
            dispatcher = self._small if tokens <= SMALL_TOKENS else self._large
            with self._changed:  # in one step, or the queue's limit would count them twice
                for work in dict.fromkeys(requests.values()):
                    own = [x for x in requests if requests[x] is work and not x.settled]
                    dispatcher.put(work, own)
                self._unprepared.difference_update(requests)
        except BaseException as error:  # each future needs an end
            for request in requests:
                request.fail(error)
            if isinstance(error, KeyboardInterrupt):
                raise
        finally:
            with self._changed:
                self._unprepared.difference_update(requests)
                self._changed.notify_all()

    def _encode(self, requests: Mapping[Request, Work]) -> int:
        """Returns the tokens that the call reads, and those that its later inputs may write."""
        tokens, most = 0, self.allowance
        sizes = (x.pipeline.task.pixels(r.text) for r, x in requests.items() if x.pipeline.task)
        if most.pixels < math.inf and (pixels := sum(sizes)) > most.pixels:
            raise TooLargeError(
                f"{pixels:,} pixels, where WebP counts eight times; the limit is {most.pixels:,} "
                "a request"
            )
        for request in filter(Request.wanted, requests):
            try:
                encode = requests[request].pipeline.encode
                request.encoded = encode(request.text, request.where, request.max_new_tokens)
                tokens += sum(len(row.ids) for row in request.encoded.rows)
            except OfframpError as error:
                request.fail(error)
            if tokens > most.tokens:
                raise TooLargeError(f"more than {most.tokens:,} tokens, the limit for a request")
        return tokens + sum(request.max_new_tokens or 0 for request in list(requests)[1:])

    def _watch(self) -> None:
        """A request must settle outside the lock, since its callbacks may queue another."""
        while True:
            time.sleep(WATCH_SECONDS)
            with self._changed:
                watched, self._watched = self._watched, []
            wanted = [request for request in watched if request.wanted()]
            self._small.drop_settled()
            self._large.drop_settled()
            with self._changed:
                self._watched += wanted
                if not self._watched:
                    self._watching = False
                    return
