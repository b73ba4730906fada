"""The text of a data file or of standard input, a line at a time."""

import gzip
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import MAX_CHARACTERS

STDIN = Path("-")
MAX_LINE = 16 * MAX_CHARACTERS  # two texts of the limit, with every character escaped


class Piped(list[str]):
    """The `pieces` of standard input, kept for a command that reads its data twice."""


def opened(path: Path, mode: str, **options: Any) -> IO[Any]:
    if path == STDIN:
        return open(sys.stdin.fileno(), mode, closefd=False, **options)
    opener: Callable[..., IO[Any]] = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def pieces(path: Path) -> Iterator[str]:
    """Yields a file's lines with their endings. One that is over `MAX_LINE` comes in parts."""
    try:
        with opened(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield from iter(lambda: file.readline(MAX_LINE), "")
    except UnicodeDecodeError:
        raise OfframpError(f"{name_of(path)} is not UTF-8 text; save it as UTF-8") from None


def whole_lines(name: str, parts: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(parts, 1):
        if len(line) == MAX_LINE:
            raise OfframpError(f"{name}, line {number}: over {MAX_LINE:,} characters long")
        yield line


def name_of(source: object) -> str:
    """Names a source of rows for a message."""
    if isinstance(source, Piped) or source == STDIN:
        return "standard input"
    return str(source) if isinstance(source, Path) else "the data"
