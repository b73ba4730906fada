"""TensorRT or TensorRT-RTX, whichever is installed, with its failures turned into errors."""

import importlib
import importlib.util
from collections import deque
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from offramp.runtime.backends.gpu.device import BFLOAT16, Tensor
from offramp.runtime.errors import OfframpError

T = TypeVar("T")

# The oldest releases that the calls here were checked against, in order of preference.
OLDEST = {"tensorrt": (10, 16), "tensorrt_rtx": (1, 4)}


class Api:
    def __init__(self, module: Any) -> None:
        self.trt, self.rtx = module, module.__name__ == "tensorrt_rtx"
        self.version = f"{module.__name__} {module.__version__}"
        self._log: deque[str] = deque(maxlen=8)
        lines, warning = self._log, int(module.ILogger.Severity.WARNING)

        class Logger(module.ILogger):  # type: ignore[misc]
            def __init__(self) -> None:
                module.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= warning:
                    lines.append(message)

        self.logger = Logger()  # must outlive everything that is made with it

    def forget(self) -> None:
        """Start a piece of work, so that an error quotes only its own log."""
        self._log.clear()

    def need(self, result: T | None, failure: str, details: Iterable[object] = ()) -> T:
        """TensorRT reports most failures by returning False or None, and logging the cause."""
        if result is None or result is False:
            said = "; ".join(dict.fromkeys(map(str, (*details, *self._log)))) or "it logged nothing"
            raise OfframpError(" ".join(f"{self.version} {failure}: {said}".split()))
        return result

    def tensor(self, dtype: Any, shape: Iterable[int]) -> Tensor:
        own = BFLOAT16 if dtype == self.trt.DataType.BF16 else np.dtype(self.trt.nptype(dtype))
        return Tensor(own, tuple(shape))

    def start(self, part: str) -> Any:
        """A `Builder` or a `Runtime`. Where CUDA does not start, their bindings raise TypeError."""
        try:
            made = getattr(self.trt, part)(self.logger)
        except TypeError:
            made = None
        cause = "CUDA did not start, as happens with a driver that is too old for this build"
        return self.need(made, f"cannot make its {part.lower()}; {cause}")


@cache
def api() -> Api:
    name = next((name for name in OLDEST if importlib.util.find_spec(name)), None)
    if name is None:
        raise OfframpError(
            "TensorRT is not installed; this needs offramp's `tensorrt` or `tensorrt-rtx` extra"
        )
    try:
        module = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise OfframpError(f"{name} is installed but does not load: {error}") from None
    if tuple(map(int, module.__version__.split(".")[:2])) < OLDEST[name]:
        oldest = ".".join(map(str, OLDEST[name]))
        raise OfframpError(f"{name} {module.__version__} is too old; offramp needs {oldest}")
    return Api(module)
