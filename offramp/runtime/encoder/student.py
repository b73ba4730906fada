"""The student: a small network that may answer an input before the model's first layer runs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from offramp.runtime.backends.cpu import CpuEngine
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import StudentExit
from offramp.runtime.encoder.curves import confidences
from offramp.runtime.encoder.packed import by_length, pack
from offramp.runtime.tasks import Item, Task

MOST_TOKENS = 2_048  # in one run, with padding


class Student:
    """It has one thread, since waking another would take as long as its work."""

    def __init__(self, folder: Path, rule: StudentExit) -> None:
        self.rule, self._engine = rule, CpuEngine(folder / rule.graph, 1)

    def run(self, task: Task, items: Sequence[Item]) -> tuple[Array, Array]:
        """Gives logits [rows, outputs] and confidences [rows], for all rows of all inputs.

        For zero-shot it reads one row of each window, which gives the logits of all its labels.
        """
        rows = [row for item in items for row in task.distinct_rows(item)]
        if len(rows) == 1:
            found = self._engine.run(pack(rows))
        else:
            groups = list(by_length(rows, len(rows), MOST_TOKENS))
            parts = [self._engine.run(pack([rows[i] for i in group])) for group in groups]
            back = np.argsort(np.concatenate(groups))
            found = {name: np.concatenate([x[name] for x in parts])[back] for name in parts[0]}
        logits, confidence = found["logits"], found["confidence"]
        if self.rule.curves:
            confidence = confidence * confidences(self.rule.curves, logits)
        if labels := task.terms.labels:
            return logits.reshape(-1, 1), confidence.repeat(len(labels))
        return logits, confidence
