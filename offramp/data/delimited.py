"""CSV and TSV as spreadsheets save them: any of four separators, and a title above the header."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, product

from offramp.data.lines import MAX_LINE
from offramp.data.records import Cells, Records, Wanted, filled
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.tables import normalized

SEPARATORS = ",;\t|"
HEADER_WITHIN = 30  # lines; what stands above the header is a title
LONGEST_TITLE = 5  # lines, above a single column, where rows look no different
COLUMN_NAME = re.compile(r'\s*"?[\w.-]+( \w+)?"?\s*')
NUMBER = re.compile(r"\s*[-+]?[\d.]+\s*")


def read_table(name: str, lines: Iterator[str], wanted: Wanted, usual: str) -> Records:
    """`usual` is the separator that is tried first."""
    top = list(islice(lines, HEADER_WITHIN))
    if not "".join(top).strip():
        return
    if (found := _find_header(name, [x.rstrip("\r\n") + "\n" for x in top], wanted, usual)) is None:
        first = next(line.strip() for line in top if line.strip())
        raise OfframpError(
            f"{name} has no column {wanted.inputs[0]!r}; its first line is {first[:80]!r}. "
            + _naming(wanted)
        )
    above, separator = found
    rows = _rows(name, top[above], chain(top[above:], lines), separator, above)
    yield from filled(rows if wanted.in_place else filter(_is_no_header, rows), wanted)


def _is_no_header(row: Cells) -> bool:
    """Files that were joined repeat their header. In a single column, it may as well be a text."""
    _, header, cells = row
    return cells != header or not "".join(header[1:]).strip()


def _rows(
    name: str, first: str, lines: Iterator[str], separator: str, above: int
) -> Iterator[Cells]:
    """A cell is kept as it is, unless the `first` line shows that a space follows separators."""
    spaced = first.rstrip(SEPARATORS + " \r\n").split(separator)[1:]
    skip = bool(spaced) and all(each.startswith(" ") for each in spaced)
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=skip)
    number = above + 1
    try:
        header = next(reader)
        width = max(i for i, column in enumerate(header, 1) if column.strip())
        number = above + reader.line_num + 1
        for cells in reader:
            if not "".join(cells).strip():
                if len(cells) >= width or width == 1:  # between wider rows, a blank line is none
                    yield number, header, cells
            else:
                if len(cells) < width or "".join(cells[len(header) :]).strip():
                    raise OfframpError(
                        f"{name}, line {number}: {len(cells)} field(s) under a header of {width}; "
                        f"put quotes around text that holds {separator!r} or a line break"
                    )
                if separator == "\t" and any(_holds_rows(cell, width) for cell in cells):
                    raise csv.Error("a quote seems to run over several rows")
                yield number, header, cells
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise OfframpError(
            f"{name}, line {number}: broken quoting ({error}); a field that starts with a quote "
            "must end with one, and double any inside"
        ) from None


def _find_header(
    name: str, top: Sequence[str], wanted: Wanted, usual: str
) -> tuple[int, str] | None:
    """The first line that names the input's column, and the separator under which it does.

    A title may hold a word such as "Question". So a line with no other sign of a header gives way
    to a later one that has the input's usual name.
    """
    found = [
        (index, separator, names)
        for (index, line), separator in product(enumerate(top), usual + SEPARATORS)
        if (names := [normalized(cell) for cell in cells_of(line, separator)])
        and set(names) & set(wanted.inputs)
    ]
    if not found:
        return None
    index, separator, names = found[0]
    if wanted.others.isdisjoint(names):
        index, separator, names = next((x for x in found if wanted.inputs[0] in x[2]), found[0])
    if not _is_title(top[:index], top[index], names, wanted):
        raise OfframpError(
            f"{name} has no column {wanted.inputs[0]!r} in its first line, and line "
            f"{index + 1}, which has that word, may be a row of data. {_naming(wanted)}, or "
            "delete the lines above the header"
        )
    return index, separator


def cells_of(line: str, separator: str) -> list[str]:
    csv.field_size_limit(MAX_LINE)
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [line]


def _is_title(above: Sequence[str], line: str, names: Sequence[str], wanted: Wanted) -> bool:
    """Whether the lines `above` are surely no header and rows, of which `line` would be one more.

    A title has nothing beyond its first cell, or reads as prose. Other lines look like rows. They
    pass if they are narrower than `line`, or if they stand apart and `line` gives a further sign of
    a header. Above a single column, the first line must not look like its name.
    """
    titles = [each for each in above if each.strip(SEPARATORS + " \n")]
    if not titles:
        return True
    if "".join(above).count('"') % 2 and '"' not in line and len(names) == 1:
        return False  # it lies inside a quoted cell
    widths = {each: len(cells_of(line, each)) for each in SEPARATORS}
    like_rows = [
        (len(cells), width)
        for each, (separator, width) in product(titles, widths.items())
        if width > 1 and "".join((cells := cells_of(each, separator))[1:]).strip()
        if separator + " " in line or separator + " " not in each or not above[-1].isspace()
    ]
    if any(map(NUMBER.fullmatch, names)) and like_rows:
        return False
    after_a_gap = not above[-1].strip(SEPARATORS + " \n")
    if max(widths.values()) == 1:
        is_name = COLUMN_NAME.fullmatch(titles[0]) and (len(titles) > 1 or " " not in titles[0])
        stands_apart = after_a_gap or not is_name
        return wanted.named or (stands_apart and len(titles) <= LONGEST_TITLE)
    if all(count < width for count, width in like_rows):
        return True
    return after_a_gap and (wanted.named or bool(wanted.others & set(names)))


def _holds_rows(cell: str, width: int) -> bool:
    """Many programs write TSV with no quoting, so a text's own quote can swallow the next rows."""
    return ("\n" in cell or "\r" in cell) and (width == 1 or "\t" in cell)


def _naming(wanted: Wanted) -> str:
    return (
        f"Name the column with --column {'image' if wanted.inputs == ('image',) else 'text'}=NAME"
    )
