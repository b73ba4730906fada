"""A plan: everything about how a bundle is served that calibration chooses."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from offramp.runtime.schema import UNPRUNED

Exits = Mapping[int, float]  # threshold by depth, shallowest first


@dataclass(frozen=True)
class Plan:
    """One choice for every lever. It is stored as a policy, which names its graphs."""

    precision: str = "fp32"  # for a generator, its decoder's
    exits: tuple[tuple[int, float], ...] = ()  # depths and thresholds, shallowest first
    # By name, the layers at which a lever changes the spec. See `levers.applied`.
    options: tuple[tuple[str, tuple[int, ...]], ...] = ()
    weights: str = UNPRUNED  # or the name of one of the bundle's pruned levels
    merged: int | None = None  # tokens a layer
    rerun: tuple[str, float] | None = None  # its precision, and the gap below which it happens
    # The rest are a generator's.
    encoder_precision: str = "fp32"
    screen: bool = False
    measure: str | None = None
    decay: float | None = None
    beams: int | None = None  # fewer than the original's, which None stands for
    copied: tuple[int, ...] = ()  # as in `Drafts`
    drafter: tuple[int, float] | None = None  # the depth of a head that drafts, and its confidence

    @property
    def depths(self) -> tuple[int, ...]:
        return tuple(depth for depth, _ in self.exits)

    @property
    def thresholds(self) -> dict[int, float]:
        return dict(self.exits)

    @property
    def number_format(self) -> str:
        """The precision as `--precision` names it: `int8-rows` is a kind of `int8`."""
        return self.precision.partition("-")[0]

    @property
    def without_exits(self) -> Self:
        """And without the rerun, which is chosen after them."""
        return replace(self.with_exits({}), rerun=None)

    @property
    def without_drafts(self) -> Self:
        return replace(self, copied=(), drafter=None)

    @property
    def backbone(self) -> Hashable:
        """What the plans of one path share."""
        return self.number_format, self.options, self.weights, self.merged

    @property
    def narrowed(self) -> bool:
        """Whether it leaves out part of each layer's work."""
        return self.weights != UNPRUNED or self.merged is not None

    def with_exits(
        self, exits: Exits, measure: str | None = None, decay: float | None = None
    ) -> Self:
        return replace(self, exits=tuple(exits.items()), measure=measure, decay=decay)

    def __str__(self) -> str:
        parts = [self.precision]
        parts += [f"{name} {list(layers)}" for name, layers in self.options]
        parts += [self.weights] * (self.weights != UNPRUNED)
        parts += [f"merging {self.merged} tokens a layer"] * bool(self.merged)
        parts += [f"{self.encoder_precision} encoder"] * (self.encoder_precision != "fp32")
        parts += ["screen"] * self.screen
        parts += ["greedy" if self.beams == 1 else f"{self.beams} beams"] * bool(self.beams)
        parts += [f"copying {list(self.copied)} tokens"] * bool(self.copied)
        if self.drafter:
            parts += ["drafts from layer {} above {:g}".format(*self.drafter)]
        if self.exits:
            decay = "" if self.decay is None else " with decay"
            above = f"{self.measure or 'confidence'} above {self.exits[0][1]:.6g}{decay}"
            parts += [f"{above} at {list(self.depths)}"]
        if self.rerun:
            parts += ["rerun in {} below a gap of {:.3g}".format(*self.rerun)]
        return ", ".join(parts)


ORIGINAL = Plan()  # it is always served by the bundle's reference


class Estimate(NamedTuple):
    """What a plan did on the tune rows."""

    plan: Plan
    loss: float
    time: float  # as a share of the original's
