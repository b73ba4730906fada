"""Rows of a data file, under offramp's field names."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from offramp.data.formats import Source, records
from offramp.data.lines import name_of
from offramp.data.queries import requests
from offramp.data.records import Padding, Wanted, record_of, usable
from offramp.data.row import Row
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import (
    PAIR_NAMES,
    Query,
    Text,
    documents_in,
    image_in,
    parse_input,
)
from offramp.runtime.inputs.tables import is_missing, normalized, table_of, text_in

__all__ = [
    "Row",
    "Source",
    "has_groups",
    "kind_of",
    "parse_columns",
    "read_pairs",
    "read_rows",
    "source_of",
]

FIELDS = (
    "text",
    "text_pair",
    "image",
    "label",
    "references",
    "group",
    "id",
    "prompt_name",
    "top_k",
)
# Read in place of the first two from a file that has no `text`.
ALIASES = {
    name: field
    for first, seconds in PAIR_NAMES.items()
    for field, names in (("text", [first]), ("text_pair", seconds))
    for name in names
    if name != field
}


def source_of(data: Any) -> Source:
    """What `offramp.api` takes: a path, a table, or rows."""
    if isinstance(data, str | os.PathLike):
        return Path(data)
    if (table := table_of(data)) is not None:
        names, columns = [name for name, _ in table], (column for _, column in table)
        return [record_of(names, row) for row in zip(*columns, strict=True)]
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise OfframpError(
            f"expected a path, a list of rows or a table of columns, got {type(data).__name__}"
        )
    return list(data)


def parse_columns(assignments: Sequence[str]) -> dict[str, str]:
    """`FIELD=COLUMN` flags. An empty COLUMN ignores the file's column of that field's name."""
    columns = {}
    for assignment in assignments:
        field, equals, column = assignment.partition("=")
        role = ALIASES.get(field, field)
        if not equals or role not in FIELDS or (role, column) == ("text", ""):
            raise OfframpError(
                f"--column takes FIELD=COLUMN with a field among "
                f"{', '.join([*FIELDS, *ALIASES])}; got {assignment!r}"
            )
        columns[field] = normalized(column)
    return columns


def read_rows(
    source: Source,
    columns: Mapping[str, str],
    kind: Kind | None = None,
    usual: Mapping[str, str] | None = None,
    *,
    in_place: bool = False,
) -> Iterator[Row]:
    """Stream a file's rows. With a `kind`, each must be of it.

    A field that `columns` leaves out is read from its `usual` column, if the row has that. With
    `in_place`, an empty row is an input too, so that no answer moves up.
    """
    if kind is Kind.QUERIES:
        yield from requests(read_pairs(source, columns, usual))
        return
    folder = source.parent if isinstance(source, Path) else Path()
    for where, main, fields in _fields(source, columns, kind, usual, in_place):
        if main == "image":
            yield _row(_picture(usable(fields.get(main), where), folder, where), fields, where)
        else:
            yield _row(_texts(fields, where, kind), fields, where)


def read_pairs(
    source: Source,
    columns: Mapping[str, str],
    usual: Mapping[str, str] | None = None,
    *,
    in_place: bool = False,
) -> Iterator[Row]:
    """A reranker's rows, each of a query and one document. A list of documents gives several."""
    for where, _, fields in _fields(source, columns, Kind.PAIRS, usual, in_place):
        is_list = isinstance(second := usable(fields.get("text_pair"), where), list | tuple)
        if is_list and not second:
            raise OfframpError(f"{where}: the list of documents is empty")
        documents = second if is_list else [second]
        labels = _grades(fields.get("label")) if is_list else [fields.get("label")]
        if not isinstance(labels, list | tuple) or len(labels) != len(documents):
            labels = [None if labels is None else [labels]] * len(documents)  # which is no grade
        for document, label in zip(documents, labels, strict=True):
            pair = _texts(fields | {"text_pair": document}, where, Kind.PAIRS)
            yield replace(_row(pair, fields | {"label": label}, where), listed=is_list)


def has_groups(source: Source, columns: Mapping[str, str], kind: Kind) -> bool:
    """Whether the first row has a column named `group`, whatever `columns` says of it."""
    others = {field: column for field, column in columns.items() if field != "group"}
    return "group" in next(_fields(source, others, kind, None, False))[2]


def kind_of(rows: Sequence[Row]) -> Kind:
    """Refuses a mix of single texts and pairs."""
    kind = Kind.QUERIES if isinstance(rows[0].input, Query) else Kind.IMAGES
    if isinstance(rows[0].input, Text):
        kind = Kind.of_texts(any(getattr(row.input, "text_pair", None) for row in rows))
    for row in rows:
        parse_input(row.input, kind, row.where)
    return kind


def _fields(
    source: Source,
    columns: Mapping[str, str],
    kind: Kind | None,
    usual: Mapping[str, str] | None,
    in_place: bool,
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yields each record's place, the field that is its input, and its values by field."""
    asked = {ALIASES.get(field, field): column for field, column in columns.items()}
    usual = {field: column for field, column in (usual or {}).items() if field not in asked}
    asked |= {field: "" for field, column in usual.items() if not column}
    main = "image" if kind is Kind.IMAGES or (kind is None and asked.get("image")) else "text"
    inputs: tuple[str, ...] = (asked.get(main) or main,)
    if main == "text" and main not in asked:
        inputs = (*PAIR_NAMES, *["image"] * (kind is None))
    others = frozenset({*FIELDS, *ALIASES, *asked.values(), *usual.values()} - {*inputs, ""})
    names: dict[str, str] = {}
    for where, record in records(source, Wanted(inputs, others, bool(asked.get(main)), in_place)):
        required = [main]
        if not names:  # a column that was asked for by name must exist; a later row may lack it
            found = next((name for name in inputs if name in record), inputs[0])
            main = "image" if found == "image" and "image" in inputs else main
            names = _names(record, main, found, columns, asked)
            required = [main, *(field for field in asked if field in names)]
        for field in required:
            if names[field] not in record:
                raise OfframpError(
                    f"{where}: no column {names[field]!r} among {', '.join(record) or 'none'}. "
                    f"Name the column with --column {field}=NAME"
                )
        named = names | {field: name for field, name in usual.items() if name and name in record}
        fields = {field: record.get(name) for field, name in named.items()}
        has_lists = "documents" in (columns if "text_pair" in asked else [names.get("text_pair")])
        fields["padding"] = isinstance(record, Padding)
        if fields["padding"] and (has_lists or main == "image"):
            return  # it is no input, and no answer follows that could move up
        if has_lists:
            advice = "for one document a row, pass --column document=NAME"
            fields["text_pair"] = documents_in(fields.get("text_pair"), where, advice)
        yield where, main, {field: x for field, x in fields.items() if not is_missing(x)}
    if not names:
        raise OfframpError(f"{name_of(source)} has no rows")


def _names(
    record: Mapping[str, Any],
    main: str,
    found: str,
    columns: Mapping[str, str],
    asked: Mapping[str, str],
) -> dict[str, str]:
    """The column of each field. That of the second text goes with the name of the first."""
    first = next((name for name in PAIR_NAMES if name in columns), found)
    seconds = (*PAIR_NAMES.get(first, ()), "text_pair")
    second = next((name for name in seconds if name in record), seconds[0])
    names = {field: field for field in FIELDS} | {"text_pair": second} | dict(asked) | {main: found}
    return {field: name for field, name in names.items() if name}


def _grades(cell: Any) -> Any:
    """The list that a cell holds as JSON. Anything else stays as it is."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell) if isinstance(cell, str) and cell.strip() else cell or None
    return cell


def _texts(fields: dict[str, Any], where: str, kind: Kind | None) -> Any:
    text, text_pair = (text_in(usable(fields.get(name), where)) for name in ("text", "text_pair"))
    if text is None:
        raise OfframpError(f"{where}: the text is null")
    if kind is None and isinstance(text_pair, list):
        raise OfframpError(f"{where} has a list of documents, which needs --task reranking")
    request = {"text": text, "text_pair": text_pair}
    request["prompt_name"] = usable(fields.get("prompt_name"), where)
    return parse_input(request, kind or Kind.of_texts(text_pair is not None), where)


def _picture(value: Any, folder: Path, where: str) -> Any:
    value = image_in(value)
    if value == "":
        raise OfframpError(f"{where}: the image's cell is empty")
    if isinstance(value, str | Path) and not os.path.isfile(value := folder / value):  # noqa: PTH113
        raise OfframpError(f"{where}: no image file {str(value)[:200]!r}")
    return parse_input(value, Kind.IMAGES, where)


def _row(given: Any, fields: dict[str, Any], where: str) -> Row:
    """A label, an id or references that cannot be read are refused only where they are used."""
    label, group = fields.get("label"), usable(fields.get("group"), where)
    return Row(
        given,
        where,
        label=label.strip() or None if isinstance(label, str) else label,
        group=None if group is None else str(group).strip() or None,
        id=fields.get("id"),
        references=fields.get("references"),
        top_k=fields.get("top_k"),
        padding=fields["padding"],
    )
