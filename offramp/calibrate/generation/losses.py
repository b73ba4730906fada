"""CALM's two losses, one value from 0 to 1 for each row."""

from collections.abc import Sequence

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.certificate import Certificate
from offramp.runtime.generation.prompts import Prompter
from offramp.runtime.generation.sequence import Decoded
from offramp.runtime.losses.custom import Given
from offramp.runtime.losses.distances import DEFAULT, Distance, distance_named
from offramp.runtime.losses.table import certified_name


def certified_distance(certificate: Certificate, given: Given) -> Distance:
    return distance_named(given or certified_name("generation", certificate) or DEFAULT)


def texts_of(prompter: Prompter, decoded: Sequence[Decoded]) -> list[str | None]:
    return [None if row.failed else prompter.decode(row.tokens) for row in decoded]


class TextJudge:
    """Compares served texts with the original's. With `references`, the loss is the added risk."""

    def __init__(
        self,
        distance: Distance,
        originals: Sequence[str | None],
        references: Sequence[Sequence[str]] | None = None,
    ) -> None:
        self._distance, self._originals, self._references = distance, originals, references
        self._known: dict[tuple[int, str | None], float] = {}  # a user's distance may be slow

    def losses(self, served: Sequence[str | None], first_row: int = 0) -> Array:
        """None stands for an output that was not finite."""
        for key in (keys := list(enumerate(served, first_row))):
            if key not in self._known:
                self._known[key] = self._loss(*key)
        return np.array([self._known[key] for key in keys])

    def _loss(self, row: int, text: str | None) -> float:
        original = self._originals[row]
        if text is None or original is None:
            return 1.0
        if self._references is None or text == original:
            return self._distance(text, original)
        served_risk, original_risk = (
            self._distance.risk(each, self._references[row]) for each in (text, original)
        )
        return max(0.0, served_risk - original_risk)
