"""How far a served result is from the original's, from 0 to 1. Calibration and audits share it."""

import pkgutil
import runpy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

from offramp.runtime.certificate import OWN, Certificate
from offramp.runtime.errors import OfframpError
from offramp.runtime.tasks.embeddings import cosines

OF_TEXTS = ("question-answering", "generation")  # their losses are distances, chosen by name
MIN_COSINE = 0.99
Function = Callable[[Any, Any], object]
Given = Function | str | None  # a name, `FILE.py:FUNCTION` or `MODULE:FUNCTION`, or the function


@dataclass(frozen=True)
class Loss:
    name: str
    words: str  # completes "this bundle ..." or, if graded, names the loss
    function: Function
    graded: bool = False  # or else it is 0 or 1

    def __call__(self, served: Any, original: Any) -> float:
        """None stands for an output that was not finite."""
        if served is None or original is None:
            return 1.0
        return measured(self.name, self.function, served, original)


def loss_for(
    task: str,
    margin: float | None,
    top_k: int | None,
    given: Given = None,
    thresholds: Mapping[str, float] | None = None,
    min_cosine: float | None = None,
) -> Loss:
    if task in OF_TEXTS:
        return _of_texts(task, given)
    if task == "embedding":
        usual = _of_embeddings(min_cosine or MIN_COSINE)
    else:
        usual = _of_decisions(task, thresholds) if thresholds else _usual(task, margin, top_k)
    if given is None or given == usual.name:
        return usual
    if isinstance(given, str) and ":" not in given:
        raise OfframpError(
            f"--loss {given} is not for {task}; give {usual.name} or FILE.py:FUNCTION. "
            "A distance between texts is for generation and question answering"
        )
    name, function = own_function(given)
    return Loss(OWN + name, f"by the function {name}", function, graded=True)


def _usual(task: str, margin: float | None, top_k: int | None) -> Loss:
    if task == "regression":
        words = f"scores more than {margin or 0:g} away from the original model"
        return Loss("margin", words, lambda a, b: abs(a.score - b.score) > margin)
    if task == "reranking":
        return _of_rankings(top_k or 1)
    if margin:
        words = f"gives some label a score more than {margin:g} away from the original model's"
        return Loss("scores", words, lambda a, b: _furthest(a.scores, b.scores) > margin)
    return LOSSES[task]


def certified_loss(task: str, certificate: Certificate, given: Given) -> Loss:
    given = given or certified_name(task, certificate)
    margin, top_k = certificate.margin, certificate.settings.get("top_k")
    if given == own_loss_name(task):
        return loss_for(task, None, top_k)
    return loss_for(task, margin, top_k, given, certificate.thresholds, certificate.min_cosine)


def own_loss_name(task: str) -> str:
    """Of a classifier's loss with no thresholds and no margin. Naming it sets those aside."""
    return LOSSES[task].name if task in LOSSES else ""


def certified_name(task: str, certificate: Certificate) -> str | None:
    """As `--loss` takes it, or None for the task's own. A bundle never names code to run."""
    if certificate.loss.startswith(OWN):
        raise OfframpError(
            f"this bundle was certified with the function {certificate.loss.removeprefix(OWN)}; "
            "pass it again, or name another loss, with --loss or as `loss=` in Python"
        )
    return certificate.loss if task in OF_TEXTS else None


def own_function(given: Function | str) -> tuple[str, Function]:
    """With its bare name, since a bundle must not carry a path of the user's."""
    if callable(given):
        return getattr(given, "__name__", type(given).__name__), given
    return _loaded(given)


def measured(name: str, function: Function, served: Any, original: Any) -> float:
    try:
        value = function(served, original)
    except OfframpError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise OfframpError(f"the loss {name} failed: {error!r}") from error
    if not (isinstance(value, Real | np.bool_) and 0 <= float(value) <= 1):
        raise OfframpError(f"the loss {name} returned {value!r}, not a number from 0 to 1")
    return float(value)


@cache  # a user's file may load a large model
def _loaded(name: str) -> tuple[str, Function]:
    place, _, attribute = name.rpartition(":")
    try:
        if place.endswith(".py"):
            return attribute, runpy.run_path(place)[attribute]
        return attribute, pkgutil.resolve_name(name)
    except Exception as error:  # the user's code may raise anything
        raise OfframpError(f"cannot load the function {name}: {error!r}") from error


def _of_texts(task: str, given: Given) -> Loss:
    try:
        from offramp.runtime.generation.distances import DISTANCES, distance_named
    except ModuleNotFoundError as error:
        raise OfframpError(
            f"{error.name} is not installed; comparing texts needs offramp's `audit` extra"
        ) from None
    distance = distance_named(given or "f1")
    if task == "generation":
        return Loss(distance.name, distance.words, lambda a, b: distance(a.text, b.text), True)
    if distance.name not in DISTANCES:
        return Loss(distance.name, distance.words, distance.function, graded=True)
    exact = distance.name == "exact"
    words = (
        "gives another answer than the original model"
        if exact
        else f"{distance.words} to the original model's answer"
    )
    return Loss(distance.name, words, lambda a, b: distance(a.answer, b.answer), not exact)


def _of_rankings(k: int) -> Loss:
    def missed(served: Any, original: Any) -> float:
        wanted = set(original.order[:k])
        return len(wanted - set(served.order[:k])) / max(len(wanted), 1)

    if k == 1:
        return Loss("top_k", "puts another document first than the original model", missed)
    return Loss(
        "top_k", f"the share of the original model's top {k} that it leaves out", missed, True
    )


def _of_decisions(task: str, thresholds: Mapping[str, float]) -> Loss:
    limits = [f"{label} above {each:.10g}" for label, each in thresholds.items()]
    limits += ["any other above 0.5"] * (task == "multi-label")
    words = f"gives another set of labels ({', '.join(limits)}) than the original model"
    return Loss("thresholds", words, LOSSES["multi-label"].function)


def _furthest(ones: Mapping[str, float], others: Mapping[str, float]) -> float:
    return max(abs(score - others[label]) for label, score in ones.items())


def _of_embeddings(least: float) -> Loss:
    def apart(served: Any, original: Any) -> bool:
        both = (np.array([each.embedding, *each.others]) for each in (served, original))
        return not cosines(*both).min() >= least

    words = f"gives a vector with a cosine below {least:.10g} to the original model's"
    return Loss("cosine", words, apart)


def _spans(result: Any) -> set[tuple[str, int, int]]:
    return {(each.entity_group, each.start, each.end) for each in result.entities}


_LABEL = Loss(
    "label", "gives another label than the original model", lambda a, b: a.label != b.label
)
LOSSES = {
    "classification": _LABEL,
    "image-classification": _LABEL,
    "zero-shot": _LABEL,
    "multi-label": Loss(
        "label_set",
        "gives another set of labels than the original model",
        lambda a, b: set(a.labels) != set(b.labels),
    ),
    "token-classification": Loss(
        "entities",
        "finds another set of entities than the original model",
        lambda a, b: _spans(a) != _spans(b),
    ),
}
