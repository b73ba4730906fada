"""The two kinds of model, each with its pipeline and its scheduler. Serving chooses here, once."""

from collections.abc import Callable
from typing import Any, NamedTuple

from offramp.runtime.backends.table import BACKENDS, CPU, Backend, require_task
from offramp.runtime.batching.dispatcher import Scheduler
from offramp.runtime.batching.encoder import EncoderScheduler
from offramp.runtime.batching.generator import GeneratorScheduler
from offramp.runtime.bundle.files import AnyBundle
from offramp.runtime.bundle.schema import GENERATION, Terms
from offramp.runtime.encoder.pipeline import EncoderPipeline
from offramp.runtime.generation.pipeline import DecoderPipeline
from offramp.runtime.pipeline import Pipeline
from offramp.runtime.targets import canaries


class Serving(NamedTuple):
    pipeline: Callable[[Any, Any, Backend, int], Pipeline]
    scheduler: Callable[[Any, int], Scheduler]


def serving(task: str) -> Serving:
    if task == GENERATION:
        return Serving(DecoderPipeline.open, GeneratorScheduler)
    return Serving(EncoderPipeline, EncoderScheduler)


def open_pipeline(bundle: AnyBundle, policy: Any, backend: Backend, threads: int) -> Pipeline:
    return serving(bundle.info.task).pipeline(bundle, policy, backend, threads)


def full_model(bundle: AnyBundle, name: str, threads: int, terms: Terms | None = None) -> Pipeline:
    """Opens the original. It answers by the `terms` or, with none, by those certified last."""
    require_task(name, bundle.info.task)
    backend, given = BACKENDS[name], (terms or bundle.newest_terms()).terms
    own = {term: value for term, value in given.items() if term in bundle.policy_type.model_fields}
    policy = bundle.reference_for(name, backend.lowering).model_copy(update=own)
    pipeline = open_pipeline(bundle, policy, backend, threads)
    if not backend.checked_at_export:
        on_cpu = open_pipeline(bundle, bundle.reference.model_copy(update=own), CPU, threads)
        canaries.check_reference(pipeline, on_cpu, name)
    return pipeline
