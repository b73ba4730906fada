"""The rows that `finetune` trained a checkpoint on, which an export must not calibrate on.

A model's early layers agree with its last one more often on those rows than on new ones.
"""

from collections.abc import Iterable

from pydantic import ValidationError

from offramp.data.keys import key_file, with_key
from offramp.data.ledger import Ledger
from offramp.data.rows import Row
from offramp.export.sources import saved_file
from offramp.runtime.errors import OfframpError

TRAINED_ROWS = "offramp_rows.json"


def trained_ledger(source: str, *files: Iterable[Row], fresh: bool = False) -> Ledger:
    """Opens a checkpoint's keyed hashes of its rows, with the cached key or one of `files`.

    The ledger is empty for any other checkpoint, and where `fresh` rows do without the key.
    """
    if not (path := saved_file(source, TRAINED_ROWS)):
        return Ledger()
    try:
        ledger = with_key(Ledger.model_validate_json(path.read_bytes()), *files)
    except ValidationError as error:
        raise OfframpError(f"{source}'s {TRAINED_ROWS} is damaged") from error
    if ledger.lacks_key and not fresh:
        raise OfframpError(
            f"the key to the hashes of the rows that {source} was fine-tuned on is not on this "
            f"machine, so it cannot tell whether these are among them; export with --fresh if they "
            f"are a new sample of traffic, or copy {key_file(ledger).name} into "
            f"{key_file(ledger).parent} from the machine that fine-tuned it"
        )
    return Ledger() if ledger.lacks_key else ledger
