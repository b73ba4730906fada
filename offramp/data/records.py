"""A record is one row of a file, as a dict by column name."""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import Any, NamedTuple

from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.tables import Unusable, normalized

Records = Iterator[tuple[int, dict[str, Any]]]  # each with the number of its line or row
Cells = tuple[int, list[str], list[str]]  # a line's number, the columns' names, and its cells


class Wanted(NamedTuple):
    """The columns that a reader looks for."""

    inputs: tuple[str, ...]  # names that the input may have, the usual one first
    others: frozenset[str]  # of the other fields
    named: bool  # the user gave the input's name
    in_place: bool = False  # an empty row is an input, since answers are matched to rows by place


class Padding(dict[str, Any]):
    """A row of bare separators or spaces at a file's end, where spreadsheets leave them."""


def usable(value: Any, where: str) -> Any:
    if isinstance(value, Unusable):
        raise OfframpError(f"{where}: {value.cause}")
    return value


def filled(rows: Iterable[Cells], wanted: Wanted) -> Records:
    """The rows as records. An empty one is kept only `in_place`.

    A blank line has no cells, and at the end it is no row. A quoted empty cell is always one.
    """
    waiting: list[tuple[int, dict[str, Any], bool]] = []
    for number, columns, cells in rows:
        if (has_text := bool("".join(cells).strip())) or wanted.in_place:
            values = cells if has_text else chain(cells, repeat(""))
            waiting.append((number, record_of(columns, values), not cells))
        if has_text or cells == [""]:
            yield from ((place, record) for place, record, _ in waiting)
            waiting.clear()
    while waiting and waiting[-1][2]:
        waiting.pop()
    yield from ((place, Padding(record)) for place, record, _ in waiting)


def record_of(columns: Iterable[Any], values: Iterable[Any]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for column, value in zip(map(normalized, map(str, columns)), values, strict=False):
        record[column] = (
            Unusable(f"two columns are named {column!r}") if column in record else value
        )
    return record
