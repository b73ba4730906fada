"""Tracks whole inputs through the exit loop, which knows only their rows of tokens."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from offramp.runtime.loop import Chain, ExitLoop, each_alone
from offramp.runtime.runner import Runner, always
from offramp.runtime.tasks import Item, Task
from offramp.runtime.tokenizer import Tokens

K = TypeVar("K")


class Outcome(NamedTuple):
    """The logits and the exit depth of each of an input's rows."""

    logits: list[Any]
    depths: list[int]
    rerun: bool = False  # those that ran every layer were run again, on the finer chain


@dataclass(eq=False, slots=True)
class _Pending:
    ticket: Any
    item: Item
    outcome: Outcome
    left: int


class _Slot(NamedTuple):
    pending: _Pending
    row: int
    group: list[int]

    @property
    def tokens(self) -> Tokens:
        return self.pending.item.rows[self.row]


class InputTracker(Generic[K]):
    """Sends inputs' rows through the exit loop, and calls `answer` when an input's last leaves."""

    def __init__(
        self,
        chain: Chain,
        task: Task,
        batch_size: int,
        answer: Callable[[K, Item, Outcome], None],
        least_rows: int = 1,
        wanted: Callable[[K], bool] = always,
    ) -> None:
        self._runner, self._answer, self._size = chain.runner, answer, batch_size
        self._chain, self._least, self._doubtful = chain, least_rows, list[_Pending]()
        self._wanted: Callable[[_Slot], bool] = lambda slot: wanted(slot.pending.ticket)
        done = partial(_answer, answer)
        if chain.rerun:
            rule = partial(is_doubtful, task, chain.rerun.gap, chain.stages[-1].depth)
            done = partial(_answer_or_keep, done, rule, self._doubtful)
        self.loop: ExitLoop[_Slot] = ExitLoop(
            chain,
            batch_size,
            partial(_leave, done),
            least_rows,
            self._wanted,
            partial(_by_group, task) if task.row_groups else each_alone,
        )

    def start(
        self,
        tickets: Sequence[K],
        items: Sequence[Item],
        on_progress: Callable[[int], object] | None = None,
    ) -> None:
        alone: list[_Slot] = []
        groups: list[list[_Slot]] = []
        for ticket, item in zip(tickets, items, strict=True):
            count = len(item.rows)
            pending = _Pending(ticket, item, Outcome([None] * count, [0] * count), count)
            if count == 1:
                alone.append(_Slot(pending, 0, [0]))
            elif count == 0:
                self._answer(ticket, item, pending.outcome)
            for group in row_groups_of(item, self._runner) if count > 1 else ():
                groups.append([_Slot(pending, row, group) for row in group])
        if groups:
            pools = ((slots, [slot.tokens for slot in slots]) for slots in self._pooled(groups))
            self.loop.start_together(pools, on_progress)
        self.loop.start(alone, [slot.tokens for slot in alone], on_progress)

    def rerun(self) -> None:
        """Answers the inputs that have ended in doubt so far. They waited to share batches."""
        if not self._doubtful:
            return
        chain, slots, size = self._chain.finer(), list[_Slot](), self._size
        for pending in self._doubtful:
            rows = last_rows(pending.outcome, chain.stages[-1].depth)
            pending.outcome, pending.left = pending.outcome._replace(rerun=True), len(rows)
            slots += [_Slot(pending, row, rows) for row in rows]
            size = max(size, len(rows))
        self._doubtful.clear()
        leave = partial(_leave, partial(_answer, self._answer))
        loop: ExitLoop[_Slot] = ExitLoop(chain, size, leave, self._least, self._wanted)
        loop.start(slots, [slot.tokens for slot in slots])

    def _pooled(self, groups: list[list[_Slot]]) -> Iterator[list[_Slot]]:
        pool: list[_Slot] = []
        count = tokens = 0
        for group in groups:
            own = sum(len(slot.tokens.ids) for slot in group)
            if pool and (count == self._size or not self._runner.pools(tokens + own)):
                yield pool
                pool, count, tokens = [], 0, 0
            pool, count, tokens = pool + group, count + 1, tokens + own
        if pool:
            yield pool


def outcomes(
    chain: Chain,
    task: Task,
    items: Sequence[Item],
    batch_size: int,
    on_progress: Callable[[int], object] | None = None,
    least_rows: int = 1,
) -> list[Outcome]:
    """In the order of `items`. `on_progress` hears each batch's rows."""
    found: list[Any] = [None] * len(items)

    def keep(position: int, _: Item, outcome: Outcome) -> None:
        found[position] = outcome

    tracker = InputTracker(chain, task, batch_size, keep, least_rows)
    tracker.start(range(len(items)), items, on_progress)
    tracker.loop.finish()
    tracker.rerun()
    return found


def row_groups_of(item: Item, runner: Runner) -> list[list[int]]:
    """Its rows that meet at each exit, longest first. They depend on nothing but the input."""
    rows, size = item.rows, runner.most_together(item.rows) if item.rows else 1
    parts = (range(at, min(at + size, len(rows))) for at in range(0, len(rows), size))
    return [sorted(part, key=lambda row: -len(rows[row].ids)) for part in parts]


def last_rows(outcome: Outcome, layers: int) -> list[int]:
    """Those that took no exit, which are the ones that a rerun computes again."""
    return [row for row, depth in enumerate(outcome.depths) if depth == layers]


def gap_of(task: Task, layers: int, item: Item, outcome: Outcome) -> float:
    """How far an input ended from another answer: infinitely, if exits gave its answer."""
    if layers not in outcome.depths:
        return math.inf
    gap = task.gap(item, outcome.logits, outcome.depths)
    return 0.0 if math.isnan(gap) else gap


def is_doubtful(task: Task, least_gap: float, layers: int, item: Item, outcome: Outcome) -> bool:
    return gap_of(task, layers, item, outcome) < least_gap


def _answer(answer: Callable[..., None], pending: _Pending) -> None:
    answer(pending.ticket, pending.item, pending.outcome)


def _answer_or_keep(
    answer: Callable[[_Pending], None],
    doubts: Callable[[Item, Outcome], bool],
    kept: list[_Pending],
    pending: _Pending,
) -> None:
    (kept.append if doubts(pending.item, pending.outcome) else answer)(pending)


def _leave(done: Callable[[_Pending], None], slot: _Slot, logits: Any, depth: int) -> None:
    pending = slot.pending
    pending.outcome.logits[slot.row], pending.outcome.depths[slot.row] = logits, depth
    pending.left -= 1
    if not pending.left:
        done(pending)


def _by_group(
    task: Task, slots: list[_Slot], confidence: list[float], threshold: float
) -> list[bool]:
    """A row group's rows stay side by side, however batches shrink and join."""
    leaving: list[bool] = []
    for _, together in groupby(slots, lambda slot: id(slot.group)):
        first, *others = together
        found = np.array(confidence[len(leaving) :][: 1 + len(others)])
        item, active = first.pending.item, np.ones(len(found), bool)
        whole = len(first.group) == len(item.rows)
        leaving += task.leaving(found, active, threshold, item.top_k, whole).tolist()
    return leaving
