"""Chooses the further conditions of a promise: how each label is tested, and the first place.

The choice reads how many calibration rows the original gives each label, and never a plan's losses.
The score that makes a row a near miss comes from the tune rows.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial

import numpy as np
from scipy import special

from offramp.calibrate.encoder.conditions.criteria import Criterion, LabelPool, Originals, coarse
from offramp.calibrate.guarantee.pvalues import exact, p_value, passes
from offramp.calibrate.guarantee.sample import Further, Sample
from offramp.calibrate.settings import LABEL_TOLERANCE, Settings
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.certificate import FIRST_PLACE, NEAR_MISSES, OWN_ROWS, Condition

ROOM = 2  # losses that a condition's test must be able to pass with, or chance would fail it
RARE = 0.15  # of the inputs: a label with more is common, however small the sample is
NEAR_SHARES = (0.05, 0.25)  # the least and the most of the inputs that are one label's near misses
MOST_HELD = 0.5  # of the inputs may be near misses of some label, or no exit would pay
WIDEST = 0.5  # a rare label whose rows can show no tighter tolerance is scarce


@dataclass(frozen=True)
class Conditions:
    criteria: tuple[Criterion, ...] = ()
    further: tuple[Further, ...] = ()  # the test of each
    # Rare labels that need no test of their near misses. Guarding them may still buy time.
    optional: tuple[Criterion, ...] = ()

    @property
    def near_misses(self) -> tuple[Criterion, ...]:
        return tuple(each for each in self.criteria if each.test == NEAR_MISSES)

    @property
    def guardable(self) -> tuple[Criterion, ...]:
        return *self.near_misses, *self.optional

    def scales(self, settings: Settings, draws: int) -> Array:
        """Gives factors that make each condition's loss as hard to pass as the overall one."""
        own = [_allowance(x.tolerance, len(x.sample), settings.delta) for x in self.further]
        return np.asarray(_allowance(settings.tolerance, draws, settings.delta) / np.array(own))

    def limits(self, level: float | None) -> Array:
        """Gives the losses on the tune rows above which a plan is not even tested.

        Where near misses are too few to show `level`, the tune rows must keep it in their place.
        """
        found = np.array([WIDEST if each.test == NEAR_MISSES else 1.0 for each in self.criteria])
        for number, each in enumerate(self.further):
            if level and found[number] < 1:
                found[number] = level if each.tolerance > level else max(level, WIDEST)
        return found

    def recorded(self, table: Array) -> tuple[Condition, ...]:
        """Makes the certificate's conditions from the served plan's losses."""
        return tuple(
            Condition(
                test=criterion.test,
                labels=criterion.labels,
                rows=len(sample),
                tolerance=tolerance,
                loss=float(sample.losses(table, column).mean()) if len(sample) else 0,
                cut=criterion.cut,
            )
            for column, (criterion, (sample, tolerance, _)) in enumerate(
                zip(self.criteria, self.further, strict=True), 1
            )
        )


def conditions_for(
    tune: Originals, rows: Originals, sample: Sample, settings: Settings, ranks: bool
) -> Conditions:
    """`rows` are the calibration rows, and `ranks` says that the loss is about a ranking."""
    test = settings.condition_test(sample.grouped)
    if ranks and settings.top_k != 1:
        first_place = Further(sample, settings.tolerance, test)
        return Conditions((Criterion(FIRST_PLACE),), (first_place,))
    if settings.method != "ltt" or not rows.labels:
        return Conditions()
    chooser = _Chooser(tune, rows, sample, settings)
    criteria = list(chooser.criteria()) if settings.label_level else []
    near = [each for each in criteria if each.test == NEAR_MISSES]
    further = []
    for each in criteria:
        part = sample.part(rows.members(each))
        beside = each.test == OWN_ROWS and any(x.labels == each.labels for x in near)
        further.append(Further(part, chooser.tolerance(len(part), beside), test))
    return Conditions(tuple(criteria), tuple(further), chooser.optional(near))


class _Chooser:
    def __init__(
        self, tune: Originals, rows: Originals, sample: Sample, settings: Settings
    ) -> None:
        self._tune, self._rows, self._sample = tune, rows, sample
        self._level = settings.label_level or LABEL_TOLERANCE
        self._test = settings.condition_test(sample.grouped), settings.delta
        self._enough, self._draws = enough_draws(self._level, *self._test), len(sample)
        self._counts = {label: self._count((label,)) for label in rows.labels}

    def tolerance(self, draws: int, beside_near_misses: bool = False) -> float:
        """The one that was asked for or, with too few draws, the least that they can show.

        Beside its near misses, a label's own rows need only rule out a plan that plainly loses it.
        """
        if draws >= self._enough:
            return self._level
        room = max(1, int(self._level * draws)) if beside_near_misses else ROOM
        return max(least_tolerance(draws, room, *self._test), self._level)

    def criteria(self) -> Iterator[Criterion]:
        rare = [x for x, n in self._counts.items() if n < self._enough and self._is_rare((x,))]
        scarce = tuple(x for x in rare if self.tolerance(self._counts[x]) > WIDEST)
        near = self._each(rare) or self._each(scarce)
        if scarce and not near and self._is_rare(scarce):
            near = [self._near_misses(scarce)]
        guarded = {label for each in near for label in each.labels}
        for label in self._counts:
            if label not in guarded and label not in scarce:
                yield Criterion(OWN_ROWS, (label,))
        for each in near:
            yield each
            if self._count(each.labels) > ROOM:  # int8 can lose a label with no exit taken
                yield Criterion(OWN_ROWS, each.labels)
        pool = tuple(label for label in rare if label not in guarded)
        if len(pool) > 1 or set(pool) & set(scarce):
            yield Criterion(OWN_ROWS, pool)

    def optional(self, near: Sequence[Criterion]) -> tuple[Criterion, ...]:
        guarded = {label for each in near for label in each.labels}
        others = [x for x in self._counts if x not in guarded and self._is_rare((x,))]
        return tuple(self._each(others, near))

    def _count(self, pool: LabelPool) -> int:
        return len(self._sample.part(self._rows.given(pool)))

    def _is_rare(self, pool: LabelPool) -> bool:
        """Whether few rows have these labels, or few groups do."""
        few_rows = self._rows.given(pool)[self._sample.rows].mean() <= RARE
        return bool(few_rows or self._count(pool) <= max(RARE * self._draws, ROOM))

    def _near_misses(self, pool: LabelPool) -> Criterion:
        """The cut goes by the tune rows that lack the labels, since their file may be balanced."""
        share = np.clip(1.1 * self._enough / self._draws, *NEAR_SHARES)
        scores = self._tune.nearness(pool).max(1)
        others = scores[~self._tune.given(pool)]
        cut = np.quantile(others, 1 - share, method="lower") if len(others) else scores.min()
        return Criterion(NEAR_MISSES, pool, coarse(cut))

    def _each(self, labels: Sequence[str], beside: Sequence[Criterion] = ()) -> list[Criterion]:
        """The near misses of each of these labels, or of none if that would be too many rows."""
        found = [self._near_misses((label,)) for label in labels]
        held = np.any([self._tune.members(each) for each in (*beside, *found)], 0)
        return found if held.mean() <= MOST_HELD else []


@cache
def enough_draws(tolerance: float, test: str, delta: Fraction) -> int:
    """The fewest with which a condition can pass `ROOM` losses at that tolerance."""
    suffice = partial(_can_pass, losses=ROOM, tolerance=exact(tolerance), test=test, delta=delta)
    most = 8
    while not suffice(most):
        most *= 2
    return bisect_left(range(most), True, key=suffice)


@cache
def least_tolerance(draws: int, losses: int, test: str, delta: Fraction) -> float:
    """The least at which so many losses pass, in whole percent. It is 1 if there is none."""
    tolerances = [Fraction(percent, 100) for percent in range(1, 100)]
    failing = bisect_left(tolerances, True, key=lambda x: _can_pass(draws, losses, x, test, delta))
    return (failing + 1) / 100


def _can_pass(draws: int, losses: int, tolerance: Fraction, test: str, delta: Fraction) -> bool:
    """The level is half of δ, which is about what a path gets."""
    sample = (np.arange(draws) < losses).astype(float)
    return passes(p_value(test, sample, tolerance, delta / 2), delta / 2)


def _allowance(tolerance: float, draws: int, delta: Fraction) -> float:
    """About the highest mean loss that passes."""
    if tolerance == 1:
        return 1.0
    losses = np.nan_to_num(special.bdtrik(float(delta) / 2, draws, tolerance))
    return float(max(losses, 0) + 0.5) / draws
