"""An encoder's requests in flight. Enough newcomers go first, and so catch up with survivors."""

from functools import partial

from offramp.runtime.batching.request import Request
from offramp.runtime.errors import OfframpError
from offramp.runtime.passage import Outcome, Passage
from offramp.runtime.predictor import Predictor, result_of
from offramp.runtime.tasks import Item, Task

OUTNUMBERED = 2  # newcomers overtake the survivors before them if they are this many times more
PATIENCE = 2  # and so many batches of them may


class EncoderWork:
    def __init__(self, predictor: Predictor, batch_size: int) -> None:
        self._predictor, self._size = predictor, batch_size

    def pixels(self, request: Request) -> int:
        return self._predictor.task.pixels(request.text)

    def encode(self, request: Request) -> int:
        request.encoded = item = self._predictor.task.encode(request.text, request.where)
        return sum(len(row.ids) for row in item.rows)

    def lane(self) -> "EncoderLane":
        return EncoderLane(self._predictor, self._size)


class EncoderLane:
    def __init__(self, predictor: Predictor, batch_size: int) -> None:
        self._size, task = batch_size, predictor.task
        answer = partial(_answer, task)
        self._passage = Passage(predictor.chain, task, batch_size, answer, 1, Request.wanted)
        self._flow = self._passage.flow
        self._overtaken: dict[int, int] = {}  # by the stage that they wait for

    def room(self, queued: int) -> int:
        waiting = self._flow.waiting
        survivors = len(waiting[min(waiting)][1]) if waiting else 0
        return self._size if queued >= OUTNUMBERED * survivors else 0

    @property
    def busy(self) -> bool:
        return bool(self._flow.waiting)

    def step(self, new: list[Request]) -> None:
        flow = self._flow
        if not new:
            flow.resume(min(flow.waiting))
            return
        self._passage.start(new, [request.encoded for request in new])
        for index in sorted(flow.waiting):
            if index in flow.waiting and self._overtaken.get(index, 0) >= PATIENCE:
                del self._overtaken[index]
                flow.resume(index)
        self._overtaken = {index: self._overtaken.get(index, 0) + 1 for index in flow.waiting}


def _answer(task: Task, request: Request, item: Item, outcome: Outcome) -> None:
    """No method, as that would make a cycle which keeps the engines after `close`."""
    try:
        request.answer(result_of(task, item, outcome, request.where))
    except OfframpError as error:
        request.fail(error)
