"""What `inspect` and `calibrate` say about which of a bundle's targets are served."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from offramp.cli.reports.bundle import bundle_as_json, describe_bundle, describe_target
from offramp.cli.reports.layout import table
from offramp.runtime.backends.hardware import thread_count
from offramp.runtime.bundle.files import AnyBundle, bundle_of
from offramp.runtime.bundle.schema import Target
from offramp.runtime.errors import OfframpError
from offramp.runtime.targets.canaries import Mismatch
from offramp.runtime.targets.machines import kind_name
from offramp.runtime.targets.mismatch import mismatch_anywhere, mismatch_here
from offramp.runtime.targets.selection import NO_REPLAY, certificates, first_to_replay

SERVED = "this machine serves this target"


def describe_all(bundle: AnyBundle) -> str:
    manifest = bundle.manifest
    parts = [describe_bundle(bundle_of(bundle.root, manifest.model_copy(update={"targets": {}})))]
    for backend in manifest.targets:
        if len(manifest.targets_for(backend)) == 1:
            cause = _mismatch(bundle, backend, manifest.targets[backend])
            lines = [("Here", _refused(bundle, backend, cause))] if cause else []
            parts.append(f"{describe_target(bundle, backend)}\n{table(lines)}".rstrip())
            continue
        for each, here in _served_first(bundle, backend):
            lines = [("Calibrated", _origin(each, backend)), ("Here", here)]
            parts.append(f"{describe_target(each, backend)}\n{table(lines)}")
    return "\n\n".join(parts)


def all_as_json(bundle: AnyBundle) -> dict[str, Any]:
    found = bundle_as_json(bundle)

    def mismatch(backend: str, target: Target) -> dict[str, str]:
        return {"mismatch": cause} if (cause := _mismatch(bundle, backend, target)) else {}

    for backend, target in bundle.manifest.targets.items():
        if backend not in bundle.manifest.earlier_targets:
            found["targets"][backend] |= mismatch(backend, target)
            continue
        first, *others = (
            bundle_as_json(each)["targets"][backend]
            | {"served_here": here == SERVED}
            | mismatch(backend, each.manifest.targets[backend])
            for each, here in _served_first(bundle, backend)
        )
        found["targets"][backend] = first | {"others": others}
    return found


def describe_calibrated(bundle: AnyBundle, backend: str) -> str:
    """The newest target, and a line for each that it left in place."""
    kept = [
        ("Also kept", f"the target for {_origin(bundle.only(backend, target), backend)}")
        for target in bundle.manifest.targets_for(backend)[1:]
    ]
    return f"{describe_target(bundle, backend)}\n{table(kept)}".rstrip()


def _served_first(bundle: AnyBundle, backend: str) -> Iterator[tuple[AnyBundle, str]]:
    """A bundle for each target, and what this machine makes of it."""
    found = certificates(bundle, backend)
    try:
        served, rest = first_to_replay(bundle, found, thread_count(None))[0], "another is served"
    except Mismatch:
        served, rest = None, NO_REPLAY
    except OfframpError as error:  # such as a missing GPU
        served, rest = None, f"not tried: {error}"
    for target in sorted(found, key=lambda each: each != served):
        cause = _mismatch(bundle, backend, target)
        here = _refused(bundle, backend, cause) if cause else SERVED if target == served else rest
        yield bundle.only(backend, target), here


def _mismatch(bundle: AnyBundle, backend: str, target: Target) -> str | None:
    _, certificate = bundle.only(backend, target).target(backend)
    with suppress(OfframpError):  # the backend's library is missing, so it describes no machine
        return mismatch_here(bundle, target, certificate)
    return mismatch_anywhere(bundle, certificate)


def _refused(bundle: AnyBundle, backend: str, cause: str) -> str:
    return f"not served: {cause}; run `{bundle.calibrate_command(backend)}`"


def _origin(bundle: AnyBundle, backend: str) -> str:
    _, certificate = bundle.target(backend)
    return f"{kind_name(certificate.environment)}, from {certificate.created}"
