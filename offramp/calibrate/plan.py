"""A plan: everything about how a bundle is served that calibration chooses."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from offramp.runtime.bundle.schema import Document

Exits = Mapping[int, float]  # threshold by depth, shallowest first
S = TypeVar("S", bound="Setting")
P = TypeVar("P", bound=Document)
PRECISION, EXITS = 10, 70  # the `order` of the two things that every plan has


@dataclass(frozen=True)
class Setting(ABC):
    """What one lever adds to a plan. It is defined in that lever's file."""

    step: ClassVar[str]  # the name under which the report gives its gain
    order: ClassVar[int]  # of that step. If it is above `EXITS`, it goes when the exits do.
    own_path: ClassVar[bool] = False  # plans with other values are tested on paths of their own
    narrows: ClassVar[bool] = False  # it leaves out part of each layer's work
    leaves_early: ClassVar[bool] = False  # it answers some inputs early, and gets paths of its own

    @abstractmethod
    def __str__(self) -> str:
        """Describes it in a few words, for the progress messages and the certificate."""

    def in_spec(self, spec: Any, stored: Mapping[str, Any]) -> Any:
        """Changes an encoder before it is lowered. `stored` is by precision."""
        return spec

    def in_policy(self, policy: Any, bench: Any) -> dict[str, Any]:
        """Gives the policy's fields that store it: by default, those named as its own."""
        return vars(self)

    @classmethod
    def of(cls, policy: Any, reference: Any) -> Self | None:
        """Reads it back from a policy, or gives None where that has it as the reference does."""
        own, usual = ([getattr(x, each.name) for each in fields(cls)] for x in (policy, reference))
        return None if own == usual else cls(*own)


class Guard(NamedTuple):
    """An exit rule for rare labels: a row that a head scores as it does their near misses stays."""

    pools: tuple[tuple[str, ...], ...]  # each is one label, or several that count as one
    chance: float  # of being a near miss, above which a row stays


@dataclass(frozen=True)
class Plan:
    """One choice for every lever. It is stored as a policy, which names its graphs."""

    precision: str = "fp32"  # for a generator, its decoder's
    settings: tuple[Setting, ...] = ()  # by their `order`
    exits: tuple[tuple[int, float], ...] = ()  # depths and thresholds, shallowest first
    # The rule of those exits: an encoder's guard and leaders, or a generator's measure and decay.
    guard: Guard | None = None
    leaders: int | None = None  # as in `Stage`
    measure: str | None = None
    decay: float | None = None

    def using(self, *settings: Setting) -> Self:
        """Adds the settings, each in place of any other of its class."""
        by_class = {type(each): each for each in (*self.settings, *settings)}
        return replace(self, settings=tuple(sorted(by_class.values(), key=lambda x: x.order)))

    def get(self, kind: type[S]) -> S | None:
        return next((each for each in self.settings if isinstance(each, kind)), None)

    def value(self, name: str, default: Any) -> Any:
        """Looks up a field of its settings, for code that must not know their classes."""
        return next((vars(each)[name] for each in self.settings if name in vars(each)), default)

    def stored_in(self, policy: P, bench: Any) -> P:
        """Writes its settings into a policy. Pydantic would drop a field that the policy lacks."""
        for setting in self.settings:
            update = setting.in_policy(policy, bench)
            assert update.keys() <= type(policy).model_fields.keys(), f"no field for {setting!r}"
            policy = policy.model_copy(update=update)
        return policy

    def before(self, order: int) -> "Plan":
        """Drops all that comes at or after that `order`."""
        kept = tuple(each for each in self.settings if each.order < order)
        return replace(self, settings=kept) if order > EXITS else Plan(self.precision, kept)

    @property
    def by_step(self) -> dict[str, "Plan"]:
        """The plans from the original to this one, with one more of its levers at each step."""
        steps = [(PRECISION, "precision")] * (self.precision != "fp32")
        steps += [(EXITS, "exits")] * bool(self.exits)
        steps += [(each.order, each.step) for each in self.settings]
        return {step: self.before(order + 1) for order, step in sorted(steps)}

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
    def without_exits(self) -> "Plan":
        """The plan without its exits, their rule, and whatever is chosen after them."""
        return self.before(EXITS)

    @property
    def with_any_exits(self) -> "Plan":
        """What all plans that one recording stands for have in common."""
        return self.before(EXITS + 1).with_exits({})

    @property
    def backbone(self) -> Hashable:
        """What the plans of one path have in common."""
        return self.number_format, self.early_steps, *(x for x in self.settings if x.own_path)

    @property
    def early_steps(self) -> tuple[str, ...]:
        """Names its settings that answer inputs before the last layer, as the student does."""
        return tuple(each.step for each in self.settings if each.leaves_early)

    @property
    def narrowed(self) -> bool:
        return any(each.narrows for each in self.settings)

    @property
    def leaves_early(self) -> bool:
        return bool(self.exits or self.early_steps)

    def with_exits(
        self, exits: Exits, measure: str | None = None, decay: float | None = None
    ) -> Self:
        return replace(self, exits=tuple(exits.items()), measure=measure, decay=decay)

    def __str__(self) -> str:
        parts = [self.precision, *map(str, self.without_exits.settings)]
        if self.exits:
            decay = "" if self.decay is None else " with decay"
            above = f"{self.measure or 'confidence'} above {self.exits[0][1]:.6g}{decay}"
            parts += [f"{above} at {list(self.depths)}"]
        if self.guard:
            parts += [f"{len(self.guard.pools)} guarded above a chance of {self.guard.chance:g}"]
        parts += [f"keeping {self.leaders} leaders"] * bool(self.leaders)
        return ", ".join(parts + [str(each) for each in self.settings if each.order > EXITS])


ORIGINAL = Plan()  # it is always served by the bundle's reference


class Estimate(NamedTuple):
    """What a plan did on the tune rows."""

    plan: Plan
    loss: float
    time: float  # as a share of the original's
