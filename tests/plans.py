"""Plans with their levers' settings given by name."""

from offramp.calibrate.encoder.levers.merging import Merging
from offramp.calibrate.encoder.levers.pruning import Pruned
from offramp.calibrate.generation.levers.beams import FewerBeams
from offramp.calibrate.generation.levers.drafts import Copying
from offramp.calibrate.generation.levers.precision import in_precisions
from offramp.calibrate.generation.levers.screen import Screened
from offramp.calibrate.plan import ORIGINAL
from offramp.runtime.bundle.schema import UNPRUNED

CLASSES = {
    "screen": Screened,
    "beams": FewerBeams,
    "copied": Copying,
    "weights": Pruned,
    "merged": Merging,
}


def plan_with(precision="fp32", encoder_precision="fp32", **settings):
    chosen = (CLASSES[name](x) for name, x in settings.items() if x not in (False, UNPRUNED))
    return in_precisions(ORIGINAL, precision, encoder_precision).using(*chosen)
