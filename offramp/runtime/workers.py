"""Opens a policy as a worker: an encoder's `Predictor` or a generator's `Writer`."""

from numbers import Integral
from typing import Any

from offramp.runtime import canaries
from offramp.runtime.backends import BACKENDS, CPU, Backend, require_generation
from offramp.runtime.bundle import AnyBundle, Bundle
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.writer import Writer
from offramp.runtime.hardware import usable_cpus
from offramp.runtime.predictor import Predictor

MOST_THREADS = 1024

Worker = Predictor | Writer


def open_worker(bundle: AnyBundle, policy: Any, backend: Backend, threads: int) -> Worker:
    if isinstance(bundle, Bundle):
        return Predictor(bundle, policy, backend, threads)
    return Writer.open(bundle, policy, backend, threads)


def full_model(bundle: AnyBundle, name: str, threads: int) -> Worker:
    if not isinstance(bundle, Bundle):
        require_generation(name)
    backend = BACKENDS[name]
    worker = open_worker(bundle, bundle.reference_for(name, backend.lowering), backend, threads)
    if not backend.checked_at_export:
        on_cpu = open_worker(bundle, bundle.reference, CPU, threads)
        canaries.check_reference(worker, on_cpu, bundle.info.pairs, name)
    return worker


def thread_count(threads: int | None) -> int:
    if threads is not None and require_count("threads", threads) > MOST_THREADS:
        raise OfframpError(f"threads must be at most {MOST_THREADS}, got {threads}")
    return int(threads or usable_cpus())


def require_count(name: str, value: object) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise OfframpError(f"{name} must be a whole number from 1, got {value!r}")
    return int(value)
