"""One input's beam search, with the length penalty and the stopping rule of transformers'."""

import math
from typing import NamedTuple

import numpy as np

from offramp.runtime.engine import Array
from offramp.runtime.generation.schema import Beams


class Beam(NamedTuple):
    seat: int  # counted from its input's first
    total: float  # its log-probability
    tokens: list[int]
    scores: list[float]


class Fork(NamedTuple):
    seat: int
    parent: int
    shared: int | None  # new tokens that the two have in common; None for a seat that was empty


class BeamSearch:
    def __init__(self, settings: Beams, width: int, stops: tuple[int, ...], limit: int) -> None:
        self._settings, self._width, self._stops, self._limit = settings, width, stops, limit
        self.running = [Beam(0, 0.0, [], [])]  # by seat; none once it is over
        self._finished: list[tuple[float, Beam]] = []  # the best first

    @property
    def best(self) -> Beam:
        """Its last score is NaN if the model's outputs were not finite, or no token was allowed."""
        return self._finished[0][1] if self._finished else Beam(0, math.nan, [0], [math.nan])

    def advance(self, tokens: Array, scores: Array) -> list[Fork]:
        """Takes each running beam's likeliest next tokens, and says which seats to copy."""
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
            child = Beam(parent.seat, float(totals[index]), *parts)
            if token not in self._stops and length < self._limit:
                children.append(child)
            elif rank < self._width:
                self._finished.append((self._penalized(child.total, length), child))
        self._finished = sorted(self._finished, key=lambda each: -each[0])[: self._width]
        return self._seat(children if children and self._goes_on(children[0], length) else [])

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

    def _seat(self, children: list[Beam]) -> list[Fork]:
        """A beam's first child keeps its seat, and the others take those of childless beams."""
        before = {beam.seat: beam.tokens for beam in self.running}
        free = sorted(set(range(self._width)) - {child.seat for child in children})
        seated: dict[int, Beam] = {}
        forks = []
        for child in children:
            seat = free.pop(0) if child.seat in seated else child.seat
            if seat != child.seat:
                shared = _in_common(before[seat], child.tokens) if seat in before else None
                forks.append(Fork(seat, child.seat, shared))
            seated[seat] = child._replace(seat=seat)
        self.running = [seated[seat] for seat in sorted(seated)]
        return forks


def _in_common(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(a))
