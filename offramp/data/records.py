"""A record is one row of a file, as a dict by column name."""

import ast
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from offramp.runtime.errors import OfframpError
from offramp.runtime.tables import Unusable, normalized

Records = Iterator[tuple[int, dict[str, Any]]]  # each with the number of its line or row
_STRING = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*+{quote}" for quote in "'\"")
_LIST = re.compile(rf"\s*\[\s*(?:(?:{_STRING})[\s,]*+)*+\]\s*")


class Wanted(NamedTuple):
    """The columns that a reader looks for."""

    inputs: tuple[str, ...]  # names that the input may have, the usual one first
    others: frozenset[str]  # of the other fields
    named: bool  # the user gave the input's name


def usable(value: Any, where: str) -> Any:
    if isinstance(value, Unusable):
        raise OfframpError(f"{where}: {value.cause}")
    return value


def listed(cell: Any) -> Any:
    """The list that a cell holds as JSON, or as pandas writes one. Anything else stays as it is."""
    if isinstance(cell, str) and _LIST.fullmatch(cell):
        try:
            return json.loads(cell)
        except ValueError:  # one by one, since Python joins the strings of a list with no commas
            with suppress(ValueError, SyntaxError):
                return [ast.literal_eval(text) for text in re.findall(_STRING, cell)]
    return cell


def record_of(columns: Iterable[Any], values: Iterable[Any]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for column, value in zip(map(normalized, map(str, columns)), values, strict=False):
        record[column] = (
            Unusable(f"two columns are named {column!r}") if column in record else value
        )
    return record
