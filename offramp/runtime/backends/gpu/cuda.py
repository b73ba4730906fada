"""The `cuda` backend: ONNX Runtime's CUDA provider, bound to fixed buffers."""

import contextlib
import ctypes
import importlib.metadata
import io
import re
import sys
import weakref
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from offramp.runtime.backends.gpu.device import BFLOAT16, Tensor
from offramp.runtime.backends.gpu.driver import gpu
from offramp.runtime.backends.gpu.shapes import Shapes, Sizes
from offramp.runtime.bundle.files import AnyBundle
from offramp.runtime.errors import OfframpError

PROVIDER = "CUDAExecutionProvider"
FOLDING_LIMIT = "optimization.constant_folding_max_output_size_in_bytes"
SAME_AS_REQUESTED = 1  # by default an arena doubles
ONNX_BFLOAT16 = 16
NUMPY_TYPES = {"float": "float32", "bfloat16": BFLOAT16.name}
CUDNN = "cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9"
INSTALL = "pip install 'onnxruntime-gpu[cuda,cudnn]'"
SWAP = f"pip uninstall -y onnxruntime onnxruntime-gpu && {INSTALL}"


def environment() -> dict[str, str]:
    _require_provider()
    return {"onnxruntime": onnxruntime.__version__, "gpu": gpu().name, "cuda": gpu().version}


def open_session(bundle: AnyBundle, name: str, shapes: Shapes) -> "Session":
    _require_provider()
    gpu().call(_share_one_arena)
    settings = {
        "user_compute_stream": str(gpu().stream),
        "enable_cuda_graph": "1",
        "use_tf32": "0",  # on by default, and it has 10 bits
        "arena_extend_strategy": "kSameAsRequested",
    }
    session = gpu().call(partial(Session, bundle.folder / name, PROVIDER, settings))
    # Freeing its memory on any other thread would break a capture that is under way.
    weakref.finalize(session, gpu().post, vars(session).clear).atexit = False
    return session


@cache
def _share_one_arena() -> None:
    """All sessions run in turn on one stream, so one arena can hold what each needs meanwhile."""
    kinds = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    memory = onnxruntime.OrtMemoryInfo("Cuda", *kinds)
    growth = onnxruntime.OrtArenaCfg({"arena_extend_strategy": SAME_AS_REQUESTED})
    try:
        onnxruntime.create_and_register_allocator_v2(PROVIDER, memory, {}, growth)
    except Exception as error:
        raise OfframpError(
            f"{PROVIDER} cannot make its shared arena: {error}. If this process registers one "
            "itself, serve offramp from another, since a CUDA graph needs it to itself"
        ) from error


@cache
def _require_provider() -> None:
    if PROVIDER not in onnxruntime.get_available_providers():
        cause = "the cuda backend needs onnxruntime-gpu in place of onnxruntime"
        if any(importlib.metadata.distributions(name="onnxruntime-gpu")):
            cause = "onnxruntime and onnxruntime-gpu are both installed, and share their files"
        raise OfframpError(f"{cause}; run `{SWAP}`")
    with contextlib.redirect_stdout(io.StringIO()) as said:  # it prints what it does not find
        onnxruntime.preload_dlls()  # finds CUDA and cuDNN where pip put them
    # A bare name is its last try. A session would only say that its nodes are on the CPU.
    missing = re.findall(r"^Failed to load ([\w.]+): ", said.getvalue(), re.MULTILINE)
    # ONNX Runtime 1.32 says nothing of cuDNN, and runs without it until a node needs it.
    try:
        ctypes.CDLL(CUDNN, winmode=0)
    except OSError:
        missing.append(CUDNN)
    if missing:
        raise OfframpError(f"the cuda backend cannot load {', '.join(missing)}; run `{INSTALL}`")


class Session:
    def __init__(self, graph: Path, provider: str, settings: Mapping[str, str]) -> None:
        self._name, self._device = graph.name, "cuda" if provider == PROVIDER else "cpu"
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # errors arrive as exceptions
        options.enable_mem_pattern = False  # it keeps a plan for every shape that it has seen
        if provider == PROVIDER:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            options.add_session_config_entry("session.use_env_allocators", "1")
            # A captured graph keeps the arena's addresses, so no weight may come to lie there.
            options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        # By default a cast of more than 1 GiB, such as an embedding's, is left for every run.
        options.add_session_config_entry(FOLDING_LIMIT, "0")
        try:
            self._session = onnxruntime.InferenceSession(
                str(graph), options, providers=[(provider, dict(settings))], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            raise OfframpError(f"{provider} cannot load {graph}: {error}") from error
        if self._session.get_providers()[0] != provider:
            raise OfframpError(f"{provider} did not start; are CUDA and cuDNN installed?")
        self.inputs: Mapping[str, Tensor] = dict(map(_tensor, self._session.get_inputs()))
        self.outputs: Mapping[str, Tensor] = dict(map(_tensor, self._session.get_outputs()))
        self._graph_ids = count(1)

    def scratch(self, sizes: Sizes) -> int:
        return 0  # the arena holds it

    def save_kernels(self) -> None:
        """Does nothing, since ONNX Runtime compiles no kernels."""

    def bind(self, sizes: Sizes, placed: Mapping[str, Tensor], scratch: int) -> Callable[[], None]:
        binding = self._session.io_binding()
        for name, tensor in placed.items():
            bind = binding.bind_input if name in self.inputs else binding.bind_output
            element = ONNX_BFLOAT16 if tensor.dtype == BFLOAT16 else tensor.dtype.type
            bind(name, self._device, 0, element, tensor.shape, tensor.address)
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(next(self._graph_ids)))
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")

        def launch() -> None:
            try:
                self._session.run_with_iobinding(binding, options)
            except Exception as error:
                raise OfframpError(f"cannot run {self._name}: {error}") from error

        return launch


def _tensor(value: Any) -> tuple[str, Tensor]:
    element = value.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else -1 for size in value.shape)
    return value.name, Tensor(np.dtype(NUMPY_TYPES.get(element, element)), shape)
