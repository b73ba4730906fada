"""What the user asks of a calibration, checked before any long work."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self

from offramp.calibrate.pvalues import exact, fewest_rows
from offramp.graphs.heads import CONFIDENCES
from offramp.runtime.backends import BACKENDS, require_generation
from offramp.runtime.errors import OfframpError, look_up
from offramp.runtime.generation.schema import MEASURES
from offramp.runtime.losses import Given, loss_for
from offramp.runtime.pipelines import require_count
from offramp.runtime.tasks import TASKS, Task

METHODS = ("ltt", "shared", "independent")
CONSISTENCIES = ("textual", "risk")
BOUNDS = ("betting", "hoeffding")
# Those of `levers.LEVERS` that `--without` may name.
OPTIONAL_LEVERS = ("exits", "pruning", "rerun", "merging", "drafts", "screen")
GROUP_LOSSES = ("mean", "worst")
CALM_TEMPERATURE = 4.0
FOR_GENERATION = ("consistency", "bound", "decay", "no_screen")


@dataclass(frozen=True)
class Settings:
    tolerance: float = 0.02
    confidence: float = 0.95
    method: str = "ltt"
    precision: str = "auto"
    backend: str = "cpu"
    measure: str | None = None
    margin: float | None = None
    conditional: bool = False
    per_class: bool = False
    group_loss: str = "mean"
    distinct: bool = False
    fresh: bool = False
    threads: int | None = None
    batch_size: int = 1  # the one at which configurations are timed
    top_k: int | None = None
    distance: Given = None
    consistency: str | None = None
    bound: str | None = None
    decay: str | None = None  # "none", or a temperature; by default the search chooses
    no_screen: bool = False
    without: tuple[str, ...] = ()
    generation: bool = False  # set by `for_task`, as is the next
    graded: bool = False  # an encoder's loss may lie between 0 and 1

    def __post_init__(self) -> None:
        for flag, level in (("--tolerance", self.tolerance), ("--confidence", self.confidence)):
            if not 0 < level < 1:
                raise OfframpError(f"{flag} must lie between 0 and 1 (0.05 is 5%), got {level:g}")
        if self.margin is not None and not 0 < self.margin < math.inf:
            raise OfframpError(f"--margin must be a number above 0, got {self.margin:g}")
        look_up(dict.fromkeys(METHODS), self.method, "method")
        named = {
            "measure": (*CONFIDENCES, *MEASURES),
            "consistency": CONSISTENCIES,
            "bound": BOUNDS,
            "group_loss": GROUP_LOSSES,
        }
        for name, values in named.items():
            if getattr(self, name) is not None:
                look_up(dict.fromkeys(values), getattr(self, name), name.replace("_", " "))
        for lever in self.without:
            look_up(dict.fromkeys(OPTIONAL_LEVERS), lever, "lever")
        if self.method != "ltt" and "exits" in self.without:
            raise OfframpError(f"--method {self.method} certifies only exits; use --method ltt")
        _decays(self.decay)
        require_count("batch_size", self.batch_size)
        if self.top_k is not None:
            require_count("top_k", self.top_k)
        offered = ("auto", *look_up(BACKENDS, self.backend, "backend").precisions)
        look_up(dict.fromkeys(offered), self.precision, f"{self.backend} precision")
        if self.method != "ltt" and self.precision not in ("auto", "fp32"):
            raise OfframpError(
                f"--method {self.method} bounds only the exits, so it needs fp32; "
                f"use --method ltt for {self.precision}"
            )
        if self.method != "ltt" and (self.per_class or self.worst_in_group):
            raise OfframpError(
                f"--method {self.method} has no promise by class or by a group's worst row; use "
                "--method ltt, or pass --no-per-class --group-loss mean"
            )

    @classmethod
    def of(cls, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Self:
        named = given.get("without", ())
        without = (named,) if isinstance(named, str) else tuple(named)
        without += ("screen",) if given.get("no_screen") else ()
        settings = cls(**{**defaults, **given, "without": without})
        if "confidence" in given and settings.method != "ltt":
            raise OfframpError(
                f"--method {settings.method} bounds an average: it has no --confidence"
            )
        return settings

    def for_task(self, task: str) -> Self:
        """Refuse what does not apply to `task`."""
        if generation := task == "generation":
            require_generation(self.backend)
        facts = Task if generation else TASKS[task]
        ranks, regresses = facts.objective == "ranking", facts.objective == "regression"
        if self.measure is not None:
            offered = MEASURES if generation else CONFIDENCES
            look_up(dict.fromkeys(offered), self.measure, f"{task} measure")
        for name in FOR_GENERATION:
            if not generation and getattr(self, name):
                flag = "--" + name.replace("_", "-")
                raise OfframpError(f"{flag} is for generation, and this model's task is {task}")
        if generation and self.method != "ltt":
            raise OfframpError(f"--method {self.method} is for labels; generation needs ltt")
        if generation and self.conditional:
            raise OfframpError("--conditional is for labels; for texts, use --consistency risk")
        if self.top_k is not None and not ranks:
            raise OfframpError(f"--top-k is for reranking, and this model's task is {task}")
        top_k = (self.top_k or 1) if ranks else None
        graded = loss_for(task, self.margin, top_k, self.distance).graded
        if self.worst_in_group and graded:
            raise OfframpError(
                "--group-loss worst is for losses of 0 or 1, not for generation or a graded one"
            )
        if self.method != "ltt" and (graded or facts.row_groups):
            raise OfframpError(
                f"--method {self.method} is for a single row's loss of 0 or 1; use ltt"
            )
        if self.per_class and not facts.one_label:
            raise OfframpError(
                f"--per-class is for classification, and this model's task is {task}"
            )
        if self.conditional and not facts.labelled:
            raise OfframpError(f"--conditional is for labels, and this model's task is {task}")
        if self.measure is not None and facts.row_groups:
            raise OfframpError(f"{task} has one kind of confidence; leave out --measure")
        if not regresses and self.margin is not None:
            raise OfframpError(f"--margin is for regression, and this model's task is {task}")
        if regresses and self.measure == "softmax":
            raise OfframpError("a regression has no softmax confidence; use --measure meta")
        if regresses and self.conditional:
            raise OfframpError("--conditional bounds accuracy, which a regression does not have")
        return replace(self, generation=generation, graded=graded and not generation, top_k=top_k)

    @property
    def encoder_measure(self) -> str:
        return self.measure or "meta"

    @property
    def worst_in_group(self) -> bool:
        return self.group_loss == "worst"

    @property
    def decays(self) -> tuple[float | None, ...]:
        return _decays(self.decay)

    @property
    def epsilon(self) -> Fraction:
        return exact(self.tolerance)

    @property
    def delta(self) -> Fraction:
        return 1 - exact(self.confidence)

    @property
    def precisions(self) -> tuple[str, ...]:
        if self.method != "ltt":
            return ("fp32",)
        return BACKENDS[self.backend].precisions if self.precision == "auto" else (self.precision,)

    @property
    def prunes(self) -> bool:
        """`--precision fp32` asks for the checkpoint's own layers, as a conformal method needs."""
        return "pruning" not in self.without and self.precisions != ("fp32",)

    def test(self, grouped: bool) -> str:
        """Chosen by the kind of loss, never by its values. A group's mean is not 0 or 1."""
        graded = self.graded or (grouped and not self.worst_in_group)
        graded |= self.generation and self.distance != "exact"
        return self.bound or ("betting" if graded else "binomial")

    def needed(self, grouped: bool) -> int:
        """The fewest calibration rows (or groups) with which anything could be certified."""
        if self.method == "ltt":
            return fewest_rows(self.test(grouped), self.epsilon, self.delta)
        return math.ceil(1 / self.epsilon - 1)


def _decays(asked: str | None) -> tuple[float | None, ...]:
    if asked in (None, "auto"):
        return None, CALM_TEMPERATURE
    if asked == "none":
        return (None,)
    with suppress(ValueError):
        if 0 <= (temperature := float(asked or "")) < math.inf:
            return (temperature,)
    raise OfframpError(f"--decay must be auto, none or a temperature from 0, got {asked!r}")
