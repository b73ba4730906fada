"""An export from end to end: graphs, heads and calibration, published only when all is done."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from offramp import store
from offramp.calibrate.job import certify_bundle, make_splits, read_files
from offramp.calibrate.settings import FOR_ONE_TASK, Settings
from offramp.data.formats import rereadable
from offramp.data.ledger import Ledger
from offramp.data.rows import Source, kind_of
from offramp.export.openmp import import_torch
from offramp.export.options import ModelOptions
from offramp.runtime.backends import BACKENDS
from offramp.runtime.bundle import Bundle, read_manifest
from offramp.runtime.certificate import Certificate
from offramp.runtime.errors import OfframpError
from offramp.runtime.losses import own_function
from offramp.runtime.pipelines import thread_count
from offramp.runtime.tasks import TASKS

KINDS = {name: task.kind for name, task in TASKS.items() if task.kind is not None}


def export(
    source: str,
    root: Path,
    data: Source,
    calibration_data: Source | None,
    columns: Mapping[str, str],
    **options: Any,
) -> Certificate:
    own = {f.name: options.pop(f.name) for f in fields(ModelOptions) if f.name in options}
    asked, settings = ModelOptions(**own), Settings.of(options, {})
    if callable(settings.distance) or ":" in (settings.distance or ""):
        own_function(settings.distance or "")
    if (asked.beams or 1) > 1 and not BACKENDS[settings.backend].on_host:
        raise OfframpError("--beams needs the cpu backend")
    store.check_replaceable(root)
    BACKENDS[settings.backend].environment()  # refuses a missing GPU before the long work
    for owner, names in FOR_ONE_TASK.items():
        if asked.task is None and owner in TASKS and any(getattr(settings, x) for x in names):
            asked = replace(asked, task=owner)
    data, calibration_data = rereadable(data), calibration_data and rereadable(calibration_data)
    files = read_files(data, calibration_data, columns, KINDS.get(asked.task or ""))
    # The task is not known yet, but the options may show that it needs a generator's rows.
    splits = make_splits(*files, replace(settings, generation=bool(asked.for_generation)))
    rows = [*splits.fit, *splits.tune, *splits.calibration_rows]
    found = kind_of(rows)
    # Only now, so that a mistake in the options or the data is reported without waiting for torch.
    import_torch()
    import torch

    from offramp.export.checkpoint import load_config, task_of
    from offramp.export.generation.families import GENERATORS
    from offramp.export.generation.model import write_generator
    from offramp.export.model import write_model
    from offramp.export.pretrained import pinned

    threads, ledger = thread_count(settings.threads), _ledger_of(root)
    torch.set_num_threads(threads)
    config = load_config(source := pinned(source))
    generates = config.model_type in GENERATORS
    asked.check(generates)
    task = "generation" if generates else task_of(source, config, asked.task)[0]
    if asked.aggregation and (generates or not TASKS[task].aggregates):
        raise OfframpError(
            f"--aggregation is for token-classification, and this model's task is {task}"
        )
    if (kind := KINDS.get(task, found is True)) != found:
        files = read_files(data, calibration_data, columns, kind)
    settings, pairs = settings.for_task(task), kind in (True, "queries")
    splits = make_splits(*files, settings)
    progress_file = root.resolve().with_name(f"{root.resolve().name}.finetuning")
    with store.staging(root) as folder:
        given = source, config, folder, splits
        if not generates:
            encoder = write_model(*given, settings, ledger, asked, pairs=pairs)
            return certify_bundle(encoder, splits, settings)
        generator = write_generator(
            *given,
            ledger,
            asked,
            settings,
            threads=threads,
            pairs=pairs,
            progress_file=progress_file,
        )
        certificate = certify_bundle(generator, splits, settings)
    if asked.finetune_minutes:
        progress_file.unlink(missing_ok=True)
    return certificate


def _ledger_of(root: Path) -> Ledger:
    """The replaced bundle's, since exporting again on the same rows is a reuse of them too."""
    try:
        earlier = Bundle(root, read_manifest(root))
        return earlier.read(earlier.manifest.ledger, Ledger)
    except (OfframpError, OSError):  # no bundle there, or a damaged one
        return Ledger()
