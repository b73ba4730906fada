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
from offramp.runtime.schema import Terms

MOST_THREADS = 1024

Pipeline = EncoderPipeline | DecoderPipeline


def open_pipeline(bundle: AnyBundle, policy: Any, backend: Backend, threads: int) -> Pipeline:
    if isinstance(bundle, Bundle):
        return EncoderPipeline(bundle, policy, backend, threads)
    return DecoderPipeline.open(bundle, policy, backend, threads)


def full_model(bundle: AnyBundle, name: str, threads: int, terms: Terms | None = None) -> Pipeline:
    """It answers by the `terms` or, with none, by those that were certified last."""
    if not isinstance(bundle, Bundle):
        require_generation(name)
    backend = BACKENDS[name]
    own = (terms or bundle.newest_terms(name)).terms if isinstance(bundle, Bundle) else {}
    policy = bundle.reference_for(name, backend.lowering).model_copy(update=own)
    pipeline = open_pipeline(bundle, policy, backend, threads)
    if not backend.checked_at_export:
        on_cpu = open_pipeline(bundle, bundle.reference.model_copy(update=own), CPU, threads)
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
