"""A calibration from end to end: read the rows, split them, and certify the bundle."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offramp import store
from offramp.calibrate.calibration import calibrate_on
from offramp.calibrate.float_levels import with_float_levels
from offramp.calibrate.gpu_graphs import with_references
from offramp.calibrate.settings import Settings
from offramp.calibrate.target import served_or_newest
from offramp.data.labels import references_of
from offramp.data.ledger import Ledger
from offramp.data.rows import Row, Source, read_rows
from offramp.data.splits import MOST, MOST_DECODED, Splits, split
from offramp.runtime.backends import BACKENDS, SPARE
from offramp.runtime.bundle import AnyBundle, Bundle, open_bundle, read_manifest
from offramp.runtime.certificate import Certificate
from offramp.runtime.errors import OfframpError
from offramp.runtime.losses import certified_name, own_loss_name
from offramp.runtime.pipelines import full_model, thread_count
from offramp.runtime.schema import Kind


def calibrate(
    root: Path,
    data: Source,
    calibration_data: Source | None,
    columns: Mapping[str, str],
    **options: Any,
) -> Certificate:
    """Recalibrate in place. The levels that `options` leaves out stay as last certified."""
    Bundle(root, read_manifest(root)).require_whole()  # before the lock, which creates the folder
    with store.locked(root):
        bundle = open_bundle(root)
        settings = Settings.of(options, _last_levels(bundle, options)).for_task(bundle.info.task)
        BACKENDS[settings.backend].environment()  # refuses a missing GPU before the long work
        ledger = bundle.read(bundle.manifest.ledger, Ledger)
        files = read_files(data, calibration_data, columns, bundle.info.kind)
        return certify_bundle(bundle, make_splits(*files, settings, ledger), settings)


def read_files(
    data: Source,
    calibration_data: Source | None,
    columns: Mapping[str, str],
    kind: Kind | None = None,
) -> tuple[list[Row], list[Row] | None]:
    rows = list(read_rows(data, columns, kind))
    if calibration_data is None:
        return rows, None
    return rows, list(read_rows(calibration_data, columns, kind))


def make_splits(
    rows: Sequence[Row],
    given: Sequence[Row] | None,
    settings: Settings,
    ledger: Ledger | None = None,
) -> Splits:
    splits = split(
        rows,
        given,
        needed=settings.needed(grouped=any(row.group is not None for row in given or rows)),
        distinct=settings.distinct,
        fresh=settings.fresh,
        ledger=ledger,
        most_rows=MOST_DECODED if settings.generation else MOST,
    )
    if settings.worst_in_group and not splits.grouped:
        raise OfframpError(
            "the group loss is `worst`, and the rows have no `group` column; name one with "
            "--column group=NAME, or pass --group-loss mean"
        )
    if settings.conditional and not settings.generation:
        for row in splits.calibration_rows:
            if row.label is None:
                raise OfframpError(
                    f"{row.where}: no label, and --conditional needs one on every row"
                )
    if settings.consistency == "risk":
        for row in (*splits.tune, *splits.calibration_rows):
            if not references_of(row):
                raise OfframpError(
                    f"{row.where}: no references, and --consistency risk needs them on every row"
                )
    return splits


def certify_bundle(bundle: AnyBundle, splits: Splits, settings: Settings) -> Certificate:
    try:
        bundle = with_references(bundle)
        if (
            isinstance(bundle, Bundle)
            and settings.prunes
            and {"fp16", SPARE} & {*settings.precisions}
        ):
            bundle = with_float_levels(bundle)
        if not BACKENDS[settings.backend].checked_at_export:
            full_model(bundle, settings.backend, thread_count(settings.threads))  # checks itself
        return calibrate_on(bundle, splits, settings)
    finally:
        store.sweep(bundle.root)


def _last_levels(bundle: AnyBundle, options: Mapping[str, Any]) -> dict[str, Any]:
    target = served_or_newest(bundle, options.get("backend", "cpu"), options.get("threads"))
    if target is None:
        return {}
    last = bundle.certificate(target.certificate)
    kept = {"tolerance", "confidence", "consistency", "labels", "hypothesis", "min_cosine"}
    # Each of these three names what a classifier's promise is about, so one replaces the others.
    own = options.get("distance") == own_loss_name(bundle.info.task)
    if not (own or options.keys() & {"margin", "thresholds"}):
        kept |= {"margin", "thresholds"}
    levels = last.model_dump(include=kept, exclude_none=True)
    levels["per_class"] = bool(last.by_class)
    levels["group_loss"] = "worst" if last.worst_in_group else "mean"
    levels["top_k"] = last.settings.get("top_k")
    if "distance" not in options:
        levels["distance"] = certified_name(bundle.info.task, last)
    return levels
