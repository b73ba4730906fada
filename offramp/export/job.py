"""An export from end to end: graphs, heads and calibration, published only when all is done."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from importlib import import_module
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from offramp import store
from offramp.calibrate.inherit import promised
from offramp.calibrate.job import certify_bundle, make_splits, read_files, with_waiver_spent
from offramp.calibrate.kinds import levers_for
from offramp.calibrate.settings import FOR_ONE_TASK, Settings
from offramp.data.formats import rereadable
from offramp.data.history import hand_down
from offramp.data.keys import open_ledger, sealed
from offramp.data.ledger import Ledger
from offramp.data.rows import Row, Source, kind_of
from offramp.export.openmp import import_torch
from offramp.export.options import CHOICE, ModelOptions
from offramp.export.sources import pinned
from offramp.export.trained_rows import trained_ledger
from offramp.runtime.backends.hardware import thread_count
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.bundle.files import AnyBundle, Bundle, read_manifest
from offramp.runtime.bundle.schema import GENERATION, Kind
from offramp.runtime.errors import OfframpError
from offramp.runtime.losses.custom import own_function
from offramp.runtime.tasks import TASKS, Task

KINDS = {name: task.kind for name, task in TASKS.items() if task.kind is not None}


def export(
    source: str,
    root: Path,
    data: Source,
    calibration_data: Source | None,
    columns: Mapping[str, str],
    **options: Any,
) -> Certificate:
    if "prompt" in options:
        options.setdefault("task", CHOICE)
    fixed = {each.name for each in fields(ModelOptions)} & options.keys()
    fixed -= set() if options.get("task") == CHOICE else {"labels"}
    own = {name: options.pop(name) for name in fixed}
    asked, settings = ModelOptions(**own), Settings.of(options, {"columns": promised(columns)})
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
    splits = make_splits(
        *files, settings.for_task(GENERATION) if asked.for_generation else settings
    )
    rows = [*splits.fit, *splits.tune, *splits.calibration_rows]
    found = kind_of(rows)
    source = pin_and_start_torch(source, settings.threads)

    from offramp.export.encoder.checkpoint import load_config
    from offramp.export.encoder.model import write_model
    from offramp.export.encoder.tasks import generates, task_of
    from offramp.export.generation.model import write_generator

    config = load_config(source)
    write: Callable[..., AnyBundle]
    if generates(source, config, asked.task):
        task, write = asked.task_for(generator=True) or GENERATION, write_generator
    else:
        task, write = task_of(source, config, asked.task_for(generator=False))[0], write_model
    if asked.aggregation and not TASKS.get(task, Task).aggregates:
        raise OfframpError(
            f"--aggregation is for token-classification, and this model's task is {task}"
        )
    facts = TASKS.get(task, Task)
    if asked.long and (facts.kind is Kind.IMAGES or (facts.windows and asked.long != "windows")):
        reads = "always reads a long text in windows" if facts.windows else "reads no text"
        raise OfframpError(f"--long {asked.long} is not for {task}, which {reads}")
    if (kind := KINDS.get(task, Kind.of_texts(found is Kind.PAIRS))) != found:
        files = read_files(data, calibration_data, columns, kind)
    settings, pairs = settings.for_task(task), kind in (Kind.PAIRS, Kind.QUERIES)
    levers_for(settings)  # refuses a lever that the model does not have
    settings = with_waiver_spent(settings, calibration_data or data, columns, kind)
    ledger = trained_ledger(source, files[0], files[1] or [], fresh=settings.fresh)
    splits, ledger = make_splits(*files, settings, training=ledger), sealed(ledger, files[0])
    with store.staging(root) as folder:
        bundle = write(source, config, folder, splits, ledger, asked, settings, pairs)
        ledger = bundle.read(bundle.manifest.ledger, Ledger).with_key(ledger.key)
        ledger = ledger.with_calibration(_reused(root, bundle, files[0], files[1] or []))
        certificate = certify_bundle(bundle, splits, settings, ledger)
    return certificate


def pin_and_start_torch(source: str, threads: int | None) -> str:
    """Gives the pinned source. Check the options and the data first, as torch is slow to load."""
    if find_spec("torch") is None:
        import_module("torch")  # which fails, before the hub is asked
    source = pinned(source)
    import_torch()
    import torch

    torch.set_num_threads(thread_count(threads))
    return source


def _reused(root: Path, bundle: AnyBundle, *files: Sequence[Row]) -> list[Row]:
    """The rows that the bundle at `root` was tested on, since exporting again is a reuse too.

    The new `bundle` may hold hashes of its own rows only, so the others go to the cache folder.
    """
    try:
        replaced = Bundle(root, read_manifest(root))
        ledger = open_ledger(replaced, *files)
    except (OfframpError, OSError):  # no bundle there, or a damaged one
        return []
    hand_down(replaced, ledger, bundle)
    return list(filter(ledger.among(ledger.calibrated), chain(*files)))
