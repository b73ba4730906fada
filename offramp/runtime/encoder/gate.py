"""The gate: it finds the inputs whose tokens are unlike those that the heads learned from."""

import logging
import math
import threading
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from offramp.runtime.bundle.schema import GateRule
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.tokenizer import Tokens

TABLE_TYPE = "<f2"
RECENT = 200  # inputs: about so many count towards a warning
log = logging.getLogger("offramp")


def read_table(path: Path) -> Sequence[float]:
    """Reads each token's strangeness. On a few tokens, Python sums it faster than NumPy would."""
    table = np.fromfile(path, TABLE_TYPE).astype(np.float32)
    if not (len(table) and np.isfinite(table).all()):
        raise OfframpError(f"damaged bundle: {path} is not a table of numbers")
    return array("f", table.tobytes())


def strangeness(table: Sequence[float], mean: float, rows: Sequence[Tokens]) -> float:
    """Sums a row's tokens less their usual mean, over the root of its length. Rows are averaged."""
    total = 0.0
    try:
        for ids, *_ in rows:
            total += (sum(map(table.__getitem__, ids)) - mean * len(ids)) / math.sqrt(len(ids))
    except IndexError:  # the model has no embedding for that token either, and will say so
        return math.inf
    return total / max(len(rows), 1)


class RiseWatch:
    """Logs a warning when far more of the recent inputs are unfamiliar than at calibration."""

    def __init__(self, usual_share: float) -> None:
        self._usual, twice = usual_share, 2 * usual_share * RECENT
        self._limit = min(twice + 4 * math.sqrt(twice) + 5, RECENT * (1 + usual_share) / 2)
        self._recent, self._warned, self._lock = 0.0, False, threading.Lock()

    def count(self, unfamiliar: bool) -> None:
        with self._lock:
            self._recent = self._recent * (1 - 1 / RECENT) + unfamiliar
            # It warns once for each rise, and again only after the share has fallen back.
            before, self._warned = self._warned, self._recent > self._limit / (1 + self._warned)
            rises = self._warned and not before
        if rises:
            log.warning(
                "over %.0f%% of the recent inputs are unfamiliar, against %.1f%% at calibration. "
                "They run the whole model, which is slower, and the certificate may not hold for "
                "such traffic; export again on recent inputs",
                100 * self._limit / RECENT,
                100 * self._usual,
            )


class Gatekeeper:
    """A policy's gate with its table loaded. Threads can share it."""

    def __init__(self, folder: Path, rule: GateRule) -> None:
        self._rule, self._table = rule, read_table(folder / rule.table)
        self.watch: RiseWatch | None = None  # set where it sees live traffic

    def strangeness(self, rows: Sequence[Tokens]) -> float:
        return strangeness(self._table, self._rule.mean, rows)

    def catches(self, rows: Sequence[Tokens]) -> bool:
        unfamiliar = self.strangeness(rows) > self._rule.limit
        if self.watch:
            self.watch.count(unfamiliar)
        return unfamiliar
