"""How long the rest of a job will take, from the speed of the original on its first rows."""

import math

from offramp.data.splits import Splits
from offramp.progress import say

# Typical passes over each split, in units of the original's time.
TUNE_PASSES, CALIBRATION_PASSES = 6, 2.2
TIMING_SECONDS = 60


def announce(seconds_a_row: float, splits: Splits, other_rows: float = 0) -> None:
    rows = TUNE_PASSES * len(splits.tune) + CALIBRATION_PASSES * len(splits.calibration_rows)
    if (seconds := seconds_a_row * (rows + other_rows)) > TIMING_SECONDS:
        say(f"About {math.ceil((seconds + TIMING_SECONDS) / 60)} minutes to go")
