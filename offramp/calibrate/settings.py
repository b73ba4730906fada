"""What the user asks of a calibration, checked before any long work."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from numbers import Real
from typing import Any, Self

from offramp.calibrate.pvalues import exact, fewest_rows
from offramp.graphs.heads import CONFIDENCES
from offramp.runtime.backends import BACKENDS, SPARE, require_generation
from offramp.runtime.errors import OfframpError, look_up
from offramp.runtime.generation.schema import MEASURES
from offramp.runtime.losses import MIN_COSINE, Given, Loss, loss_for
from offramp.runtime.pipelines import require_count
from offramp.runtime.schema import Terms
from offramp.runtime.tasks import TASKS, Task
from offramp.runtime.tasks.zero_shot import HYPOTHESIS, check_terms

METHODS = ("ltt", "shared", "independent")
CONSISTENCIES = ("textual", "risk")
BOUNDS = ("betting", "hoeffding")
# Those of `levers.LEVERS` that `--without` may name.
OPTIONAL_LEVERS = ("exits", "pruning", "rerun", "merging", "drafts", "screen")
GROUP_LOSSES = ("mean", "worst")
CALM_TEMPERATURE = 4.0
FOR_ONE_TASK = {
    "generation": ("consistency", "bound", "decay", "no_screen"),
    "reranking": ("top_k",),
    "zero-shot": ("labels", "hypothesis"),
    "embedding": ("min_cosine",),
}


@dataclass(frozen=True)
class Settings:
    tolerance: float = 0.02
    confidence: float = 0.95
    method: str = "ltt"
    precision: str = "auto"
    backend: str = "cpu"
    measure: str | None = None
    margin: float | None = None
    thresholds: Mapping[str, float] = field(default_factory=dict)  # by label
    labels: tuple[str, ...] = ()
    hypothesis: str | None = None
    min_cosine: float | None = None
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
        self._check_thresholds()
        if self.min_cosine is not None and not _is_chance(self.min_cosine):
            raise OfframpError(f"--min-cosine must lie between 0 and 1, got {self.min_cosine!r}")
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
        offered = ("auto", *look_up(BACKENDS, self.backend, "backend").offered)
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

    def _check_thresholds(self) -> None:
        if not isinstance(self.thresholds, Mapping):
            raise OfframpError(f"thresholds must map labels to scores, got {self.thresholds!r}")
        for label, each in self.thresholds.items():
            if not (isinstance(label, str) and _is_chance(each)):
                raise OfframpError(
                    f"a threshold is a label's name and a score between 0 and 1, got {label!r} "
                    f"and {each!r}"
                )
        if self.thresholds and self.margin:
            raise OfframpError("--threshold and --margin are two promises; give one of them")

    @classmethod
    def of(cls, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Self:
        named = given.get("without", ())
        without = (named,) if isinstance(named, str) else tuple(named)
        without += ("screen",) if given.get("no_screen") else ()
        if isinstance(labels := given.get("labels", defaults.get("labels", ())), str):
            raise OfframpError(f"labels must be a list, got {labels!r}")
        settings = cls(**{**defaults, **given, "without": without, "labels": tuple(labels)})
        if "confidence" in given and settings.method != "ltt":
            raise OfframpError(
                f"--method {settings.method} bounds an average: it has no --confidence"
            )
        return settings

    def for_task(self, task: str) -> Self:
        """Refuse what does not apply to `task`."""
        if generation := task == "generation":
            require_generation(self.backend)
        self._check_precision(generation)
        facts: type[Task] = TASKS.get(task, Task)
        regresses = facts.objective == "regression"
        if self.measure is not None:
            offered = MEASURES if generation else CONFIDENCES
            look_up(dict.fromkeys(offered), self.measure, f"{task} measure")
        for owner, names in FOR_ONE_TASK.items():
            if task != owner and (given := [x for x in names if getattr(self, x)]):
                flag = "--" + given[0].replace("_", "-").replace("labels", "label")
                raise OfframpError(f"{flag} is for {owner}, and this model's task is {task}")
        self._check_scores(task, facts)
        if generation and self.method != "ltt":
            raise OfframpError(f"--method {self.method} is for labels; generation needs ltt")
        if generation and self.conditional:
            raise OfframpError("--conditional is for labels; for texts, use --consistency risk")
        filled = self._with_defaults(task, facts)
        graded = filled.loss(task, self.margin).graded
        if self.worst_in_group and graded:
            raise OfframpError(
                "--group-loss worst is for losses of 0 or 1, not for generation or a graded one"
            )
        if self.method != "ltt" and (graded or facts.row_groups):
            raise OfframpError(
                f"--method {self.method} is for a single row's loss of 0 or 1; use ltt"
            )
        if self.per_class and not (facts.one_label or self.thresholds):
            raise OfframpError(
                f"--per-class is for classification, and this model's task is {task}"
                + "; name its labels with --threshold" * facts.scored
            )
        if self.conditional and not facts.labelled:
            raise OfframpError(f"--conditional is for labels, and this model's task is {task}")
        if self.measure is not None and facts.row_groups:
            raise OfframpError(f"{task} has one kind of confidence; leave out --measure")
        if regresses and self.measure == "softmax":
            raise OfframpError("a regression has no softmax confidence; use --measure meta")
        if regresses and self.conditional:
            raise OfframpError("--conditional bounds accuracy, which a regression does not have")
        return replace(filled, generation=generation, graded=graded and not generation)

    def _check_precision(self, generation: bool) -> None:
        if self.precision != "auto" and not BACKENDS[self.backend].runs(self.precision, generation):
            cause = "on this GPU" if self.precision == SPARE else "for generators"
            raise OfframpError(f"the {self.backend} backend has no {self.precision} {cause}")

    def _check_scores(self, task: str, facts: type[Task]) -> None:
        if self.thresholds and not facts.scored:
            raise OfframpError(f"--threshold is for classifiers, and this model's task is {task}")
        if self.margin and not (facts.scored or facts.objective == "regression"):
            raise OfframpError(
                f"--margin is for regression and classifiers, and this model's task is {task}"
            )
        if facts.scored and (self.thresholds or self.margin):
            flag = "--threshold" if self.thresholds else "--margin"
            if self.conditional:
                raise OfframpError(f"--conditional bounds accuracy, which {flag} does not promise")
            if self.measure:
                raise OfframpError(f"{flag} has a confidence of its own; leave out --measure")

    def _with_defaults(self, task: str, facts: type[Task]) -> Self:
        if task == "reranking":
            return replace(self, top_k=self.top_k or 1)
        if task == "zero-shot":
            hypothesis = HYPOTHESIS if self.hypothesis is None else self.hypothesis
            check_terms(self.labels, hypothesis)
            return replace(self, hypothesis=hypothesis)
        if not facts.exits:
            without = (*self.without, "exits", "rerun")
            return replace(self, min_cosine=self.min_cosine or MIN_COSINE, without=without)
        return self

    def loss(self, task: str, margin: float | None) -> Loss:
        return loss_for(task, margin, self.top_k, self.distance, self.thresholds, self.min_cosine)

    @property
    def terms(self) -> Terms:
        thresholds = {label: float(each) for label, each in self.thresholds.items()}
        return Terms(thresholds=thresholds, labels=self.labels, hypothesis=self.hypothesis)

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
        if self.precision != "auto":
            return (self.precision,)
        return BACKENDS[self.backend].tried(self.generation)

    @property
    def spare(self) -> str | None:
        """The precision to try where fp16 fails, as it does when a value overflows."""
        tried = "fp16" in self.precisions and self.precision == "auto"
        return SPARE if tried and BACKENDS[self.backend].runs(SPARE, self.generation) else None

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


def _is_chance(value: object) -> bool:
    return isinstance(value, Real) and 0 < float(value) < 1


def _decays(asked: str | None) -> tuple[float | None, ...]:
    if asked in (None, "auto"):
        return None, CALM_TEMPERATURE
    if asked == "none":
        return (None,)
    with suppress(ValueError):
        if 0 <= (temperature := float(asked or "")) < math.inf:
            return (temperature,)
    raise OfframpError(f"--decay must be auto, none or a temperature from 0, got {asked!r}")
