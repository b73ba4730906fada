"""Entities with character offsets, as transformers' token-classification pipeline groups them.

A long text is read in overlapping windows. Each token is tagged by the window that has more text
around it, and the tags are then grouped as one text's, so no entity is cut or found twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.tokenizer import with_tokens
from offramp.runtime.inputs.windows import windows_of
from offramp.runtime.tasks.base import (
    OF_RESULTS,
    Item,
    Result,
    Task,
    columns_by_name,
    log_softmax,
    scores_of,
    trimmed,
)

OUTSIDE = "O"
# Begin, single and unit; and end, last, single and unit.
OPENING, CLOSING = ("B-", "S-", "U-"), ("E-", "L-", "S-", "U-")


@dataclass(frozen=True)
class Entity:
    entity_group: str
    score: float
    word: str  # decoded from its tokens, so `text[start:end]` may differ in case and spaces
    start: int
    end: int


@dataclass(frozen=True, kw_only=True)
class Entities(Result):
    entities: tuple[Entity, ...]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"entities": [dict(vars(each)) for each in self.entities]}


class _Details(NamedTuple):
    text: str
    ids: list[int]  # of its own tokens, without the special ones
    offsets: list[tuple[int, int]]
    tagged: list[slice]  # for each window, the positions in its row whose tags are used


class Tag(Task):
    architecture = "ForTokenClassification"
    kind = Kind.TEXTS
    outputs = {"entities": "BYTES"} | OF_RESULTS
    windows = aggregates = has_scores = True

    @cached_property
    def marks_ends(self) -> bool:
        """Whether its tags are such as BIOES or BILOU. The pipeline knows only B and I."""
        labels = set(self.info.labels)
        kinds = [label[2:] for label in labels if label.startswith(CLOSING)]
        return any({f"B-{kind}", f"I-{kind}"} & labels for kind in kinds)

    @cached_property
    def promised(self) -> dict[str, list[int]]:
        found = columns_by_name(map(_kind, self.info.labels))
        return {kind: columns for kind, columns in found.items() if kind != OUTSIDE}

    def given(self, result: Any) -> set[tuple[Any, ...]]:
        return {(each.entity_group, each.start, each.end) for each in result.entities}

    def log_scores(self, logits: Sequence[Any] | Array, rows: Sequence[int]) -> Array:
        """Gives, for each tag, the highest log score among a row's own tokens."""
        template = self.tokenizer.single
        first, specials = template.start_of(0, []), template.specials
        own = (np.asarray(x, np.float64)[first : first + len(x) - specials] for x in logits)
        return np.array([log_softmax(x).max(0, initial=-np.inf) for x in own])

    def encode(self, given: Text, where: str = "an input") -> Item:
        limit, template = self.info.tokenization.max_length, self.tokenizer.single
        encoding = self.tokenizer.whole(given.text)
        ids, first = encoding.ids, template.start_of(0, [])
        windows = windows_of(len(ids), limit - template.specials, limit, where)
        rows = [
            with_tokens(template.filled([ids[x.start : x.stop]], False), where) for x in windows
        ]
        seams = [0, *((a.stop + b.start) // 2 for a, b in pairwise(windows)), len(ids)]
        tagged = [
            slice(first + begin - window.start, first + end - window.start)
            for window, (begin, end) in zip(windows, pairwise(seams), strict=True)
        ]
        return Item(rows, _Details(given.text, ids, encoding.offsets, tagged))

    def result(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> Entities:
        scores, offsets = scores_of(_joined(item, logits), "softmax"), item.details.offsets
        if self.info.aggregation == "simple":
            words = [[at] for at in range(len(offsets))]
        else:
            words = self._words(item)
            scores = np.array([self._of_word(scores[word]) for word in words])
        labels = [self.info.labels[i] for i in scores.argmax(-1).tolist()] if words else []
        spans = [(offsets[word[0]][0], offsets[word[-1]][1]) for word in words]
        text, entities = item.details.text, []
        for run in _marked_runs(labels, text, spans) if self.marks_ends else _runs(labels):
            if (kind := _kind(labels[run[0]])) != OUTSIDE:
                pieces = [self._written(item, words[i]) for i in run]
                start, end = trimmed(text, spans[run[0]][0], spans[run[-1]][1])
                score = fmean(scores[run].max(-1).tolist())
                entities.append(Entity(kind, score, self.tokenizer.joined(pieces), start, end))
        return Entities(entities=tuple(entities), exit_layer=max(depths), truncated=False)

    def gap(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> float:
        """Gives the gap of the text's least certain token."""
        best_two = np.sort(_joined(item, logits), -1)[:, -2:]
        return float(np.diff(best_two).min(initial=np.inf))

    def _words(self, item: Item) -> list[list[int]]:
        words: list[list[int]] = []
        for at, (start, end) in enumerate(item.details.offsets):
            token = item.details.ids[at]
            if self.tokenizer.marks_subwords:
                inner = len(self.tokenizer.piece(token)) != end - start
            else:
                inner = start > 0 and " " not in item.details.text[start - 1 : start + 1]
            if words and inner and token != self.info.tokenization.unknown_id:
                words[-1].append(at)
            else:
                words.append([at])
        return words

    def _of_word(self, scores: Array) -> Any:
        if self.info.aggregation == "average":
            return scores.mean(0)
        return scores[0 if self.info.aggregation == "first" else scores.max(1).argmax()]

    def _written(self, item: Item, word: list[int]) -> str:
        text, ids, offsets, _ = item.details
        pieces = [
            text[slice(*offsets[at])]
            if ids[at] == self.info.tokenization.unknown_id
            else self.tokenizer.piece(ids[at])
            for at in word
        ]
        return pieces[0] if self.info.aggregation == "simple" else self.tokenizer.joined(pieces)


def _joined(item: Item, logits: Sequence[Any]) -> Array:
    """Joins the windows' logits into [the text's own tokens, tags]."""
    return np.concatenate([x[part] for x, part in zip(logits, item.details.tagged, strict=True)])


def _kind(tag: str) -> str:
    return tag.split("-", 1)[-1]


def _runs(labels: Sequence[str]) -> list[list[int]]:
    """Neighbours of one type belong together, unless the later one is marked as a beginning."""
    runs: list[list[int]] = []
    last = None
    for index, label in enumerate(labels):
        kind = label[2:] if label.startswith(("B-", "I-")) else label
        if kind != last or label.startswith("B-"):
            runs.append([])
        runs[-1].append(index)
        last = kind
    return runs


def _marked_runs(
    labels: Sequence[str], text: str, spans: Sequence[tuple[int, int]]
) -> list[list[int]]:
    """The same where an end is marked too. A word stays whole, though its pieces repeat its tag."""
    runs: list[list[int]] = []
    for index, (last, label) in enumerate(pairwise(["", *labels])):
        apart = label.startswith(OPENING) or last.startswith(CLOSING)
        if apart and index and spans[index - 1][1] == (at := spans[index][0]) > 0:
            apart = not all(x.isdigit() or x.lower() != x.upper() for x in text[at - 1 : at + 1])
        if apart or not index or _kind(label) != _kind(last):
            runs.append([])
        runs[-1].append(index)
    return runs
