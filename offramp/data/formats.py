"""Where rows come from. Each reader streams records, with their places for messages."""

import csv
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

from offramp.data.delimited import HEADER_WITHIN, SEPARATORS, cells_of, read_table
from offramp.data.lines import STDIN, Piped, name_of, opened, pieces, whole_lines
from offramp.data.records import Records, Wanted, filled, record_of
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.tables import converted, normalized

Source = Path | Sequence[Any]  # a file, standard input, a folder of images, or the rows themselves
Placed = Iterator[tuple[str, dict[str, Any]]]
Reader = Callable[[str, Iterator[str], Wanted], Placed]  # of a text's name and its `pieces`

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
MAX_ARRAY = 500_000_000  # characters of a JSON array, which is read whole
LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{"\]])')


def records(source: Source, wanted: Wanted) -> Placed:
    """Column names come back `normalized`, and empty rows as `filled` leaves them."""
    if isinstance(source, Piped) or source == STDIN:
        parts = iter(source) if isinstance(source, Piped) else pieces(STDIN)
        yield from _piped(name_of(STDIN), parts, wanted)
    elif not isinstance(source, Path):
        yield from ((f"row {n}", _given(row, wanted)) for n, row in enumerate(source))
    elif source.is_dir() and "image" in wanted.inputs and (pictures := _pictures(source)):
        for path in pictures:
            yield str(path), {"image": path.absolute(), "id": path.relative_to(source).as_posix()}
    else:
        yield from _of_file(source, wanted)


def rereadable(source: Source) -> Source:
    return Piped(pieces(STDIN)) if source == STDIN else source


def _given(row: Any, wanted: Wanted) -> dict[str, Any]:
    if isinstance(row, Mapping):
        return record_of(row, row.values())
    if isinstance(row, tuple | list) and len(row) == 2:
        return {wanted.inputs[0]: row[0], "text_pair": row[1]}
    is_image = isinstance(row, bytes | Path) or hasattr(row, "getexif")
    return {"image" if is_image else wanted.inputs[0]: row}


def _pictures(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    return sorted(
        path for path in found if not any(x.startswith(".") for x in path.relative_to(folder).parts)
    )


def _of_file(path: Path, wanted: Wanted) -> Placed:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not path.is_file():
        raise OfframpError(f"{path}: {'is a folder' if path.is_dir() else 'no such file'}")
    if suffix not in (known := [*OF_TEXT, ".parquet"]):
        raise OfframpError(f"{path}: unknown file type; expected {', '.join(known)}, or .gz")
    try:
        if suffix == ".parquet":
            yield from _placed(f"{path}, row", _parquet(path, wanted))
        else:
            yield from OF_TEXT[suffix](str(path), pieces(path), wanted)
    except (OSError, EOFError, zlib.error) as error:
        raise OfframpError(f"{path}: cannot read it: {error}") from None


def _placed(place: str, numbered: Records) -> Placed:
    return ((f"{place} {number}", record) for number, record in numbered)


def _peek(parts: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """The first lines, and all of them."""
    top = list(islice(parts, HEADER_WITHIN))
    return top, chain(top, parts)


def _piped(name: str, parts: Iterator[str], wanted: Wanted) -> Placed:
    """There is no extension, so the first lines say what it is."""
    top, parts = _peek(parts)
    if LOOKS_LIKE_JSON.match("".join(top)):
        return _json(name, parts, wanted)
    lines = [line for line in top if line.strip()]
    if lines and normalized(lines[0]) in wanted.inputs:
        return _table(",", name, parts, wanted)
    if separator := next((each for each in SEPARATORS if _are_alike(lines, each)), None):
        return _table(separator, name, parts, wanted)
    return _txt(name, parts, wanted)


def _are_alike(lines: Sequence[str], separator: str) -> bool:
    """Whether all rows have as many cells, and the first has no space after its separators."""
    try:
        widths = [len(cells) for cells in csv.reader(lines, delimiter=separator)]
    except csv.Error:
        return False
    widths = widths[: max(2, len(widths) - 1)]  # the last may be cut off inside a quoted cell
    return len(widths) > 1 and 1 < min(widths) == max(widths) and separator + " " not in lines[0]


def _txt(name: str, parts: Iterator[str], wanted: Wanted) -> Placed:
    """A text a line. But spreadsheets give their tab-separated files this extension too."""
    top, parts = _peek(parts)
    texts = [line.strip() for line in top if line.strip()]
    for (index, line), separator in product(enumerate(texts), SEPARATORS):
        names = {normalized(cell) for cell in cells_of(line, separator)}
        has_input, has_other = bool(names & {*wanted.inputs}), bool(names & wanted.others)
        if separator + " " in line and not has_other:
            continue  # prose
        if index:  # below a title
            is_header = has_input and _are_alike(texts[index:], separator)
        else:
            is_header = has_input or (has_other and all(map(str.isidentifier, names)))
        if len(names) > 1 and is_header:
            return _table(separator, name, parts, wanted)
    if sum("\t" in line for line in texts) > max(1, len(texts) / 2):
        return _table("\t", name, parts, wanted)
    lines = enumerate((line.rstrip("\r\n") for line in whole_lines(name, parts)), 1)
    rows = ((number, [wanted.inputs[0]], [line] if line else []) for number, line in lines)
    return _placed(f"{name}, line", filled(rows, wanted))


def _table(usual: str, name: str, parts: Iterator[str], wanted: Wanted) -> Placed:
    return _placed(f"{name}, line", read_table(name, whole_lines(name, parts), wanted, usual))


def _json(name: str, parts: Iterator[str], wanted: Wanted) -> Placed:
    """Reads one array of rows, or an object on each line."""
    top, parts = _peek(parts)
    if "".join(top).lstrip().startswith("["):
        rows = _parsed(_joined(name, parts), name)
        if rows and isinstance(rows[0], list) and rows[0][:1] == [wanted.inputs[0]]:
            raise OfframpError(f"{name} begins with a header; write each row as a JSON object")
        yield from ((f"{name}, item {n}", _given(x, wanted)) for n, x in enumerate(rows, 1))
        return
    for number, line in enumerate(whole_lines(name, parts), 1):
        if line.strip():
            if not isinstance(row := _parsed(line.rstrip(), name, number), dict):
                raise OfframpError(f"{name}, line {number}: expected one JSON object a line")
            yield f"{name}, line {number}", record_of(row, row.values())


def _joined(name: str, parts: Iterator[str]) -> str:
    kept, size = [], 0
    for part in parts:
        kept.append(part)
        if (size := size + len(part)) > MAX_ARRAY:
            raise OfframpError(
                f"{name}: a JSON array may have {MAX_ARRAY:,} characters; write one object a line"
            )
    return "".join(kept)


def _parsed(text: str, name: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        number, cause = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise OfframpError(f"{name}, line {number}: not valid JSON ({cause})") from None


def _parquet(path: Path, wanted: Wanted) -> Records:
    try:
        import pyarrow.parquet
    except ImportError:
        raise OfframpError(f"reading {path} needs offramp's `parquet` extra (pyarrow)") from None

    def values(name: str, column: Any) -> list[Any]:
        if normalized(name) not in {*wanted.inputs, *wanted.others}:
            return [None] * len(column)
        return converted(name, column.to_pylist, len(column))

    with opened(path, "rb") as file:
        try:
            number = 0
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(1024):
                names = batch.schema.names
                for row in zip(*map(values, names, batch.columns), strict=True):
                    yield (number := number + 1), record_of(names, row)
        except pyarrow.ArrowException as error:
            raise OfframpError(f"{path}: cannot read it as Parquet: {error}") from None


OF_TEXT: dict[str, Reader] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": partial(_table, ","),
    ".tsv": partial(_table, "\t"),
    ".txt": _txt,
}
