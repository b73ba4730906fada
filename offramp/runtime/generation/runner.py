"""What the decoding loop needs of a backend.

An input has a *place* in its batch, counted from 0. Each of its beams has a *seat* in the cache:
with N beams, place p has the seats from pN on. In greedy decoding the two are the same.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from offramp.runtime.engine import Array
from offramp.runtime.generation.rules import RuleEncoder
from offramp.runtime.tokenizer import Tokens

T = TypeVar("T")
Arrays = dict[str, Array]


class Seats(Protocol):
    """One batch's states, keys and values."""

    def run(
        self, index: int, seats: list[int], ids: list[list[int]], rules: Arrays, prompt: bool
    ) -> Arrays:
        """Pass the new tokens `ids` of `seats`, in rising order, through the next stage.

        The rules and the outputs have a line for each token, or for each `prompt`'s last.
        """

    def leave(self, index: int, seats: list[int], leaving: Array) -> None:
        """The tokens of `seats`, marked in `leaving`, go no further than this stage."""

    def vocabulary(self, seats: list[int], outputs: Arrays, rules: Arrays) -> Arrays:
        """Choose tokens from what the latest stage gave for `seats`."""


class RaggedSeats(Seats, Protocol):
    """Seats that need not move in step."""

    def holds(self, place: int, length: int) -> bool:
        """Whether the batch would stay within its memory, with that place and so long an input."""

    def admit(self, places: list[int], rows: list[Tokens], coming: Sequence[Tokens] = ()) -> None:
        """`coming` are the rows that will be admitted next, which may be encoded with these."""

    def release(self, place: int) -> None: ...

    def rewind(self, seat: int, count: int) -> None:
        """Forget its last `count` tokens."""

    def fork(self, seat: int, parent: int, shared: int) -> None:
        """Make it a copy of `parent`, with which it has its first `shared` tokens in common."""

    def carry(self, hidden: Array) -> None:
        """The states that the next stage gets, in place of the latest stage's."""

    def recall(self, seat: int, ids: list[int]) -> bool:
        """Fill an empty seat with the keys and values of `ids`, if they have been remembered."""

    def remember(self, seat: int, ids: list[int]) -> None:
        """The seat holds just these tokens. Later batches can recall them too."""


class Runner(Protocol):
    """A policy's graphs on one backend. See the encoder's `Runner`."""

    prompt_chunk: int  # tokens of a row in one pass
    tiers: tuple[int, ...]
    ragged: bool  # its seats are `RaggedSeats`
    encode_rules: RuleEncoder  # as its graphs take them

    def groups(self, rows: Sequence[Tokens], batch_size: int) -> Iterator[list[int]]: ...

    def seats(
        self, rows: Sequence[Tokens], max_new_tokens: int, least_rows: int
    ) -> AbstractContextManager[Seats]:
        """With `rows` in the first places."""

    def call(self, work: Callable[[], T]) -> T: ...

    def warm_up(self, batch_size: int) -> None: ...
