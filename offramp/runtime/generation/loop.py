"""The decoding loop: it keeps a batch full until every row has its text."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NamedTuple

from offramp.runtime.generation.batch import Batch
from offramp.runtime.generation.beams import BeamBatch
from offramp.runtime.generation.drafts import DraftingBatch
from offramp.runtime.generation.runner import Arrays, Runner
from offramp.runtime.generation.schema import DecodingPolicy, GeneratorInfo
from offramp.runtime.generation.writing import Choice, Decoded, Writing
from offramp.runtime.loop import NEVER
from offramp.runtime.tokenizer import Tokens

Progress = Callable[[int], object] | None  # hears how many more rows have ended


class Step(NamedTuple):
    """One more token for some of the rows. With no drafts and no beams, for all unfinished ones."""

    choices: dict[int, Choice]  # by place
    outputs: list[Arrays]  # as `Batch.step` returns them


class Decoder:
    """A generator's policy with its engines loaded. Threads can share it."""

    def __init__(self, info: GeneratorInfo, policy: DecodingPolicy, runner: Runner) -> None:
        self.info, self.policy, self.runner = info, policy, runner

    def without_exits(self) -> "Decoder":
        """The same engines. Every head is still read, and no token leaves by one."""
        stages = tuple(
            stage if stage.threshold is None else stage.model_copy(update={"threshold": NEVER})
            for stage in self.policy.stages
        )
        policy = self.policy.model_copy(update={"stages": stages, "decay": None})
        return Decoder(self.info, policy, self.runner)

    def batch(self, writings: Sequence[Writing], least_rows: int = 1) -> Batch:
        """`writings` must be one of the runner's `groups`."""
        policy = self.policy
        kind = BeamBatch if policy.beams > 1 else DraftingBatch if policy.drafts else Batch
        return kind(self.info, policy, self.runner, writings, least_rows)

    def run(
        self,
        rows: Sequence[Tokens],
        batch_size: int,
        max_new_tokens: int,
        on_progress: Progress = None,
        least_rows: int = 1,
    ) -> list[Decoded]:
        """In the order of `rows`."""
        writings = [Writing(row, max_new_tokens) for row in rows]

        def decode(positions: list[int], size: int) -> None:
            waiting = deque(writings[i] for i in positions[size:])
            with closing(self.batch([writings[i] for i in positions[:size]], least_rows)) as batch:
                while before := len(batch.writings):
                    batch.step()
                    if on_progress and len(batch.writings) < before:
                        on_progress(before - len(batch.writings))
                    if waiting and len(batch.writings) < size:
                        coming = [each.row for each in islice(waiting, size)]
                        for _ in range(batch.admit(waiting, size, coming)):
                            waiting.popleft()
            assert not waiting

        for positions, size in self._shifts(rows, batch_size):
            self.runner.call(partial(decode, positions, size))
        return [each.decoded for each in writings]

    def _shifts(self, rows: Sequence[Tokens], batch_size: int) -> list[tuple[list[int], int]]:
        """The positions that pass through one batch, longest first, and its number of places.

        Long rows get few places, so another batch begins where twice as many would fit.
        """
        shifts: list[tuple[list[int], int]] = []
        for group in self.runner.groups(rows, batch_size):
            if self.runner.ragged and shifts and len(group) < 2 * shifts[-1][1]:
                shifts[-1][0].extend(group)
            else:
                shifts.append((group, len(group)))
        return shifts

    def walk(
        self,
        rows: Sequence[Tokens],
        batch_size: int,
        max_new_tokens: int,
        on_progress: Progress = None,
    ) -> Iterator[tuple[list[int], Step]]:
        """Every step of batches that take no newcomers, with each place's position in `rows`."""
        for positions in self.runner.groups(rows, batch_size):
            for step in self.steps([rows[i] for i in positions], max_new_tokens):
                yield positions, step
            if on_progress:
                on_progress(len(positions))

    def steps(
        self, rows: Sequence[Tokens], max_new_tokens: int, least_rows: int = 1
    ) -> Iterator[Step]:
        """Decode one batch."""
        writings, call = [Writing(row, max_new_tokens) for row in rows], self.runner.call
        with closing(call(partial(self.batch, writings, least_rows))) as batch:
            while batch.writings:
                told = {place: len(x.decoded.tokens) for place, x in batch.writings.items()}
                outputs = call(batch.step)
                while told := {
                    p: n for p, n in told.items() if n < len(writings[p].decoded.tokens)
                }:
                    yield Step({p: writings[p].decoded.choice(n) for p, n in told.items()}, outputs)
                    told = {place: count + 1 for place, count in told.items()}
