"""What the user asks of a calibration, checked before any long work."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from numbers import Real
from typing import Any, Self

from offramp.calibrate.guarantee.pvalues import exact, fewest_rows
from offramp.calibrate.plan import Estimate
from offramp.data.splits import MOST, MOST_DECODED
from offramp.graphs.encoder.heads import CONFIDENCES
from offramp.runtime.backends.table import BACKENDS, BF16, require_task
from offramp.runtime.bundle.schema import GENERATION, Terms
from offramp.runtime.errors import OfframpError, look_up, require_count
from offramp.runtime.generation.schema import MEASURES
from offramp.runtime.losses.custom import Given
from offramp.runtime.losses.table import MARGIN, MIN_COSINE, Loss, loss_for
from offramp.runtime.tasks import TASKS, Task
from offramp.runtime.tasks.zero_shot import HYPOTHESIS, check_terms

METHODS = ("ltt", "shared", "independent")
CONSISTENCIES = ("textual", "risk")
BOUNDS = ("betting", "hoeffding")
GROUP_LOSSES = ("mean", "worst")
CALM_TEMPERATURE = 4.0
LABEL_TOLERANCE = 0.1
FOR_ONE_TASK = {
    GENERATION: ("consistency", "bound", "decay"),
    "reranking": ("top_k",),
    "zero-shot": ("labels", "hypothesis"),
    "embedding": ("min_cosine",),
}


@dataclass(frozen=True)
class Settings:
    tolerance: float = 0.02
    label_tolerance: float | None = None  # as the user gave it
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
    distinct: bool | None = None  # False: repeats are real traffic, however many they are
    # By field, the columns that the promise depends on: those of groups, labels and references.
    columns: Mapping[str, str] = field(default_factory=dict)
    fresh: bool = False
    threads: int | None = None
    batch_size: int = 1  # the one at which configurations are timed
    top_k: int | None = None
    distance: Given = None
    consistency: str | None = None
    bound: str | None = None
    decay: str | None = None  # "none", or a temperature; by default the search chooses
    without: tuple[str, ...] = ()
    # `for_task` sets the rest.
    task: str = ""
    graded: bool = False  # the loss may lie between 0 and 1
    most_rows: Mapping[str, int] = field(default_factory=lambda: MOST)  # of each split

    def __post_init__(self) -> None:
        for flag, level in (("--tolerance", self.tolerance), ("--confidence", self.confidence)):
            if not 0 < level < 1:
                raise OfframpError(f"{flag} must lie between 0 and 1 (0.05 is 5%), got {level:g}")
        if self.margin is not None and not 0 < self.margin < math.inf:
            raise OfframpError(f"--margin must be a number above 0, got {self.margin:g}")
        if not (self.label_tolerance in (None, 1) or _is_chance(self.label_tolerance)):
            raise OfframpError(
                "--label-tolerance must be above 0 and at most 1 (0.1 is 10%, and 1 waives it), "
                f"got {self.label_tolerance!r}"
            )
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
        if self.method != "ltt" and self.label_tolerance not in (None, 1):
            raise OfframpError(
                f"--method {self.method} has no promise for each label; use --method ltt, or pass "
                "--label-tolerance 1"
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

    @classmethod
    def of(cls, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Self:
        named = given.get("without", ())
        without = (named,) if isinstance(named, str) else tuple(named)
        if isinstance(labels := given.get("labels", defaults.get("labels", ())), str):
            raise OfframpError(f"labels must be a list, got {labels!r}")
        settings = cls(**{**defaults, **given, "without": without, "labels": tuple(labels)})
        if "confidence" in given and settings.method != "ltt":
            raise OfframpError(
                f"--method {settings.method} bounds an average: it has no --confidence"
            )
        return settings

    def for_task(self, task: str) -> Self:
        """Fills in the defaults of `task`, and refuses what does not apply to it."""
        backend, facts = BACKENDS[self.backend], TASKS.get(task, Task)
        require_task(self.backend, task)
        if self.precision != "auto" and not backend.runs(self.precision, task):
            cause = "on this GPU" if self.precision == BF16 else "for generators"
            raise OfframpError(f"the {self.backend} backend has no {self.precision} {cause}")
        for owner, names in FOR_ONE_TASK.items():
            if task != owner and (given := [x for x in names if getattr(self, x)]):
                flag = "--" + given[0].replace("_", "-").replace("labels", "label")
                raise OfframpError(f"{flag} is for {owner}, and this model's task is {task}")
        self._check_scores(task, facts)
        filled = self._for_generator() if task == GENERATION else self._for_encoder(task, facts)
        loss = filled.loss(task, self.margin)
        if self.worst_in_group and loss.graded:
            raise OfframpError(
                "--group-loss worst is for losses of 0 or 1, not for generation or a graded one"
            )
        return replace(filled, task=task, graded=loss.graded and loss.name != "exact")

    def _for_generator(self) -> Self:
        if self.measure is not None:
            look_up(dict.fromkeys(MEASURES), self.measure, "generation measure")
        if self.method != "ltt":
            raise OfframpError(f"--method {self.method} is for labels; generation needs ltt")
        if self.conditional:
            raise OfframpError("--conditional is for labels; for texts, use --consistency risk")
        return replace(self, most_rows=MOST_DECODED)

    def _for_encoder(self, task: str, facts: type[Task]) -> Self:
        regresses = facts.objective == "regression"
        if self.measure is not None:
            look_up(CONFIDENCES, self.measure, f"{task} measure")
        filled = self._with_defaults(task, facts)
        if self.method != "ltt" and (filled.loss(task, self.margin).graded or facts.row_groups):
            raise OfframpError(
                f"--method {self.method} is for a single row's loss of 0 or 1; use ltt"
            )
        if self.conditional and not facts.labelled:
            raise OfframpError(f"--conditional is for labels, and this model's task is {task}")
        if self.measure is not None and facts.row_groups:
            raise OfframpError(f"{task} has one kind of confidence; leave out --measure")
        if regresses and self.measure == "softmax":
            raise OfframpError("a regression has no softmax confidence; use --measure meta")
        if regresses and self.conditional:
            raise OfframpError("--conditional bounds accuracy, which a regression does not have")
        return filled

    def _check_scores(self, task: str, facts: type[Task]) -> None:
        if self.thresholds and not facts.scored:
            raise OfframpError(f"--threshold is for classifiers, and this model's task is {task}")
        if self.margin and not facts.has_scores:
            raise OfframpError(f"--margin is for scores, and this model's task is {task}")
        if self.label_tolerance not in (None, 1) and not (
            facts.one_label or facts.scored or facts.aggregates
        ):
            raise OfframpError(f"--label-tolerance is for labels, and this model's task is {task}")
        if self.thresholds and self.conditional:
            raise OfframpError("--conditional bounds accuracy, which --threshold does not promise")
        if self.per_class and not (facts.one_label or self.thresholds):
            raise OfframpError(
                f"--per-class is for classification, and this model's task is {task}"
                + "; name its labels with --threshold" * facts.scored
            )

    def _with_defaults(self, task: str, facts: type[Task]) -> Self:
        if not facts.exits:
            return replace(self, min_cosine=self.min_cosine or MIN_COSINE)
        if task == "regression":  # its margin comes from its scores
            return self
        filled = replace(self, margin=self.margin or MARGIN)
        if task != "zero-shot":
            return filled
        hypothesis = HYPOTHESIS if self.hypothesis is None else self.hypothesis
        check_terms(self.labels, hypothesis)
        return replace(filled, hypothesis=hypothesis)

    def loss(self, task: str, margin: float | None) -> Loss:
        return loss_for(task, margin, self.top_k, self.distance, self.thresholds, self.min_cosine)

    @property
    def terms(self) -> Terms:
        thresholds = {label: float(each) for label, each in self.thresholds.items()}
        return Terms(thresholds=thresholds, labels=self.labels, hypothesis=self.hypothesis)

    @property
    def label_level(self) -> float | None:
        """The share of a label's inputs that may lose it, or None where that is waived."""
        if self.method != "ltt" or self.label_tolerance == 1:
            return None
        return float(self.label_tolerance or max(LABEL_TOLERANCE, self.tolerance))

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
        return BACKENDS[self.backend].tried(self.task)

    def fallback_precision(self, found: Sequence[Estimate]) -> str | None:
        """Gives the precision to try if fp16 has failed, as it does when a value overflows."""
        failed = any(x.plan.precision == "fp16" and x.loss > self.tolerance / 2 for x in found)
        wanted = failed and self.precision == "auto"
        return BF16 if wanted and BACKENDS[self.backend].runs(BF16, self.task) else None

    @property
    def prunes(self) -> bool:
        """`--precision fp32` asks for the checkpoint's own layers, as a conformal method needs."""
        return "pruning" not in self.without and self.precisions != ("fp32",)

    def test(self, grouped: bool) -> str:
        """Chooses the test by the kind of loss, never by its values. A group's mean is graded."""
        graded = self.graded or (grouped and not self.worst_in_group)
        return self.bound or ("betting" if graded else "binomial")

    def condition_test(self, grouped: bool) -> str:
        """The test of a further condition, whose loss is 0 or 1 for each row."""
        return "betting" if grouped and not self.worst_in_group else "binomial"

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
