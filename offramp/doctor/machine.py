"""The facts about a machine that a report of a fault needs. It takes only the base install."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from offramp.runtime.backends.gpu.driver import gpu
from offramp.runtime.backends.hardware import cpu_name, instructions, usable_cpus
from offramp.runtime.errors import OfframpError
from offramp.runtime.version import __version__

LIBRARIES = (
    *("numpy", "tokenizers", "onnx", "onnxruntime", "onnxruntime-gpu", "openvino"),
    *("cuda-bindings", "tensorrt", "tensorrt-cu12", "tensorrt-cu13", "tensorrt-rtx"),
    *("torch", "transformers"),
)


def facts() -> dict[str, str]:
    return {
        "offramp": __version__,
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "CPU": f"{cpu_name()}, {usable_cpus()} usable",
        "Instructions": instructions(),
        "Libraries": ", ".join(_libraries()),
        "GPU": _gpu(),
    }


def _libraries() -> list[str]:
    found = []
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    return found


def _gpu() -> str:
    try:
        device = gpu()
        free = device.free_bytes() / 1e9
    except OfframpError as error:
        return str(error)
    capability = "{}.{}".format(*device.capability)
    return (
        f"{device.name}, capability {capability}, {free:.1f} GB free, CUDA {device.version} driver"
    )
