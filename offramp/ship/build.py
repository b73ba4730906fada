"""`offramp build`: TensorRT plans ahead of time. The bundle is only read."""

from collections.abc import Iterator
from pathlib import Path

from offramp.runtime.backends.gpu.plans import builder_name, plan_for
from offramp.runtime.backends.gpu.shapes import Shapes
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.files import AnyBundle, open_bundle
from offramp.runtime.cache import cache_folder, caching_in
from offramp.runtime.encoder.coverage import needs_original
from offramp.runtime.errors import OfframpError, look_up
from offramp.runtime.targets.mismatch import mismatch_anywhere
from offramp.runtime.targets.selection import certificates, in_order, replaying, trusted

BACKEND = "tensorrt"


def build(
    root: Path, backend: str = BACKEND, cache_dir: Path | None = None, precision: str = "auto"
) -> Iterator[Path]:
    """Yield each plan's file, once it is built or found."""
    if look_up(BACKENDS, backend, "backend") is not BACKENDS[BACKEND]:
        raise OfframpError(f"the {backend} backend has nothing to build; use --backend {BACKEND}")
    offered = BACKENDS[backend].offered
    look_up(dict.fromkeys(("auto", *offered)), precision, f"{backend} precision")
    builder_name()  # refuses a missing library before the bundle is hashed
    bundle, folder = open_bundle(root), cache_dir or cache_folder()
    if folder.resolve().is_relative_to(bundle.root.resolve()):
        raise OfframpError(f"{folder} is inside the bundle, which must hold no executable plan")
    if BACKEND in bundle.manifest.targets:
        yield from _certified_plans(
            bundle, offered if precision == "auto" else (precision,), folder
        )
        return
    tried = BACKENDS[backend].tried(bundle.info.task)
    if precision in BACKENDS[backend].precisions and precision not in tried:
        raise OfframpError(f"the {BACKEND} backend has no {precision} for generators")
    precisions = tried if precision == "auto" else (precision,)
    shapes = Shapes.of(bundle.info)
    for part in _parts(bundle, precisions):
        yield plan_for(bundle, *part, shapes, folder)


def _certified_plans(
    bundle: AnyBundle, precisions: tuple[str, ...], folder: Path
) -> Iterator[Path]:
    """Builds the plans of each target that `load` tries here or, with no GPU, of all."""
    found = certificates(bundle, BACKEND)
    served = {x: each for x, each in found.items() if not mismatch_anywhere(bundle, each)}
    found = served or trusted(bundle, found)  # which then raises, with the causes
    wanted = {target: each for target, each in found.items() if each.precision in precisions}
    if not wanted:
        certified = " and ".join(sorted({each.precision for each in found.values()}))
        raise OfframpError(
            f"{bundle.root} is certified in {certified} on {BACKEND}; "
            "leave out --precision, or calibrate again"
        )
    chooses = len(wanted) > 1 and _runs_here()
    for target in in_order(wanted) if chooses else wanted:
        policies = [bundle.policy(target.policy)]
        if needs_original(wanted[target]) and not bundle.manifest.slim:
            policies.append(bundle.reference_for(BACKEND, BACKENDS[BACKEND].lowering))
        for policy in policies:
            shapes = Shapes.of(bundle.info, policy.most_rows)
            for name in policy.graphs:
                yield plan_for(bundle, name, bundle.path(name).read_bytes(), shapes, folder)
        with caching_in(folder):
            if chooses and replaying(bundle, target, wanted[target], 1):
                return


def _runs_here() -> bool:
    try:
        BACKENDS[BACKEND].environment()
    except OfframpError:
        return False
    return True


def _parts(bundle: AnyBundle, precisions: tuple[str, ...]) -> Iterator[tuple[str, bytes]]:
    # Only here, since a calibrated bundle builds without the `calibrate` extra.
    from offramp.calibrate.gpu_graphs import parts
    from offramp.calibrate.settings import Settings

    for precision in precisions:
        for part in parts(
            bundle, BACKENDS[BACKEND].lowering, precision, Settings().encoder_measure
        ):
            yield part.name, part.graph
