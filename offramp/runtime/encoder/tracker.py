"""Tracks whole inputs through the exit loop, which knows only their rows of tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from offramp.runtime.backends.engine import Array, Progress
from offramp.runtime.bundle.schema import Stage
from offramp.runtime.encoder.exit_loop import Chain, ExitLoop, each_alone
from offramp.runtime.encoder.runner import EncoderRunner
from offramp.runtime.inputs.tokenizer import Tokens
from offramp.runtime.tasks import Item, Task


class Outcome(NamedTuple):
    """The logits and the exit depth of each of an input's rows."""

    logits: list[Any]
    depths: list[int]
    rerun: bool = False  # those that ran every layer were run again, by a finer tier
    unfamiliar: bool = False  # the gate sent it straight to the finest tier


@dataclass(eq=False, slots=True)
class Pending:
    """An input on its way to an answer."""

    ticket: Any  # by which the caller knows it
    item: Item
    outcome: Outcome
    rows: Sequence[int]  # that the current tier runs
    left: int = 0  # of those, how many have not ended


class _RowTicket(NamedTuple):
    pending: Pending
    row: int
    group: list[int]

    @property
    def tokens(self) -> Tokens:
        return self.pending.item.rows[self.row]


class InputTracker:
    """Sends inputs' rows through one chain, and calls `done` when an input's last row leaves."""

    def __init__(
        self,
        chain: Chain,
        task: Task,
        batch_size: int,
        done: Callable[[Pending], None],
        least_rows: int,
        wanted: Callable[[Any], bool],
    ) -> None:
        self._runner, self._done, self._size = chain.runner, done, batch_size
        self.loop: ExitLoop[_RowTicket] = ExitLoop(
            chain,
            batch_size,
            partial(_leave, done),
            least_rows,
            lambda ticket: wanted(ticket.pending.ticket),
            partial(_rule, task),
        )

    def start(self, inputs: Iterable[Pending], on_progress: Progress = None) -> None:
        alone: list[_RowTicket] = []
        groups: list[list[_RowTicket]] = []
        for pending in inputs:
            rows = pending.rows
            pending.left = len(rows)
            if len(rows) == 1:
                alone.append(_RowTicket(pending, rows[0], [rows[0]]))
            elif not rows:
                self._done(pending)
            else:
                for group in row_groups_of([pending.item.rows[row] for row in rows], self._runner):
                    own = [rows[at] for at in group]
                    groups.append([_RowTicket(pending, row, own) for row in own])
        if groups:
            pools = (
                (tickets, [ticket.tokens for ticket in tickets]) for tickets in self._pooled(groups)
            )
            self.loop.start_together(pools, on_progress)
        self.loop.start(alone, [ticket.tokens for ticket in alone], on_progress)

    def _pooled(self, groups: list[list[_RowTicket]]) -> Iterator[list[_RowTicket]]:
        pool: list[_RowTicket] = []
        count = tokens = 0
        for group in groups:
            own = sum(len(ticket.tokens.ids) for ticket in group)
            if pool and (count == self._size or not self._runner.pools(tokens + own)):
                yield pool
                pool, count, tokens = [], 0, 0
            pool, count, tokens = pool + group, count + 1, tokens + own
        if pool:
            yield pool


def row_groups_of(rows: Sequence[Tokens], runner: EncoderRunner) -> list[list[int]]:
    """Groups an input's rows to meet at each exit, longest first. No other input changes that."""
    size = runner.most_together(rows) if rows else 1
    parts = (range(at, min(at + size, len(rows))) for at in range(0, len(rows), size))
    return [sorted(part, key=lambda row: -len(rows[row].ids)) for part in parts]


def _leave(done: Callable[[Pending], None], ticket: _RowTicket, logits: Any, depth: int) -> None:
    pending = ticket.pending
    pending.outcome.logits[ticket.row], pending.outcome.depths[ticket.row] = logits, depth
    pending.left -= 1
    if not pending.left:
        done(pending)


def _rule(
    task: Task, tickets: list[_RowTicket], outputs: dict[str, Array], stage: Stage
) -> list[bool]:
    """Which rows leave at an exit. One that may have a rare label has no confidence."""
    if stage.ceilings:
        held = task.held(outputs["logits"], [ticket.row for ticket in tickets], stage.ceilings)
        outputs = {"confidence": np.where(held, np.nan, outputs["confidence"])}
    if task.row_groups:
        return _by_group(task, tickets, outputs["confidence"].tolist(), stage)
    return each_alone(tickets, outputs, stage)


def _by_group(
    task: Task, tickets: list[_RowTicket], confidence: list[float], stage: Stage
) -> list[bool]:
    """A row group's rows stay side by side, however batches shrink and join."""
    assert stage.threshold is not None
    leaving: list[bool] = []
    for _, together in groupby(tickets, lambda ticket: id(ticket.group)):
        first, *others = together
        found = np.array(confidence[len(leaving) :][: 1 + len(others)])
        item, active = first.pending.item, np.ones(len(found), bool)
        decides = len(first.group) == len(item.rows) and not stage.leaders
        leaders = stage.leaders or item.top_k
        leaving += task.leaving(found, active, stage.threshold, leaders, decides).tolist()
    return leaving
