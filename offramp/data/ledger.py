"""Which rows a bundle has seen, as salted hashes. A bundle holds none of the user's text."""

import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from pydantic import Field, PositiveInt

from offramp.data.rows import Row
from offramp.runtime.schema import Document, later


class Deal(Document):
    """How `export` split its `--data`, so that `calibrate` can tell what is left of that file."""

    fingerprint: str  # of all its rows, in any order
    distinct: bool  # all copies of an input went to one split
    # What fell to the fit split and was left out of it, because `--calibration-data` has it too.
    skipped: dict[str, PositiveInt]
    skipped_groups: tuple[str, ...]


class Ledger(Document):
    salt: str = Field(default_factory=lambda: secrets.token_hex(16), pattern="^[0-9a-f]{32}$")
    # Copies of each input among the rows that trained the heads.
    fitted: dict[str, PositiveInt] = Field(default_factory=dict)
    fitted_groups: tuple[str, ...] = ()
    calibrated: tuple[str, ...] = ()  # inputs that any calibration has tested on
    deal: Deal | None = later(None)  # None if it was exported before format 5

    def digest(self, value: Any) -> str:
        """Of a row's key, or of a group's name."""
        content = json.dumps(value).encode()
        return hashlib.blake2b(content, key=self.salt.encode(), digest_size=8).hexdigest()

    def copies(self, rows: Iterable[Row]) -> Counter[str]:
        found: Counter[tuple[str, str]] = Counter()
        for row in rows:
            found[row.key] += row.copies
        return Counter({self.digest(key): copies for key, copies in found.items()})

    def groups(self, rows: Iterable[Row]) -> tuple[str, ...]:
        return tuple(sorted({self.digest(row.group) for row in rows if row.group is not None}))

    def fingerprint(self, copies: Counter[str]) -> str:
        return self.digest(sorted(copies.items()))

    def is_exports_file(self, copies: Counter[str]) -> bool:
        """Whether these are exactly the rows that the export dealt. An older ledger cannot tell."""
        return self.deal is not None and self.deal.fingerprint == self.fingerprint(copies)

    def with_fit(self, rows: Sequence[Row], deal: Deal | None = None) -> Self:
        fit = {"fitted": dict(self.copies(rows)), "fitted_groups": self.groups(rows), "deal": deal}
        return self.model_copy(update=fit)

    def with_calibration(self, rows: Iterable[Row]) -> Self:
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
        return lambda row: (
            bool(known)
            and any(
                self.digest(mark) in known for mark in (row.key, row.merged_key, row.group) if mark
            )
        )

    def is_spent(self) -> Callable[[Row], bool]:
        """A test for the rows that a narrowed promise leaves out."""
        return self.among([*self.spent, *self.spent_groups])

    def seen(self) -> Callable[[Row], bool]:
        return self.among([*self.fitted, *self.fitted_groups, *self.calibrated])

    def count_reused(self, rows: Iterable[Row]) -> int:
        return sum(map(self.among(self.calibrated), rows))

    def count_seen(self, rows: Iterable[Row]) -> int:
        return sum(map(self.seen(), rows))
