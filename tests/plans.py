"""Plans with their levers' settings given by name."""

import numpy as np

from offramp.calibrate.encoder.levers.merging import Merging
from offramp.calibrate.encoder.levers.pruning import Pruned
from offramp.calibrate.generation.levers.beams import FewerBeams
from offramp.calibrate.generation.levers.drafts import Copying
from offramp.calibrate.generation.levers.precision import in_precisions
from offramp.calibrate.generation.levers.screen import Screened
from offramp.calibrate.plan import ORIGINAL
from offramp.runtime.bundle.schema import UNPRUNED
from offramp.runtime.encoder.exit_loop import NEVER

CLASSES = {
    "screen": Screened,
    "beams": FewerBeams,
    "copied": Copying,
    "weights": Pruned,
    "merged": Merging,
}


def in_stages(bench, plan):
    """Loads a generator's plan with an engine for each stage, whose outputs a test can read."""
    return bench.load(bench.policy(plan, [plan.measure]))


def median_confidence(bench, rows, exits, measure, base=ORIGINAL):
    """Gives a threshold that half of the tokens would pass at the last of those exits."""
    never = in_stages(bench, base.with_exits(dict.fromkeys(exits, NEVER), measure))
    seen = [step.outputs[-2][measure] for step in never.steps(rows, 12) if step.outputs]
    return float(np.median(np.concatenate(seen))) + 1e-4


def plan_with(precision="fp32", encoder_precision="fp32", **settings):
    chosen = (CLASSES[name](x) for name, x in settings.items() if x not in (False, UNPRUNED))
    return in_precisions(ORIGINAL, precision, encoder_precision).using(*chosen)
