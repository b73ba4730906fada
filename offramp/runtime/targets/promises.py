"""Compares the promises of two certificates."""

import math
from typing import Any

from offramp.runtime.bundle.certificate import Certificate


def as_strict(one: Certificate, other: Certificate) -> bool:
    """Whether `one` bounds the same loss as `other`, and at no looser level."""
    return not shortfalls(one, other)


def shortfalls(one: Certificate, other: Certificate) -> list[str]:
    """Says in words each way in which `one` does not keep the promise of `other`."""
    subject, wanted = _subject(one), _subject(other)
    ceilings, most = _ceilings(one), _ceilings(other)
    floors, least = _floors(one), _floors(other)
    found = other_terms(one, other)
    found += [_differs(x, subject[x], wanted[x]) for x in subject if subject[x] != wanted[x]]
    found += [
        _differs(x, ceilings[x], most[x])
        for x in ceilings
        if (ceilings[x] or math.inf) > (most[x] or math.inf)
    ]
    found += [
        _differs(x, floors[x], least[x]) for x in floors if (floors[x] or 0) < (least[x] or 0)
    ]
    return found


def other_terms(one: Certificate, other: Certificate) -> list[str]:
    """Says in words where the two differ in what even the original answers by."""
    own, wanted = one.terms, other.terms
    return [_differs(x, own[x], wanted[x]) for x in own if own[x] != wanted[x]]


def _subject(c: Certificate) -> dict[str, Any]:
    """Gives the terms that say what is bounded, which must be equal."""
    return {
        "loss": c.loss,
        "consistency": getattr(c, "consistency", None),
        "top_k": c.settings.get("top_k"),
        "bound": "on an average" if c.confidence is None else "with a confidence",
        "conditional": c.conditional,
        "distinct": c.distinct,
        "grouped": c.grouped,
    }


def _ceilings(c: Certificate) -> dict[str, float | None]:
    """Gives the terms in which less is stricter. None promises nothing."""
    waived = c.margin == 1 and c.loss != "margin"  # only a regression's score can move further
    return {
        "tolerance": c.tolerance,
        "label_tolerance": c.label_tolerance,
        "margin": None if waived else c.margin,
    }


def _floors(c: Certificate) -> dict[str, float | None]:
    """Gives the terms in which more is stricter. None promises nothing."""
    return {
        "confidence": c.confidence,
        "min_cosine": c.min_cosine,
        "per_class": bool(c.by_class),
        "worst_in_group": c.worst_in_group,
        "covers fitted inputs": not (c.unseen_only or c.untrained_only),
    }


def _differs(name: str, own: object, wanted: object) -> str:
    return f"{name} {own!r}, not {wanted!r}"
