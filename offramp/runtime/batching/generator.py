"""Schedules a generator's requests. Its batches take turns, a token at a time."""

from collections import deque
from collections.abc import Iterator

from offramp.runtime.batching.request import Request
from offramp.runtime.errors import not_finite
from offramp.runtime.generation.loop import Choice, Decoded, Step
from offramp.runtime.generation.pipeline import DecoderPipeline
from offramp.runtime.tokenizer import Tokens

# A batch's seats are fixed. With one batch a newcomer would wait for its longest text, and with
# many each would be small.
MOST_BATCHES = 2


class GeneratorWork:
    def __init__(self, pipeline: DecoderPipeline, batch_size: int) -> None:
        self._pipeline, self._size = pipeline, batch_size

    def pixels(self, request: Request) -> int:
        return 0

    def encode(self, request: Request) -> int:
        max_new_tokens = request.max_new_tokens or self._pipeline.info.max_new_tokens
        request.encoded = row = self._pipeline.encode(request.text, max_new_tokens, request.where)
        return len(row.ids)

    def scheduler(self) -> "GeneratorScheduler":
        return GeneratorScheduler(self._pipeline, self._size)


class GeneratorScheduler:
    def __init__(self, pipeline: DecoderPipeline, batch_size: int) -> None:
        self._pipeline, self._size = pipeline, batch_size
        self._batches: list[tuple[Iterator[Step], list[_Row]]] = []

    def room(self, queued: int) -> int:
        return self._size if len(self._batches) < MOST_BATCHES else 0

    @property
    def busy(self) -> bool:
        return bool(self._batches)

    def step(self, new: list[Request]) -> None:
        """The new requests share one `max_new_tokens`."""
        if new:
            self._admit(new, new[0].max_new_tokens or self._pipeline.info.max_new_tokens)
        for steps, rows in self._batches[:MOST_BATCHES]:
            if any(row.request.wanted() for row in rows) and (step := next(steps, None)):
                for seat, choice in list(step.choices.items()):
                    if not rows[seat].goes_on(choice):
                        del step.choices[seat]
            else:
                self._batches.remove((steps, rows))

    def _admit(self, new: list[Request], max_new_tokens: int) -> None:
        rows, decoder = (
            [_Row(self._pipeline, request, max_new_tokens) for request in new],
            self._pipeline.decoder,
        )
        for group in decoder.runner.groups([row.tokens for row in rows], self._size):
            seated = [rows[i] for i in group]
            self._batches.append(
                (decoder.steps([row.tokens for row in seated], max_new_tokens), seated)
            )


class _Row:
    def __init__(self, pipeline: DecoderPipeline, request: Request, max_new_tokens: int) -> None:
        self.tokens: Tokens = request.encoded
        self._pipeline, self.request, self.max_new_tokens = pipeline, request, max_new_tokens
        self._decoded = Decoded()
        self._unread: deque[int | None] = deque()
        self._pieces = enumerate(pipeline.prompter.pieces(iter(self._unread.popleft, None)))

    def goes_on(self, choice: Choice) -> bool:
        request, decoded = self.request, self._decoded
        decoded.add(choice)
        if decoded.failed:
            request.fail(not_finite(request.where))
        if not request.wanted():
            return False
        self._send(choice.token)
        stops = self._pipeline.info.rules.eos_token_id
        if choice.token not in stops and len(decoded.tokens) < self.max_new_tokens:
            return True
        self._send(None)
        request.answer(self._pipeline.result(self.tokens, decoded, request.where))
        return False

    def _send(self, token: int | None) -> None:
        """None ends the text."""
        if (request := self.request).on_piece:
            self._unread.append(token)
            number, piece = next(self._pieces)
            if piece and number >= request.pieces_sent:  # a second try starts from the first
                request.pieces_sent = number + 1
                request.on_piece(piece)
