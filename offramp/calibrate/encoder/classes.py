"""Losses by the original's label, since an average can hide a rare class that is mostly wrong."""

from collections.abc import Iterable, Mapping, Sequence

from offramp.calibrate.pvalues import binomial_interval
from offramp.calibrate.sample import Sample
from offramp.runtime.certificate import ClassLoss
from offramp.runtime.engine import Array
from offramp.runtime.errors import OfframpError

FAR = 2  # times the tolerance
NAMED = 3  # classes in one message


def class_losses(parts: Mapping[str, Sample], losses: Array) -> list[ClassLoss]:
    return [
        ClassLoss(label=label, rows=len(part), loss=float(part.losses(losses).mean()))
        for label, part in parts.items()
        if len(part)
    ]


def require_rows(parts: Mapping[str, Sample], needed: int) -> None:
    counts = sorted((len(part), label) for label, part in parts.items())
    if short := [f"{label!r} on {count:,}" for count, label in counts if count < needed]:
        raise OfframpError(
            f"too few rows: --per-class needs {needed:,} calibration rows of each class at this "
            f"tolerance, and the original answers {_some(short)}"
        )


def far_above(classes: Iterable[ClassLoss], tolerance: float) -> tuple[str, ...]:
    """A warning of the classes at twice the tolerance or more, where chance does not explain it."""
    found = [
        f"{each.label!r} ({each.loss:.1%} of {each.rows:,})"
        for each in sorted(classes, key=lambda each: -each.loss)
        if each.loss >= FAR * tolerance
        and binomial_interval(round(each.loss * each.rows), each.rows, 0.9)[0] > tolerance
    ]
    if not found:
        return ()
    return (
        f"answers differ far more often than the tolerance where the original says {_some(found)}; "
        "calibrate with --per-class to bound every class",
    )


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:NAMED]) + (f" and {len(items) - NAMED} more" * (len(items) > NAMED))
