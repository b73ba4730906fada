"""Early-exit inference for Hugging Face transformers, certified against the original model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from offramp.runtime.errors import DeadlineError, OfframpError, OfframpWarning, OverloadError
from offramp.runtime.version import __version__

if TYPE_CHECKING:
    from offramp.runtime.audit.auditor import Audit
    from offramp.runtime.model import Model, load

__all__ = [
    "Audit",
    "DeadlineError",
    "Model",
    "OfframpError",
    "OfframpWarning",
    "OverloadError",
    "__version__",
    "load",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `offramp --help` does not wait for ONNX Runtime.
    if name in ("Audit", "Model", "load"):
        return getattr(import_module("offramp.runtime.model"), name)
    raise AttributeError(f"module 'offramp' has no attribute {name!r}")
