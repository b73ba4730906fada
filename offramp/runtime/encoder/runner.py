"""What a backend gives an encoder's exit loop: batches of rows, which it runs stage by stage."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.inputs.tokenizer import Tokens

T = TypeVar("T")


def always(*_: object) -> bool:
    return True


def ragged(parts: Sequence[Array]) -> Array:
    """Makes an array with one entry for each row, where those differ in length."""
    return np.fromiter(parts, object, len(parts))


class Abandoned(Exception):
    """Raised when all requests of a batch have been cancelled or have timed out."""


class EncoderBatch(Protocol):
    """Rows on their way through the stages. It holds their hidden state."""

    def run(self, graph: str) -> dict[str, Array]:
        """`logits` and `confidence`, where the graph has them, for the rows that are left."""

    def keep(self, staying: Array) -> None: ...

    def joinable(self) -> bool:
        """Whether it is at most half full, and can be set aside while others run."""

    def set_aside(self) -> None:
        """Other batches may run before this one does again."""

    def join(self, other: Any) -> bool:
        """Put the rows of a batch that is before the same stage after its own, if they fit."""


class Runner(Protocol):
    """A policy's graphs on one backend, for either kind of model. The defaults are a CPU's."""

    batch_classes: tuple[int, ...] = (1,)  # batch sizes that have kernels of their own

    def groups(self, rows: Sequence[Tokens], batch_size: int) -> Iterator[list[int]]:
        """Yields positions in `rows` that can share a batch."""

    def call(self, work: Callable[[], T]) -> T:
        """Does `work` where batches may be used."""
        return work()

    def warm_up(self, batch_size: int) -> None:
        """Does now whatever would make the first batch of a shape slow."""
        return


class EncoderRunner(Runner, Protocol):
    """Makes the batches that the exit loop runs."""

    def most_together(self, rows: Sequence[Tokens]) -> int:
        """How many rows like these can be kept in one batch, if they must."""

    def pools(self, tokens: int) -> bool:
        """Whether several inputs' rows, with this many tokens in all, may share such a batch."""

    def batch(
        self, rows: Sequence[Tokens], least_rows: int, wanted: Callable[[], bool] = always
    ) -> EncoderBatch:
        """A backend that pads its batches pads this one to `least_rows` or more.

        One that runs a batch in slices raises `Abandoned` between them, once it is not `wanted`.
        """

    def in_turn(self, works: Iterable[Callable[[], None]]) -> None:
        """Calls each as `call` does. The next may be drawn from `works` while one runs."""
        for work in works:
            work()
