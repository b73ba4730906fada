"""A recorded pass with every head, which gives the loss and the time of any set of exits.

An exit changes nothing that was computed before it, and no head reads another.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from offramp.calibrate.encoder.conditions.criteria import LossTable
from offramp.calibrate.plan import Exits
from offramp.runtime.backends.engine import Array
from offramp.runtime.encoder.exit_loop import ALWAYS, leaves
from offramp.runtime.encoder.runner import EncoderRunner
from offramp.runtime.encoder.tracker import Outcome, row_groups_of
from offramp.runtime.tasks import Item

CUT_SHARE = 0.5  # about, of an exit's cost: a static cut has a head but no confidence
Heads = Sequence[dict[str, Array]]  # each head's outputs, for all rows of all inputs


@dataclass
class Recording:
    confidence: Array  # [rows, layers - 1]
    inconsistent: Array  # [rows, layers]: the loss of leaving there
    further: Array | None = None  # [rows, layers, conditions]: the same for the further conditions

    def select(self, rows: Array) -> "Recording":
        further = None if self.further is None else self.further[rows]
        return Recording(self.confidence[rows], self.inconsistent[rows], further)

    def under(self, held: Array | bool, leaders: int | None) -> "Recording":
        """Applies another exit rule, by which the `held` rows [rows, layers - 1] never leave."""
        return Recording(np.where(held, np.nan, self.confidence), self.inconsistent, self.further)

    def depths(self, exits: Exits) -> Array:
        rows, layers = self.inconsistent.shape
        depths = np.full(rows, layers)
        for depth in sorted(exits, reverse=True):
            np.putmask(depths, leaves(self._by_depth[depth - 1], exits[depth]), depth)
        return depths

    def losses(self, exits: Exits) -> Array:
        depths = self.depths(exits)
        return np.asarray(self.inconsistent[np.arange(len(depths)), depths - 1])

    def table(self, exits: Exits) -> Array:
        """Gives the losses as [inputs, 1 + conditions]."""
        at = np.arange(len(self.inconsistent)), self.depths(exits) - 1
        further = [] if self.further is None else [self.further[at]]
        return np.column_stack([self.inconsistent[at], *further]).astype(float)

    @cached_property
    def _by_depth(self) -> Array:
        return np.ascontiguousarray(self.confidence.T, np.float64)


@dataclass(frozen=True)
class Costs:
    """Measured milliseconds a row."""

    through_ms: Array  # [layers]: everything up to the end of that layer, with no exit live
    exit_ms: float  # a live exit: its head, and the hand-over to the next engine

    def mean_ms(self, recording: Recording, exits: Exits, reaching: Array | None = None) -> float:
        """`reaching` marks the rows that enter the chain. The others count as taking no time."""
        depths = recording.depths(exits)
        rows = np.bincount(depths, reaching, minlength=len(self.through_ms) + 1)[1:]
        heads_run = np.searchsorted(sorted(exits), np.arange(len(rows)) + 1, side="right")
        exit_ms = self.exit_ms * (CUT_SHARE if ALWAYS in exits.values() else 1)
        return float(rows @ (self.through_ms + exit_ms * heads_run) / len(depths))


def at_depth(heads: Heads, items: Sequence[Item], depth: int) -> list[Outcome]:
    return by_input(heads[depth - 1]["logits"], items, depth)


def by_input(of_rows: Array, items: Sequence[Item], depth: int) -> list[Outcome]:
    """Gives the inputs' outcomes, if all of their rows leave at that depth with these logits."""
    logits = of_rows.tolist()
    return [Outcome(logits[a:b], [depth] * (b - a)) for a, b in pairwise(starts_of(items))]


def recording_of(heads: Heads, losses: LossTable, runner: EncoderRunner) -> Recording:
    rows, items = len(heads[-1]["logits"]), losses.judge.items
    confidence = (
        np.array([head["confidence"] for head in heads[:-1]], np.float32).reshape(-1, rows).T
    )
    if losses.task.row_groups or rows != len(items):
        return GroupRecording(confidence, heads, losses, runner)
    tables = (losses.of(at_depth(heads, items, n)) for n in range(1, len(heads) + 1))
    found = np.stack([x if losses.judge.measure.graded else x > 0 for x in tables], 1)
    return Recording(confidence, found[..., 0], found[..., 1:])


class GroupRecording(Recording):
    """An input's rows may leave at different depths, so its loss is worked out for each mix."""

    def __init__(
        self, confidence: Array, heads: Heads, losses: LossTable, runner: EncoderRunner
    ) -> None:
        self._heads, self._losses, self._task = heads, losses, losses.task
        self._starts, self._by_row = starts_of(items := losses.judge.items), confidence
        self._owners = owners_of(items)
        groups = [
            ([start + row for row in group], len(group) == len(item.rows))
            for item, start in zip(items, self._starts, strict=False)
            for group in row_groups_of(item.rows, runner)
        ]
        self._whole = np.array([whole for _, whole in groups])
        sizes = np.array([len(rows) for rows, _ in groups])
        self._present = np.arange(sizes.max()) < sizes[:, None]  # [groups, rows]
        self._order = np.concatenate([rows for rows, _ in groups])
        self._known: dict[tuple[int, bytes], Array] = {}
        # The depths that were last asked about, and their table. The next ones are often alike.
        last = at_depth(heads, items, len(heads))
        self._latest = np.full(len(confidence), len(heads)), losses.of(last)
        super().__init__(self._grouped(confidence, None), np.zeros((0, len(heads))))

    def under(self, held: Array | bool, leaders: int | None) -> Recording:
        found = copy(self)
        found.confidence = found._grouped(np.where(held, np.nan, self._by_row), leaders)
        return found

    def _grouped(self, confidence: Array, leaders: int | None) -> Array:
        """Returns the rows' sureness while all are there, which places the thresholds to try."""
        self._top_k, self._settles = leaders or self._task.top_k or 1, self._whole & (not leaders)
        self._by_group = np.zeros((confidence.shape[1], *self._present.shape))
        self._by_group[:, self._present] = confidence[self._order].T
        sure = self._task.sureness(self._by_group, self._present, self._top_k)[:, self._present]
        return np.where(sure > 0, sure, np.nan).T

    def depths(self, exits: Exits) -> Array:
        active, found = self._present.copy(), np.full(self._present.shape, len(self._heads))
        for depth, threshold in sorted(exits.items()):
            leaving = self._task.leaving(
                self._by_group[depth - 1], active, threshold, self._top_k, self._settles
            )
            found[leaving] = depth
            active &= ~leaving
        depths = np.empty(len(self._order), int)
        depths[self._order] = found[self._present]
        return depths

    def losses(self, exits: Exits) -> Array:
        return self.table(exits)[:, 0]

    def table(self, exits: Exits) -> Array:
        depths, found = self.depths(exits), self._latest[1].copy()
        for index in np.unique(self._owners[depths != self._latest[0]]).tolist():
            start, stop = self._starts[index : index + 2]
            if (key := (index, depths[start:stop].tobytes())) not in self._known:
                own = depths[start:stop].tolist()
                logits = [self._heads[n - 1]["logits"][row] for row, n in enumerate(own, start)]
                self._known[key] = self._losses.row(index, Outcome(logits, own))
            found[index] = self._known[key]
        self._latest = depths, found
        return found.copy()


def owners_of(items: Sequence[Item]) -> Array:
    """Gives the position of each row's input."""
    return np.repeat(np.arange(len(items)), [len(item.rows) for item in items])


def starts_of(items: Sequence[Item]) -> list[int]:
    return list(np.cumsum([0, *(len(item.rows) for item in items)]).tolist())
