"""The user's cache folder, and safe writes to files that several processes share."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

import platformdirs

CACHE_VARIABLE = "OFFRAMP_CACHE_DIR"

_cache: ContextVar[Path | None] = ContextVar("cache", default=None)


def cache_folder() -> Path:
    named = _cache.get() or os.environ.get(CACHE_VARIABLE)
    return Path(named or platformdirs.user_cache_dir("offramp"))


@contextmanager
def caching_in(folder: Path) -> Iterator[None]:
    """Makes `folder` this thread's `cache_folder` for the length of the block."""
    token = _cache.set(folder)
    try:
        yield
    finally:
        _cache.reset(token)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yields a new file, which takes the place of `path` only once it is whole."""
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        temporary.touch(mode, exist_ok=False)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
