"""Schedules an encoder's requests. New ones may run first, to join rows that wait at an exit."""

from functools import partial

from offramp.runtime.batching.request import Request
from offramp.runtime.encoder.cascade import Cascade, tiers_of
from offramp.runtime.encoder.pipeline import EncoderPipeline, result_of
from offramp.runtime.encoder.tracker import Outcome
from offramp.runtime.errors import OfframpError
from offramp.runtime.tasks import Item, Task

OUTNUMBERED = 2  # newcomers overtake the survivors before them if they are this many times more
PATIENCE = 2  # and so many batches of them may


class EncoderScheduler:
    def __init__(self, pipeline: EncoderPipeline, batch_size: int) -> None:
        self._size, task = batch_size, pipeline.task
        tiers, answer = tiers_of(pipeline.chain, task), partial(_answer, task)
        self._cascade = Cascade(tiers, task, batch_size, answer, 1, Request.wanted)
        self._loop = self._cascade.loop
        self._overtaken: dict[int, int] = {}  # by the stage that they wait for

    def room(self, queued: int) -> int:
        waiting = self._loop.waiting
        survivors = len(waiting[min(waiting)][1]) if waiting else 0
        return self._size if queued >= OUTNUMBERED * survivors else 0

    @property
    def busy(self) -> bool:
        return bool(self._loop.waiting)

    def step(self, new: list[Request]) -> None:
        if new:
            self._start(new)
        else:
            self._loop.resume(min(self._loop.waiting))
        self._cascade.run_later_tiers()

    def _start(self, new: list[Request]) -> None:
        loop = self._loop
        self._cascade.start(new, [request.encoded for request in new])
        for index in sorted(loop.waiting):
            if index in loop.waiting and self._overtaken.get(index, 0) >= PATIENCE:
                del self._overtaken[index]
                loop.resume(index)
        self._overtaken = {index: self._overtaken.get(index, 0) + 1 for index in loop.waiting}


def _answer(task: Task, request: Request, item: Item, outcome: Outcome) -> None:
    """Settles a request. As a method, it would make a cycle that keeps the engines alive."""
    try:
        request.answer(result_of(task, item, outcome, request.where))
    except OfframpError as error:
        request.fail(error)
