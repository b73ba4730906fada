"""One recorded run of the student, which gives its losses under any threshold and guard."""

import numpy as np

from offramp.calibrate.encoder.conditions.criteria import LabelPool, LossTable, Originals
from offramp.calibrate.encoder.conditions.guards import HeadScores
from offramp.calibrate.encoder.conditions.selection import Conditions
from offramp.calibrate.encoder.recording import by_input, starts_of
from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.plan import Guard
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Curves
from offramp.runtime.encoder.curves import confidences


class StudentRecording:
    """`tune` is the tune rows' recording, unless these are those rows."""

    def __init__(
        self,
        bench: EncoderWorkbench,
        originals: Originals,
        losses: LossTable,
        conditions: Conditions,
        tune: "StudentRecording | None",
    ) -> None:
        self._bench, self._fits, items = bench, tune is None, originals.judge.items
        logits, confidence = bench.open_student().run(bench.task, items)
        self._curves: Curves | None = (
            tune._curves if tune else bench.student_curves(logits, originals.judge)
        )
        if self._curves:
            confidence = confidence * confidences(self._curves, logits)
        self._starts = starts_of(items)[:-1]
        self._confidence = np.minimum.reduceat(confidence, self._starts)
        self.table = losses.of(by_input(logits, items, 0))
        # To a guard, the student is the only exit of a model with two layers.
        heads = [{"logits": logits}] * 2
        self._scores = HeadScores(bench.task, items, heads, originals, conditions.guardable)
        self._guarded: dict[Guard | None, Array] = {None: self._confidence}

    def confidence(self, guard: Guard | None) -> Array:
        """Gives each input's confidence, which is NaN where the guard holds it."""
        if guard and guard not in self._guarded:
            ceilings = self._bench.student_ceilings
            if self._fits:
                ceilings[guard] = self._scores.ceilings(guard)[1]
            held = self._scores.held(guard, {1: ceilings[guard]})[:, 0]
            held = np.logical_or.reduceat(held, self._starts)
            self._guarded[guard] = np.where(held, np.nan, self._confidence)
        return self._guarded[guard]

    def expected_loss(self, pool: LabelPool, answered: Array) -> float:
        """Estimates the share of the pool's near misses that are among those rows."""
        return self._scores.expected_loss(pool, answered.astype(int))
