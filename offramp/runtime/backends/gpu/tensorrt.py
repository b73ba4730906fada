"""The `tensorrt` backend: a loaded plan, with a context and a CUDA graph for each shape."""

import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from offramp.runtime.backends.gpu.builder import profiles_for
from offramp.runtime.backends.gpu.device import Tensor
from offramp.runtime.backends.gpu.driver import gpu
from offramp.runtime.backends.gpu.plans import plan_for, read_kernels, write_kernels
from offramp.runtime.backends.gpu.shapes import ShapeRange, Shapes, Sizes, stem
from offramp.runtime.backends.gpu.tensorrt_api import api
from offramp.runtime.backends.gpu.workspace import CACHES
from offramp.runtime.bundle.files import AnyBundle
from offramp.runtime.cache import cache_folder
from offramp.runtime.errors import OfframpError

CAPTURE_TRIES = 3

log = logging.getLogger("offramp")


def environment() -> dict[str, str]:
    version, device = api().version, gpu()
    # NVIDIA's page on TensorRT-RTX's portable engines lists 8.0, 8.6, 8.9, and 12.0 and later.
    if api().rtx and device.capability[0] != 8 and device.capability[0] < 12:
        raise OfframpError(
            f"TensorRT-RTX does not run on the {device.name}; install offramp's `tensorrt` extra"
        )
    return {"tensorrt": version, "gpu": device.name, "cuda": device.version}


def open_plan(bundle: AnyBundle, name: str, shapes: Shapes) -> "LoadedPlan":
    environment()  # before a build that could not be used
    path = plan_for(bundle, name, (bundle.folder / name).read_bytes(), shapes, cache_folder())
    return gpu().call(partial(LoadedPlan, path, shapes.profiles))


@cache
def _runtime() -> Any:
    """Gives TensorRT's one runtime, which must outlive its engines."""
    return api().start("Runtime")


class LoadedPlan:
    def __init__(self, path: Path, profiles: Sequence[ShapeRange]) -> None:
        trt, need, self._path, self._name = api().trt, api().need, path, path.name
        self._machine = f"{gpu().name} {gpu().version}"
        api().forget()
        loaded = _runtime().deserialize_cuda_engine(path.read_bytes())
        engine = need(loaded, f"cannot load {path} on the {gpu().name}")
        # An object must outlive those that it made, and none may be freed during a capture. So
        # only this list holds them, and the device's thread empties it from the end.
        self._owned = [engine]
        weakref.finalize(self, gpu().post, self._owned.clear).atexit = False
        self.inputs: Mapping[str, Tensor] = _tensors(engine, trt.TensorIOMode.INPUT)
        self.outputs: Mapping[str, Tensor] = _tensors(engine, trt.TensorIOMode.OUTPUT)
        self._profiles = profiles_for(self.inputs, profiles)
        self._scratch: list[int] = [
            engine.get_device_memory_size_for_profile_v2(n) for n in range(len(self._profiles))
        ]
        for name in (name for name in self.inputs if stem(name) in CACHES):
            shared = engine.get_aliased_input_tensor(f"next_{name}") == name
            need(shared, f"does not update {name} of {self._name} in place")

        config = need(engine.create_runtime_config(), f"cannot configure {self._name}")
        self._owned.append(config)
        config.set_execution_context_allocation_strategy(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        if api().rtx:
            config.cuda_graph_strategy = trt.CudaGraphStrategy.DISABLED  # `_Launch` captures
            # By default a shape's kernels are swapped for faster ones while it serves, which
            # would change its rounding after calibration.
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
            self._owned.append(need(config.create_runtime_cache(), "cannot make a kernel cache"))
            saved = read_kernels(path, self._machine)
            if saved and not self._owned[-1].deserialize(saved):
                log.warning("The saved kernels of %s were refused, and are compiled again", path)
            need(config.set_runtime_cache(self._owned[-1]), "refuses its kernel cache")

    def scratch(self, sizes: Sizes) -> int:
        return self._scratch[self._profile(sizes)]

    def save_kernels(self) -> None:
        if api().rtx:
            kernels = api().need(self._owned[-1].serialize(), "cannot save its kernel cache")
            write_kernels(self._path, self._machine, bytes(kernels))

    def _profile(self, sizes: Sizes) -> int:
        holding = (index for index, each in enumerate(self._profiles) if each.holds(sizes))
        return api().need(next(holding, None), f"has no profile for {self._name} at {dict(sizes)}")

    def bind(self, sizes: Sizes, placed: Mapping[str, Tensor], scratch: int) -> Callable[[], None]:
        need, stream, where = api().need, gpu().stream, f"{self._name} at {dict(sizes)}"
        api().forget()
        profile, size = self._profile(sizes), self.scratch(sizes)
        # A captured graph holds its context's state, so that context serves no other shape.
        engine, config, *_ = self._owned
        context = engine.create_execution_context(config)
        need(context, f"cannot make a context for {where}")
        need(context.set_optimization_profile_async(profile, stream), f"refuses {where}")
        context.set_device_memory(scratch if size else 0, size)
        for name in self.inputs:
            need(context.set_input_shape(name, placed[name].shape), f"refuses {name} of {where}")
        for name, tensor in placed.items():
            need(context.set_tensor_address(name, tensor.address), f"refuses {name} of {where}")
            found = tuple(context.get_tensor_shape(name))
            need(found == tensor.shape, f"gives {name} of {where} the shape {found}")
        return _Launch(self, context, where)


def _tensors(engine: Any, mode: Any) -> dict[str, Tensor]:
    return {
        name: api().tensor(engine.get_tensor_dtype(name), engine.get_tensor_shape(name))
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
        if engine.get_tensor_mode(name) == mode
    }


class _Launch:
    def __init__(self, plan: LoadedPlan, context: Any, where: str) -> None:
        # In the order in which they may be freed.
        self._replay: Callable[[], None] | None = None
        self._context, self._plan, self._where, self._tries = context, plan, where, 0

    def __call__(self) -> None:
        if self._replay is not None:
            return self._replay()
        # The first run of a shape does set-up work that cannot be captured.
        self._enqueue()
        if self._tries == CAPTURE_TRIES:
            return
        gpu().wait()
        self._tries += 1
        try:
            self._replay = gpu().capture(self._enqueue)
        except OfframpError as error:  # as when the host synchronizes the whole GPU meanwhile
            log.warning("%s is slower until it has a CUDA graph: %s", self._where, error)

    def _enqueue(self) -> None:
        api().need(self._context.execute_async_v3(gpu().stream), f"cannot run {self._where}")
