"""Finds a checkpoint's files in a folder or on the hub, and says why one cannot be had."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download

from offramp.runtime.errors import OfframpError

ADAPTER = "adapter_config.json"
MERGE_FIRST = (
    "If it holds a LoRA or other PEFT adapter, merge it first, with peft's "
    "`merge_and_unload().save_pretrained(FOLDER)`, and export that folder"
)
LOG_IN = "give a token that may read it, with `hf auth login` or HF_TOKEN"
# The client's errors, each before its base class.
HUB_CAUSES = {
    errors.GatedRepoError: f"it is gated. Ask for access on its page of the hub, and {LOG_IN}",
    errors.DisabledRepoError: "the hub has disabled its repository",
    errors.RepositoryNotFoundError: (
        f"it is no folder here, and the hub has no such repository. If it is private, {LOG_IN}"
    ),
    errors.RevisionNotFoundError: "it has no such revision; give a branch, a tag or a whole commit",
}


class Pinned(str):
    """A model's name on the hub, with the one commit that all of its files are read from."""

    commit: str


def pinned(source: str) -> str:
    """Resolves a folder, `NAME` or `NAME@REVISION` to a source whose files cannot change."""
    if Path(source).is_dir():
        return source
    if source.startswith((".", "/", "~")):
        raise OfframpError(f"cannot load model {source}: no such folder")
    name, at, revision = source.partition("@")
    if Path(name).is_dir() or (at and not revision):
        raise OfframpError(f"cannot load model {source}: @ goes between a hub name and a revision")
    with _loading(source):
        found = _download(name, "config.json", revision or None)
        adapter = not found and _download(name, ADAPTER, revision or None)
    if adapter:
        raise OfframpError(f"{source} has the file {ADAPTER}. {MERGE_FIRST}")
    if not found:
        why = (
            "HF_HUB_OFFLINE is set, and the cache has no config.json for it"
            if constants.HF_HUB_OFFLINE
            else "the hub has no config.json under that name and revision (404)"
        )
        raise OfframpError(f"cannot load model {source}: {why}")
    model = Pinned(name)
    model.commit = found.parent.name  # the cache's folders are named so
    return model


def commit_of(source: str) -> str | None:
    return source.commit if isinstance(source, Pinned) else None


def from_pretrained(load: Callable[..., Any], source: str, **options: Any) -> Any:
    with _loading(source):
        return load(str(source), trust_remote_code=False, revision=commit_of(source), **options)


def saved_file(source: str, file: str) -> Path | None:
    """Returns the path of one of a checkpoint's files, or None if it has no such file."""
    if Path(source).is_dir():
        return path if (path := Path(source, file)).is_file() else None
    with _loading(source):
        return _download(str(source), file, commit_of(source))


def saved_json(source: str, file: str) -> Any:
    """Returns the content of one of a checkpoint's files, or None if it has no such file."""
    if not (path := saved_file(source, file)):
        return None
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise OfframpError(f"cannot load model {source}: {file} is unreadable: {error}") from error


def _download(name: str, file: str, revision: str | None) -> Path | None:
    """A file is missing only if the hub says so or, offline, if the cache lacks it.

    transformers' own `cached_files` also takes a refusal or an outage for a missing file.
    """
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        # A mirror's 404 may lack the header by which the client knows a missing file.
        answer = _answer(error)
        if constants.HF_HUB_OFFLINE or (answer and _status(answer) == HTTPStatus.NOT_FOUND):
            return None
        raise
    except errors.EntryNotFoundError:
        return None


@contextmanager
def _loading(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, safetensors and transformers share no narrower base
        raise OfframpError(f"cannot load model {source}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if answer := _answer(error):
        for kind, cause in HUB_CAUSES.items():
            if isinstance(answer, kind):
                return cause
        if (status := _status(answer)) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return f"the hub denies access ({status} {HTTPStatus(status).phrase}); {LOG_IN}"
        if status != HTTPStatus.NOT_FOUND:  # transformers names a missing file itself
            return f"the hub answered with status {status}: {' '.join(str(answer).split())}"
    elif isinstance(error, errors.LocalEntryNotFoundError):
        return (
            f"the hub cannot be reached ({error.__cause__}). To export what the cache holds, set "
            "HF_HUB_OFFLINE=1"
        )
    return str(error)


def _answer(error: BaseException | None) -> errors.HfHubHTTPError | None:
    """Finds the hub's own answer, which its client and transformers wrap in other errors."""
    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error


def _status(answer: errors.HfHubHTTPError) -> int:
    return int(answer.response.status_code)
