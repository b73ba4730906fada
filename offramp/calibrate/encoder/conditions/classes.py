"""Losses by the original's label, since an average can hide a rare class that is mostly wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offramp.calibrate.guarantee.sample import Sample
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.certificate import ClassLoss
from offramp.runtime.errors import OfframpError
from offramp.runtime.tasks import Task

NAMED = 3  # classes in one message


def classes_of(task: Task, originals: Sequence[Any]) -> list[tuple[str, ...]]:
    """Gives each input's classes. One that the original failed on is a loss for every class."""
    return [task.classes if each is None else task.classes_of(each) for each in originals]


def by_class(sample: Sample, task: Task, classes: Sequence[Sequence[str]]) -> dict[str, Sample]:
    """`classes` are those of every calibration row."""
    return {name: sample.part(np.array([name in x for x in classes])) for name in task.classes}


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


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:NAMED]) + (f" and {len(items) - NAMED} more" * (len(items) > NAMED))
