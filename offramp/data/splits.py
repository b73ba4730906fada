"""Disjoint, seeded splits: fit the heads, tune the search, calibrate.

Rows are dealt in units. A unit is a group where the file has them, and otherwise one row.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from offramp.data.ledger import Ledger
from offramp.data.rows import Row
from offramp.runtime.errors import OfframpError

SEED = 0  # not an option: trying seeds until one passes would void the promise
SHARES = {"fit": 10, "tune": 3, "calibration": 7}
FEWEST = {"fit": 40, "tune": 12}
MOST = {"tune": 1_500, "calibration": 10_000}  # beyond these, time grows and little else
MOST_DECODED = {"tune": 400, "calibration": 2_000}  # a generator decodes them for each candidate

Unit = list[Row]


@dataclass(frozen=True)
class Splits:
    fit: list[Row]
    tune: list[Row]
    calibration: list[Unit]
    set_aside: int
    repeated_share: float  # among the calibration rows
    unseen_only: bool  # they stand only for inputs that the heads were not fitted on

    @property
    def calibration_rows(self) -> list[Row]:
        return _rows(self.calibration)

    @property
    def grouped(self) -> bool:
        return _grouped(self.calibration)


def split(
    data: Sequence[Row],
    calibration_data: Sequence[Row] | None,
    *,
    needed: int,
    distinct: bool = False,
    fresh: bool = False,
    ledger: Ledger | None = None,
    most_rows: Mapping[str, int] = MOST,
) -> Splits:
    """`needed` is the fewest calibration units that could pass. A `ledger` means no fitting."""
    pool, given = (_units(rows, distinct) for rows in (data, calibration_data or []))
    before, unseen_only = len(_rows(pool + given)), False
    if ledger is not None:
        pool, unseen_only = _unfitted(pool, ledger, fresh)
        if calibration_data is not None:
            given, unseen_only = _unfitted(given, ledger, fresh)
    taken = {mark for row in _rows(given) for mark in (row.key, row.group)} - {None}
    pool = _keeping(pool, lambda row: row.key not in taken and row.group not in taken)
    set_aside = before - len(_rows(pool + given))

    fewest = FEWEST | {"calibration": needed}
    shares = dict(SHARES)
    if ledger is not None:
        del shares["fit"]
    if calibration_data is not None:
        del shares["calibration"]
        _require(given, needed, "--calibration-data", set_aside if ledger else 0)
    portions = {name: Fraction(share, sum(shares.values())) for name, share in shares.items()}
    _require(pool, max(math.ceil(fewest[n] / p) for n, p in portions.items()), "--data", set_aside)

    dealt = {"calibration": given}
    size = len(pool)
    for name, most in most_rows.items():
        if name in portions:
            count = min(math.floor(size * portions[name]), max(most, 20 * fewest[name]))
            dealt[name], pool = pool[:count], pool[count:]
    tested = _rows(dealt["calibration"])
    return Splits(
        fit=_rows(pool) if ledger is None else [],
        tune=_rows(dealt["tune"]),
        calibration=dealt["calibration"],
        set_aside=set_aside,
        repeated_share=1 - len({row.key for row in tested}) / len(tested),
        unseen_only=unseen_only,
    )


def _units(rows: Sequence[Row], distinct: bool) -> list[Unit]:
    kept = list(rows)
    if distinct:
        copies = Counter(row.key for row in rows)
        kept = list({row.key: replace(row, copies=copies[row.key]) for row in rows}.values())
    rng = random.Random(SEED)
    rng.shuffle(kept)
    units: dict[Hashable, Unit] = {}
    for index, row in enumerate(kept):
        units.setdefault(index if row.group is None else row.group, []).append(row)
    # Again, since a large group is likelier to have turned up early.
    return rng.sample(list(units.values()), len(units))


def _unfitted(units: list[Unit], ledger: Ledger, fresh: bool) -> tuple[list[Unit], bool]:
    """Set aside what trained the heads. True if the rest stands only for unseen inputs.

    A file with every fitted row in it holds the export's own: just those copies go, and further
    ones are further draws. In any other file, a fitted input may be a copy or may have come up
    again. Dropping some copies would thin out frequent inputs and so test another distribution.
    All go and the promise narrows, unless the user says that the file is `fresh`.
    """
    present: Counter[str] = Counter()
    for row in _rows(units):
        present[ledger.digest(row.key)] += row.copies
    left, groups = Counter(ledger.fitted), set(ledger.fitted_groups)
    own_file = left <= present
    if fresh and not own_file:
        return units, False

    def is_new(row: Row) -> bool:
        digest = ledger.digest(row.key)
        left[digest] -= 1
        unfitted = left[digest] < 0 if own_file else digest not in ledger.fitted
        return unfitted and (row.group is None or ledger.digest(row.group) not in groups)

    kept = _keeping(units, is_new)
    return kept, not own_file and len(kept) < len(units)


def _keeping(units: list[Unit], test: Callable[[Row], bool]) -> list[Unit]:
    """The units whose rows all pass. Every row is tested, since `test` may count."""
    return [unit for unit in units if sum(map(test, unit)) == len(unit)]


def _require(units: list[Unit], needed: int, flag: str, set_aside: int) -> None:
    if len(units) < needed:
        noun, advice = "rows", "several times more make the bundle faster"
        if _grouped(units):
            noun, advice = "groups", "if the rows are independent, pass --column group="
        aside = f" after {set_aside:,} rows that overlap another split were set aside"
        raise OfframpError(
            f"too few {noun}: {flag} has {len(units):,}{aside if set_aside else ''}, and this "
            f"tolerance needs at least {needed:,}; {advice}"
        )


def _grouped(units: list[Unit]) -> bool:
    return any(unit[0].group is not None for unit in units)


def _rows(units: list[Unit]) -> list[Row]:
    return [row for unit in units for row in unit]
