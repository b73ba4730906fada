"""The decoding loop: it keeps a batch full until every row has its text."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NamedTuple

from offramp.runtime.backends.engine import Progress
from offramp.runtime.encoder.exit_loop import ALWAYS, NEVER
from offramp.runtime.generation.batch import DecodingBatch
from offramp.runtime.generation.beams import BeamBatch
from offramp.runtime.generation.drafts import DraftingBatch
from offramp.runtime.generation.runner import Arrays, DecoderRunner
from offramp.runtime.generation.schema import DecodingPolicy, GeneratorInfo
from offramp.runtime.generation.sequence import Choice, Decoded, SequenceState
from offramp.runtime.inputs.tokenizer import Tokens


class Step(NamedTuple):
    """One more token for some of the rows. With no drafts and no beams, for all unfinished ones."""

    choices: dict[int, Choice]  # by place
    outputs: list[Arrays]  # as `DecodingBatch.step` returns them


class Decoder:
    """A generator's policy with its engines loaded. Threads can share it."""

    def __init__(self, info: GeneratorInfo, policy: DecodingPolicy, runner: DecoderRunner) -> None:
        self.info, self.policy, self.runner = info, policy, runner

    def at_depth(self, depth: int) -> "Decoder":
        """The same engines. Every token leaves at that depth, and the heads up to it are read."""
        stages = tuple(
            x.model_copy(update={"threshold": ALWAYS if x.depth == depth else NEVER})
            if x.threshold is not None
            else x
            for x in self.policy.stages
        )
        policy = self.policy.model_copy(update={"stages": stages, "decay": None})
        return Decoder(self.info, policy, self.runner)

    def batch(self, sequences: Sequence[SequenceState], least_rows: int = 1) -> DecodingBatch:
        """`sequences` must be one of the runner's `groups`."""
        policy = self.policy
        kind = BeamBatch if policy.beams > 1 else DraftingBatch if policy.drafts else DecodingBatch
        return kind(self.info, policy, self.runner, sequences, least_rows)

    def run(
        self,
        rows: Sequence[Tokens],
        batch_size: int,
        max_new_tokens: int,
        on_progress: Progress = None,
        least_rows: int = 1,
    ) -> list[Decoded]:
        """Decodes all rows, and gives their tokens in the order of `rows`."""
        sequences = [SequenceState(row, max_new_tokens) for row in rows]

        def decode(positions: list[int], size: int) -> None:
            waiting = deque(sequences[i] for i in positions[size:])
            with closing(self.batch([sequences[i] for i in positions[:size]], least_rows)) as batch:
                while before := len(batch.sequences):
                    batch.step()
                    if on_progress and len(batch.sequences) < before:
                        on_progress(before - len(batch.sequences))
                    if waiting and len(batch.sequences) < size:
                        coming = [each.row for each in islice(waiting, size)]
                        for _ in range(batch.admit(waiting, size, coming)):
                            waiting.popleft()
            assert not waiting

        for positions, size in self._shifts(rows, batch_size):
            self.runner.call(partial(decode, positions, size))
        return [each.decoded for each in sequences]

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
        """Yields each step of batches that take no newcomers, with their positions in `rows`."""
        for positions in self.runner.groups(rows, batch_size):
            for step in self.steps([rows[i] for i in positions], max_new_tokens):
                yield positions, step
            if on_progress:
                on_progress(len(positions))

    def steps(
        self, rows: Sequence[Tokens], max_new_tokens: int, least_rows: int = 1
    ) -> Iterator[Step]:
        """Decode one batch."""
        sequences, call = [SequenceState(row, max_new_tokens) for row in rows], self.runner.call
        with closing(call(partial(self.batch, sequences, least_rows))) as batch:
            while batch.sequences:
                told = {place: len(x.decoded.tokens) for place, x in batch.sequences.items()}
                outputs = call(batch.step)
                while told := {
                    p: n for p, n in told.items() if n < len(sequences[p].decoded.tokens)
                }:
                    yield Step(
                        {p: sequences[p].decoded.choice(n) for p, n in told.items()}, outputs
                    )
                    told = {place: count + 1 for place, count in told.items()}
