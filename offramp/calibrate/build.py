"""`offramp build`: TensorRT plans ahead of time. The bundle is only read."""

from collections.abc import Iterator
from pathlib import Path

from offramp.runtime.backends import BACKENDS
from offramp.runtime.bundle import AnyBundle, Bundle, open_bundle
from offramp.runtime.errors import OfframpError, look_up
from offramp.runtime.gpu.plans import builder_name, plan_for
from offramp.runtime.gpu.shapes import Shapes, top_rows
from offramp.runtime.hardware import cache_folder, caching_in
from offramp.runtime.targets import certificates, in_order, replaying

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
    generation = not isinstance(bundle, Bundle)
    if generation and precision == "int8":
        raise OfframpError(f"the {BACKEND} backend has no int8 for generators")
    precisions = BACKENDS[backend].tried(generation) if precision == "auto" else (precision,)
    shapes = Shapes.of(bundle.info, top_rows(bundle.info))
    for part in _parts(bundle, precisions):
        yield plan_for(bundle, *part, shapes, folder)


def _certified_plans(
    bundle: AnyBundle, precisions: tuple[str, ...], folder: Path
) -> Iterator[Path]:
    """Of each target that `load` tries on this machine; with no GPU, of all."""
    found = certificates(bundle, BACKEND)
    wanted = {target: each for target, each in found.items() if each.precision in precisions}
    if not wanted:
        certified = " and ".join(sorted({each.precision for each in found.values()}))
        raise OfframpError(
            f"{bundle.root} is certified in {certified} on {BACKEND}; "
            "leave out --precision, or calibrate again"
        )
    chooses = len(wanted) > 1 and _runs_here()
    for target in in_order(wanted) if chooses else wanted:
        policy = bundle.policy(target.policy)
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
