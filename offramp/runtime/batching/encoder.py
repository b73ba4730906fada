"""Schedules an encoder's requests. New ones may run first, to join rows that wait at an exit."""

from functools import partial

from offramp.runtime.batching.request import Request
from offramp.runtime.encoder_pipeline import EncoderPipeline, result_of
from offramp.runtime.errors import OfframpError
from offramp.runtime.tasks import Item, Task
from offramp.runtime.tracker import InputTracker, Outcome

OUTNUMBERED = 2  # newcomers overtake the survivors before them if they are this many times more
PATIENCE = 2  # and so many batches of them may


class EncoderWork:
    def __init__(self, pipeline: EncoderPipeline, batch_size: int) -> None:
        self._pipeline, self._size = pipeline, batch_size

    def pixels(self, request: Request) -> int:
        return self._pipeline.task.pixels(request.text)

    def encode(self, request: Request) -> int:
        request.encoded = item = self._pipeline.task.encode(request.text, request.where)
        return sum(len(row.ids) for row in item.rows)

    def scheduler(self) -> "EncoderScheduler":
        return EncoderScheduler(self._pipeline, self._size)


class EncoderScheduler:
    def __init__(self, pipeline: EncoderPipeline, batch_size: int) -> None:
        self._size, task = batch_size, pipeline.task
        answer = partial(_answer, task)
        self._tracker = InputTracker(pipeline.chain, task, batch_size, answer, 1, Request.wanted)
        self._loop = self._tracker.loop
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
        self._tracker.rerun()

    def _start(self, new: list[Request]) -> None:
        loop = self._loop
        self._tracker.start(new, [request.encoded for request in new])
        for index in sorted(loop.waiting):
            if index in loop.waiting and self._overtaken.get(index, 0) >= PATIENCE:
                del self._overtaken[index]
                loop.resume(index)
        self._overtaken = {index: self._overtaken.get(index, 0) + 1 for index in loop.waiting}


def _answer(task: Task, request: Request, item: Item, outcome: Outcome) -> None:
    """No method, as that would make a cycle which keeps the engines after `close`."""
    try:
        request.answer(result_of(task, item, outcome, request.where))
    except OfframpError as error:
        request.fail(error)
