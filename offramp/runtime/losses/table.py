"""How far a served result is from the original's, from 0 to 1. Calibration and audits share it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from offramp.runtime.bundle.certificate import OWN, Certificate
from offramp.runtime.errors import OfframpError
from offramp.runtime.losses import differences
from offramp.runtime.losses.custom import Function, Given, measured, own_function

MIN_COSINE = 0.99
MARGIN = 0.25  # by which a score from 0 to 1 may move
OTHER_NAMES = {"label": "scores", "label_set": "scores", "order": "top_k"}  # that `--loss` takes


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


class Clause(NamedTuple):
    """A further way to differ, which makes the loss 1."""

    words: str
    holds: Callable[[Any, Any], bool]


def loss_for(
    task: str,
    margin: float | None,
    top_k: int | None,
    given: Given = None,
    thresholds: Mapping[str, float] | None = None,
    min_cosine: float | None = None,
) -> Loss:
    """The task's own loss looks at every field of a result. A user's function stands alone."""
    loss = _of_answers(task, margin, top_k, given, thresholds, min_cosine)
    if loss.name.startswith(OWN):
        return loss
    clauses = list(_clauses(task, margin, top_k, thresholds, min_cosine))
    if not clauses:
        return loss

    def function(served: Any, original: Any) -> object:
        found = loss.function(served, original)
        return 1 if found == 1 or any(x.holds(served, original) for x in clauses) else found

    further = " or ".join(each.words for each in clauses)
    words = (
        f"{loss.words}, or 1 if it gives {further}"
        if loss.graded
        else f"{loss.words}, or {further},"
    )
    return Loss(loss.name, words, function, loss.graded)


def certified_loss(task: str, certificate: Certificate, given: Given) -> Loss:
    """The loss that a certificate bounds, or else the `given` one."""
    given = given or certified_name(task, certificate)
    margin, top_k = certificate.margin, certificate.settings.get("top_k")
    thresholds = {} if given == own_loss_name(task) else certificate.thresholds
    if not certificate.answer_only:
        return loss_for(task, margin, top_k, given, thresholds, certificate.min_cosine)
    if certificate.loss == "top_k" and given in (None, "top_k"):
        return Loss("top_k", "", partial(differences.left_out, top_k=top_k or 1), top_k != 1)
    if certificate.loss == "scores" and given in (None, "scores"):
        return Loss("scores", "", lambda a, b: differences.label_score_move(a, b) > (margin or 0))
    return _of_answers(task, margin, top_k, given, thresholds, certificate.min_cosine)


def _of_answers(
    task: str,
    margin: float | None,
    top_k: int | None,
    given: Given,
    thresholds: Mapping[str, float] | None,
    min_cosine: float | None,
) -> Loss:
    """The loss of the one field that is the task's answer."""
    if task in OF_TEXTS:
        return OF_TEXTS[task](_distance(given))
    if task == "embedding":
        usual = _of_embeddings(min_cosine or MIN_COSINE)
    elif task == "regression":
        words = f"scores more than {margin or 0:g} away from the original model"
        usual = Loss("margin", words, lambda a, b: differences.score_move(a, b) > (margin or 0))
    elif task == "reranking":
        usual = _of_rankings(top_k)
    else:
        usual = _of_decisions(task, thresholds) if thresholds else LOSSES[task]
    if given is None or given in (usual.name, OTHER_NAMES.get(usual.name)):
        return usual
    if isinstance(given, str) and ":" not in given:
        raise OfframpError(
            f"--loss {given} is not for {task}; give {usual.name} or FILE.py:FUNCTION. "
            "A distance between texts is for generation and question answering"
        )
    name, function = own_function(given)
    return Loss(OWN + name, f"by the function {name}", function, graded=True)


def _clauses(
    task: str,
    margin: float | None,
    top_k: int | None,
    thresholds: Mapping[str, float] | None,
    min_cosine: float | None,
) -> Iterator[Clause]:
    """Yields a clause for each field of a result that is not its answer."""
    if task == "regression":
        return
    if task == "embedding":
        share = differences.stretch_allowed(min_cosine or MIN_COSINE)
        words = f"one whose length is more than {share * 100:g}% off"
        yield Clause(words, partial(differences.stretched, share=share))
        return
    if task == "multi-label" or thresholds:
        yield Clause("another top label", differences.another_label)
    if task == "question-answering":
        yield Clause("another passage", differences.other_passage)
    if margin and margin < 1:
        moves: dict[str, Callable[[Any, Any], float]] = {
            "question-answering": differences.score_move,
            "token-classification": differences.entity_score_move,
            "reranking": partial(differences.document_score_move, top_k=top_k),
        }
        move = moves.get(task, differences.label_score_move)
        score = "a score whose sigmoid is" if task == "reranking" else "a score"
        yield Clause(f"{score} more than {margin:g} away", lambda a, b: move(a, b) > margin)


def own_loss_name(task: str) -> str:
    """The name of a classifier's loss with no thresholds. Giving it sets those aside."""
    return LOSSES[task].name if task in LOSSES else ""


def certified_name(task: str, certificate: Certificate) -> str | None:
    """Names the certified loss as `--loss` does, or gives None for the task's own."""
    if certificate.loss.startswith(OWN):
        raise OfframpError(
            f"this bundle was certified with the function {certificate.loss.removeprefix(OWN)}; "
            "pass it again, or name another loss, with --loss or as `loss=` in Python"
        )
    return certificate.loss if task in OF_TEXTS else None


def _distance(given: Given) -> Any:
    try:
        from offramp.runtime.losses.distances import distance_named
    except ModuleNotFoundError as error:
        raise OfframpError(
            f"{error.name} is not installed; comparing texts needs offramp's `audit` extra"
        ) from None
    return distance_named(given or "f1")


def _of_generations(distance: Any) -> Loss:
    return Loss(distance.name, distance.words, lambda a, b: distance(a.text, b.text), True)


def _of_passages(distance: Any) -> Loss:
    if distance.name.startswith(OWN):
        return Loss(distance.name, distance.words, distance.function, graded=True)
    exact = distance.name == "exact"
    words = (
        "gives another answer than the original model"
        if exact
        else f"{distance.words} to the original model's answer"
    )
    return Loss(distance.name, words, lambda a, b: distance(a.answer, b.answer), not exact)


def _of_rankings(top_k: int | None) -> Loss:
    def distance(served: Any, original: Any) -> float:
        return differences.order_distance(served.order[:top_k], original.order[:top_k])

    if top_k == 1:
        return Loss("order", "puts another document first than the original model", distance)
    listed = f"top {top_k}" if top_k else "whole order"
    words = f"how far its {listed} is from the original model's, weighted towards the top"
    return Loss("order", words, distance, graded=True)


def _of_decisions(task: str, thresholds: Mapping[str, float]) -> Loss:
    limits = [f"{label} above {each:.10g}" for label, each in thresholds.items()]
    limits += ["any other above 0.5"] * (task == "multi-label")
    words = f"gives another set of labels ({', '.join(limits)}) than the original model"
    return Loss("thresholds", words, differences.other_labels)


def _of_embeddings(least: float) -> Loss:
    words = f"gives a vector with a cosine below {least:.10g} to the original model's"
    return Loss("cosine", words, partial(differences.turned, least_cosine=least))


# The losses of these tasks are distances between texts, which the user chooses by name.
OF_TEXTS = {"question-answering": _of_passages, "generation": _of_generations}
_LABEL = Loss("label", "gives another label than the original model", differences.another_label)
LOSSES = {
    "classification": _LABEL,
    "image-classification": _LABEL,
    "zero-shot": _LABEL,
    "choice": _LABEL,
    "multi-label": Loss(
        "label_set", "gives another set of labels than the original model", differences.other_labels
    ),
    "token-classification": Loss(
        "entities",
        "finds another set of entities than the original model",
        differences.other_entities,
    ),
}
