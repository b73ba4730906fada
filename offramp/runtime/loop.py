"""The exit loop: chains a policy's engines, and stops for each row once a head is confident."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from offramp.runtime.engine import Array
from offramp.runtime.schema import Policy
from offramp.runtime.tokenizer import Tokens

T = TypeVar("T")
K = TypeVar("K")

NEVER = 2.0  # a threshold above every confidence


class Answers(NamedTuple):
    logits: Array  # [rows, labels], or for each row an array [tokens, labels]
    depths: Array  # [rows]


def always(*_: object) -> bool:
    return True


class Abandoned(Exception):
    """Nobody waits for a batch's rows any more."""


class Batch(Protocol):
    """Rows on their way through the stages. It holds their hidden state."""

    def run(self, graph: str) -> dict[str, Array]:
        """`logits` and `confidence`, where the graph has them, for the rows that are left."""

    def keep(self, staying: Array) -> None: ...

    def joinable(self) -> bool:
        """Whether it is at most half full, and can be set aside while others run."""

    def join(self, other: Any) -> bool:
        """Put the rows of a batch that is before the same stage after its own, if they fit."""


class Runner(Protocol):
    """A policy's graphs on one backend."""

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


def leaves(confidence: Any, threshold: float | Array) -> Any:
    """The exit rule, which calibration shares. Strict, so a tie stays; so does NaN."""
    exact = confidence if isinstance(confidence, float) else np.asarray(confidence, np.float64)
    return exact > threshold


def each_alone(tickets: list[Any], confidence: list[float], threshold: float) -> list[bool]:
    return [leaves(each, threshold) for each in confidence]


def ragged(parts: Sequence[Array]) -> Array:
    """One entry for each row, where the rows' arrays differ in length."""
    return np.fromiter(parts, object, len(parts))


class Chain:
    """A policy, loaded."""

    def __init__(self, policy: Policy, runner: Runner) -> None:
        self.stages, self.runner = policy.stages, runner

    def run(
        self,
        rows: Sequence[Tokens],
        batch_size: int,
        done: Callable[[int], object] | None = None,
        least_rows: int = 1,
    ) -> Answers:
        """Answers for at least one row, in the order of `rows`. `done` hears each batch's size."""
        logits: list[Any] = [None] * len(rows)
        depths = [0] * len(rows)

        def answer(position: int, found: Any, depth: int) -> None:
            logits[position], depths[position] = found, depth

        flow = Flow(self, batch_size, answer, least_rows)
        flow.start(range(len(rows)), rows, done)
        flow.finish()
        stacked = np.array(logits, np.float32) if isinstance(logits[0], list) else ragged(logits)
        return Answers(stacked, np.array(depths))

    def trace(
        self,
        rows: Sequence[Tokens],
        batch_size: int,
        done: Callable[[int], object] | None = None,
        least_rows: int = 1,
    ) -> list[dict[str, Array]]:
        """The outputs of every head for all of `rows`, with no exit taken."""

        def heads(group: list[int]) -> list[dict[str, Array]]:
            batch = self.runner.batch([rows[i] for i in group], least_rows)
            return list(filter(None, (batch.run(stage.graph) for stage in self.stages)))

        order, parts = [], []
        for group in self.runner.groups(rows, batch_size):
            order += group
            parts.append(self.runner.call(partial(heads, group)))
            if done:
                done(len(group))
        back = np.argsort(order)
        return [
            {name: np.concatenate([part[name] for part in head])[back] for name in head[0]}
            for head in zip(*parts, strict=True)
        ]


class Flow(Generic[K]):
    """Rows on their way. A few survivors wait for those of later batches, and go on together.

    A row is known by its ticket, which `answer` gets with its logits and depth as it leaves.

    It works on lists. A layer's weights push all else out of the caches, and after that one NumPy
    call on a few numbers takes longer than the rest of a step.
    """

    def __init__(
        self,
        chain: Chain,
        batch_size: int,
        answer: Callable[[K, Any, int], None],
        least_rows: int = 1,
        wanted: Callable[[K], bool] = always,
        rule: Callable[[list[K], list[float], float], list[bool]] = each_alone,
    ) -> None:
        self._chain, self._size, self._least = chain, batch_size, least_rows
        self._answer, self._wanted, self._rule = answer, wanted, rule
        self.waiting: dict[int, tuple[Batch, list[K]]] = {}  # by the next stage

    def start(
        self,
        tickets: Sequence[K],
        rows: Sequence[Tokens],
        done: Callable[[int], object] | None = None,
    ) -> None:
        for group in self._chain.runner.groups(rows, self._size):
            self.start_together([tickets[i] for i in group], [rows[i] for i in group])
            if done:
                done(len(group))

    def start_together(self, tickets: list[K], rows: Sequence[Tokens]) -> None:
        runner, is_wanted = self._chain.runner, self._wanted

        def wanted() -> bool:
            return any(map(is_wanted, tickets))

        if wanted():
            runner.call(lambda: self._advance(0, runner.batch(rows, self._least, wanted), tickets))

    def finish(self) -> None:
        while self.waiting:
            self.resume(min(self.waiting))

    def resume(self, index: int) -> None:
        """Run the rows that wait for this stage, however few they are."""
        self._advance(index, *self.waiting.pop(index))

    def _advance(self, first: int, batch: Batch, going: list[K]) -> None:
        stages = self._chain.stages
        for index, stage in enumerate(stages[first:], first):
            if index > first and self._waits(batch, going):
                if index in self.waiting:
                    earlier, theirs = self.waiting.pop(index)
                    if batch.join(earlier):
                        going = going + theirs
                    else:
                        self._advance(index, earlier, theirs)
                if self._waits(batch, going):
                    self.waiting[index] = batch, going
                    return
            try:
                outputs = batch.run(stage.graph)
            except Abandoned:
                return
            if index + 1 == len(stages):
                leaving = [True] * len(going)
            elif stage.threshold is None:
                continue
            else:
                leaving = self._rule(going, outputs["confidence"].tolist(), stage.threshold)
            if any(leaving):
                answers = zip(going, outputs["logits"].tolist(), strict=True)
                for ticket, logits in compress(answers, leaving):
                    self._answer(ticket, logits, stage.depth)
            staying = [not x and self._wanted(t) for t, x in zip(going, leaving, strict=True)]
            if not all(staying):  # compacting copies
                if not (going := list(compress(going, staying))):
                    return
                batch.keep(np.array(staying))

    def _waits(self, batch: Batch, going: list[K]) -> bool:
        return 2 * len(going) <= self._size and batch.joinable()
