"""A ledger's key, which is never in its bundle. It lies in the cache folder of a machine that has
calibrated the bundle, and the whole file that the export read gives it back anywhere.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from offramp.data.ledger import Ledger, id_of
from offramp.data.rows import Row
from offramp.runtime.bundle.files import AnyBundle
from offramp.runtime.cache import CACHE_VARIABLE, cache_folder, replacing
from offramp.runtime.errors import OfframpError, warn

SCRYPT = {"n": 2**14, "r": 8, "p": 1}  # 16 MB for each guess at a whole file


def open_ledger(bundle: AnyBundle, *files: Iterable[Row]) -> Ledger:
    """Reads the bundle's ledger, and gives it its key where that can be found."""
    return with_key(bundle.read(bundle.manifest.ledger, Ledger), *files)


def with_key(ledger: Ledger, *files: Iterable[Row]) -> Ledger:
    """Looks for the key in the cache folder, and only then in `files`."""
    if ledger.key_id is None:  # it came with its key
        return ledger.model_copy(update={"key_id": id_of(ledger.key)})
    found = ledger.with_key(_cached(ledger))
    for rows in files:
        if found.lacks_key and ledger.sealed_key:
            found = ledger.with_key(_masked(ledger.sealed_key, ledger.key_id, rows))
    return ledger if found.lacks_key else found


def sealed(ledger: Ledger, rows: Iterable[Row]) -> Ledger:
    """The ledger, such that exactly these rows give its key back, in any order."""
    key_id = id_of(ledger.key)
    update = {"key_id": key_id, "sealed_key": _masked(ledger.key, key_id, rows)}
    return ledger.model_copy(update=update)


def keep_key(ledger: Ledger) -> None:
    if _cached(ledger) == ledger.key:
        return
    try:
        write_private(key_file(ledger), ledger.key)
    except OSError as error:
        warn(
            f"cannot write {key_file(ledger)} ({error.strerror}), so a later `calibrate` will ask "
            f"for the export's file or --fresh; set {CACHE_VARIABLE} to a folder that can be "
            "written"
        )


def missing_key(ledger: Ledger, consequence: str, remedy: str) -> OfframpError:
    return OfframpError(
        f"the key to this bundle's row hashes is not on this machine, so {consequence}; {remedy}, "
        f"or copy {key_file(ledger).name} into {key_file(ledger).parent} from the machine that "
        f"{'exported' if ledger.sealed_key else 'last calibrated'} it"
    )


def write_private(path: Path, text: str) -> None:
    """Write a file at once, with mode 0600."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path, 0o600) as file:
        file.write(text.encode())


def key_file(ledger: Ledger) -> Path:
    return cache_folder() / "keys" / f"{ledger.key_id}.key"


def _cached(ledger: Ledger) -> str:
    try:
        return key_file(ledger).read_text("ascii").strip()
    except (OSError, ValueError):
        return ""


def _masked(key: str, key_id: str, rows: Iterable[Row]) -> str:
    """The key, XOR scrypt of all the rows' inputs. Doing that twice gives the key back."""
    inputs = sorted(hashlib.sha256(json.dumps(row.key).encode()).digest() for row in rows)
    whole = hashlib.sha256(b"".join(inputs)).digest()
    mask = hashlib.scrypt(whole, salt=key_id.encode(), dklen=len(key) // 2, **SCRYPT)
    return bytes(a ^ b for a, b in zip(bytes.fromhex(key), mask, strict=True)).hex()
