"""What an encoder's layers and exits cost on this machine."""

from collections.abc import Sequence
from copy import copy
from functools import partial

import numpy as np

from offramp.calibrate.encoder.recording import Costs
from offramp.calibrate.encoder.workbench import Workbench
from offramp.calibrate.plan import Plan
from offramp.calibrate.timing import TURN, interleaved, sample_factor
from offramp.runtime.loop import Chain
from offramp.runtime.tasks import Item

COST_TOKENS = 1_000
LEAST_EXIT_SHARE = 0.02  # of a layer: noise must not make a head look free


def measure_costs(bench: Workbench, rows: Sequence[Item]) -> dict[str, Costs]:
    """Time each precision as one graph, and split at every head."""
    batch_size, layers = bench.settings.batch_size, bench.bundle.info.num_layers
    sample = rows[: timed_count(bench, rows, COST_TOKENS)]
    chains: dict[tuple[str, str], Chain] = {}
    for precision in bench.settings.precisions:
        split = bench.every_head(Plan(precision))
        chains[precision, "whole"] = bench.load(bench.policy(Plan(precision)))
        chains[precision, "split"] = split
        chains[precision, "but last"] = shortened = copy(split)
        shortened.stages = tuple(s for s in split.stages if s.depth <= max(1, layers - 1))
    runs = {key: partial(bench.run, chain, batch_size=batch_size) for key, chain in chains.items()}
    ms = interleaved(runs, sample, batch_size, "Timing layers and heads")
    costs = {}
    for precision in bench.settings.precisions:
        whole, early_exits = ms[precision, "whole"], max(1, layers - 1)
        exit_ms = (ms[precision, "split"] - whole) / early_exits
        exit_ms = max(exit_ms, LEAST_EXIT_SHARE * whole / layers)
        # Layers are alike, but for the last, which computes only the token that is classified.
        layer_ms = max(ms[precision, "but last"] / early_exits - exit_ms, whole / layers)
        costs[precision] = Costs(np.r_[layer_ms * np.arange(1, layers), whole], exit_ms)
    return costs


def timed_count(bench: Workbench, rows: Sequence[Item], tokens: int) -> int:
    """About that many tokens' worth of rows, in whole batches, and at least two turns."""
    batch_size, tokens = bench.settings.batch_size, tokens * sample_factor(bench.backend)
    fitting = int(
        np.searchsorted(
            np.cumsum([sum(len(row.ids) for row in item.rows) for item in rows]), tokens
        )
    )
    return -(-max(fitting, 2 * TURN) // batch_size) * batch_size
