"""Opens a policy as a pipeline, which takes inputs to results: an encoder's or a decoder's."""

from numbers import Integral
from typing import Any

from offramp.runtime import canaries
from offramp.runtime.backends import BACKENDS, CPU, Backend, require_generation
from offramp.runtime.bundle import AnyBundle, Bundle
from offramp.runtime.encoder_pipeline import EncoderPipeline
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.pipeline import DecoderPipeline
from offramp.runtime.hardware import usable_cpus

MOST_THREADS = 1024

Pipeline = EncoderPipeline | DecoderPipeline


def open_pipeline(bundle: AnyBundle, policy: Any, backend: Backend, threads: int) -> Pipeline:
    if isinstance(bundle, Bundle):
        return EncoderPipeline(bundle, policy, backend, threads)
    return DecoderPipeline.open(bundle, policy, backend, threads)


def full_model(bundle: AnyBundle, name: str, threads: int) -> Pipeline:
    if not isinstance(bundle, Bundle):
        require_generation(name)
    backend = BACKENDS[name]
    pipeline = open_pipeline(bundle, bundle.reference_for(name, backend.lowering), backend, threads)
    if not backend.checked_at_export:
        on_cpu = open_pipeline(bundle, bundle.reference, CPU, threads)
        canaries.check_reference(pipeline, on_cpu, bundle.info.pairs, name)
    return pipeline


def thread_count(threads: int | None) -> int:
    if threads is not None and require_count("threads", threads) > MOST_THREADS:
        raise OfframpError(f"threads must be at most {MOST_THREADS}, got {threads}")
    return int(threads or usable_cpus())


def require_count(name: str, value: object) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise OfframpError(f"{name} must be a whole number from 1, got {value!r}")
    return int(value)
