"""Rows of a data file, under offramp's field names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offramp.data.formats import normalized, records
from offramp.runtime.errors import OfframpError
from offramp.runtime.tokenizer import Text, parse_input

FIELDS = ("text", "text_pair", "label", "references", "group", "id")
# Read in place of the first two from a file that has no `text`.
QUESTION = {"question": "text", "context": "text_pair"}


@dataclass(frozen=True, slots=True)
class Row:
    input: Text
    where: str  # file and line, for messages
    label: Any = None
    group: str | None = None
    id: Any = None
    references: Any = None
    copies: int = 1  # rows of the file that this one stands for

    @property
    def key(self) -> tuple[str, str]:
        """Equal for rows that give the model the same input."""
        return self.input.text, self.input.text_pair or ""


def parse_columns(assignments: Sequence[str]) -> dict[str, str]:
    """`FIELD=COLUMN` flags. An empty COLUMN ignores the file's column of that field's name."""
    columns = {}
    for assignment in assignments:
        field, equals, column = assignment.partition("=")
        role = QUESTION.get(field, field)
        if not equals or role not in FIELDS or (role, column) == ("text", ""):
            raise OfframpError(
                f"--column takes FIELD=COLUMN with a field among "
                f"{', '.join([*FIELDS, *QUESTION])}; got {assignment!r}"
            )
        columns[field] = normalized(column)
    return columns


def read_rows(path: Path, columns: Mapping[str, str], pairs: bool | None = None) -> Iterator[Row]:
    """Stream a file's rows. With `pairs`, each must be of that kind."""
    usual = {"text_pair": "context"} if "question" in columns else {}
    columns = {QUESTION.get(field, field): column for field, column in columns.items()}
    names = {field: field for field in FIELDS} | usual | columns
    names = {field: name for field, name in names.items() if name}
    unit = "row" if ".parquet" in path.name.lower() else "line"
    empty = True
    text_columns = [names["text"]] if "text" in columns else ["text", "question"]
    for number, record in records(path, text_columns):
        where = f"{path}, {unit} {number}"
        if empty and names["text"] not in record and text_columns[-1] in record:
            names |= {field: name for name, field in QUESTION.items() if field not in columns}
        # A column that was asked for by name must exist; a later row may leave it out.
        for field in names.keys() & ({"text", *columns} if empty else {"text"}):
            if names[field] not in record:
                raise OfframpError(
                    f"{where}: no column {names[field]!r} among {', '.join(record) or 'none'}. "
                    f"Name the column with --column {field}=NAME"
                )
        empty = False
        # pandas writes a missing value as NaN, the one value that differs from itself.
        fields = {field: record.get(name) for field, name in names.items()}
        yield _row({field: x for field, x in fields.items() if x == x}, where, pairs)
    if empty:
        raise OfframpError(f"{path} has no rows")


def check_kind(rows: Sequence[Row], pairs: bool) -> None:
    for row in rows:
        parse_input(row.input, pairs, row.where)


def _row(fields: dict[str, Any], where: str, pairs: bool | None) -> Row:
    text, text_pair, group = (_text(fields.get(name)) for name in ("text", "text_pair", "group"))
    if text is None:
        raise OfframpError(f"{where}: the text is null")
    label = fields.get("label")
    return Row(
        parse_input((text, text_pair), text_pair is not None if pairs is None else pairs, where),
        where,
        label=label.strip() or None if isinstance(label, str) else label,
        group=None if group is None else str(group).strip() or None,
        id=fields.get("id"),
        references=fields.get("references"),
    )


def _text(value: Any) -> Any:
    """A number in a text column is the text of that number, as it would be in a CSV file."""
    return str(value) if type(value) in (int, float) else value
