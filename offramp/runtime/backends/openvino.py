"""The OpenVINO backend: its CPU plugin, on the graphs of an encoder."""

import os
import sys
import weakref
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from offramp.runtime.backends.engine import Array
from offramp.runtime.backends.hardware import cpu_name, instructions
from offramp.runtime.errors import OfframpError, OutputError
from offramp.runtime.threads import keep_forever

CONVERTER = "openvino.tools.ovc"
CONFIG = {
    "PERFORMANCE_HINT": "LATENCY",
    # By default it may compute in bf16 or fp16, and round inputs by scales of its own choice.
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    "ENABLE_CPU_PINNING": False,  # it would pin the engines of every process to the same cores
}

_engines: weakref.WeakSet["OpenVinoEngine"] = weakref.WeakSet()
_owner: int | None = None  # the process in which OpenVINO has started its threads


class OpenVinoEngine:
    def __init__(self, graph: Path, threads: int) -> None:
        core, config = _core(), CONFIG | {"INFERENCE_NUM_THREADS": threads}
        _claim_threads()
        _engines.add(self)
        try:
            self._model = core.compile_model(str(graph), "CPU", config)
        except RuntimeError as error:
            raise OfframpError(f"OpenVINO cannot load {graph}: {_in_one_line(error)}") from error
        self._graph = graph
        self._inputs = [_name_of(port) for port in self._model.inputs]
        self._outputs = [_name_of(port).removeprefix("next_") for port in self._model.outputs]
        self._idle: list[Any] = []  # a request is for one thread at a time

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._model.create_infer_request()
        try:
            found = request.infer([inputs[name] for name in self._inputs], share_inputs=True)
        except (KeyError, RuntimeError) as error:
            cause = _in_one_line(error)
            raise OutputError(f"OpenVINO cannot run {self._graph.name}: {cause}") from error
        self._idle.append(request)
        return dict(zip(self._outputs, found.to_tuple(), strict=True))


def environment() -> dict[str, str]:
    version = _core().get_versions("CPU")["CPU"].build_number
    return {"cpu": cpu_name(), "instructions": instructions(), "openvino": version}


@cache
def _core() -> Any:
    """OpenVINO 2026 imports its model converter if it can, and that sends telemetry as it loads."""
    blocked = sys.modules.setdefault(CONVERTER, None) is None  # type: ignore[arg-type]
    try:
        import openvino
    except ImportError:
        raise OfframpError("the openvino backend needs offramp's `openvino` extra") from None
    finally:
        if blocked:
            del sys.modules[CONVERTER]
    return openvino.Core()


def _claim_threads() -> None:
    """OpenVINO keeps its threads for the whole process, and hands them to later models. A forked
    child has none of them, so compiling there would wait for ever (OpenVINO 2026.5)."""
    global _owner
    if _owner not in (None, os.getpid()):
        raise OfframpError(
            "OpenVINO was in use before a fork, and cannot run in the child; first load a model "
            "in each worker, or start the workers with `spawn`"
        )
    _owner = os.getpid()


def _after_fork() -> None:
    if _owner is not None:
        keep_forever(_core(), *_engines)


def _name_of(port: Any) -> str:
    """Names a port, which also has the numbered names of nodes that OpenVINO removed."""
    return str(min(port.names, key=lambda name: name[-1].isdigit()))


def _in_one_line(error: Exception) -> str:
    return " ".join(str(error).split())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
