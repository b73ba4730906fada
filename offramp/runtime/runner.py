"""What a backend gives an encoder's exit loop: batches of rows, which it runs stage by stage."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from offramp.runtime.engine import Array
from offramp.runtime.tokenizer import Tokens

T = TypeVar("T")


def always(*_: object) -> bool:
    return True


class Abandoned(Exception):
    """Raised when all requests of a batch have been cancelled or have timed out."""


class Batch(Protocol):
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
    """A policy's graphs on one backend."""

    tiers: tuple[int, ...]  # batch sizes that have kernels of their own

    def groups(self, rows: Sequence[Tokens], batch_size: int) -> Iterator[list[int]]:
        """Positions in `rows` that can share a batch."""

    def most_together(self, rows: Sequence[Tokens]) -> int:
        """How many rows like these can be kept in one batch, if they must."""

    def pools(self, tokens: int) -> bool:
        """Whether several inputs' rows, with this many tokens in all, may share such a batch."""

    def batch(
        self, rows: Sequence[Tokens], least_rows: int, wanted: Callable[[], bool] = always
    ) -> Batch:
        """A backend that pads its batches pads this one to `least_rows` or more.

        One that runs a batch in slices raises `Abandoned` between them, once it is not `wanted`.
        """

    def call(self, work: Callable[[], T]) -> T:
        """Do `work` where batches may be used."""

    def in_turn(self, works: Iterable[Callable[[], None]]) -> None:
        """`call` each. The next may be drawn from `works` while one runs."""

    def warm_up(self, batch_size: int) -> None:
        """Do now whatever would make the first batch of a shape slow."""
