"""A calibration from end to end: read the rows, split them, and certify the bundle."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

from offramp import store
from offramp.calibrate.calibration import calibrate_on
from offramp.calibrate.gpu_graphs import with_references
from offramp.calibrate.inherit import last_columns, require_groups, settings_for
from offramp.calibrate.kinds import levers_for
from offramp.calibrate.settings import Settings
from offramp.data.formats import rereadable
from offramp.data.history import remember
from offramp.data.keys import keep_key, missing_key, open_ledger, sealed
from offramp.data.labels import references_of
from offramp.data.ledger import Ledger
from offramp.data.leftover import may_be_exports_file
from offramp.data.rows import Row, Source, has_groups, read_rows
from offramp.data.splits import Splits, split
from offramp.progress import say
from offramp.runtime.backends.hardware import thread_count
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.bundle.files import AnyBundle, Bundle, open_bundle, read_manifest
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.errors import OfframpError
from offramp.runtime.kinds import full_model


def calibrate(
    root: Path,
    data: Source,
    calibration_data: Source | None,
    columns: Mapping[str, str],
    **options: Any,
) -> Certificate:
    """Recalibrate in place. The terms that the user leaves out stay as last certified."""
    Bundle(root, read_manifest(root)).require_whole()  # before the lock, which creates the folder
    with store.locked(root):
        bundle = open_bundle(root)
        settings, kind = settings_for(bundle, options, columns), bundle.info.kind
        # These refuse an unknown lever and a missing GPU before the long work.
        levers_for(settings)
        BACKENDS[settings.backend].environment()
        data, calibration_data = rereadable(data), calibration_data and rereadable(calibration_data)
        rows, given = read_files(data, calibration_data, columns, kind, last_columns(bundle))
        require_groups(bundle, any(row.group is not None for row in given or rows), columns)
        settings = with_waiver_spent(settings, calibration_data or data, columns, kind)
        ledger = _ledger_for(bundle, [rows, given] if given else [rows], settings.fresh)
        splits = make_splits(rows, given, settings, ledger)
        certificate = certify_bundle(bundle, splits, settings, ledger)
        if ledger.lacks_key:
            remember(bundle, "calibrated", splits.calibration_rows)
        return certificate


def read_files(
    data: Source,
    calibration_data: Source | None,
    columns: Mapping[str, str],
    kind: Kind | None = None,
    usual: Mapping[str, str] | None = None,
) -> tuple[list[Row], list[Row] | None]:
    rows = list(read_rows(data, columns, kind, usual))
    if calibration_data is None:
        return rows, None
    return rows, list(read_rows(calibration_data, columns, kind, usual))


def with_waiver_spent(
    settings: Settings, source: Source, columns: Mapping[str, str], kind: Kind
) -> Settings:
    """`--column group=` is recorded only where it hides a column, and so hides no later file's."""
    if columns.get("group") != "" or has_groups(source, columns, kind):
        return settings
    return replace(settings, columns={k: x for k, x in settings.columns.items() if k != "group"})


def _ledger_for(bundle: AnyBundle, files: Sequence[Sequence[Row]], fresh: bool) -> Ledger:
    """The bundle's ledger. Only rows that the user calls fresh may do without its key."""
    ledger = open_ledger(bundle, *files)
    if ledger.lacks_key:
        if fresh:
            return ledger
        remedy = "pass --fresh if they are a new sample of traffic"
        if ledger.sealed_key:
            remedy += ", give the export's whole file as --data and these as --calibration-data"
        raise missing_key(ledger, "it cannot tell whether these rows trained the heads", remedy)
    for rows in files:  # a key that is not sealed yet is sealed once the export's file turns up
        if ledger.sealed_key is None and may_be_exports_file(rows, ledger):
            ledger = sealed(ledger, rows)
    return ledger


def make_splits(
    rows: Sequence[Row],
    given: Sequence[Row] | None,
    settings: Settings,
    ledger: Ledger | None = None,
    training: Ledger | None = None,
) -> Splits:
    """`ledger` is that of a bundle that is calibrated again, and `training` a checkpoint's."""
    deal = partial(
        split,
        needed=settings.needed(grouped=any(row.group is not None for row in given or rows)),
        distinct=settings.distinct,
        fresh=settings.fresh,
        ledger=ledger,
        most_rows=settings.most_rows,
    )
    splits = _untrained(rows, given, training or ledger or Ledger(), deal)
    if settings.worst_in_group and not splits.grouped:
        raise OfframpError(
            "the group loss is `worst`, and the rows have no `group` column; name one with "
            "--column group=NAME, or pass --group-loss mean"
        )
    if settings.conditional:
        for row in splits.calibration_rows:
            if row.label is None:
                raise OfframpError(
                    f"{row.where}: no label, and --conditional needs one on every row; name their "
                    "column with --column label=NAME, or pass --no-conditional"
                )
    if settings.consistency == "risk":
        for row in (*splits.tune, *splits.calibration_rows):
            if not references_of(row):
                raise OfframpError(
                    f"{row.where}: no references, and --consistency risk needs them on every row; "
                    "name their column with --column references=NAME, or pass --consistency textual"
                )
    return splits


def _untrained(
    rows: Sequence[Row], given: Sequence[Row] | None, ledger: Ledger, deal: Callable[..., Splits]
) -> Splits:
    """Deals only the rows that are new to the checkpoint, whose layers agree more on the others."""
    trained = ledger.is_trained()
    new, new_given = (list(filterfalse(trained, each or ())) for each in (rows, given))
    dropped, from_given = len(rows) - len(new), len(given or ()) - len(new_given)
    if not (count := dropped + from_given):
        return deal(rows, given)
    cause = f"{count:,} of the rows must be set aside, since the checkpoint was fine-tuned on them"
    if not new or (given and not new_given):
        raise OfframpError(f"{cause}, and that leaves none; give it other rows")
    try:
        splits = deal(new, given and new_given)
    except OfframpError as error:
        raise OfframpError(f"{cause}, and that leaves {error}") from error
    say(cause)
    return replace(splits, untrained_only=bool(from_given if given else dropped))


def certify_bundle(
    bundle: AnyBundle, splits: Splits, settings: Settings, ledger: Ledger
) -> Certificate:
    """`ledger` is the bundle's, as `open_ledger` gives it."""
    if not ledger.lacks_key:
        keep_key(ledger)  # before the bundle comes to depend on it
    try:
        bundle = with_references(bundle)
        if not BACKENDS[settings.backend].checked_at_export:
            full_model(bundle, settings.backend, thread_count(settings.threads))  # checks itself
        return calibrate_on(bundle, splits, settings, ledger)
    finally:
        store.sweep(bundle.root)
