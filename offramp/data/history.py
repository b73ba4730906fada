"""Uses of rows that a bundle's ledger does not hold. Their hashes lie in the user's cache folder,
under a name that the bundle's copies share.

Rows are `profiled` if a report drew its curve of speed against tolerance from them, since a
tolerance that was chosen by their losses cannot be certified on them. They are `calibrated` here if
a bundle that this one replaced was tested on them, or this one was while its key was missing.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from offramp.data.keys import write_private
from offramp.data.ledger import Ledger
from offramp.data.rows import Row
from offramp.runtime.bundle.files import AnyBundle
from offramp.runtime.cache import CACHE_VARIABLE, cache_folder
from offramp.runtime.errors import warn

Use = Literal["profiled", "calibrated"]  # the name of a file with a key, and hashes under it
REPLACED = "replaced"  # the name of a file that names the history before this one


def remember(bundle: AnyBundle, use: Use, rows: Iterable[Row]) -> None:
    record = Ledger().with_calibration(rows)
    _write(bundle, use, [record.key, *record.calibrated])


def hand_down(replaced: AnyBundle, ledger: Ledger, bundle: AnyBundle) -> None:
    """Give a new export the history of the bundle that it replaces, whose ledger is `ledger`."""
    _write(bundle, REPLACED, [replaced.manifest.folder])
    if not ledger.lacks_key:
        _write(bundle, "calibrated", [ledger.key, *ledger.calibrated])


def was_used(bundle: AnyBundle, use: Use, *ledgers: Ledger) -> Callable[[Row], bool]:
    """A test of whether a row had this use, or was calibrated on by one of `ledgers`."""
    tests = [each.among(each.calibrated) for each in (*ledgers, *_records(bundle, use))]
    return lambda row: any(test(row) for test in tests)


def _write(bundle: AnyBundle, name: str, lines: list[str]) -> None:
    path = _folder(bundle.manifest.folder) / f"{name}.{secrets.token_hex(6)}"
    try:
        write_private(path, "\n".join(lines))
    except OSError as error:
        warn(
            f"cannot write in {path.parent} ({error.strerror}), so `calibrate` will not know which "
            f"rows were used before; calibrate on new ones, or set {CACHE_VARIABLE}"
        )


def _records(bundle: AnyBundle, use: Use) -> Iterator[Ledger]:
    histories = [bundle.manifest.folder]
    for history in histories:  # it grows
        histories += [x for lines in _read(history, REPLACED) for x in lines if x not in histories]
        for lines in _read(history, use):
            with suppress(IndexError, ValueError):  # a cache may be damaged
                yield Ledger(key=lines[0], calibrated=tuple(lines[1:]))


def _read(history: str, name: str) -> list[list[str]]:
    return [path.read_text("latin-1").split() for path in _folder(history).glob(f"{name}.*")]


def _folder(history: str) -> Path:
    return cache_folder() / "history" / history
