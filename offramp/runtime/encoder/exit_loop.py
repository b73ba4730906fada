"""The exit loop: chains a policy's engines, and stops for each row once a head is confident."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from offramp.runtime.backends.engine import Array, Progress
from offramp.runtime.bundle.schema import Policy, Stage
from offramp.runtime.encoder.curves import confidences
from offramp.runtime.encoder.gate import Gatekeeper
from offramp.runtime.encoder.refill import Refill
from offramp.runtime.encoder.runner import Abandoned, EncoderBatch, EncoderRunner, always, ragged
from offramp.runtime.encoder.student import Student
from offramp.runtime.inputs.tokenizer import Tokens

K = TypeVar("K")

NEVER, ALWAYS = 2.0, -2.0  # thresholds above and below every confidence


class Answers(NamedTuple):
    logits: Array  # [rows, labels], or for each row an array [tokens, labels]
    depths: Array  # [rows]


def leaves(confidence: Any, threshold: float | Array) -> Any:
    """The exit rule, which calibration shares. Strict, so a tie stays; so does NaN."""
    exact = confidence if isinstance(confidence, float) else np.asarray(confidence, np.float64)
    return exact > threshold


def each_alone(tickets: list[Any], outputs: dict[str, Array], stage: Stage) -> list[bool]:
    """Which rows leave, where a row's own confidence decides."""
    assert stage.threshold is not None
    return [leaves(each, stage.threshold) for each in outputs["confidence"].tolist()]


def run_stage(batch: EncoderBatch, stage: Stage) -> dict[str, Array]:
    outputs = batch.run(stage.graph)
    if stage.curves:
        outputs["confidence"] = outputs["confidence"] * confidences(stage.curves, outputs["logits"])
    return outputs


class Chain:
    """An encoder's policy with its engines loaded."""

    def __init__(self, policy: Policy, runner: EncoderRunner, folder: Path = Path()) -> None:
        """`folder` holds the files of the student and the gate, if the policy has those."""
        self.stages, self.runner, self.rerun = policy.stages, runner, policy.rerun
        self.student = Student(folder, policy.student) if policy.student else None
        self.gate = Gatekeeper(folder, policy.gate) if policy.gate else None
        self.finest = _finest_stages(policy)

    def with_stages(self, stages: tuple[Stage, ...]) -> "Chain":
        """Gives a chain that runs other stages on the same engines."""
        other = Chain.__new__(Chain)  # `copy` takes several times as long
        other.__dict__ = self.__dict__ | {"stages": stages}
        return other

    def run(
        self,
        rows: Sequence[Tokens],
        batch_size: int,
        on_progress: Progress = None,
        least_rows: int = 1,
    ) -> Answers:
        """Answers for at least one row, in their order. `on_progress` hears each batch's size."""
        logits: list[Any] = [None] * len(rows)
        depths = [0] * len(rows)

        def answer(position: int, found: Any, depth: int) -> None:
            logits[position], depths[position] = found, depth

        loop = ExitLoop(self, batch_size, answer, least_rows)
        loop.start(range(len(rows)), rows, on_progress)
        loop.finish()
        stacked = np.array(logits, np.float32) if isinstance(logits[0], list) else ragged(logits)
        return Answers(stacked, np.array(depths))

    def trace(
        self,
        rows: Sequence[Tokens],
        batch_size: int,
        on_progress: Progress = None,
        least_rows: int = 1,
    ) -> list[dict[str, Array]]:
        """The outputs of every head for all of `rows`, with no exit taken."""

        def heads(group: list[int]) -> list[dict[str, Array]]:
            batch = self.runner.batch([rows[i] for i in group], least_rows)
            return list(filter(None, (run_stage(batch, stage) for stage in self.stages)))

        order, parts = [], []
        for group in self.runner.groups(rows, batch_size):
            order += group
            parts.append(self.runner.call(partial(heads, group)))
            if on_progress:
                on_progress(len(group))
        back = np.argsort(order)
        return [
            {name: np.concatenate([part[name] for part in head])[back] for name in head[0]}
            for head in zip(*parts, strict=True)
        ]


def _finest_stages(policy: Policy) -> tuple[Stage, ...]:
    """Gives the stages that are unpruned and have no exits, if the policy passes inputs on."""
    if (finest := policy.rerun or policy.gate) is None:
        return ()
    if finest.graph:
        return (Stage(graph=finest.graph, depth=policy.stages[-1].depth, threshold=None),)
    return tuple(Stage(graph=x.graph, depth=x.depth, threshold=None) for x in policy.stages)


class ExitLoop(Generic[K]):
    """Runs batches of rows through a chain, and answers each row as it leaves.

    The caller knows a row by its ticket, which `answer` gets with the row's logits and depth.

    The loop works on lists. A layer's weights push all else out of the caches, and after that one
    NumPy call on a few numbers takes longer than the rest of a step.
    """

    def __init__(
        self,
        chain: Chain,
        batch_size: int,
        answer: Callable[[K, Any, int], None],
        least_rows: int = 1,
        wanted: Callable[[K], bool] = always,
        rule: Callable[[list[K], dict[str, Array], Stage], list[bool]] = each_alone,
    ) -> None:
        self._chain, self._size, self._least = chain, batch_size, least_rows
        self._answer, self._wanted, self._rule = answer, wanted, rule
        self._refill: Refill[K] = Refill(batch_size)
        self.waiting = self._refill.waiting

    def start(
        self,
        tickets: Sequence[K],
        rows: Sequence[Tokens],
        on_progress: Progress = None,
    ) -> None:
        groups = self._chain.runner.groups(rows, self._size)
        batches = (([tickets[i] for i in x], [rows[i] for i in x]) for x in groups)
        self.start_together(batches, on_progress)

    def start_together(
        self,
        batches: Iterable[tuple[list[K], Sequence[Tokens]]],
        on_progress: Progress = None,
    ) -> None:
        """Starts batches that are given whole, each as its tickets and its rows."""
        runner = self._chain.runner

        def prepared() -> Iterator[Callable[[], None]]:
            for tickets, rows in batches:
                if (wanted := partial(self._any_wanted, tickets))():
                    batch = runner.batch(rows, self._least, wanted)
                    yield partial(self._advance, 0, batch, tickets)
                if on_progress:
                    on_progress(len(rows))

        runner.in_turn(prepared())

    def finish(self) -> None:
        def resume_all() -> None:
            while self.waiting:
                self.resume(min(self.waiting))

        if self.waiting:
            self._chain.runner.call(resume_all)

    def resume(self, index: int) -> None:
        """Run the rows that wait for this stage, however few they are."""
        self._chain.runner.call(partial(self._advance, index, *self.waiting.pop(index)))

    def _any_wanted(self, tickets: list[K]) -> bool:
        return any(map(self._wanted, tickets))

    def _advance(self, first: int, batch: EncoderBatch, tickets: list[K]) -> None:
        """This is early exit: run a stage, compare its confidences, and let the sure rows leave."""
        for index, stage in enumerate(self._chain.stages[first:], first):
            try:
                outputs = run_stage(batch, stage)
            except Abandoned:
                return
            leaving = self._leaving(stage, outputs, tickets)
            tickets = self._leave(stage, outputs, batch, tickets, leaving)
            tickets = tickets and self._refill.ready(index + 1, batch, tickets, self._advance)
            if not tickets:
                return

    def _leaving(self, stage: Stage, outputs: dict[str, Array], tickets: list[K]) -> list[bool]:
        if (is_last := stage is self._chain.stages[-1]) or stage.threshold is None:
            return [is_last] * len(tickets)
        return self._rule(tickets, outputs, stage)

    def _leave(
        self,
        stage: Stage,
        outputs: dict[str, Array],
        batch: EncoderBatch,
        tickets: list[K],
        leaving: list[bool],
    ) -> list[K]:
        """Answers those rows, drops any that nobody waits for, and returns the rest's tickets."""
        staying = [not x and self._wanted(t) for t, x in zip(tickets, leaving, strict=True)]
        if any(staying) and not all(staying):  # compacting copies the hidden states
            batch.keep(np.array(staying))
            batch.set_aside()  # since an answer's callback may run the model
        if any(leaving):
            answers = zip(tickets, outputs["logits"].tolist(), strict=True)
            for ticket, logits in compress(answers, leaving):
                self._answer(ticket, logits, stage.depth)
        return list(compress(tickets, staying))
