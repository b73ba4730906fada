"""The cascade: each tier answers an input or passes it on, and the last tier always answers.

The certificate tests the whole cascade against the original, so no tier needs a proof of its own.

    gate ──▶ student ──▶ chain with exits ──(in doubt)──▶ finest tier
      └───────────────────(unfamiliar)───────────────────────▲
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from offramp.runtime.backends.engine import Progress
from offramp.runtime.encoder.exit_loop import Chain, ExitLoop, leaves
from offramp.runtime.encoder.gate import Gatekeeper
from offramp.runtime.encoder.runner import always
from offramp.runtime.encoder.student import Student
from offramp.runtime.encoder.tracker import InputTracker, Outcome, Pending
from offramp.runtime.tasks import Item, Task

K = TypeVar("K")


class Tier(NamedTuple):
    chain: Chain
    # Says whether an input that has run here goes on, and if so sets its rows for the next tier.
    passes_on: Callable[[Pending], bool] = lambda pending: False


def tiers_of(chain: Chain, task: Task) -> list[Tier]:
    """Lists the tiers that run layers: the chain with exits, and the finest if there is one."""
    first = Tier(chain, partial(_in_doubt, task, chain.rerun.gap)) if chain.rerun else Tier(chain)
    return [first, Tier(chain.with_stages(chain.finest))] if chain.finest else [first]


class Cascade(Generic[K]):
    """Takes inputs through the tiers, and calls `answer` with each one's ticket and outcome."""

    def __init__(
        self,
        tiers: Sequence[Tier],
        task: Task,
        batch_size: int,
        answer: Callable[[K, Item, Outcome], None],
        least_rows: int = 1,
        wanted: Callable[[K], bool] = always,
    ) -> None:
        self._front, self._task, self._answer = tiers[0].chain, task, answer
        self._tiers, self._batching = tiers, (batch_size, least_rows, wanted)
        self._passed: list[list[Pending]] = [[] for _ in tiers]  # by the tier that passed them on
        self._trackers: dict[int, InputTracker] = {}

    @property
    def loop(self) -> ExitLoop[Any]:
        """The first chain's, in which rows may wait for others to join them."""
        return self._tracker(0).loop

    def _tracker(self, number: int) -> InputTracker:
        """Makes a tier's tracker only when an input gets that far, since most may not."""
        if number not in self._trackers:
            tier, (size, least_rows, wanted) = self._tiers[number], self._batching
            # No callback is a method, since that cycle would keep the engines after `close`.
            end = partial(_end, tier, self._passed[number], self._answer)
            self._trackers[number] = InputTracker(
                tier.chain, self._task, size, end, least_rows, wanted
            )
        return self._trackers[number]

    def start(
        self, tickets: Sequence[K], items: Sequence[Item], on_progress: Progress = None
    ) -> None:
        inputs = [
            Pending(ticket, item, Outcome([None] * count, [0] * count), range(count))
            for ticket, item in zip(tickets, items, strict=True)
            for count in [len(item.rows)]
        ]
        if gate := self._front.gate:
            inputs = [each for each in inputs if not self._gated(gate, each)]
        if inputs and (student := self._front.student):
            inputs = self._past_student(student, inputs)
        if on_progress:
            on_progress(sum(len(item.rows) for item in items) - sum(len(x.rows) for x in inputs))
        if inputs:
            self._tracker(0).start(inputs, on_progress)

    def _gated(self, gate: Gatekeeper, pending: Pending) -> bool:
        if unfamiliar := gate.catches(self._task.distinct_rows(pending.item)):
            pending.outcome = pending.outcome._replace(unfamiliar=True)
            self._passed[-2].append(pending)
        return unfamiliar

    def _past_student(self, student: Student, inputs: list[Pending]) -> list[Pending]:
        """Answers the inputs of whose every row the student is sure, and gives the others."""
        found, confidence = student.run(self._task, [each.item for each in inputs])
        if ceilings := student.rule.ceilings:
            held = self._task.held(found, [row for each in inputs for row in each.rows], ceilings)
            confidence = np.where(held, np.nan, confidence)
        sure = [leaves(each, student.rule.threshold) for each in confidence.tolist()]
        logits, onward, end = found.tolist(), [], 0
        for pending in inputs:
            own = slice(end, end := end + len(pending.rows))
            if all(sure[own]):
                outcome = Outcome(logits[own], pending.outcome.depths)
                self._answer(pending.ticket, pending.item, outcome)
            else:
                onward.append(pending)
        return onward

    def run_later_tiers(self) -> None:
        """Answers the inputs that have been passed on so far. They waited to share batches."""
        for number, passed in enumerate(self._passed[:-1], 1):
            if inputs := passed.copy():
                passed.clear()
                self._tracker(number).start(inputs)
                self._tracker(number).loop.finish()

    def finish(self) -> None:
        """Answers every input that has been started."""
        if 0 in self._trackers:
            self.loop.finish()
        self.run_later_tiers()


def outcomes(
    chain: Chain,
    task: Task,
    items: Sequence[Item],
    batch_size: int,
    on_progress: Progress = None,
    least_rows: int = 1,
) -> list[Outcome]:
    """Runs a policy's whole cascade, and gives the outcomes in the order of `items`."""
    found: list[Any] = [None] * len(items)

    def keep(position: int, _: Item, outcome: Outcome) -> None:
        found[position] = outcome

    cascade = Cascade(tiers_of(chain, task), task, batch_size, keep, least_rows)
    cascade.start(range(len(items)), items, on_progress)
    cascade.finish()
    return found


def last_rows(outcome: Outcome, layers: int) -> list[int]:
    """Lists the rows that took no exit, which are the ones that a rerun computes again."""
    return [row for row, depth in enumerate(outcome.depths) if depth == layers]


def gap_of(task: Task, item: Item, outcome: Outcome) -> float:
    """Says how far an input ended from another answer: infinitely, if exits gave its answer."""
    if task.info.num_layers not in outcome.depths:
        return math.inf
    gap = task.gap(item, outcome.logits, outcome.depths)
    return 0.0 if math.isnan(gap) else gap


def _in_doubt(task: Task, least_gap: float, pending: Pending) -> bool:
    if doubtful := gap_of(task, pending.item, pending.outcome) < least_gap:
        pending.rows = last_rows(pending.outcome, task.info.num_layers)
        pending.outcome = pending.outcome._replace(rerun=True)
    return doubtful


def _end(tier: Tier, passed: list[Pending], answer: Callable[..., None], pending: Pending) -> None:
    if tier.passes_on(pending):
        passed.append(pending)
    else:
        answer(pending.ticket, pending.item, pending.outcome)
