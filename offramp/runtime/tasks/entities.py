"""Entities with character offsets, as transformers' token-classification pipeline groups them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from offramp.runtime.engine import Array
from offramp.runtime.inputs import Text
from offramp.runtime.tasks.base import OF_RESULTS, Item, Result, Task, scores_of, trimmed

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
    offsets: dict[int, tuple[int, int]]  # by position, of all but the special tokens


class Tag(Task):
    architecture = "ForTokenClassification"
    kind = False
    outputs = {"entities": "BYTES"} | OF_RESULTS
    aggregates = True

    @cached_property
    def marks_ends(self) -> bool:
        """Whether its tags are such as BIOES or BILOU. The pipeline knows only B and I."""
        labels = set(self.info.labels)
        kinds = [label[2:] for label in labels if label.startswith(CLOSING)]
        return any({f"B-{kind}", f"I-{kind}"} & labels for kind in kinds)

    def encode(self, given: Text, where: str = "an input") -> Item:
        row, offsets = self.tokenizer.located(given, where)
        return Item([row], _Details(given.text, offsets))

    def result(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> Entities:
        scores, offsets = scores_of(logits[0], "softmax"), item.details.offsets
        if self.info.aggregation == "simple":
            words, scores = [[at] for at in offsets], scores[list(offsets)]
        else:
            words = self._words(item)
            scores = np.array([self._of_word(scores[word]) for word in words])
        labels = [self.info.labels[i] for i in scores.argmax(-1).tolist()] if words else []
        spans = [(offsets[word[0]][0], offsets[word[-1]][1]) for word in words]
        text, entities = item.details.text, []
        for run in _marked_runs(labels, text, spans) if self.marks_ends else _runs(labels):
            if (kind := labels[run[0]].split("-", 1)[-1]) != OUTSIDE:
                pieces = [self._written(item, words[i]) for i in run]
                start, end = trimmed(text, spans[run[0]][0], spans[run[-1]][1])
                score = fmean(scores[run].max(-1).tolist())
                entities.append(Entity(kind, score, self.tokenizer.joined(pieces), start, end))
        return Entities(entities=tuple(entities), exit_layer=depths[0], truncated=item.truncated)

    def gap(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> float:
        """That of its least certain token."""
        best_two = np.sort(logits[0][list(item.details.offsets)], -1)[:, -2:]
        return float(np.diff(best_two).min(initial=np.inf))

    def _words(self, item: Item) -> list[list[int]]:
        words: list[list[int]] = []
        for at, (start, end) in item.details.offsets.items():
            token = item.rows[0].ids[at]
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
        ids, (text, offsets) = item.rows[0].ids, item.details
        pieces = [
            text[slice(*offsets[at])]
            if ids[at] == self.info.tokenization.unknown_id
            else self.tokenizer.piece(ids[at])
            for at in word
        ]
        return pieces[0] if self.info.aggregation == "simple" else self.tokenizer.joined(pieces)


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
        if apart or not index or label.split("-", 1)[-1] != last.split("-", 1)[-1]:
            runs.append([])
        runs[-1].append(index)
    return runs
