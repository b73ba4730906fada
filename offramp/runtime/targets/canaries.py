"""Synthetic inputs that show whether this machine computes what the calibrating one did."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import tokenizers

from offramp.runtime.backends.table import BACKENDS, Backend
from offramp.runtime.bundle.certificate import Canary, Certificate
from offramp.runtime.bundle.files import AnyBundle
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.pipeline import Pipeline
from offramp.runtime.targets.machines import kind_name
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


class Mismatch(OfframpError):
    """None of a backend's certificates can be trusted on this machine. The original still runs."""


def record(model: Pipeline) -> tuple[Canary, ...]:
    rows = _rows(model.info.pairs)
    return tuple(
        Canary(text=row.text, text_pair=row.text_pair, outputs=tuple(found))
        for row, found in zip(rows, _probe(model, rows, model.batch_classes), strict=True)
    )


def checked(certificate: C, model: Pipeline, bundle: AnyBundle) -> C:
    if not replay(certificate, model):
        raise moved([certificate], bundle)
    return noted(certificate)


def replay(certificate: Certificate, model: Pipeline) -> bool:
    canaries = certificate.canaries
    outputs = _probe(model, [Text(c.text, c.text_pair) for c in canaries], model.batch_classes)
    return all(_same(found, c.outputs) for found, c in zip(outputs, canaries, strict=True))


def moved(certificates: Sequence[Certificate], bundle: AnyBundle) -> Mismatch:
    """The error for a machine on which none of a backend's `certificates` replays."""
    backend = certificates[0].backend
    if len(certificates) == 1:
        changes = "; ".join(_changes(certificates[0]))
        cause = (f" ({changes})" if changes else "") + ", so its certificate does not hold"
    else:
        kinds = " and on ".join(kind_name(each.environment) for each in certificates)
        here = kind_name(environment(BACKENDS[backend]))
        cause = f" on {kinds}, so none of its certificates holds on this {here}"
    return Mismatch(
        f"the canaries of {bundle.root} give other outputs here than at calibration{cause}; "
        f"run `{bundle.calibrate_command(backend)}`"
    )


def noted(certificate: C) -> C:
    """The certificate with a note on whatever has changed since."""
    return certificate.model_copy(update={"notes": certificate.notes + _changes(certificate)})


def check_reference(model: Pipeline, on_cpu: Pipeline, backend: str) -> None:
    """A GPU's build of the original must answer as the one that export checked."""
    found, expected = (
        [
            x
            for outputs in _probe(each, _rows(model.info.pairs), model.batch_classes)
            for x in outputs
        ]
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


def _probe(
    model: Pipeline, rows: Sequence[Text], batch_classes: Sequence[int]
) -> list[list[float]]:
    by_row = zip(*(model.probe(rows, least_rows) for least_rows in batch_classes), strict=True)
    return [[x for part in parts for x in part] for parts in by_row]


def _same(found: Sequence[float], expected: Sequence[float]) -> bool:
    return len(found) == len(expected) and np.allclose(found, expected, ROUNDING, ROUNDING)


def environment(backend: Backend) -> dict[str, str]:
    return backend.environment() | {"tokenizers": tokenizers.__version__, "offramp": __version__}
