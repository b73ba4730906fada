"""The table of backends. Each loads a policy's graphs and hands them to the same exit loops."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from offramp.runtime.backends import cpu, openvino
from offramp.runtime.backends.engine import Engine
from offramp.runtime.backends.gpu import cuda, tensorrt
from offramp.runtime.backends.gpu.decoder import PaddedDecoding
from offramp.runtime.backends.gpu.device import Device, Program
from offramp.runtime.backends.gpu.driver import gpu
from offramp.runtime.backends.gpu.encoder import PaddedRunner
from offramp.runtime.backends.gpu.shapes import ROW_BUCKETS, Shapes
from offramp.runtime.bundle.files import AnyBundle, Bundle, GeneratorBundle
from offramp.runtime.bundle.schema import GENERATION, PACKED, QDQ, Policy
from offramp.runtime.encoder.exit_loop import Chain
from offramp.runtime.encoder.packed import PackedRunner
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.decoding_loop import Decoder
from offramp.runtime.generation.packed.runner import PackedDecoding
from offramp.runtime.generation.schema import DecodingPolicy

# It is no faster than fp16 and has fewer digits, so calibration tries it only where fp16 fails.
BF16 = "bf16"

AnyPolicy = Policy | DecodingPolicy
Opener = Callable[[str], Any]  # a graph's name to what `Backend.open` gives for it


@dataclass(frozen=True)
class Backend(ABC):
    lowering: str
    precisions: tuple[str, ...]  # that calibration always tries, the finest first
    row_buckets: tuple[int, ...]  # the batch sizes that a result may move with
    environment: Callable[[], dict[str, str]]  # raises where the backend cannot run
    _: KW_ONLY
    # It runs the reference as export checked it. Any other is compared with that one when it opens.
    checked_at_export: bool = False
    lacks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # precisions, by task

    on_host: ClassVar[bool] = False  # its engines take and give NumPy arrays, of packed tokens

    @property
    def offered(self) -> tuple[str, ...]:
        """The precisions that can be asked for."""
        return self.precisions if self.on_host else (*self.precisions, BF16)

    def tried(self, task: str) -> tuple[str, ...]:
        """Gives those of `precisions` that it has for a model of that task."""
        return tuple(each for each in self.precisions if each not in self.lacks.get(task, ()))

    def runs(self, precision: str, task: str) -> bool:
        """Whether it has that precision for a model of that task, on this machine."""
        return precision in self.tried(task)

    @abstractmethod
    def open(self, bundle: AnyBundle, policy: AnyPolicy, threads: int, name: str) -> Any: ...

    @abstractmethod
    def chain(self, bundle: Bundle, policy: Policy, threads: int) -> Chain: ...

    @abstractmethod
    def decoder_of(
        self, bundle: GeneratorBundle, policy: DecodingPolicy, of: Opener
    ) -> Decoder: ...

    def decoder(self, bundle: GeneratorBundle, policy: DecodingPolicy, threads: int) -> Decoder:
        return self.decoder_of(bundle, policy, partial(self.open, bundle, policy, threads))


@dataclass(frozen=True)
class HostBackend(Backend):
    engine: Callable[[Path, int], Engine]  # from a graph's file and a number of threads

    on_host = True

    def open(self, bundle: AnyBundle, policy: AnyPolicy, threads: int, name: str) -> Engine:
        """Opens a generator's graph."""
        return cpu.CpuEngine(bundle.folder / name, threads, cpu.SPIN_TO_THE_END)

    def chain(self, bundle: Bundle, policy: Policy, threads: int) -> Chain:
        return Chain(
            policy, PackedRunner(bundle.folder, policy, threads, self.engine), bundle.folder
        )

    def decoder_of(self, bundle: GeneratorBundle, policy: DecodingPolicy, of: Opener) -> Decoder:
        return Decoder(bundle.info, policy, PackedDecoding(bundle.info, policy, of))


@dataclass(frozen=True)
class GpuBackend(Backend):
    device: Callable[[], Device]
    program: Callable[[AnyBundle, str, Shapes], Program]

    def open(self, bundle: AnyBundle, policy: AnyPolicy, threads: int, name: str) -> Program:
        return self.program(bundle, name, Shapes.of(bundle.info, policy.most_rows))

    def runs(self, precision: str, task: str) -> bool:
        return self.device().has_bf16 if precision == BF16 else super().runs(precision, task)

    def chain(self, bundle: Bundle, policy: Policy, threads: int) -> Chain:
        programs = {name: self.open(bundle, policy, threads, name) for name in policy.graphs}
        shapes = Shapes.of(bundle.info, policy.most_rows)
        return Chain(policy, PaddedRunner(self.device(), shapes, policy, programs), bundle.folder)

    def decoder_of(self, bundle: GeneratorBundle, policy: DecodingPolicy, of: Opener) -> Decoder:
        programs = {name: of(name) for name in policy.graphs}
        runner = PaddedDecoding(self.device(), bundle.info, policy, programs)
        return Decoder(bundle.info, policy, runner)


_ON_CPUS, _FLOATS = ("fp32", "int8"), ("fp32", "fp16")
CPU = HostBackend(PACKED, _ON_CPUS, (), cpu.environment, cpu.CpuEngine, checked_at_export=True)
BACKENDS: dict[str, Backend] = {
    "cpu": CPU,
    "openvino": HostBackend(
        QDQ,
        _ON_CPUS,
        (),
        openvino.environment,
        openvino.OpenVinoEngine,
        lacks={GENERATION: _ON_CPUS},
    ),
    "cuda": GpuBackend("fused", _FLOATS, ROW_BUCKETS, cuda.environment, gpu, cuda.open_session),
    "tensorrt": GpuBackend(
        "plain",
        (*_FLOATS, "int8"),
        ROW_BUCKETS,
        tensorrt.environment,
        gpu,
        tensorrt.open_plan,
        lacks={GENERATION: ("int8",)},
    ),
}


def require_task(backend: str, task: str) -> None:
    if not BACKENDS[backend].tried(task):
        raise OfframpError(f"the {backend} backend runs only encoders; use --backend cpu")
