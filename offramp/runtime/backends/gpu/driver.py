"""The GPU itself, through NVIDIA's driver API."""

import threading
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from offramp.runtime.backends.engine import Array
from offramp.runtime.backends.gpu.device import Device
from offramp.runtime.errors import OfframpError

_opening = threading.Lock()


def gpu() -> "Gpu":
    """The first visible one; `CUDA_VISIBLE_DEVICES` chooses it."""
    with _opening:
        return _open()


@cache
def _open() -> "Gpu":
    try:
        from cuda.bindings import driver
    except ModuleNotFoundError:
        raise OfframpError(
            "cuda-bindings is not installed; a GPU needs offramp's `cuda` or `tensorrt` extra"
        ) from None
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise OfframpError(f"no usable GPU: the NVIDIA driver was not found ({error})") from None
    if status != driver.CUresult.CUDA_SUCCESS:
        raise OfframpError(f"no usable GPU: the NVIDIA driver says {status.name}")
    return Gpu(driver)


class Gpu(Device):
    def __init__(self, driver: Any) -> None:
        super().__init__()
        self._driver = driver
        number = self._do("cuDeviceGet", 0)
        self.name = self._do("cuDeviceGetName", 256, number).partition(b"\0")[0].decode()
        self.version = "{}.{}".format(*divmod(self._do("cuDriverGetVersion") // 10, 100))
        self.capability = tuple(
            self._do("cuDeviceGetAttribute", getattr(driver.CUdevice_attribute, name), number)
            for name in (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{x}" for x in ("MAJOR", "MINOR"))
        )
        self.has_bf16 = self.capability >= (8, 0)
        self._uploading: list[Array] = []
        # The primary context is the one that TensorRT, ONNX Runtime and the host's torch use.
        context = self._do("cuDevicePrimaryCtxRetain", number)
        self.call(lambda: self._do("cuCtxSetCurrent", context))
        flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._stream = self.call(lambda: self._do("cuStreamCreate", flags))
        self.stream = int(self._stream)

    def allocate(self, size: int) -> int:
        status, address = self._driver.cuMemAlloc(size)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise OfframpError(
                f"the {self.name} cannot give {size / 1e6:,.0f} MB for this model's buffers "
                f"({status.name}); a smaller --max-length at export needs less"
            )
        return int(address)

    def free(self, address: int) -> None:
        self._do("cuMemFree", address)

    def free_bytes(self) -> int:
        return int(self.call(lambda: self._do("cuMemGetInfo")))

    def upload(self, address: int, source: Array) -> None:
        self._uploading.append(held := source.copy())  # the driver may read it until `wait`
        self._do("cuMemcpyHtoDAsync", address, held, held.nbytes, self._stream)

    def download(self, target: Array, address: int) -> None:
        self._do("cuMemcpyDtoHAsync", target, address, target.nbytes, self._stream)
        self.wait()

    def copy(self, target: int, source: int, size: int) -> None:
        self._do("cuMemcpyDtoDAsync", target, source, size, self._stream)

    def clear(self, address: int, size: int) -> None:
        self._do("cuMemsetD8Async", address, 0, size, self._stream)

    def wait(self) -> None:
        self._do("cuStreamSynchronize", self._stream)
        self._uploading.clear()

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` puts on the stream, without running it, as a CUDA graph."""
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._do("cuStreamBeginCapture", self._stream, mode)
        try:
            enqueue()
        except BaseException:
            self._driver.cuStreamEndCapture(self._stream)  # or the stream would stay unusable
            raise
        graph = self._do("cuStreamEndCapture", self._stream)
        try:
            executable = self._do("cuGraphInstantiate", graph, 0)
        finally:
            self._do("cuGraphDestroy", graph)

        def replay() -> None:
            self._do("cuGraphLaunch", executable, self._stream)

        destroy = partial(self._driver.cuGraphExecDestroy, executable)
        weakref.finalize(replay, self.post, destroy).atexit = False
        return replay

    def _do(self, function: str, *arguments: Any) -> Any:
        """The call's first result, if it has one."""
        status, *results = getattr(self._driver, function)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise OfframpError(f"the NVIDIA driver's {function} failed with {status.name}")
        return results[0] if results else None
