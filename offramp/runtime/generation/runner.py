"""What the decoding loop needs of a backend.

An input has a *place* in its batch, counted from 0. Each of its beams has a *slot* in the cache:
with N beams, place p has the slots from pN on. In greedy decoding the two are the same.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from offramp.runtime.backends.engine import Array
from offramp.runtime.encoder.runner import Runner
from offramp.runtime.generation.rules import RuleEncoder
from offramp.runtime.inputs.tokenizer import Tokens

Arrays = dict[str, Array]


class Slots(Protocol):
    """One batch's states, keys and values."""

    def run(
        self, index: int, slots: list[int], ids: list[list[int]], rules: Arrays, prompt: bool
    ) -> Arrays:
        """Pass the new tokens `ids` of `slots`, in rising order, through the next stage.

        The rules and the outputs have a line for each token, or for each `prompt`'s last.
        """

    def leave(self, index: int, slots: list[int], leaving: Array) -> None:
        """The tokens of `slots`, marked in `leaving`, go no further than this stage."""

    def vocabulary(self, slots: list[int], outputs: Arrays, rules: Arrays) -> Arrays:
        """Choose tokens from what the latest stage gave for `slots`."""


class RaggedSlots(Slots, Protocol):
    """Slots that need not move in step."""

    def holds(self, place: int, length: int) -> bool:
        """Whether the batch would stay within its memory, with that place and so long an input."""

    def admit(self, places: list[int], rows: list[Tokens], coming: Sequence[Tokens] = ()) -> None:
        """`coming` are the rows that will be admitted next, which may be encoded with these."""

    def release(self, place: int) -> None: ...

    def rewind(self, slot: int, count: int) -> None:
        """Forget its last `count` tokens."""

    def fork(self, slot: int, parent: int, shared: int) -> None:
        """Make it a copy of `parent`, with which it has its first `shared` tokens in common."""

    def carry(self, hidden: Array) -> None:
        """The states that the next stage gets, in place of the latest stage's."""

    def recall(self, slot: int, ids: list[int]) -> bool:
        """Fill an empty slot with the keys and values of `ids`, if they have been remembered."""

    def remember(self, slot: int, ids: list[int]) -> None:
        """The slot holds just these tokens. Later batches can recall them too."""


class DecoderRunner(Runner, Protocol):
    """Makes the caches that the decoding loop runs."""

    prompt_chunk: int  # tokens of a row in one pass
    ragged: bool  # its slots are `RaggedSlots`
    encode_rules: RuleEncoder  # as its graphs take them

    def slots(
        self, rows: Sequence[Tokens], max_new_tokens: int, least_rows: int
    ) -> AbstractContextManager[Slots]:
        """Opens a batch's cache, with `rows` in the first places."""
