"""Schedules a generator's requests. A newcomer joins a running batch as soon as it has room."""

from collections import deque
from functools import partial

from offramp.runtime.batching.request import Request
from offramp.runtime.errors import not_finite
from offramp.runtime.generation.batch import DecodingBatch
from offramp.runtime.generation.pipeline import DecoderPipeline
from offramp.runtime.generation.sequence import SequenceState

# They take turns. A second one is for newcomers that the first cannot take: on a GPU, whose slots
# are fixed, it would make them wait for its longest text. With many, each would be small.
MOST_BATCHES = 2


class GeneratorScheduler:
    def __init__(self, pipeline: DecoderPipeline, batch_size: int) -> None:
        self._pipeline, self._size, self._decoder = pipeline, batch_size, pipeline.decoder
        self._batches: list[DecodingBatch] = []
        self._replies: dict[SequenceState, _Reply] = {}
        self._waiting: list[SequenceState] = []  # for a place, in their order of arrival
        self._draining: DecodingBatch | None = None  # it takes no newcomers

    def room(self, queued: int) -> int:
        if self._decoder.runner.ragged:
            return self._size - len(self._replies)
        return self._size if len(self._batches) < MOST_BATCHES and not self._waiting else 0

    @property
    def busy(self) -> bool:
        return bool(self._replies)

    def step(self, new: list[Request]) -> None:
        for request in new:
            reply = _Reply(self._pipeline, request)
            self._replies[reply.sequence] = reply
            self._waiting.append(reply.sequence)
        self._drop_unwanted()
        self._admit()
        for batch in self._batches:
            placed = list(batch.sequences.values())
            self._decoder.runner.call(batch.step)
            for sequence in placed:
                self._replies[sequence].update()
        self._drop_unwanted()

    def _drop_unwanted(self) -> None:
        """Drops the requests that were answered, failed, were cancelled or are late."""
        self._replies = {x: reply for x, reply in self._replies.items() if reply.request.wanted()}
        self._waiting = [each for each in self._waiting if each in self._replies]
        for batch in list(self._batches):
            for place in [p for p, each in batch.sequences.items() if each not in self._replies]:
                batch.drop(place)
            if not batch.sequences:
                self._batches.remove(batch)
                batch.close()
                self._draining = None if batch is self._draining else self._draining

    def _admit(self) -> None:
        runner = self._decoder.runner
        for batch in self._batches:
            if batch is not self._draining:
                del self._waiting[: batch.admit(self._waiting, self._size)]
        while self._waiting and len(self._batches) < MOST_BATCHES:
            groups = runner.groups([each.row for each in self._waiting], self._size)
            placed = [self._waiting[i] for i in next(group for group in groups if 0 in group)]
            self._batches.append(runner.call(partial(self._decoder.batch, placed)))
            self._waiting = [each for each in self._waiting if each not in placed]
        # A batch that once had a long input has few places for as long as it runs.
        if self._waiting:
            self._draining = self._batches[0]


class _Reply:
    """Passes a text on to its request, as it grows."""

    def __init__(self, pipeline: DecoderPipeline, request: Request) -> None:
        (row,), limit = request.encoded
        self._pipeline, self.request = pipeline, request
        self.sequence, self._sent = SequenceState(row, limit), 0
        self._unread: deque[int | None] = deque()
        self._pieces = enumerate(pipeline.prompter.pieces(iter(self._unread.popleft, None)))

    def update(self) -> None:
        request, sequence, decoded = self.request, self.sequence, self.sequence.decoded
        if sequence.ended and decoded.failed:
            request.fail(not_finite(request.where))
        if not request.wanted():
            return
        for token in decoded.tokens[self._sent :]:
            self._send(token)
        self._sent = len(decoded.tokens)
        if sequence.ended:
            self._send(None)
            request.answer(
                self._pipeline.result(sequence.row, decoded, sequence.limit, request.where)
            )

    def _send(self, token: int | None) -> None:
        """Passes a token's text on. None ends the text."""
        if (request := self.request).on_piece:
            self._unread.append(token)
            number, piece = next(self._pieces)
            if piece and number >= request.pieces_sent:  # a second try starts from the first
                request.pieces_sent = number + 1
                request.on_piece(piece)
