"""Precision by block: where an encoder in 8 bits loses too much, its worst blocks stay in fp32.

A block is one layer's attention or its MLP, with the norm before or after it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.lever import Lever
from offramp.calibrate.plan import PRECISION, Estimate, Plan, Setting
from offramp.calibrate.power import Power
from offramp.progress import Bar
from offramp.runtime.backends.engine import Array
from offramp.runtime.encoder.packed import pack

BLOCKS = ("attention", "mlp")
SHARES = (1 / 6, 1 / 3, 1 / 2)  # of the blocks, that are tried in fp32
SAMPLE_TOKENS = 1_000


@dataclass(frozen=True)
class Fp32Blocks(Setting):
    fp32_blocks: tuple[int, ...]  # counted from 0, two for each layer

    step, order = "precision", PRECISION

    def __str__(self) -> str:
        return f"{len(self.fp32_blocks)} of its blocks in fp32"

    def in_spec(self, spec: Any, stored: Mapping[str, Any]) -> Any:
        layers, exact = list(spec.layers), stored["fp32"].layers
        for index, kind in (divmod(block, len(BLOCKS)) for block in self.fp32_blocks):
            names = BLOCKS[kind], f"{BLOCKS[kind]}_norm"
            own = {name: getattr(exact[index], name) for name in names}
            layers[index] = layers[index].model_copy(update=own)
        return spec.model_copy(update={"layers": tuple(layers)})


def propose(found: list[Estimate], tune: GeneratorTrials, power: Power) -> list[Estimate]:
    """Mends the fastest plan with such an encoder, if that one is likely to fail."""
    rounded = [x for x in found if x.plan.value("encoder_precision", None) == "int8-rows"]
    if not rounded or (base := min(rounded, key=lambda each: each.time)).loss <= power.aim():
        return found
    worst_first, mended = _by_sensitivity(base.plan, tune), []
    for count in sorted({max(1, round(share * len(worst_first))) for share in SHARES}):
        plan = base.plan.using(Fp32Blocks(tuple(sorted(worst_first[:count]))))
        if (loss := tune.loss(plan)) <= tune.settings.tolerance:
            mended.append(Estimate(plan, loss, tune.time(plan, base)))
        if loss <= power.aim():
            break
    return found + mended


def _by_sensitivity(plan: Plan, tune: GeneratorTrials) -> list[int]:
    """Orders the blocks by the error in the encoder's states that is left when each is in fp32.

    Changed texts are too noisy to tell the blocks apart.
    """
    bench, encoder = tune.bench, tune.bench.specs["fp32"].encoder
    assert encoder is not None
    lengths = np.cumsum([len(row.ids) for row in tune.items])
    inputs = pack(tune.items[: int(np.searchsorted(lengths, SAMPLE_TOKENS)) + 1])

    def states(policy: Any) -> Array:
        engine = bench.backend.open(bench.bundle, policy, bench.threads, policy.encoder)
        return np.asarray(engine.run(inputs)["memory"])

    exact, blocks, errors = states(bench.reference), range(len(BLOCKS) * len(encoder.layers)), []
    with Bar("Finding the encoder's blocks that int8 harms", len(blocks), "block") as progress:
        for block in blocks:
            found = states(bench.policy(plan.using(Fp32Blocks((block,)))))
            errors.append(np.square(found - exact).mean())
            progress.update()
    return sorted(blocks, key=errors.__getitem__)


LEVER = Lever("fp32 blocks", propose, Fp32Blocks, optional=False)
