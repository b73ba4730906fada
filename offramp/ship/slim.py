"""`offramp slim`: a copy of a bundle that holds only what its targets serve.

Served graphs share weight files with the original, so their weights are packed into new files. The
graphs then differ only in where a weight lies, and each certificate is given the new hashes.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx

from offramp import store
from offramp.graphs.builder import with_branches
from offramp.graphs.weights import WeightStore
from offramp.runtime.backends.gpu.plans import share_plan
from offramp.runtime.backends.gpu.shapes import Shapes
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.files import AnyBundle, bundle_of, read_manifest, reading, sha256
from offramp.runtime.bundle.schema import FORMAT_VERSION, MANIFEST, Manifest, Target
from offramp.runtime.cache import cache_folder
from offramp.runtime.errors import OfframpError, warn
from offramp.runtime.kinds import open_pipeline
from offramp.runtime.swapping import original_of
from offramp.runtime.targets.canaries import record
from offramp.runtime.targets.machines import kind_name
from offramp.runtime.targets.mismatch import mismatch_anywhere
from offramp.runtime.targets.selection import certificates
from offramp.runtime.version import __version__

GIVEN_UP = (
    "It lacks the original, so it has no --full, --on-mismatch full or --audit, and cannot be "
    "calibrated, evaluated or profiled. Keep the whole bundle for those."
)


def slim(root: Path, target: Path) -> tuple[int, int]:
    """Returns the bytes of the bundle and of its copy."""
    read_manifest(root)
    store.check_replaceable(target)
    if (target / MANIFEST).exists() and not read_manifest(target).slim:
        raise OfframpError(f"{target} is a whole bundle, which a slim copy never replaces")
    if target.resolve() == root.resolve():
        raise OfframpError(f"{target} is the bundle itself; name another folder for the copy")

    def copy(whole: AnyBundle) -> tuple[int, int]:
        bundle = _with_served_targets(whole)
        with store.staging(target) as folder:
            made = bundle_of(folder.parent, _write(bundle, folder))
            _check_same(bundle, made)
            _share_plans(bundle, made)
            return bundle.size, made.size

    return reading(root, copy)


def _with_served_targets(bundle: AnyBundle) -> AnyBundle:
    """Leaves out the targets that no machine serves, since a copy could never mend them."""
    manifest = bundle.manifest.model_copy(update={"targets": {}, "earlier_targets": {}})
    left_out = []
    for backend in bundle.manifest.targets:
        kept = []
        for target, each in certificates(bundle, backend).items():
            if cause := mismatch_anywhere(bundle, each):
                left_out.append(
                    f"the {backend} target for {kind_name(each.environment)} is left out: {cause}; "
                    f"run `{bundle.calibrate_command(backend)}`"
                )
            else:
                kept.append(target)
        manifest = manifest.with_targets(backend, *kept) if kept else manifest
    if not manifest.targets:
        raise OfframpError("; ".join([f"a slim copy of {bundle.root} would be empty", *left_out]))
    for message in left_out:
        warn(message)
    return bundle_of(bundle.root, manifest)


def _write(bundle: AnyBundle, folder: Path) -> Manifest:
    manifest, weights = bundle.manifest, WeightStore(folder, "weights.served")
    described = [manifest.model, bundle.info.tokenization.file]
    policies = {x.policy: bundle.policy(x.policy) for x in manifest.all_targets}
    described += dict.fromkeys(name for each in policies.values() for name in each.tables)
    graphs = {name: each.all_graphs for name, each in policies.items()}
    for name in (*described, *graphs):
        shutil.copyfile(bundle.path(name), folder / name)
    for name in dict.fromkeys(name for own in graphs.values() for name in own):
        store.put(folder, name, _repacked(bundle, name, weights))
    hashes = _hashes(folder.iterdir())
    shared = [*described, *(path.name for path in folder.glob("weights.served.*"))]

    def certified(backend: str, target: Target) -> Target:
        _, certificate = bundle.only(backend, target).target(backend)
        update = {
            "artifacts": {x: hashes[x] for x in (*shared, target.policy, *graphs[target.policy])},
            "slimmed_from": certificate.slimmed_from or manifest.files[target.certificate],
        }
        name = f"certificate.{backend}.*.json"
        file = store.put(folder, name, certificate.model_copy(update=update))
        return Target(policy=target.policy, certificate=file)

    made = manifest
    for backend in manifest.targets:
        own = (certified(backend, each) for each in manifest.targets_for(backend))
        made = made.with_targets(backend, *own)
    update = {
        "format_version": FORMAT_VERSION,
        "offramp_version": __version__,
        "folder": folder.name,
        "files": _hashes(folder.iterdir()),
        "slim": True,
        "original": original_of(bundle),
    }
    store.commit(folder.parent, made := made.model_copy(update=update))
    return made


def _hashes(paths: Iterable[Path]) -> dict[str, str]:
    return {path.name: sha256(path) for path in sorted(paths)}


def _repacked(bundle: AnyBundle, name: str, weights: WeightStore) -> bytes:
    model = onnx.load(bundle.path(name), load_external_data=False)
    for tensor in (x for each in with_branches(model.graph) for x in each.initializer):
        if place := {entry.key: entry for entry in tensor.external_data}:
            length, offset = (int(place[key].value) for key in ("length", "offset"))
            path = bundle.path(place["location"].value)
            if not 0 <= offset <= offset + length <= path.stat().st_size:
                raise OfframpError(f"damaged bundle: {name} reads past the end of {path}")
            content = np.fromfile(path, np.uint8, length, offset=offset)
            moved = weights.add(content.reshape(*tensor.dims, -1))
            place["location"].value, place["offset"].value = moved.file, str(moved.offset)
    return bytes(model.SerializeToString())


def _share_plans(bundle: AnyBundle, made: AnyBundle) -> None:
    policies = [bundle.policy(each.policy) for each in bundle.manifest.targets_for("tensorrt")]
    try:
        shared = [
            share_plan(bundle, made, name, Shapes.of(bundle.info, x.most_rows), cache_folder())
            for x in policies
            for name in x.graphs
        ]
    except OfframpError:  # there is no TensorRT here, or no GPU
        shared = [False]
    if not all(shared):
        warn(
            "some certified TensorRT plans are not in this machine's cache, so the copy will build "
            "its own, which may fail its canaries; run `slim` where you calibrated"
        )


def _check_same(bundle: AnyBundle, made: AnyBundle) -> None:
    """On the CPU, each target's canaries must come out the same, bit for bit."""
    pairs = zip(*(each.manifest.targets_for("cpu") for each in (bundle, made)), strict=True)
    for targets in pairs:
        whole, copied = (
            record(open_pipeline(x, x.policy(y.policy), BACKENDS["cpu"], 1))
            for x, y in zip((bundle, made), targets, strict=True)
        )
        if whole != copied:
            raise OfframpError(f"a slim copy of {bundle.root} would not answer as it does")
