"""Says how long an encoder's export will take, from the model's speed on this machine."""

from time import perf_counter

import numpy as np

from offramp.data.splits import Splits
from offramp.export.backbone import Backbone
from offramp.export.examples import MOST_SPLICES_A_ROW, token_limits
from offramp.export.pruning.levels import HEAD_TOKENS
from offramp.export.pruning.sample import sample_tokens
from offramp.progress import say
from offramp.runtime.tasks import Task

COUNTED_INPUTS, TIMED_TOKENS = 20, 600
# What each step costs for a token, in passes of the original, as the benchmarks' exports took.
EXAMPLE, SCORED, LEVEL, TUNED, CALIBRATED = 1.0, 7.0, 0.6, 2.0, 1.8
FIXED_TOKENS = 60_000  # for int8, and for the timing


def announce(backbone: Backbone, task: Task, splits: Splits, prunes: bool) -> None:
    items = [task.encode(row.input, row.where) for row in splits.fit[:COUNTED_INPUTS]]
    rows = [row for item in items for row in item.rows]
    if not rows:
        return
    lengths = np.array([len(row.ids) for row in rows])
    count = int(np.searchsorted(lengths.cumsum(), TIMED_TOKENS)) + 1
    chain = backbone.whole("fp32")
    chain.run(rows[:1], 1)  # reads the weights
    start = perf_counter()
    chain.run(rows[:count], count)
    seconds = (perf_counter() - start) / lengths[:count].sum()

    an_input, (usual, most) = lengths.sum() / len(items), token_limits(backbone.spec, lengths, task)
    real = min(an_input * len(splits.fit), most)
    examples = max(real, min(usual, real * (1 + MOST_SPLICES_A_ROW)))
    tokens = FIXED_TOKENS + EXAMPLE * examples
    tokens += an_input * (TUNED * len(splits.tune) + CALIBRATED * len(splits.calibration_rows))
    if prunes:
        scored = min(examples, sample_tokens(backbone.spec))
        tokens += SCORED * scored + 2 * LEVEL * min(examples, (1 + HEAD_TOKENS) * scored)
    minutes = max(1, round(seconds * tokens / 60))
    say(f"The rest will take about {minutes} minute{'s' * (minutes > 1)} on an idle machine")
