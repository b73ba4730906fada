"""Synthetic inputs that show whether this machine computes what the calibrating one did."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np
import tokenizers

from offramp.runtime.backends import BACKENDS, Backend
from offramp.runtime.bundle import AnyBundle
from offramp.runtime.certificate import Canary, Certificate
from offramp.runtime.errors import OfframpError, warn
from offramp.runtime.inputs import Text
from offramp.runtime.kinds import kind_name
from offramp.runtime.outdated import CALIBRATE_AGAIN
from offramp.runtime.version import __version__

C = TypeVar("C", bound=Certificate)

# Well above fp32 rounding, and well below what another int8 arithmetic does to a logit.
ROUNDING = 1e-3

_TEXTS = (
    "Yes.",
    "The harbour was quiet, and nobody minded the rain.",
    "Invoice #4471: 3 x £12.50 is OVERDUE!! Café, naïve, 東京, 🙂",
    "It began badly, improved for a while, and ended in a way that half of us loved and the "
    "other half could not forgive, so we argued about it all the way home.",
)


class Probed(Protocol):
    @property
    def tiers(self) -> tuple[int, ...]:
        """On a GPU, each tier of batch sizes has kernels of its own."""

    def probe(self, rows: Sequence[Text], least_rows: int) -> list[list[float]]:
        """For each row, numbers that depend on every engine that is served."""


class CanariesMoved(OfframpError):
    """This machine does not compute what the calibrating one did."""


def record(model: Probed, pairs: bool) -> tuple[Canary, ...]:
    rows = _rows(pairs)
    return tuple(
        Canary(text=row.text, text_pair=row.text_pair, outputs=tuple(found))
        for row, found in zip(rows, _probe(model, rows, model.tiers), strict=True)
    )


def checked(certificate: C, model: Probed, bundle: AnyBundle) -> C:
    if not replay(certificate, model):
        raise moved([certificate], bundle)
    return noted(certificate, bundle)


def replay(certificate: Certificate, model: Probed) -> bool:
    canaries = certificate.canaries
    outputs = _probe(model, [Text(c.text, c.text_pair) for c in canaries], model.tiers)
    return all(_same(found, c.outputs) for found, c in zip(outputs, canaries, strict=True))


def moved(certificates: Sequence[Certificate], bundle: AnyBundle) -> CanariesMoved:
    """The error for a machine on which none of a backend's `certificates` replays."""
    backend = certificates[0].backend
    if len(certificates) == 1:
        changes = "; ".join(_changes(certificates[0]))
        cause = (f" ({changes})" if changes else "") + ", so its certificate does not hold"
    else:
        kinds = " and on ".join(kind_name(each.environment) for each in certificates)
        here = kind_name(environment(BACKENDS[backend]))
        cause = f" on {kinds}, so none of its certificates holds on this {here}"
    return CanariesMoved(
        f"the canaries of {bundle.root} give other outputs here than at calibration{cause}; "
        f"run `{bundle.calibrate_command(backend)}`"
    )


def noted(certificate: C, bundle: AnyBundle) -> C:
    """The certificate with a note on whatever has changed since."""
    if CALIBRATE_AGAIN in certificate.notes:
        warn(f"{CALIBRATE_AGAIN} with `{bundle.calibrate_command(certificate.backend)}`")
    return certificate.model_copy(update={"notes": certificate.notes + _changes(certificate)})


def check_reference(model: Probed, on_cpu: Probed, pairs: bool, backend: str) -> None:
    """A GPU's build of the original must answer as the one that export checked."""
    found, expected = (
        [x for outputs in _probe(each, _rows(pairs), model.tiers) for x in outputs]
        for each in (model, on_cpu)
    )
    if not _same(found, expected):
        raise OfframpError(
            f"the original model gives other outputs on the {backend} backend than on the CPU, "
            "so this build of it cannot be trusted"
        )


def _changes(certificate: Certificate) -> tuple[str, ...]:
    recorded = certificate.environment
    return tuple(
        f"calibrated with {name} {recorded[name]}, running with {value}"
        for name, value in environment(BACKENDS[certificate.backend]).items()
        if recorded.get(name, value) != value
    )


def _rows(pairs: bool) -> list[Text]:
    return [Text(text, _TEXTS[i - 1] if pairs else None) for i, text in enumerate(_TEXTS)]


def _probe(model: Probed, rows: Sequence[Text], tiers: Sequence[int]) -> list[list[float]]:
    by_row = zip(*(model.probe(rows, least_rows) for least_rows in tiers), strict=True)
    return [[x for part in parts for x in part] for parts in by_row]


def _same(found: Sequence[float], expected: Sequence[float]) -> bool:
    return len(found) == len(expected) and np.allclose(found, expected, ROUNDING, ROUNDING)


def environment(backend: Backend) -> dict[str, str]:
    return backend.environment() | {"tokenizers": tokenizers.__version__, "offramp": __version__}
