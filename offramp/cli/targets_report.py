"""What `inspect` and `calibrate` add where a backend has targets for several kinds of machine."""

from collections.abc import Iterator
from typing import Any

from offramp.cli.layout import table
from offramp.cli.report import bundle_as_json, describe_bundle, describe_target
from offramp.runtime.bundle import AnyBundle, bundle_of
from offramp.runtime.canaries import CanariesMoved
from offramp.runtime.errors import OfframpError
from offramp.runtime.kinds import kind_name
from offramp.runtime.pipelines import thread_count
from offramp.runtime.targets import certificates, first_to_replay

SERVED = "this machine serves this target"


def describe_all(bundle: AnyBundle) -> str:
    manifest = bundle.manifest
    parts = [describe_bundle(bundle_of(bundle.root, manifest.model_copy(update={"targets": {}})))]
    for backend in manifest.targets:
        if len(manifest.targets_for(backend)) == 1:
            parts.append(describe_target(bundle, backend))
            continue
        for each, here in _served_first(bundle, backend):
            lines = [("Calibrated", _origin(each, backend)), ("Here", here)]
            parts.append(f"{describe_target(each, backend)}\n{table(lines)}")
    return "\n\n".join(parts)


def all_as_json(bundle: AnyBundle) -> dict[str, Any]:
    found = bundle_as_json(bundle)
    for backend in bundle.manifest.earlier_targets:
        first, *others = (
            bundle_as_json(each)["targets"][backend] | {"served_here": here == SERVED}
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
    except CanariesMoved:
        served, rest = None, "its canaries do not replay"
    except OfframpError as error:  # such as a missing GPU
        served, rest = None, f"not tried: {error}"
    for target in sorted(found, key=lambda each: each != served):
        yield bundle.only(backend, target), SERVED if target == served else rest


def _origin(bundle: AnyBundle, backend: str) -> str:
    _, certificate = bundle.target(backend)
    return f"{kind_name(certificate.environment)}, from {certificate.created}"
