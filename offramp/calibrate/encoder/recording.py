"""A recorded pass with every head, which gives the loss and the time of any set of exits.

An exit changes nothing that was computed before it, and no head reads another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from offramp.calibrate.encoder.judge import Judge
from offramp.calibrate.plan import Exits
from offramp.runtime.engine import Array
from offramp.runtime.loop import ALWAYS, leaves
from offramp.runtime.runner import Runner
from offramp.runtime.tasks import Item, Task
from offramp.runtime.tracker import Outcome, row_groups_of

CUT_SHARE = 0.5  # about, of an exit's cost: a static cut has a head but no confidence
Heads = Sequence[dict[str, Array]]  # each head's outputs, for all rows of all inputs


@dataclass
class Recording:
    confidence: Array  # [rows, layers - 1]
    inconsistent: Array  # [rows, layers]: the loss of leaving there

    def select(self, rows: Array) -> "Recording":
        return Recording(self.confidence[rows], self.inconsistent[rows])

    def depths(self, exits: Exits) -> Array:
        rows, layers = self.inconsistent.shape
        depths = np.full(rows, layers)
        for depth in sorted(exits, reverse=True):
            np.putmask(depths, leaves(self._by_depth[depth - 1], exits[depth]), depth)
        return depths

    def losses(self, exits: Exits) -> Array:
        depths = self.depths(exits)
        return np.asarray(self.inconsistent[np.arange(len(depths)), depths - 1])

    @cached_property
    def _by_depth(self) -> Array:
        return np.ascontiguousarray(self.confidence.T, np.float64)


@dataclass(frozen=True)
class Costs:
    """Measured milliseconds a row."""

    through_ms: Array  # [layers]: everything up to the end of that layer, with no exit live
    exit_ms: float  # a live exit: its head, and the hand-over to the next engine

    def mean_ms(self, recording: Recording, exits: Exits) -> float:
        rows = np.bincount(recording.depths(exits), minlength=len(self.through_ms) + 1)[1:]
        heads_run = np.searchsorted(sorted(exits), np.arange(len(rows)) + 1, side="right")
        exit_ms = self.exit_ms * (CUT_SHARE if ALWAYS in exits.values() else 1)
        return float(rows @ (self.through_ms + exit_ms * heads_run) / rows.sum())


def at_depth(heads: Heads, items: Sequence[Item], depth: int) -> list[Outcome]:
    logits = heads[depth - 1]["logits"].tolist()
    return [Outcome(logits[a:b], [depth] * (b - a)) for a, b in pairwise(starts_of(items))]


def recording_of(heads: Heads, judge: Judge, task: Task, runner: Runner, graded: bool) -> Recording:
    rows = len(heads[-1]["logits"])
    confidence = (
        np.array([head["confidence"] for head in heads[:-1]], np.float32).reshape(-1, rows).T
    )
    if task.row_groups:
        return GroupRecording(confidence, heads, judge, task, runner)
    losses = [judge.losses(at_depth(heads, judge.items, n)) for n in range(1, len(heads) + 1)]
    return Recording(confidence, np.array(losses, float if graded else bool).T)


class GroupRecording(Recording):
    """An input's rows may leave at different depths, so its loss is worked out for each mix."""

    def __init__(
        self, confidence: Array, heads: Heads, judge: Judge, task: Task, runner: Runner
    ) -> None:
        self._heads, self._judge, self._task = heads, judge, task
        self._starts, self._top_k = starts_of(judge.items), task.top_k or 1
        groups = [
            ([start + row for row in group], len(group) == len(item.rows))
            for item, start in zip(judge.items, self._starts, strict=False)
            for group in row_groups_of(item, runner)
        ]
        self._whole = np.array([whole for _, whole in groups])
        sizes = np.array([len(rows) for rows, _ in groups])
        self._seated = np.arange(sizes.max()) < sizes[:, None]  # [groups, seats]
        self._order = np.concatenate([rows for rows, _ in groups])
        self._by_seat = np.zeros((confidence.shape[1], *self._seated.shape))
        self._by_seat[:, self._seated] = confidence[self._order].T
        self._known: dict[tuple[int, bytes], float] = {}
        # With all rows still there, which serves to place the thresholds that are tried.
        sure = task.sureness(self._by_seat, self._seated, self._top_k)[:, self._seated]
        super().__init__(np.where(sure > 0, sure, np.nan).T, np.zeros((0, len(heads))))

    def depths(self, exits: Exits) -> Array:
        """[rows]"""
        active, found = self._seated.copy(), np.full(self._seated.shape, len(self._heads))
        for depth, threshold in sorted(exits.items()):
            leaving = self._task.leaving(
                self._by_seat[depth - 1], active, threshold, self._top_k, self._whole
            )
            found[leaving] = depth
            active &= ~leaving
        depths = np.empty(len(self._order), int)
        depths[self._order] = found[self._seated]
        return depths

    def losses(self, exits: Exits) -> Array:
        """[inputs]"""
        depths, found = self.depths(exits), []
        for index, (start, stop) in enumerate(pairwise(self._starts)):
            if (key := (index, depths[start:stop].tobytes())) not in self._known:
                own = depths[start:stop].tolist()
                logits = [self._heads[n - 1]["logits"][row] for row, n in enumerate(own, start)]
                self._known[key] = self._judge.loss(index, Outcome(logits, own))
            found.append(self._known[key])
        return np.array(found)


def starts_of(items: Sequence[Item]) -> list[int]:
    return list(np.cumsum([0, *(len(item.rows) for item in items)]).tolist())
