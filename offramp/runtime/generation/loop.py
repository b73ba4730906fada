"""The decoding loop: each token runs the stages until a head is confident."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from offramp.runtime.engine import Array
from offramp.runtime.generation.decay import decayed
from offramp.runtime.generation.rules import History, masks
from offramp.runtime.generation.schema import DecodingPolicy, GeneratorInfo
from offramp.runtime.loop import NEVER, leaves
from offramp.runtime.tokenizer import Tokens

T = TypeVar("T")


class Choice(NamedTuple):
    token: int
    score: float
    depth: int


class Step(NamedTuple):
    """One more token for each unfinished row."""

    choices: dict[int, Choice]  # by seat
    outputs: list[dict[str, Array]]  # of each stage that ran, for the rows that reached it


@dataclass
class Decoded:
    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return not math.isfinite(self.scores[-1])

    def add(self, choice: Choice) -> None:
        self.tokens.append(choice.token)
        self.depths.append(choice.depth)
        self.scores.append(choice.score)


class Seats(Protocol):
    """One batch's states, keys and values. Each row keeps its *seat*, counted from 0."""

    def run(
        self,
        index: int,
        seats: list[int],
        ids: list[list[int]],
        rules: dict[str, Array],
        prompt: bool,
    ) -> dict[str, Array]:
        """Pass the new tokens `ids` of `seats` through a stage, after those before it."""

    def leave(self, index: int, seats: list[int], leaving: Array) -> None:
        """The tokens of `seats`, marked in `leaving`, go no further than this stage."""

    def vocabulary(
        self, seats: list[int], outputs: dict[str, Array], rules: dict[str, Array]
    ) -> dict[str, Array]:
        """Choose tokens from what the latest stage gave for `seats`."""


class Runner(Protocol):
    """A policy's graphs on one backend. See the encoder's `Runner`."""

    prompt_chunk: int  # tokens of a row in one pass

    def groups(self, rows: Sequence[Tokens], batch_size: int) -> Iterator[list[int]]: ...

    def seats(
        self, rows: Sequence[Tokens], max_new_tokens: int, least_rows: int
    ) -> AbstractContextManager[Seats]: ...

    def call(self, work: Callable[[], T]) -> T: ...


class Decoder:
    """A generator's policy with its engines loaded. Threads can share it."""

    def __init__(self, info: GeneratorInfo, policy: DecodingPolicy, runner: Runner) -> None:
        self.info, self.policy, self.runner = info, policy, runner
        self._ruled = info.rules.bans or info.rules.penalizes

    def without_exits(self) -> "Decoder":
        """The same engines. Every head is still read, and no token leaves by one."""
        stages = tuple(
            stage if stage.threshold is None else stage.model_copy(update={"threshold": NEVER})
            for stage in self.policy.stages
        )
        policy = self.policy.model_copy(update={"stages": stages, "decay": None})
        return Decoder(self.info, policy, self.runner)

    def run(
        self,
        rows: Sequence[Tokens],
        batch_size: int,
        max_new_tokens: int,
        on_progress: Callable[[int], object] | None = None,
        least_rows: int = 1,
    ) -> list[Decoded]:
        """In the order of `rows`. `on_progress` hears each batch's size."""
        found = [Decoded() for _ in rows]

        def decode(positions: list[int]) -> None:
            for step in self._steps([rows[i] for i in positions], max_new_tokens, least_rows):
                for seat, choice in step.choices.items():
                    found[positions[seat]].add(choice)

        for positions in self.runner.groups(rows, batch_size):
            self.runner.call(partial(decode, positions))
            if on_progress:
                on_progress(len(positions))
        return found

    def walk(
        self,
        rows: Sequence[Tokens],
        batch_size: int,
        max_new_tokens: int,
        on_progress: Callable[[int], object] | None = None,
    ) -> Iterator[tuple[list[int], Step]]:
        """Every step of every batch, with the position in `rows` of each seat."""
        for positions in self.runner.groups(rows, batch_size):
            for step in self.steps([rows[i] for i in positions], max_new_tokens):
                yield positions, step
            if on_progress:
                on_progress(len(positions))

    def steps(
        self, rows: Sequence[Tokens], max_new_tokens: int, least_rows: int = 1
    ) -> Iterator[Step]:
        """Decode one batch. A row ends at a stop token, a score that is not finite, or the limit.

        The caller can end one sooner, by deleting its choice from a step.
        """
        steps = self._steps(rows, max_new_tokens, least_rows)
        while step := self.runner.call(lambda: next(steps, None)):
            yield step

    def _steps(
        self, rows: Sequence[Tokens], max_new_tokens: int, least_rows: int
    ) -> Iterator[Step]:
        info, start = self.info, self.info.start_token
        histories = [History(row.ids, list(row.ids) if start is None else [start]) for row in rows]
        seats = list(range(len(rows)))
        with self.runner.seats(rows, max_new_tokens, least_rows) as batch:
            for generated in range(max_new_tokens):
                rules = {}
                if self._ruled:
                    going = [histories[seat] for seat in seats]
                    rules = masks(
                        info.rules, info.vocabulary_size, going, generated, max_new_tokens
                    )
                if start is None and not generated:
                    step = self._read_prompts(batch, rows, rules)
                else:
                    ids = [histories[seat].tokens[-1:] for seat in seats]
                    step = self._pass(batch, seats, ids, rules, generated)
                yield step
                seats = []
                for seat, choice in sorted(step.choices.items()):
                    histories[seat].tokens.append(choice.token)
                    if choice.token not in info.rules.eos_token_id and math.isfinite(choice.score):
                        seats.append(seat)
                if not seats:
                    return

    def _read_prompts(self, batch: Seats, rows: Sequence[Tokens], rules: dict[str, Array]) -> Step:
        """A prompt runs every layer, and so the token that follows it comes from the last."""
        choices: dict[int, Choice] = {}
        chunk = self.runner.prompt_chunk
        for at in range(0, max(len(row.ids) for row in rows), chunk):
            seats = [seat for seat, row in enumerate(rows) if len(row.ids) > at]
            ids = [rows[seat].ids[at : at + chunk] for seat in seats]
            choices |= self._pass(batch, seats, ids, _select(rules, seats), None).choices
        return Step(choices, [])

    def _pass(
        self,
        batch: Seats,
        seats: list[int],
        ids: list[list[int]],
        rules: dict[str, Array],
        generated: int | None,
    ) -> Step:
        """Run new tokens through the stages. With `generated` None they are a prompt's."""
        policy, step = self.policy, Step({}, [])
        for index, stage in enumerate(policy.stages):
            outputs = batch.run(index, seats, ids, rules, generated is None)
            step.outputs.append(outputs)
            if stage.threshold is None or generated is None or policy.measure is None:
                continue
            if policy.measure == "softmax":
                outputs |= batch.vocabulary(seats, outputs, rules)
            leaving = leaves(outputs[policy.measure], self._threshold(stage.threshold, generated))
            if not leaving.any():
                continue
            gone = [seat for seat, left in zip(seats, leaving.tolist(), strict=True) if left]
            batch.leave(index, gone, leaving)
            if len(gone) == len(seats):
                break
            theirs = (_select(arrays, leaving) for arrays in (outputs, rules))
            step.choices.update(_choose(batch, gone, stage.depth, *theirs))
            ids = [part for seat, part in zip(seats, ids, strict=True) if seat not in step.choices]
            seats = [seat for seat in seats if seat not in step.choices]
            rules = _select(rules, ~leaving)
        step.choices.update(_choose(batch, seats, stage.depth, outputs, rules))
        return step

    def _threshold(self, threshold: float, generated: int) -> float:
        if self.policy.decay is None:
            return threshold
        return decayed(threshold, self.policy.decay, generated, self.info.max_new_tokens)


def _choose(
    batch: Seats, seats: list[int], depth: int, outputs: dict[str, Array], rules: dict[str, Array]
) -> dict[int, Choice]:
    if "token" not in outputs:
        outputs |= batch.vocabulary(seats, outputs, rules)
    found = zip(seats, outputs["token"].tolist(), outputs["score"].tolist(), strict=True)
    return {seat: Choice(token, score, depth) for seat, token, score in found}


def _select(arrays: dict[str, Array], rows: Array | list[int]) -> dict[str, Array]:
    return {name: array[rows] for name, array in arrays.items()}
