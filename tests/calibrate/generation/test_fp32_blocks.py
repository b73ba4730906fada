"""An encoder in 8 bits that keeps its most sensitive blocks in fp32."""

from types import SimpleNamespace

import numpy as np

from offramp.calibrate.generation.levers import fp32_blocks
from offramp.calibrate.generation.trials import GeneratorTrials
from offramp.calibrate.kinds import plan_of
from offramp.calibrate.plan import Estimate
from offramp.calibrate.settings import Settings
from offramp.data.rows import Row
from offramp.graphs.spec import Linear, with_parts
from offramp.graphs.weights import WeightStore, read_weight
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.losses.distances import DISTANCES
from tests import tiny
from tests.plans import plan_with


def test_the_block_that_8_bits_harm_stays_in_fp32(translator, bench_of):
    bench, rows = bench_of(translator.bundle), [Row(Text(x), "") for x in tiny.texts(60, seed=4)]
    spec, folder = bench.specs["int8-rows"], bench.bundle.folder
    down = spec.encoder.layers[1].mlp.down
    scale = WeightStore(folder, "harmed").add(-3 * read_weight(folder, down.scale))
    harmed = {down: down.model_copy(update={"scale": scale})}
    bench.specs["int8-rows"] = with_parts(
        spec, lambda part: harmed.get(part) if isinstance(part, Linear) else None
    )
    bench.settings = Settings(threads=1, tolerance=0.7).for_task("generation")
    tune = GeneratorTrials(bench, rows, "the rows", DISTANCES["rouge-l"])
    plan = plan_with(encoder_precision="int8-rows")
    lossy = Estimate(plan, tune.loss(plan), 0.5)

    *_, mended = fp32_blocks.propose([lossy], tune, SimpleNamespace(aim=lambda: 0.6))
    assert mended.plan.value("fp32_blocks", ()) == (3,)
    assert mended.loss < 0.6 < lossy.loss
    assert plan_of(bench.bundle, bench.policy(mended.plan)) == mended.plan
    assert fp32_blocks.propose([lossy], tune, SimpleNamespace(aim=lambda: np.inf)) == [lossy]
