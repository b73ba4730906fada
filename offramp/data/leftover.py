"""What is left of a file for `calibrate` once the rows that trained the heads are set aside.

The rest must be a fair sample in a fair order. A fitted input in the file may be the very row that
trained the heads, or the same input come up again, and hashes cannot tell which. docs/data.md has
the cases.
"""

import math
import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from offramp.data.ledger import Ledger
from offramp.data.rows import Row
from offramp.data.units import SEED, Unit, rows_of, without
from offramp.runtime.errors import OfframpError

# A new sample does not hold every fitted row and also this many inputs exactly as often as the fit.
TELLING_MATCHES = 20
TELLING_DEVIATIONS = 3.5


class Leftover(NamedTuple):
    units: list[Unit]
    narrowed: bool = False  # they stand only for inputs and groups that `Ledger.is_spent` lets by


def leftover(units: list[Unit], ledger: Ledger, *, distinct: bool, fresh: bool) -> Leftover:
    """Raises where no part of the file is a fair sample of anything."""
    present = ledger.copies(rows := rows_of(units))
    if not _holds_the_export(rows, present, ledger, fresh):
        return Leftover(units) if fresh else unseen(units, ledger)
    if _holds_more(rows, ledger):
        return unseen(units, ledger)
    if ledger.deal is None and _repeats_were_skipped(present, ledger):
        raise OfframpError(
            "this bundle's export left out the inputs that --calibration-data has too, so the rest "
            "of this file is no fair sample; calibrate on that other file or on a new one with "
            "--fresh, or export again"
        )
    # Dealing rows took nearly every frequent input, so the distinct ones that are left are rare.
    if distinct and max(present.values()) > 1 and not _dealt_inputs(present, ledger):
        return unseen(units, ledger)
    rest = _less_the_spent_copies(units, ledger, distinct)
    # The first copies went, which left the rare inputs at the front.
    return Leftover(random.Random(SEED + 1).sample(rest, len(rest)))


def must_count_once(rows: Sequence[Row], ledger: Ledger, fresh: bool) -> bool:
    """Whether the fit chose among these rows by input, as `export --distinct` does.

    It took all copies of some inputs and left all copies of the others, so the rest is a sample
    only of distinct inputs. So does an export on a copy of this file without its repeats.
    """
    present = ledger.copies(rows)
    if max(present.values()) == 1 or present.keys().isdisjoint(ledger.fitted):
        return False
    holds = _holds_the_export(rows, present, ledger, fresh)
    if ledger.deal is None:
        return holds and _dealt_inputs(present, ledger)
    if fresh and not holds:
        return False
    return ledger.deal.distinct or (
        not ledger.is_exports_file(rows) and _repeats_were_skipped(present, ledger)
    )


def may_be_exports_file(rows: Sequence[Row], ledger: Ledger) -> bool:
    """A ledger with no deal knows its file only by the rows that were fitted."""
    if ledger.deal:
        return ledger.is_exports_file(rows)
    return _holds_the_export(rows, ledger.copies(rows), ledger, fresh=True)


def unseen(units: list[Unit], ledger: Ledger) -> Leftover:
    """Drops every copy of a fitted input. Dropping only some would thin out frequent ones."""
    if not any(map(ledger.among([*ledger.fitted, *ledger.fitted_groups]), rows_of(units))):
        return Leftover(units)
    return Leftover(without(units, ledger.is_spent()), narrowed=True)


def _holds_the_export(
    rows: Sequence[Row], present: Counter[str], ledger: Ledger, fresh: bool
) -> bool:
    """Where a few inputs make up all traffic, a new sample may hold every fitted row by chance."""
    spent = ledger.spent
    if not spent <= present:
        return False
    matches = sum(present[digest] == copies for digest, copies in spent.items())
    if matches >= min(TELLING_MATCHES, len(spent)):
        return True
    return ledger.is_exports_file(rows) if ledger.deal else not fresh


def _holds_more(rows: Sequence[Row], ledger: Ledger) -> bool:
    """Whether the export read only a part of this file, which need not have been a random one.

    It may have been the file without its repeats, or its first month, where the regular users are.
    With no deal, only fitted groups with more rows show it, of which the fit may cut one.
    """
    if ledger.deal:
        return not ledger.is_exports_file(rows)
    of_fitted_groups = filter(ledger.among(ledger.fitted_groups), rows)
    return len({x.group for x in of_fitted_groups if ledger.digest(x.key) not in ledger.fitted}) > 1


def _dealt_inputs(present: Counter[str], ledger: Ledger) -> bool:
    """Whether the export had `--distinct`. With no deal, it then took all or no copies."""
    if ledger.deal:
        return ledger.deal.distinct
    fitted = ledger.fitted
    return max(fitted.values()) > 1 and all(present[x] == n for x, n in fitted.items())


def _repeats_were_skipped(present: Counter[str], ledger: Ledger) -> bool:
    """Whether repeated inputs were fitted far less often than the others, beyond chance.

    That is the trace of an export on a file without its repeats, and of `--calibration-data` in a
    ledger that does not record its deal.
    """
    repeated = {digest: copies for digest, copies in present.items() if copies > 1}
    repeats, singles = sum(repeated.values()), len(present) - len(repeated)
    if not (repeats and singles):
        return False
    spent = ledger.spent & present
    fitted, of_repeats = spent.total(), sum(spent[digest] for digest in repeated)
    share, power = fitted / present.total(), 2 if _dealt_inputs(present, ledger) else 1
    spread = sum(copies**power for copies in repeated.values()) / repeats**2 + 1 / singles
    gap = (fitted - of_repeats) / singles - of_repeats / repeats
    return gap > TELLING_DEVIATIONS * math.sqrt(share * (1 - share) * spread)


def _less_the_spent_copies(units: list[Unit], ledger: Ledger, distinct: bool) -> list[Unit]:
    """Groups go by their names, so that one which only shares an input with them stays."""
    in_spent_group = ledger.among(ledger.spent_groups)
    left = ledger.spent - ledger.copies(filter(in_spent_group, rows_of(units)))
    rest = without(units, in_spent_group)
    if distinct:
        return without(rest, ledger.among(left))
    kept = []
    for unit in rest:
        if len(unit) == 1 and left[digest := ledger.digest(unit[0].key)]:
            left[digest] -= 1
        else:
            kept.append(unit)
    if left.total():
        raise OfframpError(
            "rows of these groups trained the heads, in an export that did not group them so, "
            "which leaves no fair sample of groups; export again with these groups, or calibrate "
            "on new ones"
        )
    return kept
