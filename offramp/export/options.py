"""What the user asks of an export, apart from its calibration."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, get_args

from offramp.runtime.bundle.schema import GENERATION, Aggregation, Long
from offramp.runtime.errors import OfframpError, look_up, require_count
from offramp.runtime.generation.schema import MOST_BEAMS
from offramp.runtime.tasks.zero_shot import check_label_list

CHOICE = "choice"
FOR_CHATS = ("no_chat_template", "system", "template_args")


@dataclass(frozen=True)
class ModelOptions:
    task: str | None = None
    max_length: int | None = None
    aggregation: Aggregation | None = None
    prefix: str | None = None
    max_new_tokens: int | None = None
    no_chat_template: bool = False
    beams: int | None = None
    minutes: float | None = None
    long: Long | None = None
    prompt: str | None = None  # of a choice, with `{}` in the place of the text
    labels: Sequence[str] = ()  # of a choice. Zero-shot's are settings, which can be changed later.
    system: str | None = None
    template_args: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.long is not None:
            look_up(dict.fromkeys(get_args(Long)), str(self.long), "--long")
        if not isinstance(self.system, str | None):
            raise OfframpError(f"--system must be a text, got {self.system!r}")
        if not isinstance(self.template_args, Mapping | None):
            raise OfframpError(f"template_args must be a mapping, got {self.template_args!r}")
        if not all(isinstance(key, str) for key in self.template_args or ()):
            raise OfframpError("the keys of template_args must be texts")
        if self.task == CHOICE:
            self._check_choice()
        elif self.prompt is not None:
            raise OfframpError(f"--prompt is for --task choice, and not {self.task}")
        for text in (self.prompt, self.system, *(self.labels if self.task == CHOICE else ())):
            if text and re.search("[\ud800-\udfff]", text):
                raise OfframpError(f"{text[:80]!r} has a byte that is not valid UTF-8")
        if self.beams is not None and require_count("beams", self.beams) > MOST_BEAMS:
            raise OfframpError(f"--beams must be at most {MOST_BEAMS}, got {self.beams}")
        if self.aggregation is not None:
            look_up(dict.fromkeys(get_args(Aggregation)), self.aggregation, "aggregation")
        if (m := self.minutes) is not None and not (isinstance(m, Real) and 0 < m < math.inf):
            raise OfframpError(f"--minutes must be a number above 0, got {m!r}")

    def _check_choice(self) -> None:
        if not isinstance(self.prompt, str) or self.prompt.count("{}") != 1:
            raise OfframpError(
                f"--task choice needs a --prompt with one {{}} for the text, got {self.prompt!r}"
            )
        if isinstance(self.labels, str) or not isinstance(self.labels, Sequence):
            raise OfframpError(f"labels must be a list, got {self.labels!r}")
        # Results name a label without the spaces around it.
        check_label_list([x.strip() if isinstance(x, str) else x for x in self.labels], CHOICE)

    def task_for(self, generator: bool) -> str | None:
        """Gives the task that was asked for, and refuses options for the other kind of model."""
        if self.task and (self.task == GENERATION) != generator:
            kind = "a model that generates text" if generator else "an encoder"
            raise OfframpError(f"--task {self.task} does not fit {kind}")
        if self.long not in (None, "truncate") and generator:
            raise OfframpError(f"--long {self.long} is not for a model that generates text")
        if self.minutes and generator:
            raise OfframpError("--minutes is for encoders; a generator has `offramp finetune`")
        if self.for_generation and not generator:
            name = self.for_generation[0]
            flag = "--" + name.replace("_", "-").removesuffix("s" * (name in FOR_CHATS))
            also = ", and for --task choice" * (name in FOR_CHATS)
            raise OfframpError(f"{flag} is for models that generate text{also}")
        return self.task

    @property
    def for_generation(self) -> list[str]:
        """The options that were given, of those that only a generator takes."""
        names = ["prefix", "max_new_tokens", "beams"]
        names += FOR_CHATS * (self.task != CHOICE)
        return [name for name in names if getattr(self, name)]
