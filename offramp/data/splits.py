"""Disjoint, seeded splits: fit the heads, tune the search, calibrate."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from offramp.data.ledger import Deal, Ledger
from offramp.data.leftover import leftover, must_count_once, unseen
from offramp.data.rows import Row
from offramp.data.units import Unit, are_groups, rows_of, shuffled_units, without
from offramp.runtime.errors import OfframpError

SHARES = {"fit": 10, "tune": 3, "calibration": 7}
FEWEST = {"fit": 40, "tune": 12}
FEWEST_ONCE = 0.25  # of the distinct inputs, for a file to pass as traffic unasked
# Nor do many inputs of traffic share one number of repeats: so many, with that many times the rows.
MANY_ALIKE, TIMES_THE_SINGLE = 10, 4
MOST = {"tune": 1_500, "calibration": 10_000}  # beyond these, time grows and little else
MOST_DECODED = {"tune": 400, "calibration": 2_000}  # a generator decodes them for each candidate


@dataclass(frozen=True)
class Splits:
    fit: list[Row]
    tune: list[Row]
    calibration: list[Unit]
    set_aside: int
    repeated_share: float  # among the calibration rows
    unseen_only: bool  # they stand only for inputs that the heads were not fitted on
    distinct: bool  # each input counts once
    why_distinct: str | None  # a warning, where the user did not ask for that
    shuffled: list[Row]  # all of `--data` in the order of the deal, with what was set aside
    two_files: bool = False  # the calibration rows come from a file of their own
    untrained_only: bool = False  # they stand only for inputs that `finetune` did not train on

    @property
    def calibration_rows(self) -> list[Row]:
        return rows_of(self.calibration)

    @property
    def grouped(self) -> bool:
        return are_groups(self.calibration)

    def recorded(self, ledger: Ledger, used: int) -> Ledger:
        """The ledger of an export whose heads learned from the first `used` fit rows.

        Rows that were set aside between those count as spent too. Otherwise the rest of the file
        would hold all of its frequent inputs and only some of its rare ones.
        """
        fit = self.fit[:used]
        places = {id(row): place for place, row in enumerate(self.shuffled)}
        stretch = self.shuffled[places[id(fit[0])] : places[id(fit[-1])] + 1]
        trained = set(map(id, fit))
        skipped = [row for row in stretch if id(row) not in trained]
        deal = Deal(
            fingerprint=ledger.fingerprint(self.shuffled),
            distinct=self.distinct,
            skipped=ledger.copies(skipped),
            skipped_groups=ledger.groups(skipped),
        )
        return ledger.with_fit(fit, deal)


def split(
    data: Sequence[Row],
    calibration_data: Sequence[Row] | None,
    *,
    needed: int,
    distinct: bool | None = False,
    fresh: bool = False,
    ledger: Ledger | None = None,
    most_rows: Mapping[str, int] = MOST,
) -> Splits:
    """`needed` is the fewest calibration units that could pass. A `ledger` means no fitting.

    `distinct` is None where the user has not said whether repeats are real traffic.
    """
    why_distinct = None if distinct else _why_distinct(calibration_data or data, ledger, fresh)
    unasked, distinct = distinct is None, bool(distinct or why_distinct)
    pool, given = (shuffled_units(rows, distinct) for rows in (data, calibration_data or []))
    if unasked:
        _refuse_copies(given or pool, "--calibration-data" if given else "--data")
    shuffled, before, unseen_only = rows_of(pool), len(rows_of(pool + given)), False
    if ledger is not None and calibration_data is None:
        pool, unseen_only = leftover(pool, ledger, distinct=distinct, fresh=fresh)
    elif ledger is not None:
        given, unseen_only = leftover(given, ledger, distinct=distinct, fresh=fresh)
        pool = _for_tuning(pool, ledger, distinct, fresh)
    taken = {mark for row in rows_of(given) for mark in (row.key, row.group)} - {None}
    pool = without(pool, lambda row: row.key in taken or row.group in taken)
    set_aside = before - len(rows_of(pool + given))
    if distinct:
        kept = _one_spacing(data) | _one_spacing(calibration_data or [])
        pool, given = (without(x, lambda row: row.key != kept[row.words]) for x in (pool, given))

    fewest = FEWEST | {"calibration": needed}
    shares = dict(SHARES)
    if ledger is not None:
        del shares["fit"]
    if calibration_data is not None:
        del shares["calibration"]
        _require(given, needed, "--calibration-data", set_aside if ledger else 0, unseen_only)
    portions = {name: Fraction(share, sum(shares.values())) for name, share in shares.items()}
    enough = max(math.ceil(fewest[name] / portion) for name, portion in portions.items())
    _require(pool, enough, "--data", set_aside, unseen_only)

    dealt = {"calibration": given}
    size = len(pool)
    for name, most in most_rows.items():
        if name in portions:
            count = min(math.floor(size * portions[name]), max(most, 20 * fewest[name]))
            dealt[name], pool = pool[:count], pool[count:]
    tested = rows_of(dealt["calibration"])
    return Splits(
        fit=rows_of(pool) if ledger is None else [],
        tune=rows_of(dealt["tune"]),
        calibration=dealt["calibration"],
        set_aside=set_aside,
        repeated_share=1 - len({row.words for row in tested}) / len(tested),
        unseen_only=unseen_only,
        distinct=distinct,
        why_distinct=why_distinct,
        shuffled=shuffled,
        two_files=calibration_data is not None,
    )


def _why_distinct(rows: Sequence[Row], ledger: Ledger | None, fresh: bool) -> str | None:
    if any(row.merged for row in rows):
        return (
            "some queries recur with other candidates, and their requests cannot be told apart, so "
            "each query counts once; to weigh them as traffic does, give each request its own "
            "`group`, or one row with a list of `documents`"
        )
    if ledger is not None and must_count_once(rows, ledger, fresh):
        return (
            "each input counts once, since the export counted these once and took all copies of "
            "some; to weigh them as traffic does, calibrate on a new sample with --fresh"
        )
    return None


def _one_spacing(rows: Sequence[Row]) -> dict[tuple[str, ...], tuple[str, str]]:
    """Picks one of the inputs that differ only in white space, whatever the rows' order."""
    return {row.words: row.key for row in sorted(rows, key=lambda row: row.key, reverse=True)}


def _refuse_copies(units: list[Unit], flag: str) -> None:
    """A sample of traffic has a tail of inputs that occur once, and a file of copies has none."""
    counts = Counter(frozenset(row.words for row in unit) for unit in units)
    by_repeats = Counter(counts.values())
    once, alike = by_repeats[1], (n * x for n, x in by_repeats.items() if x >= MANY_ALIKE)
    if once < FEWEST_ONCE * len(counts) or max(alike, default=0) > TIMES_THE_SINGLE * once:
        noun = "groups" if are_groups(units) else "rows"
        raise OfframpError(
            f"{flag} looks like copies, and not like a sample of traffic: its {len(units):,} "
            f"{noun} repeat {len(counts):,} distinct ones, of which {once:,} occur just once. Pass "
            "--distinct to count each input once, or --no-distinct if every repeat was a real "
            "request"
        )


def _for_tuning(units: list[Unit], ledger: Ledger, distinct: bool, fresh: bool) -> list[Unit]:
    """No promise rests on these rows, so a sample that is not fair will do."""
    try:
        return leftover(units, ledger, distinct=distinct, fresh=fresh).units
    except OfframpError:
        return unseen(units, ledger).units


def _require(units: list[Unit], needed: int, flag: str, set_aside: int, narrowed: bool) -> None:
    if len(units) < needed:
        noun, advice = "rows", "several times more make the bundle faster"
        if are_groups(units):
            noun, advice = "groups", "if the rows are independent, pass --column group="
        if narrowed:
            advice = "if the file is a new sample of traffic, pass --fresh"
        aside = f" after {set_aside:,} rows that overlap another split were set aside"
        raise OfframpError(
            f"too few {noun}: {flag} has {len(units):,}{aside if set_aside else ''}, and this "
            f"tolerance needs at least {needed:,}; {advice}"
        )
