"""A bundle's layers and heads, as any plan has them: whole or pruned, and in which precision."""

from offramp.calibrate.encoder.float_levels import float_spec_name
from offramp.calibrate.plan import Plan
from offramp.graphs.lowerings import stored
from offramp.graphs.spec import EncoderSpec, ExitHead, ExitHeads
from offramp.runtime.bundle.files import Bundle
from offramp.runtime.bundle.schema import UNPRUNED
from offramp.runtime.errors import OfframpError
from offramp.runtime.tasks import TASKS


class Backbones:
    """Holds all specs and heads, read at once, since a writer may replace the bundle's files."""

    def __init__(self, bundle: Bundle) -> None:
        bundle.require_whole()
        info, layers = bundle.info, bundle.info.num_layers
        specs, heads = {UNPRUNED: bundle.manifest.specs}, {UNPRUNED: info.heads}
        for name, level in info.pruned.items():
            specs[name], heads[name] = {"int8": level.spec}, level.heads
            if float_spec_name(name) in bundle.manifest.files:
                specs[name]["fp32"] = float_spec_name(name)
        self._heads = {name: bundle.read(file, ExitHeads).heads for name, file in heads.items()}
        self._specs = {
            name: {precision: bundle.read(file, EncoderSpec) for precision, file in own.items()}
            for name, own in specs.items()
        }
        depths = {len(spec.layers) for own in self._specs.values() for spec in own.values()}
        # The depths that have heads: all but the last, or none.
        self.depths = range(1, layers if self._heads[UNPRUNED] and TASKS[info.task].exits else 1)
        if depths != {layers} or any({*x} != {*self.depths} for x in self._heads.values()):
            raise OfframpError(f"damaged bundle: its specs or heads are not for {layers} layers")

    def levels(self, precision: str) -> list[str]:
        """The pruned ones that can run in it, the widest first."""
        found = (name for name, own in self._specs.items() if stored(precision) in own)
        return [name for name in found if name != UNPRUNED]

    def spec(self, plan: Plan) -> EncoderSpec:
        own = self._specs[plan.value("weights", UNPRUNED)]
        spec = own[stored(plan.precision)]
        for setting in plan.settings:
            spec = setting.in_spec(spec, own)
        return spec

    def heads(self, plan: Plan) -> dict[int, ExitHead]:
        """The live ones."""
        return {depth: self._heads[plan.value("weights", UNPRUNED)][depth] for depth in plan.depths}
