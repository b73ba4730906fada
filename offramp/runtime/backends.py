"""The table of backends. Each loads a policy's graphs and hands them to the same exit loops."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from offramp.runtime import cpu, openvino
from offramp.runtime.batches import PackedRunner
from offramp.runtime.bundle import AnyBundle, Bundle, GeneratorBundle
from offramp.runtime.engine import Engine
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.loop import Decoder
from offramp.runtime.generation.packed import PackedDecoding
from offramp.runtime.generation.schema import DecodingPolicy
from offramp.runtime.gpu import cuda, tensorrt
from offramp.runtime.gpu.decoder import PaddedDecoding
from offramp.runtime.gpu.device import Device, Program
from offramp.runtime.gpu.driver import gpu
from offramp.runtime.gpu.encoder import PaddedRunner
from offramp.runtime.gpu.shapes import ROW_BUCKETS, Shapes
from offramp.runtime.loop import Chain
from offramp.runtime.schema import PACKED, QDQ, Policy

# It is no faster than fp16 and has fewer digits, so calibration tries it only where fp16 fails.
SPARE = "bf16"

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
    generates: bool = True  # it runs generators, and not only encoders

    on_host: ClassVar[bool] = False  # its engines take and give NumPy arrays, of packed tokens

    @property
    def offered(self) -> tuple[str, ...]:
        """The precisions that can be asked for."""
        return self.precisions if self.on_host else (*self.precisions, SPARE)

    def tried(self, generation: bool) -> tuple[str, ...]:
        """Those of `precisions` that it has for this kind of model."""
        return tuple(each for each in self.precisions if self.runs(each, generation))

    @abstractmethod
    def open(self, bundle: AnyBundle, policy: AnyPolicy, threads: int, name: str) -> Any: ...

    @abstractmethod
    def runs(self, precision: str, generation: bool) -> bool:
        """Whether it has that precision for this kind of model, on this machine."""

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
        return self.engine(bundle.folder / name, threads)

    def runs(self, precision: str, generation: bool) -> bool:
        return precision in self.precisions

    def chain(self, bundle: Bundle, policy: Policy, threads: int) -> Chain:
        return Chain(policy, PackedRunner(bundle.folder, policy, threads, self.engine))

    def decoder_of(self, bundle: GeneratorBundle, policy: DecodingPolicy, of: Opener) -> Decoder:
        return Decoder(bundle.info, policy, PackedDecoding(bundle.info, policy, of))


@dataclass(frozen=True)
class GpuBackend(Backend):
    device: Callable[[], Device]
    program: Callable[[AnyBundle, str, Shapes], Program]

    def open(self, bundle: AnyBundle, policy: AnyPolicy, threads: int, name: str) -> Program:
        return self.program(bundle, name, Shapes.of(bundle.info, policy.most_rows))

    def runs(self, precision: str, generation: bool) -> bool:
        if precision == SPARE:
            return self.device().has_bf16
        return precision in self.precisions and not (generation and precision == "int8")

    def chain(self, bundle: Bundle, policy: Policy, threads: int) -> Chain:
        programs = {name: self.open(bundle, policy, threads, name) for name in policy.graphs}
        shapes = Shapes.of(bundle.info, policy.most_rows)
        return Chain(policy, PaddedRunner(self.device(), shapes, policy, programs))

    def decoder_of(self, bundle: GeneratorBundle, policy: DecodingPolicy, of: Opener) -> Decoder:
        programs = {name: of(name) for name in policy.graphs}
        runner = PaddedDecoding(self.device(), bundle.info, policy, programs)
        return Decoder(bundle.info, policy, runner)


_ON_CPUS, _FLOATS = ("fp32", "int8"), ("fp32", "fp16")
CPU = HostBackend(PACKED, _ON_CPUS, (), cpu.environment, cpu.CpuEngine, checked_at_export=True)
BACKENDS: dict[str, Backend] = {
    "cpu": CPU,
    "openvino": HostBackend(
        QDQ, _ON_CPUS, (), openvino.environment, openvino.OpenVinoEngine, generates=False
    ),
    "cuda": GpuBackend("fused", _FLOATS, ROW_BUCKETS, cuda.environment, gpu, cuda.open_session),
    "tensorrt": GpuBackend(
        "plain", (*_FLOATS, "int8"), ROW_BUCKETS, tensorrt.environment, gpu, tensorrt.open_plan
    ),
}


def require_generation(backend: str) -> None:
    if not BACKENDS[backend].generates:
        raise OfframpError(f"the {backend} backend runs only encoders; use --backend cpu")
