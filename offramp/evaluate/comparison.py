"""What every evaluation finds, and what it needs from each kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from offramp.data.rows import Row
from offramp.evaluate.check import CONFIDENCE, Check, Judged, Proof
from offramp.runtime.bundle.schema import Document

Lines = list[tuple[str, str]]


class Evaluation(Document, ABC):
    rows: int
    interval: tuple[float, float] | None  # of the mean loss, with rows taken as independent
    interval_confidence: float = CONFIDENCE
    tolerance: float
    comparable: bool  # False: the tolerance bounds another average than that over these rows
    num_layers: int
    mean_depth: float  # of a row of tokens, or of a generated token
    exits: dict[int, int]  # the same, counted by exit layer
    truncated: int
    seen: int | None  # rows that the bundle was fitted or calibrated on; None without its key
    check: Check | None
    proof: Proof | None

    @abstractmethod
    def lines(self) -> Lines:
        """Gives the lines of the report that are particular to its kind of model."""

    def standing(self, style: str, tolerance: str) -> tuple[str, str]:
        """Words the interval in that `style`, and where it stands against the tolerance."""
        assert self.interval is not None
        low, high = self.interval
        interval = f"{self.interval_confidence:.0%} interval {low:{style}} to {high:{style}}"
        if not self.comparable:
            return interval, f"over all rows, which is not what the tolerance of {tolerance} bounds"
        side = (
            "above"
            if low > self.tolerance
            else "within"
            if high <= self.tolerance
            else "consistent with"
        )
        return interval, f"{side} the tolerance of {tolerance}"


class Comparison(ABC):
    """Collects what a bundle and its original make of the rows."""

    loss_name: str
    graded = True  # or else each loss is 0 or 1
    lacking: str | None = None  # what the rows lack for `--check`, if anything

    def __init__(self) -> None:
        self.depths: list[int] = []
        self.truncated = 0
        self.differing: list[tuple[Row, Any, Any]] = []  # each with both answers, as JSON has them

    @abstractmethod
    def add(self, served: Any, original: Any, rows: Sequence[Row], batch_size: int) -> None:
        """Runs the next rows through both pipelines."""

    @abstractmethod
    def losses(self) -> tuple[list[float], list[Judged]]:
        """Gives the losses that are reported, and the rows that the promise is about."""

    @abstractmethod
    def evaluation(self, **shared: Any) -> Evaluation:
        """Adds the fields of its kind of model to the `shared` ones."""
