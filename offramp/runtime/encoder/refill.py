"""Refills batches that an exit has left half empty, since a few rows run slowly by themselves."""

from collections.abc import Callable
from typing import Generic, TypeVar

from offramp.runtime.encoder.runner import EncoderBatch

K = TypeVar("K")


class Refill(Generic[K]):
    """The rows that stayed at an exit wait for those of later batches, and go on with them."""

    def __init__(self, batch_size: int) -> None:
        self._size = batch_size
        self.waiting: dict[
            int, tuple[EncoderBatch, list[K]]
        ] = {}  # by the stage that they need next

    def ready(
        self,
        stage: int,
        batch: EncoderBatch,
        tickets: list[K],
        run: Callable[[int, EncoderBatch, list[K]], None],
    ) -> list[K]:
        """The tickets of `batch`, with any rows that joined it, or none if it waits.

        `run` gets an earlier batch that waited there and does not fit beside this one.
        """
        if self._is_small(batch, tickets) and stage in self.waiting:
            earlier, theirs = self.waiting.pop(stage)
            if batch.join(earlier):
                tickets = tickets + theirs
            else:
                batch.set_aside()
                run(stage, earlier, theirs)
        if not self._is_small(batch, tickets):
            return tickets
        batch.set_aside()
        self.waiting[stage] = batch, tickets
        return []

    def _is_small(self, batch: EncoderBatch, tickets: list[K]) -> bool:
        return 2 * len(tickets) <= self._size and batch.joinable()
