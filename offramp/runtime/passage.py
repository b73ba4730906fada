"""Whole inputs on their way through the exit loop, which knows only rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from offramp.runtime.loop import Chain, Flow, each_alone
from offramp.runtime.runner import Runner, always
from offramp.runtime.tasks import Item, Task
from offramp.runtime.tokenizer import Tokens

K = TypeVar("K")


class Outcome(NamedTuple):
    """Of each of an input's rows."""

    logits: list[Any]
    depths: list[int]


@dataclass(eq=False, slots=True)
class _Pending:
    ticket: Any
    item: Item
    outcome: Outcome
    left: int


class _Seat(NamedTuple):
    pending: _Pending
    row: int
    team: list[int]

    @property
    def tokens(self) -> Tokens:
        return self.pending.item.rows[self.row]


class Passage(Generic[K]):
    """`answer` gets an input's ticket, item and outcome when its last row leaves."""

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
        self.flow: Flow[_Seat] = Flow(
            chain,
            batch_size,
            partial(_leave, answer),
            least_rows,
            lambda seat: wanted(seat.pending.ticket),
            partial(_by_team, task) if task.teams else each_alone,
        )

    def start(
        self,
        tickets: Sequence[K],
        items: Sequence[Item],
        done: Callable[[int], object] | None = None,
    ) -> None:
        alone: list[_Seat] = []
        teams: list[list[_Seat]] = []
        for ticket, item in zip(tickets, items, strict=True):
            count = len(item.rows)
            pending = _Pending(ticket, item, Outcome([None] * count, [0] * count), count)
            if count == 1:
                alone.append(_Seat(pending, 0, [0]))
            elif count == 0:
                self._answer(ticket, item, pending.outcome)
            for team in teams_of(item, self._runner) if count > 1 else ():
                teams.append([_Seat(pending, row, team) for row in team])
        for seats in self._pooled(teams):
            self.flow.start_together(seats, [seat.tokens for seat in seats])
            if done:
                done(len(seats))
        self.flow.start(alone, [seat.tokens for seat in alone], done)

    def _pooled(self, teams: list[list[_Seat]]) -> Iterator[list[_Seat]]:
        pool: list[_Seat] = []
        count = tokens = 0
        for team in teams:
            own = sum(len(seat.tokens.ids) for seat in team)
            if pool and (count == self._size or not self._runner.pools(tokens + own)):
                yield pool
                pool, count, tokens = [], 0, 0
            pool, count, tokens = pool + team, count + 1, tokens + own
        if pool:
            yield pool


def outcomes(
    chain: Chain,
    task: Task,
    items: Sequence[Item],
    batch_size: int,
    done: Callable[[int], object] | None = None,
    least_rows: int = 1,
) -> list[Outcome]:
    """In the order of `items`. `done` hears each batch's rows."""
    found: list[Any] = [None] * len(items)

    def keep(position: int, _: Item, outcome: Outcome) -> None:
        found[position] = outcome

    passage = Passage(chain, task, batch_size, keep, least_rows)
    passage.start(range(len(items)), items, done)
    passage.flow.finish()
    return found


def teams_of(item: Item, runner: Runner) -> list[list[int]]:
    """Its rows that meet at each exit, longest first. They depend on nothing but the input."""
    rows, size = item.rows, runner.most_together(item.rows) if item.rows else 1
    parts = (range(at, min(at + size, len(rows))) for at in range(0, len(rows), size))
    return [sorted(part, key=lambda row: -len(rows[row].ids)) for part in parts]


def _leave(answer: Callable[..., None], seat: _Seat, logits: Any, depth: int) -> None:
    pending = seat.pending
    pending.outcome.logits[seat.row], pending.outcome.depths[seat.row] = logits, depth
    pending.left -= 1
    if not pending.left:
        answer(pending.ticket, pending.item, pending.outcome)


def _by_team(
    task: Task, seats: list[_Seat], confidence: list[float], threshold: float
) -> list[bool]:
    """A team's rows stay side by side, however batches shrink and join."""
    leaving: list[bool] = []
    for _, group in groupby(seats, lambda seat: id(seat.team)):
        first, *others = group
        found = np.array(confidence[len(leaving) :][: 1 + len(others)])
        item, active = first.pending.item, np.ones(len(found), bool)
        whole = len(first.team) == len(item.rows)
        leaving += task.leaving(found, active, threshold, item.top_k, whole).tolist()
    return leaving
