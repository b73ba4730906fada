"""Trials: what the search and the test need to know about any plan, on one set of rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from offramp.calibrate.plan import Estimate, Plan
from offramp.calibrate.sample import Sample, make_sample
from offramp.calibrate.settings import Settings
from offramp.data.splits import Splits
from offramp.runtime.certificate import Certificate
from offramp.runtime.engine import Array


class Run(NamedTuple):
    """What a plan's own graphs did with the first rows, or with all of them."""

    losses: Array  # by row
    depths: Array  # of everything that can leave: rows of tokens, or generated tokens
    batch_dependent: bool = False
    reruns: int = 0  # inputs that were run again
    drafted: int = 0  # tokens
    accepted: int = 0  # of those


class Served(NamedTuple):
    """The outcome of a calibration."""

    plan: Plan
    run: Run
    ms: dict[Plan, float]  # by the clock: it, and the plans that `calibration` sets it against
    exits_tried: bool  # some exit saved time on the tune rows


class Trials(ABC):
    """Runs and times plans on some rows. Losses are always against the bundle's reference."""

    # A step on a path risks a chance failure, so it must be this many times faster than the last.
    least_gain: ClassVar[float]

    def __init__(self, settings: Settings, items: Sequence[Any], replays: bool) -> None:
        self.settings, self.items = settings, items  # the rows, encoded
        self.replays = replays  # a recording stands in for a plan, so a test costs next to nothing
        self._estimated: dict[Plan, Array] = {}

    def loss(self, plan: Plan) -> float:
        """Its mean loss, for the search."""
        if plan not in self._estimated:
            self._estimated[plan] = self._estimate_losses(plan)
        return float(self._estimated[plan].mean())

    @property
    def loss_size(self) -> float:
        """About how large the losses have been where they were not zero."""
        squares, total = (sum((x**n).sum() for x in self._estimated.values()) for n in (2, 1))
        return float((squares + 0.5) / (total + 1))

    def time(self, plan: Plan, rival: Estimate) -> float:
        """By the clock, against one rival, so that at most two models are in memory."""
        ms = self.clock([rival.plan, plan], f"Timing: {plan}")
        return rival.time * ms[plan] / ms[rival.plan]

    def sample(self, splits: Splits) -> Sample:
        """The draws that these rows make, if they are the calibration rows of `splits`."""
        sizes = [len(unit) for unit in splits.calibration]
        return make_sample(sizes, self._eligible(), splits.grouped, self.settings)

    def _eligible(self) -> Array:
        """Whether the promise is about each row."""
        return np.ones(len(self.items), bool)

    @abstractmethod
    def _estimate_losses(self, plan: Plan) -> Array: ...

    @abstractmethod
    def clock(self, plans: Sequence[Plan], step: str) -> dict[Plan, float]:
        """Milliseconds a row, or a generated token. The plans take turns."""

    @abstractmethod
    def losses(self, plan: Plan) -> Iterator[Array]:
        """For the test: the losses of ever more of the first rows, and at last of all."""

    @abstractmethod
    def run(self, plan: Plan) -> Run:
        """As it will be served, on the rows that its test read."""

    @abstractmethod
    def certificate(
        self, served: Served, sample: Sample, splits: Splits, **shared: Any
    ) -> Certificate:
        """Adds the fields of its kind of model to the `shared` ones, which include `notes`."""
