"""One recorded run of the student, which gives its losses under any threshold and guard."""

import numpy as np

from offramp.calibrate.encoder.conditions.criteria import LabelPool, LossTable, Originals
from offramp.calibrate.encoder.conditions.guards import HeadScores
from offramp.calibrate.encoder.conditions.selection import Conditions
from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.plan import Guard
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Curves
from offramp.runtime.encoder.curves import confidences
from offramp.runtime.encoder.tracker import Outcome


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
        logits, self._confidence = bench.open_student().run(items)
        self._curves: Curves | None = (
            tune._curves if tune else bench.student_curves(logits[:, 0], originals.judge)
        )
        if self._curves:
            self._confidence = self._confidence * confidences(self._curves, logits[:, 0])
        self.table = losses.of([Outcome(own, [0] * len(own)) for own in logits.tolist()])
        by_row = {"logits": logits.reshape(-1, logits.shape[2])}
        # To a guard, the student is the only exit of a model with two layers.
        self._scores = HeadScores(bench.task, items, [by_row] * 2, originals, conditions.guardable)
        self._guarded: dict[Guard | None, Array] = {None: self._confidence}

    def confidence(self, guard: Guard | None) -> Array:
        """Gives each input's confidence, which is NaN where the guard holds it."""
        if guard and guard not in self._guarded:
            ceilings = self._bench.student_ceilings
            if self._fits:
                ceilings[guard] = self._scores.ceilings(guard)[1]
            held = self._scores.held(guard, {1: ceilings[guard]}).reshape(len(self.table), -1)
            self._guarded[guard] = np.where(held.any(1), np.nan, self._confidence)
        return self._guarded[guard]

    def expected_loss(self, pool: LabelPool, answered: Array) -> float:
        """Estimates the share of the pool's near misses that are among those rows."""
        return self._scores.expected_loss(pool, answered.astype(int))
