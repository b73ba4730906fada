"""From a bundle's folder to what a `Model` serves."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from offramp.runtime.audit import Audit, Auditor, log
from offramp.runtime.backends import BACKENDS
from offramp.runtime.batching.dispatcher import Work
from offramp.runtime.batching.encoder import EncoderWork
from offramp.runtime.batching.generator import GeneratorWork
from offramp.runtime.bundle import AnyBundle, reading
from offramp.runtime.canaries import CanariesMoved
from offramp.runtime.certificate import Certificate
from offramp.runtime.encoder_pipeline import EncoderPipeline
from offramp.runtime.errors import OfframpError, look_up, warn
from offramp.runtime.pipelines import Pipeline, full_model, require_count
from offramp.runtime.targets import open_served

MAX_BATCH, MAX_QUEUE = 32, 1024


@dataclass(frozen=True)
class Options:
    threads: int
    backend: str = "cpu"
    full: bool = False
    on_mismatch: Literal["error", "full"] = "error"
    max_batch: int = MAX_BATCH
    max_queue: int = MAX_QUEUE
    audit: Audit | None = None

    def __post_init__(self) -> None:
        look_up(BACKENDS, self.backend, "backend")
        require_count("max_batch", self.max_batch)
        require_count("max_queue", self.max_queue)
        if self.on_mismatch not in ("error", "full"):
            raise OfframpError(f"on_mismatch must be 'error' or 'full', got {self.on_mismatch!r}")
        if not isinstance(self.audit, Audit | None):
            raise OfframpError(f"audit must be such as offramp.Audit(0.01), got {self.audit!r}")


class Loaded:
    """A bundle's engines and certificate. `swap` replaces it; calls in flight keep the old one."""

    def __init__(
        self, pipeline: Pipeline, certificate: Certificate | None = None, max_batch: int = MAX_BATCH
    ) -> None:
        self.pipeline, self.certificate = pipeline, certificate
        self.auditor: Auditor | None = None
        self.after_alarm: Loaded | None = None
        self.covered_batch = certificate.settings.get("batch_size") if certificate else None
        self.top_k = certificate.settings.get("top_k") if certificate else None
        self.work: Work
        if isinstance(pipeline, EncoderPipeline):
            self.work = EncoderWork(pipeline, max_batch)
        else:
            self.work = GeneratorWork(pipeline, min(max_batch, self.covered_batch or max_batch))

    def warm_up(self, batch_size: int) -> None:
        for each in filter(None, (self, self.after_alarm)):
            each.pipeline.warm_up(batch_size)

    @property
    def current(self) -> "Loaded":
        return (
            self.after_alarm if self.after_alarm and self.auditor and self.auditor.alarmed else self
        )


def load_folder(root: Path, options: Options) -> Loaded:
    return reading(root, lambda bundle: _load(bundle, options))


def _load(bundle: AnyBundle, options: Options) -> Loaded:
    backend, threads = options.backend, options.threads
    if options.on_mismatch == "full":  # now, and not first on the machine that needs it
        bundle.require_whole()
    if not options.full:
        try:
            return _audited(bundle, *open_served(bundle, backend, threads), options)
        except CanariesMoved as problem:
            if options.on_mismatch == "error":
                raise
            warn(f"serving the full model: {problem}")
    return Loaded(full_model(bundle, backend, threads), None, options.max_batch)


def _audited(
    bundle: AnyBundle, served: Pipeline, certificate: Certificate, options: Options
) -> Loaded:
    """The reference is loaded now, since its files may be gone by the time of an alarm."""
    loaded = Loaded(served, certificate, options.max_batch)
    if (audit := options.audit) is not None:
        takes_over = audit.on_alarm == "full"
        threads = options.threads if takes_over else 1
        reference = full_model(bundle, options.backend, threads, certificate)
        loaded.auditor = Auditor(audit, certificate, served, reference)
        loaded.after_alarm = Loaded(reference, None, options.max_batch) if takes_over else None
        if loaded.auditor.alarmed:
            log.error("%s", loaded.auditor.alarm_message)
    return loaded
