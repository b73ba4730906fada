"""One input's beam search, with the length penalty and the stopping rule of transformers'."""

import math
from typing import NamedTuple

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.generation.schema import Beams


class Beam(NamedTuple):
    slot: int  # counted from its input's first
    total: float  # its log-probability
    tokens: list[int]
    scores: list[float]


class Fork(NamedTuple):
    slot: int
    parent: int
    shared: int | None  # new tokens that the two have in common; None for a slot that was empty


class BeamSearch:
    def __init__(self, settings: Beams, width: int, stops: tuple[int, ...], limit: int) -> None:
        self._settings, self._width, self._stops, self._limit = settings, width, stops, limit
        self.running = [Beam(0, 0.0, [], [])]  # by slot; none once it is over
        self._finished: list[tuple[float, Beam]] = []  # the best first

    @property
    def best(self) -> Beam:
        """The best text. Its last score is NaN if outputs were not finite or all tokens banned."""
        return self._finished[0][1] if self._finished else Beam(0, math.nan, [0], [math.nan])

    def advance(self, tokens: Array, scores: Array) -> list[Fork]:
        """Takes each running beam's likeliest next tokens, and says which slots to copy."""
        parents, length = self.running, len(self.running[0].tokens) + 1
        totals = (scores + np.array([[beam.total] for beam in parents], np.float32)).ravel()
        if np.isnan(totals).any():
            self.running, self._finished = [], []
            return []
        children: list[Beam] = []
        for rank, index in enumerate(np.argsort(-totals, kind="stable").tolist()):
            full = len(children) == self._width or (length == self._limit and rank == self._width)
            if full or totals[index] == -math.inf:
                break
            parent, token = parents[index // tokens.shape[1]], int(tokens.flat[index])
            parts = [*parent.tokens, token], [*parent.scores, float(scores.flat[index])]
            child = Beam(parent.slot, float(totals[index]), *parts)
            if token not in self._stops and length < self._limit:
                children.append(child)
            elif rank < self._width:
                self._finished.append((self._penalized(child.total, length), child))
        self._finished = sorted(self._finished, key=lambda each: -each[0])[: self._width]
        return self._assign(children if children and self._goes_on(children[0], length) else [])

    def _penalized(self, total: float, length: int) -> float:
        return float(np.float32(total / length**self._settings.length_penalty))

    def _goes_on(self, best: Beam, length: int) -> bool:
        settings = self._settings
        if len(self._finished) < self._width:
            return True
        if settings.early_stopping is True:
            return False
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = self._limit
        return self._penalized(best.total, length) > self._finished[-1][0]

    def _assign(self, children: list[Beam]) -> list[Fork]:
        """A beam's first child keeps its slot, and the others take those of childless beams."""
        before = {beam.slot: beam.tokens for beam in self.running}
        free = sorted(set(range(self._width)) - {child.slot for child in children})
        placed: dict[int, Beam] = {}
        forks = []
        for child in children:
            slot = free.pop(0) if child.slot in placed else child.slot
            if slot != child.slot:
                shared = _in_common(before[slot], child.tokens) if slot in before else None
                forks.append(Fork(slot, child.slot, shared))
            placed[slot] = child._replace(slot=slot)
        self.running = [placed[slot] for slot in sorted(placed)]
        return forks


def _in_common(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(a))
