"""The commands `export`, `finetune`, `calibrate`, `evaluate`, `slim` and `pack` as functions.

An option is its flag's name with underscores, and `loss` may be a function of your own. `data` is a
path, a table, or rows: strings, pairs, images, or mappings with a file's fields.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.errors import OfframpError, look_up, needing

with needing("calibrate"):
    from offramp.calibrate import job
    from offramp.calibrate.settings import Settings
    from offramp.data.rows import parse_columns, source_of
    from offramp.evaluate import job as evaluation
    from offramp.evaluate.comparison import Evaluation
    from offramp.export.finetune.report import FineTuning
    from offramp.export.options import ModelOptions
    from offramp.ship import pack as packing
    from offramp.ship import slim as slimming

__all__ = ["calibrate", "evaluate", "export", "finetune", "pack", "slim"]

Location = str | os.PathLike[str]
Data = Location | Iterable[Any]
_SETTINGS = {field.name for field in fields(Settings)} - {"task", "graded", "most_rows", "columns"}


def export(
    model: Location,
    bundle: Location,
    data: Data,
    *,
    calibration_data: Data | None = None,
    columns: Mapping[str, str] | None = None,
    **options: Any,
) -> Certificate:
    """Export a hub name or a folder to `bundle`, and certify it. Needs the `export` extra."""
    from offramp.export.job import export

    known = _SETTINGS | {field.name for field in fields(ModelOptions)}
    files = source_of(data), None if calibration_data is None else source_of(calibration_data)
    with needing("export"):
        return export(
            os.fspath(model), Path(bundle), *files, _columns(columns), **_given(options, known)
        )


def finetune(
    model: Location,
    checkpoint: Location,
    data: Data,
    *,
    columns: Mapping[str, str] | None = None,
    **options: Any,
) -> FineTuning:
    """Train a generator for early exits, and save it to `checkpoint`. Needs the `export` extra."""
    from offramp.export.finetune.job import OPTIONS, finetune

    given = _given(options, OPTIONS)
    with needing("export"):
        return finetune(
            os.fspath(model), Path(checkpoint), source_of(data), _columns(columns), **given
        )


def calibrate(
    bundle: Location,
    data: Data,
    *,
    calibration_data: Data | None = None,
    columns: Mapping[str, str] | None = None,
    **options: Any,
) -> Certificate:
    """Certify `bundle` again, in place."""
    files = source_of(data), None if calibration_data is None else source_of(calibration_data)
    return job.calibrate(Path(bundle), *files, _columns(columns), **_given(options, _SETTINGS))


def evaluate(
    bundle: Location, data: Data, *, columns: Mapping[str, str] | None = None, **options: Any
) -> Evaluation:
    """Compare `bundle` with its original. The result has the fields that `--json` prints."""
    given = _given(
        options, {"backend", "threads", "batch_size", "distance", "check", "prove", "differing"}
    )
    return evaluation.evaluate(Path(bundle), source_of(data), _columns(columns), **given)


def slim(bundle: Location, target: Location) -> None:
    """Copy only what `bundle` serves. The copy cannot serve the original, nor be calibrated."""
    slimming.slim(Path(bundle), Path(target))


def pack(
    bundle: Location, folder: Location, data: Data, *, columns: Mapping[str, str] | None = None
) -> None:
    """Write what `bundle` serves as one `model.onnx`, if that answers as it does on `data`."""
    packing.pack(Path(bundle), Path(folder), source_of(data), _columns(columns))


def _columns(columns: Mapping[str, str] | None) -> dict[str, str]:
    return parse_columns([f"{field}={column}" for field, column in (columns or {}).items()])


def _given(options: dict[str, Any], known: set[str]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    aliases = {"loss"} if "distance" in known else set()
    names = dict.fromkeys(sorted(known | aliases))
    for name in given:
        look_up(names, name, "option")
    if "loss" in given and "distance" in given:
        raise OfframpError("`loss` and `distance` are one option; give one of them")
    return {"distance" if name == "loss" else name: value for name, value in given.items()}
