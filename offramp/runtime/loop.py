"""The exit loop: chains a policy's engines, and stops for each row once a head is confident."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from offramp.runtime.batches import State, batches, select
from offramp.runtime.engine import Array, Backend
from offramp.runtime.schema import Policy
from offramp.runtime.tokenizer import Tokens

NEVER = 2.0  # a threshold above every confidence


class Answers(NamedTuple):
    logits: Array  # [rows, labels]
    depths: Array  # [rows]


def leaves(confidence: Array, threshold: float | Array) -> Array:
    """The exit rule, which calibration shares. Strict, so a tie stays; so does NaN."""
    return confidence.astype(np.float64) > threshold


class Chain:
    """A policy, loaded."""

    def __init__(self, folder: Path, policy: Policy, backend: Backend, threads: int) -> None:
        self.stages = [(s, backend.open(folder / s.graph, threads)) for s in policy.stages]

    def run(
        self, rows: Sequence[Tokens], batch_size: int, done: Callable[[int], object] | None = None
    ) -> Answers:
        """Answers for at least one row, in the order of `rows`. `done` hears each batch's size."""
        exits: list[tuple[Array, int, Array]] = []
        for positions, state in batches(rows, batch_size):
            exits += self._exits(positions, state)
            if done:
                done(len(positions))
        logits = np.empty((len(rows), exits[0][2].shape[1]), np.float32)
        depths = np.empty(len(rows), np.int64)
        for positions, depth, found in exits:
            logits[positions], depths[positions] = found, depth
        return Answers(logits, depths)

    def _exits(self, positions: Array, state: State) -> Iterator[tuple[Array, int, Array]]:
        """Yield (positions, depth, logits) so that each row of the batch appears once."""
        for stage, engine in self.stages:
            state.update(engine.run(state))
            if stage.threshold is None:
                break
            leaving = leaves(state["confidence"], stage.threshold)
            count = np.count_nonzero(leaving)
            if count == len(positions):
                break
            if count:  # compacting copies, so skip it when no row left
                yield positions[leaving], stage.depth, state["logits"][leaving]
                positions, state = positions[~leaving], select(state, ~leaving)
        yield positions, stage.depth, state["logits"]

    def trace(self, state: State) -> Iterator[State]:
        """Every stage's outputs for a batch, with no exit taken."""
        for _, engine in self.stages:
            outputs = engine.run(state)
            state = state | outputs
            yield outputs
