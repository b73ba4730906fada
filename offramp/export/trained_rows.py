"""The rows that `finetune` trained a checkpoint on, which an export must not calibrate on.

A model's early layers agree with its last one more often on those rows than on new ones.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from pydantic import ValidationError

from offramp.calibrate.job import make_splits
from offramp.calibrate.settings import Settings
from offramp.data.keys import with_key
from offramp.data.ledger import Ledger
from offramp.data.rows import Row
from offramp.data.splits import Splits
from offramp.data.units import without
from offramp.export.sources import saved_file
from offramp.progress import say
from offramp.runtime.errors import OfframpError

TRAINED_ROWS = "offramp_rows.json"


def trained_ledger(source: str, *files: Iterable[Row]) -> Ledger | None:
    """Opens a checkpoint's keyed hashes of its rows, with the cached key or one of `files`."""
    if not (path := saved_file(source, TRAINED_ROWS)):
        return None
    try:
        ledger = with_key(Ledger.model_validate_json(path.read_bytes()), *files)
    except ValidationError as error:
        raise OfframpError(f"{source}'s {TRAINED_ROWS} is damaged") from error
    if ledger.lacks_key:
        say(f"{source} was fine-tuned on another machine and file, so these rows count as new")
        return None
    return ledger


def new_splits(
    rows: Sequence[Row], given: Sequence[Row] | None, settings: Settings, trained: Ledger
) -> Splits:
    """Splits the rows that the checkpoint has not seen. The promise is then about such inputs."""
    seen = trained.is_spent()
    new, new_given = ([row for row in each or () if not seen(row)] for each in (rows, given))
    if not (count := len(rows) + len(given or ()) - len(new) - len(new_given)):
        return make_splits(rows, given, settings)
    cause = f"{count:,} rows are set aside, since the checkpoint was fine-tuned on them"
    try:
        splits = make_splits(new, None if given is None else new_given, settings)
    except OfframpError as error:
        raise OfframpError(f"{cause}, and that leaves {error}") from error
    say(cause)
    if given is not None and len(new_given) == len(given):
        return splits
    # A narrowed promise leaves out the heads' inputs too, so the test must not have their repeats.
    fitted = {row.key for row in splits.fit}
    calibration = without(splits.calibration, lambda row: row.key in fitted)
    aside = splits.set_aside + count
    return replace(splits, calibration=calibration, unseen_only=True, set_aside=aside)
