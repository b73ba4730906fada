"""Whether two answers differ, for arrays of scores: to train heads, and against gold labels."""

import numpy as np

from offramp.runtime.engine import Array
from offramp.runtime.tasks import TASKS


def differs(task: str, found: Array, wanted: Array, margin: float = 0.0) -> Array:
    """[..., labels] to [...]."""
    if TASKS[task].objective == "regression":
        return np.asarray(np.abs(found - wanted)[..., 0] > margin)
    if TASKS[task].objective == "sigmoid":
        return np.asarray(((found > 0.5) != (wanted > 0.5)).any(-1))
    return np.asarray(found.argmax(-1) != wanted.argmax(-1))
