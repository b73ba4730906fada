"""Gold labels, matched to the model's own, and reference texts."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from offramp.data.records import usable
from offramp.data.rows import Row
from offramp.runtime.backends.engine import Array
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.tables import listed
from offramp.runtime.tasks import TASKS

_IGNORE = "(--column label= ignores the labels)"
_TRUTH = {"false": "0", "true": "1"}


def gold_scores(rows: Sequence[Row], task: str, labels: Sequence[str]) -> Array:
    """Gives the scores [rows, names] of a model that is always right, or NaN with no label.

    Classes with one name are one column, since results show only names.
    """
    gold = np.zeros((len(rows), len(labels)))
    for scores, row in zip(gold, rows, strict=True):
        if usable(row.label, f"{row.where} {_IGNORE}") is None:
            scores[:] = np.nan
        elif TASKS[task].objective == "regression":
            scores[0] = _number(row)
        elif TASKS[task].objective == "sigmoid":
            scores[[_index(name, labels, row) for name in _label_set(row, labels)]] = 1
        else:
            scores[_index(row.label, labels, row)] = 1
    return _by_name(gold, labels)


def _by_name(scores: Array, labels: Sequence[str]) -> Array:
    """Merges the columns of labels that share a name, as ImageNet's two cranes do."""
    places = {name: place for place, name in enumerate(names_of(labels))}
    merged = np.full((len(places), len(scores)), -np.inf)
    with np.errstate(invalid="ignore"):
        np.maximum.at(merged, [places[label] for label in labels], scores.T)
    return merged.T


def names_of(labels: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(labels))


def _number(row: Row) -> float:
    try:
        if math.isfinite(number := float(row.label)):
            return number
    except (TypeError, ValueError):
        pass
    raise OfframpError(f"{row.where}: label {row.label!r} is not a number such as 3.5 {_IGNORE}")


def _label_set(row: Row, labels: Sequence[str]) -> list[Any]:
    """A list or a separated string, of names, indices, or one 0 or 1 per label."""
    found = row.label
    if not isinstance(found, list):
        parts = [found] if found in labels else re.split("[,;|]", str(found).strip("[]"))
        found = [part.strip(" '\"") for part in parts if part.strip()]
    flags = [_position(value) for value in found]
    if len(flags) == len(labels) and set(flags) <= {"0", "1"}:
        return [name for name, flag in zip(labels, flags, strict=True) if flag == "1"]
    return list(found)


def _index(value: Any, labels: Sequence[str], row: Row) -> int:
    """Finds a label by name, then in any letter case, then by position. Of two, True is 1."""
    name = str(value).strip()
    if name in labels:
        return labels.index(name)
    name = name.casefold().removesuffix(".0")
    position = _position(name) if len(labels) == 2 else name
    for spellings in ([x.casefold() for x in labels], [str(i) for i in range(len(labels))]):
        for spelled in (name, position):
            if spelled in spellings:
                return spellings.index(spelled)
    known = ", ".join(labels[:10]) + (", ..." if len(labels) > 10 else "")
    raise OfframpError(f"{row.where}: label {value!r} is not among the model's: {known} {_IGNORE}")


def _position(value: Any) -> str:
    written = str(value).strip().casefold().removesuffix(".0")
    return _TRUTH.get(written, written)


def references_of(row: Row) -> tuple[str, ...]:
    """A list, one text, or a list written into a cell as JSON or as pandas does."""
    found = listed(usable(row.references, row.where))
    found = [x for x in (found if isinstance(found, list) else [found]) if x is not None]
    if not all(isinstance(x, str | int | float) for x in found):
        raise OfframpError(f"{row.where}: references must be a text or a list of texts")
    return tuple(text for text in map(str, found) if text.strip())
