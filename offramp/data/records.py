"""A record is one row of a file, as a dict by column name."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from offramp.runtime.errors import OfframpError
from offramp.runtime.tables import normalized

Records = Iterator[tuple[int, dict[str, Any]]]  # each with the number of its line or row


class Wanted(NamedTuple):
    """The columns that a reader looks for."""

    inputs: tuple[str, ...]  # names that the input may have, the usual one first
    others: frozenset[str]  # of the other fields
    named: bool  # the user gave the input's name


@dataclass(frozen=True)
class Unusable:
    """Stands for a value that could not be read. It is an error only if the value is needed."""

    cause: str


def usable(value: Any, where: str) -> Any:
    if isinstance(value, Unusable):
        raise OfframpError(f"{where}: {value.cause}")
    return value


def record_of(columns: Iterable[Any], values: Iterable[Any]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for column, value in zip(map(normalized, map(str, columns)), values, strict=False):
        record[column] = (
            Unusable(f"two columns are named {column!r}") if column in record else value
        )
    return record
