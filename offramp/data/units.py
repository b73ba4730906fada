"""The units in which rows are dealt and tested: a group where there is one, or else one row."""

import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from offramp.data.rows import Row

SEED = 0  # not an option: trying seeds until one passes would void the promise

Unit = list[Row]


def shuffled_units(rows: Sequence[Row], distinct: bool) -> list[Unit]:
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


def without(units: Iterable[Unit], test: Callable[[Row], bool]) -> list[Unit]:
    """Takes rows out one by one. Dropping their whole groups would favour the small groups."""
    return list(filter(None, ([row for row in unit if not test(row)] for unit in units)))


def rows_of(units: Iterable[Unit]) -> list[Row]:
    return [row for unit in units for row in unit]


def are_groups(units: Iterable[Unit]) -> bool:
    return any(unit[0].group is not None for unit in units)
