"""What the user asks of an export, apart from its calibration."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import get_args

from offramp.runtime.errors import OfframpError, look_up
from offramp.runtime.generation.schema import MOST_BEAMS
from offramp.runtime.pipelines import require_count
from offramp.runtime.schema import Aggregation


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

    def __post_init__(self) -> None:
        if self.beams is not None and require_count("beams", self.beams) > MOST_BEAMS:
            raise OfframpError(f"--beams must be at most {MOST_BEAMS}, got {self.beams}")
        minutes = self.finetune_minutes
        if minutes is not None and not (isinstance(minutes, Real) and 0 < minutes < math.inf):
            raise OfframpError(f"--finetune-minutes must be a number above 0, got {minutes!r}")

    @property
    def finetunes(self) -> bool:
        return self.finetune or self.finetune_minutes is not None

    def check(self, generates: bool) -> None:
        if self.aggregation is not None:
            look_up(dict.fromkeys(get_args(Aggregation)), self.aggregation, "aggregation")
        if generates and self.task not in (None, "generation"):
            raise OfframpError(f"--task {self.task} does not fit a model that generates text")
        if not generates and self.task == "generation":
            raise OfframpError("--task generation does not fit an encoder")
        if not generates and self.for_generation:
            flag = "--" + self.for_generation[0].replace("_", "-")
            raise OfframpError(f"{flag} is for models that generate text")

    @property
    def for_generation(self) -> list[str]:
        """Those given that only a generator takes."""
        names = (
            "prefix",
            "max_new_tokens",
            "no_chat_template",
            "finetune",
            "finetune_minutes",
            "beams",
        )
        return [name for name in names if getattr(self, name)]
