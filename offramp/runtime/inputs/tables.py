"""Tables that a caller passes in place of a list of rows. Iterating one gives its column names."""

import ast
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from offramp.runtime.errors import OfframpError

Table = list[tuple[str, list[Any]]]  # columns by name; a name may occur twice
_STRING = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*+{quote}" for quote in "'\"")
_LIST = re.compile(rf"\s*\[\s*(?:(?:{_STRING})[\s,]*+)*+\]\s*")


@dataclass(frozen=True)
class Unusable:
    """Stands for a value that could not be read. It is an error only if the value is needed."""

    cause: str


def table_of(given: Any) -> Table | None:
    """Gives the columns of a frame, an Arrow table or a dict of lists, and else None.

    None of those libraries is imported, so each is known by its methods.
    """
    if isinstance(given, Mapping):
        return _of_mapping(given)
    if not hasattr(type(given), "columns"):
        return None
    if hasattr(given, "column_names") and hasattr(given, "to_pylist"):  # Arrow
        columns = zip(given.column_names, given.columns, strict=True)
        return [(name, converted(name, column.to_pylist, len(column))) for name, column in columns]
    if hasattr(type(given), "get_columns"):  # Polars
        return [(x.name, converted(x.name, x.to_list, len(x))) for x in given.get_columns()]
    if hasattr(given, "itertuples") and hasattr(given, "iat"):  # pandas has several missing values
        filled = given.astype(object).where(given.notna(), None)
        return [(str(name), _values(column)) for name, column in filled.items()]
    raise OfframpError(
        f"cannot read a {type(given).__name__} as a table; pass a list of its rows, or one column"
    )


def converted(name: str, to_list: Callable[[], Iterable[Any]], length: int) -> list[Any]:
    """A column's values as Python's."""
    try:
        return list(to_list())
    except (ValueError, OverflowError) as error:  # such as a time that Python cannot hold
        return [Unusable(f"cannot read the column {name!r}: {error}")] * length


def listed(cell: Any) -> Any:
    """The list that a cell holds as JSON, or as pandas writes one. Anything else stays as it is."""
    if isinstance(cell, str) and _LIST.fullmatch(cell):
        try:
            return json.loads(cell)
        except ValueError:  # one by one, since Python joins the strings of a list with no commas
            with suppress(ValueError, SyntaxError):
                return [ast.literal_eval(text) for text in re.findall(_STRING, cell)]
    return cell


def is_missing(cell: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return cell is None or (isinstance(cell, float) and cell != cell)


def text_in(cell: Any) -> Any:
    """A number in a text column is the text of that number, as it would be in a CSV file."""
    return str(cell) if type(cell) in (int, float) and not is_missing(cell) else cell


def is_table(given: Any) -> bool:
    return isinstance(given, Mapping) or hasattr(type(given), "columns")


def normalized(column: str) -> str:
    return "_".join(column.casefold().replace("-", " ").split())


def _of_mapping(given: Mapping[Any, Any]) -> Table | None:
    """A mapping with a single value among its values is one row."""
    if given and all(is_table(x) or hasattr(x, "column_names") for x in given.values()):
        if "image" in given:  # as the datasets library holds one picture
            return None
        raise OfframpError(
            f"expected rows or columns, got a mapping of tables ({', '.join(map(str, given))}); "
            "pass one of them, or a list for each column"
        )
    if not given or not all(map(_is_column, given.values())):
        return None
    table = [(str(name), _values(column)) for name, column in given.items()]
    if len({len(column) for _, column in table}) > 1:
        lengths = ", ".join(f"{name} has {len(column):,}" for name, column in table)
        raise OfframpError(f"the columns of a table must be equally long; {lengths}")
    return table


def _is_column(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)


def _values(column: Iterable[Any]) -> list[Any]:
    """NumPy's numbers and arrays become Python's."""
    return [value.tolist() if hasattr(value, "tolist") else value for value in column]
