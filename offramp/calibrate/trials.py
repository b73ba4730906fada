"""Trials: what the search and the test need to know about any plan, on one set of rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from offramp.calibrate.guarantee.sample import Sample, make_sample
from offramp.calibrate.plan import Estimate, Plan
from offramp.calibrate.settings import Settings
from offramp.data.splits import Splits
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.certificate import Certificate

NO_HEADS = "this bundle was exported with no exit heads"


class Run(NamedTuple):
    """What a plan's own graphs did with the first rows, or with all of them."""

    losses: Array  # by row
    depths: Array  # of everything that can leave: rows of tokens, or generated tokens
    batch_dependent: bool = False
    reruns: int = 0  # inputs that were run again
    unfamiliar: int = 0  # inputs that the gate caught
    drafted: int = 0  # tokens
    accepted: int = 0  # of those
    further: Array | None = None  # [rows, conditions]: the losses of the further conditions

    @property
    def table(self) -> Array:
        """All losses, as `Sample` takes them."""
        return self.losses if self.further is None else np.column_stack([self.losses, self.further])


class Served(NamedTuple):
    """The outcome of a calibration."""

    plan: Plan
    policy: Any
    run: Run
    exits_tried: bool  # some exit saved time on the tune rows


class Trials(ABC):
    """Runs and times plans on some rows. Losses are always against the bundle's reference."""

    # A step on a path risks a chance failure, so it must be this many times faster than the last.
    least_gain: ClassVar[float]
    nothing_tried: ClassVar[str]  # why nothing is certified, where the search found no plan

    def __init__(self, settings: Settings, items: Sequence[Any], replays: bool) -> None:
        self.settings, self.items = settings, items  # the rows, encoded
        self.replays = replays  # a recording stands in for a plan, so a test costs next to nothing
        self._estimated: dict[Plan, float] = {}
        self._squares, self._total = 0.5, 1.0  # of all estimated losses, from a prior

    def loss(self, plan: Plan) -> float:
        """Gives the plan's mean loss, for the search."""
        if plan not in self._estimated:
            losses = self._estimate_losses(plan)
            self._estimated[plan] = float(losses.mean())
            self._squares += float((losses**2).sum())
            self._total += float(losses.sum())
        return self._estimated[plan]

    @property
    def loss_size(self) -> float:
        """About how large the losses have been where they were not zero."""
        return self._squares / self._total

    def time(self, plan: Plan, rival: Estimate) -> float:
        """Times the plan against one rival, so that at most two models are in memory."""
        ms = self.clock([rival.plan, plan], f"Timing: {plan}")
        return rival.time * ms[plan] / ms[rival.plan]

    def sample(self, splits: Splits) -> Sample:
        """The draws that these rows make, if they are the calibration rows of `splits`."""
        sizes = [len(unit) for unit in splits.calibration]
        return make_sample(sizes, self._eligible(), splits.grouped, self.settings)

    def contenders(self, passed: Sequence[Plan], tune: Self) -> tuple[list[Plan], "Trials"]:
        """Orders the plans that passed, the fastest last, and gives the trials that time them."""
        return list(passed), tune

    def _eligible(self) -> Array:
        """Whether the promise is about each row."""
        return np.ones(len(self.items), bool)

    @abstractmethod
    def _estimate_losses(self, plan: Plan) -> Array: ...

    @abstractmethod
    def clock(self, plans: Sequence[Plan], step: str) -> dict[Plan, float]:
        """Measures milliseconds a row, or a generated token. The plans take turns."""

    @abstractmethod
    def losses(self, plan: Plan) -> Iterator[Array]:
        """Yields the losses of ever more of the first rows, and at last of all, for the test."""

    @abstractmethod
    def run(self, plan: Plan) -> Run:
        """Runs the plan as it will be served, on the rows that its test read."""

    @abstractmethod
    def certificate(
        self, served: Served, sample: Sample, splits: Splits, **shared: Any
    ) -> Certificate:
        """Adds the fields of its kind of model to the `shared` ones, which include `notes`."""
