"""Writes bundles so that a crash at any moment leaves the previous one whole.

A file that a manifest lists is never changed. New files are written first, under new names, and
one rename of the manifest (or of a whole new bundle) makes them count.

Windows cannot delete weights that a process has mapped. They are left, unlisted, for a later run.
"""

import hashlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from offramp.progress import say
from offramp.runtime.bundle.files import sha256, staging_prefix, unfinished_exports
from offramp.runtime.bundle.schema import FORMAT_VERSION, MANIFEST, Document, Manifest, checksum
from offramp.runtime.errors import OfframpError
from offramp.runtime.version import __version__

LOCK = ".lock"
FOLDER_PREFIX = "model-"
MARKS = "layer_01.*.onnx", "weights.served.0.bin"  # of a bundle's folder, and of a slim copy's
STARTING_SECONDS = 60  # the longest that an export takes to lock its new folder


def put(folder: Path, name: str, content: bytes | Document) -> str:
    """Write a file and return its name. A `*` in `name` becomes a digest of the content."""
    if isinstance(content, Document):
        content = content.model_dump_json(indent=1).encode()
    name = name.replace("*", hashlib.sha256(content).hexdigest()[:12])
    temporary = folder / f".{name}.tmp"
    temporary.unlink(missing_ok=True)  # a crash may have left it, or it may be a link to elsewhere
    with temporary.open("xb") as file:
        file.write(content)
    sync(temporary)
    temporary.replace(folder / name)
    return name


def commit(root: Path, manifest: Manifest) -> None:
    fields = manifest.model_dump(mode="json")
    put(root, MANIFEST, json.dumps(fields | {"checksum": checksum(fields)}, indent=1).encode())


def commit_export(
    folder: Path,
    info: Document,
    reference: Document,
    ledger: Document,
    specs: dict[str, str],
) -> Manifest:
    """Make `folder`, with every file in it, a bundle that has no target yet."""
    documents = {
        "model": put(folder, "model.json", info),
        "reference": put(folder, "reference.json", reference),
        "ledger": put(folder, "rows.*.json", ledger),
    }
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        offramp_version=__version__,
        folder=folder.name,
        specs=specs,
        targets={},
        earlier_targets={},
        slim=False,
        files={path.name: sha256(path) for path in sorted(folder.iterdir())},
        **documents,
    )
    commit(folder.parent, manifest)
    return manifest


def sweep(root: Path) -> None:
    """Delete the files of the bundle's own folder that its manifest does not list."""
    fields = json.loads((root / MANIFEST).read_bytes())
    for path in (root / fields["folder"]).iterdir():
        if path.name not in fields["files"] and path.is_file():
            _try_to_delete(path)
    for folder in set(_own_folders(root)) - {root / fields["folder"]}:  # as a crash leaves them
        for path in folder.glob("*rows.*"):  # a ledger there may show its salt
            path.unlink()


@contextmanager
def locked(root: Path) -> Iterator[None]:
    """Admits one writer at a time. The system drops the lock of a process that dies."""
    if (root / LOCK).is_symlink():
        raise OfframpError(f"{root / LOCK} is a link, and offramp writes through none; delete it")
    lock = FileLock(root / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say(f"Waiting for another offramp command that is writing {root}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def check_replaceable(root: Path) -> None:
    """An export may create a folder, fill an empty one or replace a bundle, even a damaged one."""
    if root.is_file():
        raise OfframpError(f"{root} is a file; a bundle is a folder")
    if root.is_dir() and {path.name for path in root.iterdir()} - {LOCK} and not _own_folders(root):
        manifest = root / MANIFEST
        if not (manifest.is_file() and b'"offramp_version"' in manifest.read_bytes()):
            raise OfframpError(f"{root} is not empty and is not a bundle; export to another folder")


@contextmanager
def staging(root: Path) -> Iterator[Path]:
    """Yield the folder for a new bundle's files. It replaces `root` if the block ends well."""
    root = root.resolve()
    for other in unfinished_exports(root):
        _remove_if_abandoned(other)
    token = secrets.token_hex(6)
    folder = root.parent / (staging_prefix(root) + token) / (FOLDER_PREFIX + token)
    folder.parent.mkdir(parents=True)
    try:
        with locked(folder.parent):  # to the end, since publishing may wait for another writer
            folder.mkdir()
            yield folder
            for path in folder.iterdir():  # weight files are not written through `put`
                sync(path)
            _publish(folder, root)
    finally:
        shutil.rmtree(folder.parent, ignore_errors=True)


def _remove_if_abandoned(staged: Path) -> None:
    """An export holds the lock of its folder from before it puts anything there."""
    with suppress(Timeout, OSError):
        starting = time.time() < staged.stat().st_mtime + STARTING_SECONDS
        if staged.is_symlink() or (starting and not any(staged.glob(FOLDER_PREFIX + "*"))):
            return
        with FileLock(staged / LOCK, blocking=False):
            shutil.rmtree(staged, ignore_errors=True)


def _publish(folder: Path, root: Path) -> None:
    if not root.exists():
        with suppress(OSError):  # another export came first
            folder.parent.rename(root)
            return
    # No portable call swaps two folders, so the new files move in beside the old ones.
    check_replaceable(root)
    with locked(root):
        old = _own_folders(root)
        try:
            folder.rename(root / folder.name)
        except OSError:  # `root` is a mount point, or Windows has the new weights mapped
            for path in shutil.copytree(folder, root / folder.name).iterdir():
                sync(path)
        put(root, MANIFEST, (folder.parent / MANIFEST).read_bytes())
        for path in old:
            _remove_replaced(path)


def _remove_replaced(folder: Path) -> None:
    """Removes a folder, its marks last, so that the next export knows it if a file stays."""
    others = [x for x in folder.iterdir() if x.is_file() and not any(map(x.match, MARKS))]
    if [path for path in others if not _try_to_delete(path)]:
        say(f"Some files of {folder} could not be deleted; the next export tries again")
    else:
        shutil.rmtree(folder, ignore_errors=True)


def _try_to_delete(path: Path) -> bool:
    with suppress(PermissionError):
        path.unlink()
    return not path.exists()


def _own_folders(root: Path) -> list[Path]:
    """Finds a bundle's folders by name and content, as `model-202501311200` may be a user's."""
    named = root.glob(FOLDER_PREFIX + "[0-9a-f]" * 12)
    return [x for x in named if any(any(x.glob(mark)) for mark in MARKS) and not x.is_symlink()]


def sync(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())
