"""What offramp raises and warns with."""

import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import TypeVar

T = TypeVar("T")

# Control characters, and those that reorder a line or start another.
UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


class OfframpError(Exception):
    """Something the user can put right. The message is one line that names the cause."""

    def __str__(self) -> str:
        return printable(super().__str__(), kept="\n\t")


class OutputError(OfframpError):
    """The input was in order, and the model failed on it."""


class TooLargeError(OfframpError):
    """The input is past a limit on the work of one request."""


class OverloadError(OfframpError):
    """The queue is full. Nothing was queued, and a later try may succeed."""


class DeadlineError(OfframpError, TimeoutError):
    """A queued request's timeout passed before its answer."""


class OfframpWarning(UserWarning):
    """The call went on, but not in the way that the caller may assume."""


def warn(message: str) -> None:
    """An `OfframpWarning` that points at the first caller outside the runtime."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("offramp.runtime."):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), OfframpWarning, stacklevel=level)


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """A missing module stays an `ImportError`, and says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        error.add_note(f"This needs offramp's `{extra}` extra.")
        raise


def printable(text: str, kept: str = "") -> str:
    """Text from data or from a bundle must not steer a terminal, so such characters are escaped."""
    return UNPRINTABLE.sub(lambda x: x[0] if x[0] in kept else ascii(x[0])[1:-1], text)


def not_finite(where: str) -> OutputError:
    return OutputError(f"the model's output for {where} is not finite")


def look_up(table: Mapping[str, T], name: str, what: str) -> T:
    if name not in table:
        raise OfframpError(f"unsupported {what} {name!r}; supported: {', '.join(table)}")
    return table[name]


def require_count(name: str, value: object) -> int:
    if not isinstance(value, int | Integral) or int(value) < 1:
        raise OfframpError(f"{name} must be a whole number from 1, got {value!r}")
    return int(value)
