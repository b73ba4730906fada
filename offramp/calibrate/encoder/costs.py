"""What an encoder's layers and exits cost on this machine."""

from collections.abc import Sequence
from copy import copy
from functools import partial

import numpy as np

from offramp.calibrate.encoder.judge import count_within
from offramp.calibrate.encoder.recording import Costs
from offramp.calibrate.encoder.workbench import Workbench
from offramp.calibrate.plan import Plan
from offramp.calibrate.timing import TURN, interleaved, sample_factor
from offramp.graphs.flops import layer_flops
from offramp.runtime.loop import Chain
from offramp.runtime.tasks import Item

COST_TOKENS, COST_ROWS = 1_000, 5  # no row leaves early, so a few long ones say enough
LEAST_EXIT_SHARE = 0.02  # of a layer: noise must not make a head look free


def measure_costs(bench: Workbench, rows: Sequence[Item]) -> dict[str, Costs]:
    """Time each precision as one graph, and split at every head."""
    batch_size, layers = bench.settings.batch_size, bench.bundle.info.num_layers
    sample = rows[: timed_count(bench, rows, COST_TOKENS, COST_ROWS)]
    if not bench.task.exits:
        plans = list(map(Plan, bench.settings.precisions))
        by_layer = np.arange(1, layers + 1) / layers
        times = _times(bench, sample, plans, "Timing the layers")
        return {plan.precision: Costs(times[plan] * by_layer, 0.0) for plan in plans}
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


def time_ratio(bench: Workbench, rows: Sequence[Item], plan: Plan, rival: Plan) -> float:
    """Of two plans with no exits."""
    sample = rows[: timed_count(bench, rows, COST_TOKENS, COST_ROWS)]
    ms = _times(bench, sample, [plan, rival], f"Timing: {plan}")
    return ms[plan] / ms[rival]


def _times(
    bench: Workbench, sample: Sequence[Item], plans: Sequence[Plan], step: str
) -> dict[Plan, float]:
    size = bench.settings.batch_size
    runs = {x: partial(bench.run, bench.load(bench.policy(x)), batch_size=size) for x in plans}
    return interleaved(runs, sample, size, step)


def lighter_costs(
    bench: Workbench, rows: Sequence[Item], plan: Plan, rival: Plan, of_rival: Costs
) -> Costs:
    """For a plan whose layers do a part of the work of the rival's, each its own part.

    Some of a layer's time does not shrink with its work. The two plans' times say how much.
    """
    lengths = np.array([len(row.ids) for item in rows for row in item.rows])
    own, theirs = (layer_flops(bench.backbones.spec(each), lengths) for each in (plan, rival))
    work = np.divide(own, theirs)
    by_layer = np.diff(of_rival.through_ms, prepend=0)
    whole = of_rival.through_ms[-1] * time_ratio(bench, rows, plan, rival)
    fixed = np.clip((whole - by_layer @ work) / max(by_layer @ (1 - work), 1e-9), 0, 1)
    through = (by_layer * (work + fixed * (1 - work))).cumsum()
    return Costs(through * whole / through[-1], of_rival.exit_ms)


def timed_count(bench: Workbench, rows: Sequence[Item], tokens: int, least: int = 2 * TURN) -> int:
    """About that many tokens' worth of rows, in whole batches, and no fewer than `least`."""
    batch_size, tokens = bench.settings.batch_size, tokens * sample_factor(bench.backend)
    fitting = count_within(rows, tokens)
    return -(-max(fitting, least) // batch_size) * batch_size
