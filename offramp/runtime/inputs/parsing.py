"""Callers' inputs, checked before anything runs."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from offramp.runtime.bundle.schema import Kind
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.tables import (
    Table,
    is_missing,
    is_table,
    listed,
    normalized,
    table_of,
    text_in,
)

MAX_CHARACTERS = 1_000_000
MAX_DOCUMENTS = 10_000
# The names that the first of two texts may have, and those of the second that go with each.
PAIR_NAMES = {"text": ("text_pair",), "question": ("context",), "query": ("documents", "document")}

Input = Any  # as a caller gives it; docs/commands.md lists the forms


class Text(NamedTuple):
    text: str
    text_pair: str | None = None

    @property
    def key(self) -> tuple[str, str]:
        """A key that is equal for inputs that the model cannot tell apart."""
        return self.text, self.text_pair or ""


class Prompted(Text):
    """A text that names one of an embedding model's prompts."""

    prompt_name: str


class Query(NamedTuple):
    text: str
    documents: tuple[str, ...]
    top_k: int | None = None  # the length of the list; None: all documents

    @property
    def key(self) -> tuple[str, str]:
        return self.text, json.dumps(sorted(self.documents))


@dataclass(frozen=True, eq=False)
class Picture:
    source: Any  # a path, a file's bytes or a PIL image

    @cached_property
    def key(self) -> tuple[str, str]:
        """A key made of the content, so that a copy under another name is the same input."""
        if isinstance(content := self.source, Path):
            content = content.read_bytes()
        content = content if isinstance(content, bytes) else content.tobytes()
        return hashlib.sha256(content).hexdigest(), ""


Parsed = Text | Query | Picture


def characters_of(given: Parsed) -> float:
    """How much there is to tokenize, with one more for each row. An image is never quick."""
    if isinstance(given, Picture):
        return math.inf
    others = given.documents if isinstance(given, Query) else [given.text_pair or ""]
    return sum(len(given.text) + len(each) + 1 for each in others or [""])


def parse_inputs(inputs: Iterable[Input] | Input, kind: Kind, most: int | None = None) -> list[Any]:
    """One string, mapping or image is a batch of one, and a table is its rows."""
    if kind is Kind.TEXTS and type(inputs) is list and len(inputs) == 1 and type(inputs[0]) is str:
        return [Text(_checked(inputs[0], "input 0"))]  # the usual call, with no time to lose
    if (table := table_of(inputs)) is not None:
        inputs = _rows_of(table)
        if kind is Kind.QUERIES:
            _refuse_split_queries(inputs)
    if isinstance(inputs, str | Mapping) or (kind is Kind.IMAGES and _is_image(inputs)):
        inputs = [inputs]
    if isinstance(inputs, bytes) or not isinstance(inputs, Iterable):
        raise OfframpError(f"expected a list of inputs, got {type(inputs).__name__}")
    items: list[object] = list(islice(inputs, most and most + 1))
    if most and len(items) > most:
        raise OfframpError(
            f"more than {most:,} inputs in one call, which is all that the queue holds"
        )
    return [parse_input(item, kind, f"input {index}") for index, item in enumerate(items)]


def parse_input(item: object, kind: Kind, where: str) -> Any:
    if kind is Kind.IMAGES:
        return _picture(item, where)
    if kind is Kind.QUERIES:
        return _query(item, where)
    text, text_pair = _halves(item, where)
    row = Text(_checked(text, where), None if text_pair is None else _checked(text_pair, where))
    if kind is Kind.PAIRS and row.text_pair is None:
        raise OfframpError(f"{where} has no text_pair, and this bundle takes pairs of texts")
    if kind is Kind.TEXTS and row.text_pair:
        raise OfframpError(f"{where} has a text_pair, and this bundle takes single texts")
    name = (
        item.get("prompt_name") if isinstance(item, Mapping) else getattr(item, "prompt_name", "")
    )
    if not is_missing(name) and str(name).strip():
        row = Prompted(*row)
        row.prompt_name = str(name).strip()
    return row


def documents_in(cell: Any, where: str, advice: str) -> Any:
    """Read as one document, a list in a cell would make a request that no order can get wrong."""
    if isinstance(found := listed(cell), str):
        raise OfframpError(
            f"{where}: `documents` must be a list of texts, as JSON or as pandas writes it; "
            + advice
        )
    return found


def _rows_of(table: Table) -> list[dict[str, Any]]:
    names = [normalized(name) for name, _ in table]
    used = {"image", "top_k", "prompt_name", *PAIR_NAMES, *chain(*PAIR_NAMES.values())}
    if twice := [name for name in names if name in used and names.count(name) > 1]:
        raise OfframpError(f"two columns are named {twice[0]!r}")
    if not {"image", *PAIR_NAMES} & set(names):
        raise OfframpError(f"the table has no column 'text' among {', '.join(names) or 'none'}")
    texts = used - {"image", "top_k", "documents"}
    columns = (
        map(text_in, column) if name in texts else column
        for name, (_, column) in zip(names, table, strict=True)
    )
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _refuse_split_queries(rows: list[dict[str, Any]]) -> None:
    """Refuses a table that repeats a query, since each row would be ranked by itself."""
    first: dict[str, int] = {}
    for index, row in enumerate(rows):
        query, document = _halves(row, f"input {index}")
        if "query" in row:  # text under `documents` is read as a list
            document = row.get("document") if row.get("documents") is None else None
        is_pair = isinstance(query, str) and isinstance(document, str)
        if is_pair and (earlier := first.setdefault(str(query), index)) != index:
            raise OfframpError(
                f"input {index} repeats the query of the table's row {earlier}, and each row is "
                "ranked alone; give each query one row, with a list under `documents`"
            )


def _halves(item: object, where: str) -> tuple[object, object]:
    if isinstance(item, Mapping):
        if (first := next((name for name in PAIR_NAMES if name in item), None)) is None:
            raise OfframpError(f"{where} has no 'text' key")
        return item[first], next((item[name] for name in PAIR_NAMES[first] if name in item), None)
    if isinstance(item, tuple | list) and len(item) == 2:
        return item[0], item[1]
    return item, None


def _query(item: object, where: str) -> Query:
    text: object
    documents: object
    if isinstance(item, Query):
        text, documents, top_k = item
    elif isinstance(item, Mapping) and "query" in item:
        text, documents, top_k = item["query"], item.get("documents"), item.get("top_k")
        documents = documents_in(documents, where, "a single one may be named `document`")
        documents = item.get("document") if documents is None else documents
    else:
        text, documents = _halves(item, where)
        top_k = item.get("top_k") if isinstance(item, Mapping) else None
        documents = documents if isinstance(item, Mapping) else listed(documents)
    if isinstance(documents, str):
        documents = (documents,)
    if is_table(documents) or isinstance(documents, bytes) or not isinstance(documents, Iterable):
        raise OfframpError(f"{where} has no list of documents, and this bundle ranks them")
    if len(documents := list(islice(documents, MAX_DOCUMENTS + 1))) > MAX_DOCUMENTS:
        raise OfframpError(f"{where} has more than {MAX_DOCUMENTS:,} documents, which is the limit")
    checked = (_checked(each, f"{where}, document {n}") for n, each in enumerate(documents))
    return Query(_checked(text, where), tuple(checked), top_k_in(top_k, where))


def top_k_in(cell: Any, where: str) -> int | None:
    """A file holds a number as text, and pandas holds a column with gaps as floats."""
    if is_missing(cell) or not (written := str(cell).strip().removesuffix(".0")):
        return None
    if not re.fullmatch("[1-9][0-9]{0,18}", written):
        raise OfframpError(f"{where}: top_k must be a whole number from 1, got {cell!r}")
    return int(written)


def _picture(item: object, where: str) -> Picture:
    if isinstance(item, Picture):
        return item
    source = image_in(item.get("image", item) if isinstance(item, Mapping) else item)
    if not _is_image(source):
        raise OfframpError(
            f"{where}: expected a path, bytes or a PIL image, got {type(source).__name__}"
        )
    return Picture(Path(source) if isinstance(source, str | os.PathLike) else source)


def image_in(cell: Any) -> Any:
    """The datasets library holds a picture as a mapping, with its bytes or its path."""
    return (cell.get("bytes") or cell.get("path")) if isinstance(cell, Mapping) else cell


def _is_image(item: object) -> bool:
    return isinstance(item, str | os.PathLike | bytes) or hasattr(item, "getexif")


def _checked(text: object, where: str) -> str:
    if not isinstance(text, str):
        raise OfframpError(f"{where}: expected a string, got {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise OfframpError(f"{where} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise OfframpError(f"{where} has a lone surrogate at character {error.start}") from None
    return text
