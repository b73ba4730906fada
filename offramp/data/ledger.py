"""Which rows a bundle has seen, as keyed hashes. Without the key, a guess cannot be tested."""

import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt

from offramp.data.rows import Row
from offramp.runtime.bundle.schema import HALF_KEY, Document, keyed_hash, optional
from offramp.runtime.inputs.parsing import Query, Text

Half = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
Key = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Deal(Document):
    """How `export` split its `--data`, so that `calibrate` can tell what is left of that file."""

    fingerprint: str  # of all its rows, in any order
    distinct: bool  # all copies of an input went to one split
    # What fell to the fit split and was left out of it, because `--calibration-data` has it too.
    skipped: dict[str, PositiveInt]
    skipped_groups: tuple[str, ...]


class Ledger(Document):
    """`keys.open_ledger` reads a bundle's. One that lacks its key recognizes no row."""

    key: Key = Field(default_factory=lambda: secrets.token_hex(HALF_KEY), exclude=True, repr=False)
    key_id: Half | None = optional(None)  # None until `keys` has named the key
    sealed_key: Key | None = optional(None)  # the export's file opens it
    # Copies of each input among the rows that trained the heads.
    fitted: dict[str, PositiveInt] = Field(default_factory=dict)
    fitted_groups: tuple[str, ...] = ()
    calibrated: tuple[str, ...] = ()  # inputs that any calibration has tested on
    deal: Deal | None = optional(None)  # None if the export did not record it
    trained: tuple[str, ...] = optional(())  # the inputs and groups of the checkpoint's `finetune`

    @property
    def lacks_key(self) -> bool:
        return self.key_id not in (None, id_of(self.key))

    def with_key(self, key: str) -> Self:
        return self.model_copy(update={"key": key})

    def digest(self, value: Any) -> str:
        """The hash of a row's key, or of a group's name."""
        return keyed_hash(self._salted(value), self.key[HALF_KEY:])

    def _salted(self, value: Any) -> str:
        return keyed_hash(json.dumps(value), self.key[:HALF_KEY])

    def copies(self, rows: Iterable[Row]) -> Counter[str]:
        return Counter({self.digest(key): copies for key, copies in _by_input(rows).items()})

    def groups(self, rows: Iterable[Row]) -> tuple[str, ...]:
        return tuple(sorted({self.digest(row.group) for row in rows if row.group is not None}))

    def fingerprint(self, rows: Iterable[Row]) -> str:
        return self.digest(sorted((self._salted(key), n) for key, n in _by_input(rows).items()))

    def is_exports_file(self, rows: Iterable[Row]) -> bool:
        """Whether these are known to be exactly the rows that the export dealt."""
        return self.deal is not None and self.deal.fingerprint == self.fingerprint(rows)

    def with_fit(self, rows: Sequence[Row], deal: Deal | None = None) -> Self:
        fit = {"fitted": dict(self.copies(rows)), "fitted_groups": self.groups(rows), "deal": deal}
        return self.model_copy(update=fit)

    def with_training(self, rows: Sequence[Row]) -> Self:
        digests = {*self.trained, *self.groups(rows), *(self.digest(row.words) for row in rows)}
        return self.model_copy(update={"trained": tuple(sorted(digests))})

    def is_trained(self) -> Callable[[Row], bool]:
        """A test of whether `finetune` trained the checkpoint on a row's words or its group."""
        known = set(self.trained)
        return lambda row: (
            bool(known) and any(self.digest(mark) in known for mark in (row.words, row.group))
        )

    def with_calibration(self, rows: Iterable[Row]) -> Self:
        if self.lacks_key:
            return self
        digests = {*self.calibrated, *self.copies(rows)}
        return self.model_copy(update={"calibrated": tuple(sorted(digests))})

    @property
    def spent(self) -> Counter[str]:
        """Copies of each input that fell to the fit split, whether or not they trained."""
        return Counter(self.fitted) + Counter(self.deal.skipped if self.deal else {})

    @property
    def spent_groups(self) -> set[str]:
        return {*self.fitted_groups, *(self.deal.skipped_groups if self.deal else ())}

    def among(self, digests: Iterable[str]) -> Callable[[Row], bool]:
        """A test of whether a row's input or group has one of these digests."""
        known = set(digests)
        return lambda row: bool(known) and any(self.digest(x) in known for x in _marks(row))

    def is_spent(self) -> Callable[[Row], bool]:
        """A test for the rows that a narrowed promise leaves out."""
        return self.among([*self.spent, *self.spent_groups])

    def seen(self) -> Callable[[Row], bool]:
        used = self.among([*self.fitted, *self.fitted_groups, *self.calibrated])
        trained = self.is_trained()
        return lambda row: used(row) or trained(row)

    def count_seen(self, rows: Iterable[Row]) -> int | None:
        return None if self.lacks_key else sum(map(self.seen(), rows))


def id_of(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:HALF_KEY]


def _by_input(rows: Iterable[Row]) -> Counter[tuple[str, str]]:
    found: Counter[tuple[str, str]] = Counter()
    for row in rows:
        found[row.key] += row.copies
    return found


def _marks(row: Row) -> set[Any]:
    """Lists all that a ledger may know a row by."""
    marks, given = {row.key, row.merged_key, row.group}, row.input
    if isinstance(given, Text):
        marks.add(Text(*map(_trimmed, given.key)).key)
    elif isinstance(given, Query):
        marks.add(Query(_trimmed(given.text), tuple(map(_trimmed, given.documents))).key)
    return marks - {None}


def _trimmed(cell: str) -> str:
    """A ledger may know a CSV cell without its carriage returns, or its leading spaces."""
    return cell.replace("\r\n", "\n").replace("\r", "\n") if "\r" in cell else cell.lstrip(" ")
