"""The plans of the conformal methods, which set their thresholds on the calibration rows."""

import numpy as np

from offramp.calibrate.encoder.levers.exits import paying_exits
from offramp.calibrate.encoder.recording import GroupRecording, Recording
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.guarantee import conformal
from offramp.calibrate.guarantee.sample import Sample
from offramp.calibrate.plan import ORIGINAL, Exits, Plan
from offramp.calibrate.settings import Settings
from offramp.runtime.errors import OfframpError

STEPS = 2**14  # of a stored threshold, between 0 and 1


def conformal_plans(tune: EncoderTrials, test: EncoderTrials, sample: Sample) -> list[Plan]:
    """The one plan that keeps the promise, or none if no exit that saves time can be opened."""
    if any(isinstance(each.recording(ORIGINAL), GroupRecording) for each in (tune, test)):
        raise OfframpError(
            f"--method {test.settings.method} is for inputs of one row, and some of these texts "
            "need several windows; use --method ltt"
        )
    settings, tested = test.settings, test.recording(ORIGINAL).select(sample.rows)
    if settings.method == "independent" and tested.inconsistent[:, -1].any():
        raise OfframpError("the last layer differs from the original on a row; use --method ltt")
    # Thresholds depend on the sample size, so the tune rows stand in at the calibration's size.
    stand_in = tune.recording(ORIGINAL).select(np.arange(len(sample)) % len(tune.items))
    live = paying_exits(stand_in, tune.costs[ORIGINAL], lambda x: _exits(stand_in, x, settings))
    exits = _exits(tested, list(live), settings)
    # Each threshold is one row's confidence, which would identify it. A higher one is as safe.
    rounded = {depth: float(np.ceil(value * STEPS)) / STEPS for depth, value in exits.items()}
    opened = {depth: max(value, -1.0) for depth, value in rounded.items() if value < np.inf}
    return [ORIGINAL.with_exits(opened)] if opened else []


def _exits(recording: Recording, depths: list[int], settings: Settings) -> Exits:
    columns = np.array(depths, int) - 1
    scores, inconsistent = recording.confidence[:, columns], recording.inconsistent[:, columns]
    if settings.method == "shared":
        found = conformal.shared(
            scores, inconsistent, settings.epsilon, recording.inconsistent[:, -1]
        )
    else:
        found = conformal.independent(scores, inconsistent, settings.epsilon)
    return dict(zip(depths, found.tolist(), strict=True))
