"""The rows from which a report drew its curve of speed against tolerance.

A tolerance that was chosen by their losses cannot be certified on them. `profile` only reads the
bundle, so their hashes lie in the user's cache folder, under a name that its copies share.
"""

from collections.abc import Iterable
from pathlib import Path

from offramp.data.ledger import Ledger
from offramp.data.rows import Row
from offramp.runtime.errors import warn
from offramp.runtime.hardware import CACHE_VARIABLE, cache_folder


def remember_profiled(ledger: Ledger, rows: Iterable[Row]) -> None:
    path = _file(ledger)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write("".join(f"{digest}\n" for digest in ledger.copies(rows)))
    except OSError as error:
        warn(
            f"cannot write {path} ({error.strerror}), so `calibrate` will not know this report's "
            f"rows; calibrate on others, or set {CACHE_VARIABLE}"
        )


def count_profiled(ledger: Ledger, rows: Iterable[Row]) -> int:
    path = _file(ledger)
    return sum(map(ledger.among(path.read_text().split()), rows)) if path.is_file() else 0


def _file(ledger: Ledger) -> Path:
    return cache_folder() / "profiled" / ledger.digest("profiled")
