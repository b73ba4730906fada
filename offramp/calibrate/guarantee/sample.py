"""The calibration rows as the test sees them: independent draws, each with one loss."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from offramp.calibrate.guarantee.pvalues import exact, p_value, per_class_p_value
from offramp.calibrate.settings import Settings
from offramp.runtime.backends.engine import Array


class Further(NamedTuple):
    """A further condition that a plan must pass, with its own draws, tolerance and test."""

    sample: "Sample"
    tolerance: float
    test: str


@dataclass(frozen=True)
class Sample:
    """Which calibration rows are tested, and which of them count as one draw.

    Its methods take losses by row. With further conditions those are [rows, 1 + conditions].
    """

    rows: Array  # positions among the calibration rows
    units: Array  # for each of those, its draw: 0, 1, ... in shuffled order
    grouped: bool
    worst: bool = False  # a draw's loss is its worst row's, and not its mean
    parts: tuple["Sample", ...] = ()  # if there are any, each must pass by itself
    further: tuple[Further, ...] = ()

    def __len__(self) -> int:
        return len(np.unique(self.units))

    def losses(self, row_losses: Array, column: int = 0) -> Array:
        """Gives the losses of the draws that these first rows, or all rows, belong to."""
        own = row_losses[:, column] if row_losses.ndim > 1 else row_losses
        read = self.rows < len(own)
        units = self.units[read]
        means = np.bincount(units, own[self.rows[read]]) / np.bincount(units)
        return np.ceil(means) if self.worst else means  # only losses of 0 or 1 come with `worst`

    def part(self, chosen: Array) -> "Sample":
        """`chosen` [calibration rows] says which belong to it."""
        kept = chosen[self.rows]
        _, units = np.unique(self.units[kept], return_inverse=True)
        return Sample(self.rows[kept], units, self.grouped, self.worst)

    def p_value(self, row_losses: Array, settings: Settings, level: Fraction) -> float:
        """The largest of all conditions'. A plan must pass each, so they need not share the level.

        Rows that are not read yet count as lost, so reading on could only lower the p-value.
        A betting test can pass all the same, since it keeps the highest wealth that it has had.
        """
        assert not self.further or row_losses.shape[1:] == (1 + len(self.further),)
        unread = max(0, self.rows.max() + 1 - len(row_losses))
        padded = np.concatenate([row_losses, np.ones((unread, *row_losses.shape[1:]))])
        losses = (part.losses(padded) for part in self.parts or [self])
        found = [per_class_p_value(settings.test(self.grouped), losses, settings.epsilon, level)]
        for column, (own, tolerance, test) in enumerate(self.further, 1):
            if tolerance < 1:
                found.append(p_value(test, own.losses(padded, column), exact(tolerance), level))
        return max(found)


def make_sample(sizes: list[int], eligible: Array, grouped: bool, settings: Settings) -> Sample:
    """`sizes` are the rows in each unit, and `eligible` [rows] those that the promise is about."""
    rows = np.flatnonzero(eligible)
    owners = np.repeat(np.arange(len(sizes)), sizes)[rows]
    _, firsts, units = np.unique(owners, return_index=True, return_inverse=True)
    if settings.method == "ltt":
        return Sample(rows, units, grouped, settings.worst_in_group)
    return Sample(rows[firsts], units[firsts], grouped)  # a random one: groups come shuffled
