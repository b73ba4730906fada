"""The cache of TensorRT plans. A plan is executable code, so it never lies in a bundle.

A file is named `GRAPH.KEY.DIGEST.plan`. The key covers everything that the plan was built from, so
a stale one is never found, and the digest covers its bytes, so a damaged one is never loaded.
"""

import hashlib
import logging
from functools import partial
from pathlib import Path

from offramp.runtime.backends.gpu.builder import Build
from offramp.runtime.backends.gpu.driver import gpu
from offramp.runtime.backends.gpu.shapes import Shapes
from offramp.runtime.backends.gpu.tensorrt_api import api
from offramp.runtime.bundle.files import AnyBundle, sha256
from offramp.runtime.cache import replacing

RECIPE = 1  # raise it with any change to how plans are built
DIGITS = 20

log = logging.getLogger("offramp")


def builder_name() -> str:
    """TensorRT tunes a plan for the GPU at hand. TensorRT-RTX builds one for all that it runs on,
    with no GPU present, and finishes it at load."""
    return f"{api().version} for {'all its GPUs' if api().rtx else gpu().name}"


def plan_for(bundle: AnyBundle, name: str, graph: bytes, shapes: Shapes, folder: Path) -> Path:
    """The plan of a graph that reads `bundle`'s weights. It is built if `folder` lacks it."""
    profiles, builder, key = shapes.profiles, builder_name(), _key(bundle, graph, shapes)
    if found := _intact(folder, f"*.{key}.*.plan"):
        return found

    log.info("Building %s with %s", name, builder)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    job = partial(Build, graph, bundle.folder / name, profiles)
    if api().rtx:  # it times no kernels
        plan = job().run()
    else:  # on that thread the right GPU is current, and no other run skews the timings
        timings = folder / f"{_digest(builder.encode())}.timings"
        plan = gpu().call(lambda: build_with_timings(job(), timings))
    stem = ".".join(name.removesuffix(".onnx").split(".")[:2])
    return _write(folder / f"{stem}.{key}.{_digest(plan)}.plan", plan)


def share_plan(whole: AnyBundle, slim: AnyBundle, name: str, shapes: Shapes, folder: Path) -> bool:
    """Let a slim copy find the plan that was certified. False if `folder` lacks it."""
    old, new = (_key(each, each.path(name).read_bytes(), shapes) for each in (whole, slim))
    if found := _intact(folder, f"*.{old}.*.plan"):
        for other in folder.glob(f"*.{new}.*.plan"):  # another build, which rounds in its own way
            if other != found:
                other.unlink()
        _write(found.with_name(found.name.replace(old, new)), found.read_bytes())
    return found is not None


def _key(bundle: AnyBundle, graph: bytes, shapes: Shapes) -> str:
    # Two fine-tunes of one model have the same graphs, so the weights count too.
    files = bundle.manifest.files.items()
    weights = [digest for file, digest in sorted(files) if file.encode() in graph]
    parts = RECIPE, builder_name(), shapes.profiles, weights, _digest(graph)
    return _digest(repr(parts).encode())


def build_with_timings(job: Build, timings: Path) -> memoryview:
    """Layers are alike, so the kernels that were timed for one serve the rest."""
    job.use_timings(timings.read_bytes() if timings.exists() else b"")
    plan = job.run()
    _write(timings, job.timings())
    return plan


def read_kernels(plan: Path, machine: str) -> bytes | None:
    """Reads the kernels that TensorRT-RTX has compiled for that plan, GPU and driver."""
    try:
        found = _intact(plan.parent, _kernels_name(plan, machine, "*"))
        return found.read_bytes() if found else None
    except OSError as error:  # as when another process has just replaced them
        log.warning("The saved kernels were not read: %s", error)
        return None


def write_kernels(plan: Path, machine: str, kernels: bytes) -> None:
    """A service may have the folder read-only, and then compiles them at each start."""
    path = plan.with_name(_kernels_name(plan, machine, _digest(kernels)))
    try:
        if not path.exists():
            earlier = list(plan.parent.glob(_kernels_name(plan, machine, "*")))
            _write(path, kernels)
            for each in earlier:
                each.unlink(missing_ok=True)
    except OSError as error:
        log.warning("The compiled kernels were not saved: %s", error)


def _kernels_name(plan: Path, machine: str, digest: str) -> str:
    return f"{plan.stem}.{_digest(machine.encode())}.{digest}.kernels"


def _intact(folder: Path, pattern: str) -> Path | None:
    for path in sorted(folder.glob(pattern)):
        if sha256(path).startswith(path.suffixes[-2][1:]):
            return path
        log.warning("%s is damaged, and is built again", path)
        path.unlink(missing_ok=True)
    return None


def _digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGITS]


def _write(path: Path, content: bytes | memoryview) -> Path:
    with replacing(path) as file:
        file.write(content)
    return path
