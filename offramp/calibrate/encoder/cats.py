"""The plans of the conformal methods, which set their thresholds on the calibration rows."""

import numpy as np

from offramp.calibrate import conformal
from offramp.calibrate.encoder.recording import Recording
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.levers.exits import paying_exits
from offramp.calibrate.plan import ORIGINAL, Exits, Plan
from offramp.calibrate.sample import Sample
from offramp.calibrate.settings import Settings
from offramp.runtime.errors import OfframpError


def conformal_plans(tune: EncoderTrials, test: EncoderTrials, sample: Sample) -> list[Plan]:
    """The one plan that keeps the promise, or none if no exit that saves time can be opened."""
    settings, tested = test.settings, test.recording(ORIGINAL).select(sample.rows)
    if settings.method == "independent" and tested.inconsistent[:, -1].any():
        raise OfframpError("the last layer differs from the original on a row; use --method ltt")
    # Thresholds depend on the sample size, so the tune rows stand in at the calibration's size.
    stand_in = tune.recording(ORIGINAL).select(np.arange(len(sample)) % len(tune.items))
    live = paying_exits(stand_in, tune.costs[ORIGINAL], lambda x: _exits(stand_in, x, settings))
    exits = _exits(tested, list(live), settings)
    opened = {depth: max(value, -1.0) for depth, value in exits.items() if value < np.inf}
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
