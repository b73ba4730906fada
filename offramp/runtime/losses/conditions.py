"""What one input counts for the further conditions of a promise: its labels and its first place."""

from typing import Any, NamedTuple

from offramp.runtime.bundle.certificate import FIRST_PLACE, Certificate
from offramp.runtime.tasks import Task


class Kept(NamedTuple):
    given: frozenset[str]  # the labels that the original gives an input
    lost: frozenset[str]  # those of them that the served result lacks


def kept(task: Task, served: Any, original: Any) -> Kept:
    """None stands for an output that was not finite, which has no labels."""
    given = set() if original is None else task.given(original)
    lost = given if served is None else given - task.given(served)
    return Kept(frozenset(x[0] for x in given), frozenset(x[0] for x in lost))


def another_first(served: Any, original: Any) -> bool:
    return served is None or original is None or served.order[:1] != original.order[:1]


def watched(certificate: Certificate, task: Task, served: Any, original: Any) -> dict[int, float]:
    """The input's loss for each condition that is about it, by the condition's position.

    A label that was tested by its near misses is watched by its own inputs, since those are what
    the near misses stand for.
    """
    if not certificate.conditions:
        return {}
    labels, found = kept(task, served, original), {}
    for position, condition in enumerate(certificate.conditions):
        if condition.test == FIRST_PLACE:
            found[position] = float(another_first(served, original))
        elif not labels.given.isdisjoint(condition.labels):
            found[position] = float(not labels.lost.isdisjoint(condition.labels))
    return found
