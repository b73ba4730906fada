"""From a bundle's folder to what a `Model` serves."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from offramp.runtime.audit.auditor import Audit, Auditor, log
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.bundle.files import AnyBundle, reading
from offramp.runtime.encoder.coverage import needs_original
from offramp.runtime.errors import OfframpError, look_up, require_count, warn
from offramp.runtime.kinds import full_model
from offramp.runtime.loaded import MAX_BATCH, Loaded
from offramp.runtime.pipeline import Pipeline
from offramp.runtime.swapping import original_of
from offramp.runtime.targets.canaries import Mismatch
from offramp.runtime.targets.selection import open_served

MAX_QUEUE = 1024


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


def load_folder(root: Path, options: Options) -> Loaded:
    return reading(root, lambda bundle: _load(bundle, options))


def _load(bundle: AnyBundle, options: Options) -> Loaded:
    backend, threads = options.backend, options.threads
    if options.on_mismatch == "full":  # now, and not first on the machine that needs it
        bundle.require_whole()
    if not options.full:
        try:
            return _certified(bundle, *open_served(bundle, backend, threads), options)
        except Mismatch as problem:
            if options.on_mismatch == "error":
                raise
            warn(f"serving the full model: {problem}")
    return Loaded(
        full_model(bundle, backend, threads), None, options.max_batch, original_of(bundle)
    )


def _certified(
    bundle: AnyBundle, served: Pipeline, certificate: Certificate, options: Options
) -> Loaded:
    """Loads the original too if it may have to answer, since its files may be gone by then."""
    digest, audit = original_of(bundle), options.audit
    served.go_live(certificate)
    loaded = Loaded(served, certificate, options.max_batch, digest)
    # A link to the folder may be pointed at the next release meanwhile.
    root = bundle.root.resolve()
    loaded.open_original = partial(_original, root, bundle.info, digest, certificate, options)
    loaded.takes_over = audit is not None and audit.on_alarm == "full"
    answers = loaded.takes_over or (needs_original(certificate) and not bundle.manifest.slim)
    if not (audit or answers):
        return loaded
    reference = full_model(bundle, options.backend, options.threads if answers else 1, certificate)
    if answers:
        loaded.original = Loaded(reference, None, options.max_batch, digest)
    if audit:
        loaded.auditor = Auditor(audit, certificate, served, reference)
        if loaded.auditor.alarmed:
            log.error("%s", loaded.auditor.alarm_message)
    return loaded


def _original(
    root: Path, info: Any, digest: str | None, certificate: Certificate, options: Options
) -> Loaded:
    def read(bundle: AnyBundle) -> Loaded:
        if bundle.manifest.slim:
            raise OfframpError("`full` needs the original, and this bundle is a slim copy")
        if (bundle.info, original_of(bundle)) != (info, digest):
            raise OfframpError(
                "the bundle's folder now holds another export, so `full` cannot give this "
                "model's original; load it again"
            )
        reference = full_model(bundle, options.backend, options.threads, certificate)
        return Loaded(reference, None, options.max_batch, digest)

    return reading(root, read)
