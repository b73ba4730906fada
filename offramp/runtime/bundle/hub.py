"""Finds a bundle's folder. This is the runtime's only use of the network."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from offramp.runtime.bundle.files import read_manifest
from offramp.runtime.bundle.schema import MANIFEST
from offramp.runtime.cache import CACHE_VARIABLE, cache_folder, replacing
from offramp.runtime.errors import OfframpError

COMMIT = re.compile(r"[0-9a-f]{40}")
LOG_IN = "run `hf auth login`, or set HF_TOKEN"
REPOSITORY = re.compile(r"(?P<name>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?")


def repository_of(bundle: str | os.PathLike[str]) -> tuple[str, str | None] | None:
    """The string `OWNER/NAME[@REVISION]` names one, unless there is a folder OWNER here.

    So a slip in the last part of a local path never fetches a stranger's bundle.
    """
    found = REPOSITORY.fullmatch(bundle) if isinstance(bundle, str) else None
    return (
        (found["name"], found["revision"]) if found and not Path(found["owner"]).exists() else None
    )


def locate(bundle: str | os.PathLike[str]) -> Path:
    """A repository's files are kept in offramp's cache as real files, since the hub's cache may
    link each weight file into another folder, and ONNX Runtime refuses those."""
    if (found := repository_of(bundle)) is None:
        return Path(bundle)
    repository, revision = found[0], found[1] or "main"
    home = cache_folder() / "bundles" / repository
    ref = home / f"{quote(revision, safe='')}.ref"  # the commit that it last led to
    name = MANIFEST
    try:
        commit = revision if COMMIT.fullmatch(revision) else _commit_of(repository, revision, ref)
        _fetch(repository, commit, MANIFEST, root := home / commit)
        manifest = read_manifest(root)
        for name in (f"{manifest.folder}/{each}" for each in manifest.files):
            _fetch(repository, commit, name, root)
    except OfframpError:
        raise
    except Exception as error:  # the client's errors and its HTTP library's share no base
        cause = _cause(error, revision, name)
        raise OfframpError(f"no bundle at {bundle}: it is no folder here, and {cause}") from error
    if revision != commit:
        with suppress(OSError), replacing(ref) as file:  # the cache may be read-only
            file.write(commit.encode())
    return root


def _commit_of(repository: str, revision: str, ref: Path) -> str:
    """The commit that the hub names or, where it gives no answer, the one that a cache names."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(repository, MANIFEST, revision=revision)).parent.name
    except Exception as error:
        if isinstance(_reason(error), errors.RevisionNotFoundError | errors.EntryNotFoundError):
            raise
        # The client does not look in its own cache where a proxy has refused it.
        if isinstance(path := try_to_load_from_cache(repository, MANIFEST, revision=revision), str):
            return Path(path).parent.name
        if ref.is_file() and COMMIT.fullmatch(commit := ref.read_text()):
            return commit
        raise


def _fetch(repository: str, commit: str, name: str, root: Path) -> None:
    """The hub is asked only for a file that neither cache holds. With `local_dir`, its client
    would ask before it looked in its own."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if (root / name).exists():
        return
    if not isinstance(cached := try_to_load_from_cache(repository, name, revision=commit), str):
        hf_hub_download(repository, name, revision=commit, local_dir=root)
        return
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    with Path(cached).open("rb") as source, replacing(root / name) as file:
        shutil.copyfileobj(source, file)


def _reason(error: BaseException) -> BaseException:
    """The client reports a refusal or a failed connection as a file that its cache lacks."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    return error.__cause__ or error if isinstance(error, LocalEntryNotFoundError) else error


def _cause(error: BaseException, revision: str, name: str) -> str:
    """Why the file `name` could not be had, and what to do."""
    from huggingface_hub import errors

    reason = _reason(error)
    said = " ".join(str(reason).split())
    match reason:
        case errors.GatedRepoError():
            return f"the repository is gated; ask for access on the hub, and then {LOG_IN}"
        case errors.RepositoryNotFoundError():
            return f"the hub shows no such repository; if it is private, {LOG_IN}"
        case errors.RevisionNotFoundError():
            return f"the repository has no branch, tag or commit {revision!r}"
        case errors.EntryNotFoundError():
            return f"the repository has no {name} at {revision}; upload a bundle's whole folder"
        case errors.OfflineModeIsEnabled():
            return (
                f"HF_HUB_OFFLINE is set, but no cache holds its {name} at {revision}; "
                "load it once online, or use `hf download`"
            )
        case errors.HfHubHTTPError(response=answer) if answer.status_code in (401, 403):
            return f"the hub refused access; check your token's permissions ({said})"
        case errors.HfHubHTTPError():
            return f"the hub gave an error for {name}: {said}"
        case OSError() if reason is error and reason.errno:
            return (
                f"a cache cannot be used: {said}; {CACHE_VARIABLE} and HF_HOME say where they are"
            )
    return f"the hub gave no answer, while no cache holds its {name} at {revision}: {said}"
