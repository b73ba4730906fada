"""The CPU backend: ONNX Runtime's CPU provider."""

import ctypes
import os
import platform
import weakref
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy.typing as npt
import onnxruntime

from offramp.runtime.backends.hardware import cpu_name, instructions
from offramp.runtime.errors import OfframpError, OutputError
from offramp.runtime.threads import keep_forever

# Each engine has its own thread pool, and an idle one that spins starves the next. An encoder is
# fastest if its threads spin for 30 microseconds, which also leaves room for concurrent callers.
SPIN_BRIEFLY = "session.intra_op.spin_duration_us", "30"
SPIN_TO_THE_END = "session.force_spinning_stop", "1"  # of each run

_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


class CpuEngine:
    def __init__(self, graph: Path, threads: int, spinning: tuple[str, str] = SPIN_BRIEFLY) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # errors arrive as exceptions
        # The graphs are written in their fastest form. The optimizer would fold Add and
        # LayerNormalization into SkipLayerNormalization, which is slower (ONNX Runtime 1.32).
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry(*spinning)
        _register_shared_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.enable_mem_pattern = False  # it keeps a plan for every shape that it has seen
        try:
            self._session = onnxruntime.InferenceSession(
                str(graph),
                options,
                providers=["CPUExecutionProvider"],
                read_config_from_model=False,
            )
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            raise OfframpError(f"ONNX Runtime cannot load {graph}: {error}") from error
        _sessions.add(self._session)
        self._graph = graph
        self._inputs = [value.name for value in self._session.get_inputs()]
        self._outputs = [value.name for value in self._session.get_outputs()]
        self._keys = [name.removeprefix("next_") for name in self._outputs]

    def run(self, inputs: Mapping[str, npt.NDArray[Any]]) -> dict[str, npt.NDArray[Any]]:
        try:
            outputs = self._session.run(self._outputs, {n: inputs[n] for n in self._inputs})
        except Exception as error:
            raise _failed(self._graph, error) from error
        return dict(zip(self._keys, outputs, strict=True))

    def bind(self) -> "CpuBinding":
        return CpuBinding(self._graph, self._session, self._inputs, self._outputs)

    def width(self, name: str) -> int:
        return int(self._session.get_inputs()[self._inputs.index(name)].shape[-1])


class CpuBinding:
    def __init__(self, graph: Path, session: Any, inputs: list[str], outputs: list[str]) -> None:
        self._graph, self._session, self._binding = graph, session, session.io_binding()
        self._declared = {*inputs, *outputs}
        self._bound: dict[str, npt.NDArray[Any]] = {}  # keeps them alive
        self._inputs, self._outputs = inputs, dict(enumerate(outputs))
        for name in outputs:  # fixes the order in which they come back
            self._binding.bind_output(name)

    def keep(self, buffers: Mapping[str, npt.NDArray[Any]]) -> None:
        for name in buffers.keys() & self._declared:
            self._bound[name] = buffers[name]
            value = onnxruntime.OrtValue.ortvalue_from_numpy(buffers[name])  # shares its memory
            self._binding.bind_ortvalue_input(name, value)
            if f"next_{name}" in self._declared:
                self._binding.bind_ortvalue_output(f"next_{name}", value)
        self._inputs = [name for name in self._inputs if name not in buffers]
        self._outputs = {
            index: name
            for index, name in self._outputs.items()
            if name.removeprefix("next_") not in buffers
        }

    def run(self, inputs: Mapping[str, npt.NDArray[Any]]) -> dict[str, npt.NDArray[Any]]:
        binding, bound = self._binding, self._bound
        try:
            for name in self._inputs:
                if inputs[name] is not bound.get(name):
                    bound[name] = inputs[name]
                    binding.bind_cpu_input(name, inputs[name])
            for name in self._outputs.values():
                binding.bind_output(name)  # or the last run's result would be overwritten
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise _failed(self._graph, error) from error
        values = binding.get_outputs_as_ortvaluevector()
        return {name.removeprefix("next_"): values[i].numpy() for i, name in self._outputs.items()}


def _failed(graph: Path, error: Exception) -> OutputError:
    cause = f"it needs the input {error}" if isinstance(error, KeyError) else str(error)
    if "out of data bounds" in cause:  # as Gather words it
        cause = f"a token id, token type or position lies past the model's embeddings ({cause})"
    return OutputError(f"ONNX Runtime cannot run {graph.name}: {' '.join(cause.split())}")


def environment() -> dict[str, str]:
    return {
        "cpu": cpu_name(),
        "instructions": instructions(),
        "onnxruntime": onnxruntime.__version__,
    }


def release_memory() -> None:
    """Give back what engines that are gone have used."""
    if _register_shared_arena.cache_info().currsize:
        # The environment lets go of the old arena, which ends with the last engine that uses it.
        _register_shared_arena.__wrapped__()
    if platform.libc_ver()[0] == "glibc":  # it keeps freed memory for the process
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _register_shared_arena() -> None:
    """One arena for all engines. With one each, a chain holds a peak of scratch for each, and with
    none, page faults make a batch up to half as slow again.

    Only sessions that opt in use it, so the host's own keep their allocators.
    """
    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cpu", kind, 0, onnxruntime.OrtMemType.DEFAULT)
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


def _after_fork() -> None:
    _register_shared_arena.cache_clear()  # a thread that stayed behind may hold the old one's lock
    keep_forever(*_sessions)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
