"""Tunes on a part of the calibration file, where the other file is plainly not like it.

Rows that a model was trained on are easier than its traffic, and mislead the search. A few
calibration rows are compared with the tune rows to find that out. Those never return to the test,
whatever they show, so the rows that are tested have had no say in what is tested.
"""

import math
from dataclasses import replace

import numpy as np

from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.data.rows import Row
from offramp.data.splits import MOST, Splits
from offramp.data.units import rows_of
from offramp.progress import say
from offramp.runtime.encoder.cascade import gap_of

FEWEST_UNITS, SPARE = 400, 2  # in the calibration file, and times those that the test needs
COMPARED, COMPARED_SHARE = 100, 1 / 8  # calibration units: at most so many, and that share
COMPARED_TUNE_ROWS = 200
PLAINLY = 2.6  # standard errors, which chance reaches once in 200 times
TUNED_SHARE = 0.25


def retuned(bench: EncoderWorkbench, splits: Splits) -> Splits:
    settings, units = bench.settings, splits.calibration
    enough = max(FEWEST_UNITS, SPARE * settings.needed(splits.grouped))
    counts_rows = settings.per_class or settings.conditional  # it may have none to spare
    if not splits.two_files or settings.method != "ltt" or counts_rows or len(units) < enough:
        return splits
    count = min(COMPARED, int(COMPARED_SHARE * len(units)))
    if cause := _difference(bench, splits.tune[:COMPARED_TUNE_ROWS], rows_of(units[:count])):
        count = min(int(TUNED_SHARE * len(units)), MOST["tune"])
        say(
            f"The rows of --data are {cause} than those of --calibration-data, so {count:,} of "
            "the latter tune the search and are not tested"
        )
    tune = rows_of(units[:count]) + ([] if cause else splits.tune)
    return replace(splits, tune=tune, calibration=units[count:])


def _difference(bench: EncoderWorkbench, tune: list[Row], probe: list[Row]) -> str | None:
    """Says in which way the tune rows flatter a plan, if they do."""
    ours, theirs = bench.encode(tune), bench.encode(probe)
    if bench.strangeness is not None:
        mean = bench.mean_strangeness(ours)
        if _exceeds(*(bench.strangeness_of(each, mean).tolist() for each in (theirs, ours))):
            return "more familiar"
    judge = bench.original([*ours, *theirs], "Comparing the two files")
    gaps = [gap_of(bench.task, *each) for each in zip(judge.items, judge.original, strict=True)]
    return "easier" if _exceeds(gaps[: len(ours)], gaps[len(ours) :]) else None


def _exceeds(these: list[float], those: list[float]) -> bool:
    """Whether the first tend to be larger, by Mann and Whitney's test."""
    wins = (np.greater.outer(these, those).mean() + np.greater_equal.outer(these, those).mean()) / 2
    spread = math.sqrt((len(these) + len(those) + 1) / (12 * len(these) * len(those)))
    return bool(wins - 0.5 > PLAINLY * spread)
