"""What the user asks of an export, apart from its calibration."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import get_args

from offramp.runtime.bundle.schema import GENERATION, Aggregation
from offramp.runtime.errors import OfframpError, look_up, require_count
from offramp.runtime.generation.schema import MOST_BEAMS


@dataclass(frozen=True)
class ModelOptions:
    task: str | None = None
    max_length: int | None = None
    aggregation: Aggregation | None = None
    prefix: str | None = None
    max_new_tokens: int | None = None
    no_chat_template: bool = False
    finetune: bool = False
    finetune_minutes: float | None = None
    beams: int | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        if self.beams is not None and require_count("beams", self.beams) > MOST_BEAMS:
            raise OfframpError(f"--beams must be at most {MOST_BEAMS}, got {self.beams}")
        if self.aggregation is not None:
            look_up(dict.fromkeys(get_args(Aggregation)), self.aggregation, "aggregation")
        for flag, given in (
            ("--finetune-minutes", self.finetune_minutes),
            ("--minutes", self.minutes),
        ):
            if given is not None and not (isinstance(given, Real) and 0 < given < math.inf):
                raise OfframpError(f"{flag} must be a number above 0, got {given!r}")

    @property
    def finetunes(self) -> bool:
        return self.finetune or self.finetune_minutes is not None

    def task_for(self, generator: bool) -> str | None:
        """Gives the task that was asked for, and refuses options for the other kind of model."""
        if self.task and (self.task == GENERATION) != generator:
            kind = "a model that generates text" if generator else "an encoder"
            raise OfframpError(f"--task {self.task} does not fit {kind}")
        if self.minutes and generator:
            raise OfframpError("--minutes is for encoders; a generator has --finetune-minutes")
        if self.for_generation and not generator:
            flag = "--" + self.for_generation[0].replace("_", "-")
            raise OfframpError(f"{flag} is for models that generate text")
        return self.task

    @property
    def for_generation(self) -> list[str]:
        """The options that were given, of those that only a generator takes."""
        names = (
            "prefix",
            "max_new_tokens",
            "no_chat_template",
            "finetune",
            "finetune_minutes",
            "beams",
        )
        return [name for name in names if getattr(self, name)]
