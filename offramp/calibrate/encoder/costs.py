"""What an encoder's layers and exits cost on this machine."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from offramp.calibrate.encoder.judge import count_within
from offramp.calibrate.encoder.recording import Costs
from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.plan import Plan
from offramp.calibrate.timing import TURN, interleaved, sample_factor
from offramp.graphs.flops import layer_flops
from offramp.runtime.encoder.exit_loop import Chain
from offramp.runtime.tasks import Item

COST_TOKENS, COST_ROWS = 1_000, 5  # no row leaves early, so a few long ones say enough
LEAST_EXIT_SHARE = 0.02  # of a layer: noise must not make a head look free


def measure_costs(bench: EncoderWorkbench, rows: Sequence[Item]) -> dict[str, Costs]:
    """Time each precision as one graph, and split at every head."""
    batch_size, layers = bench.settings.batch_size, bench.bundle.info.num_layers
    sample = rows[: timed_count(bench, rows, COST_TOKENS, COST_ROWS)]
    if not bench.depths:
        plans = list(map(Plan, bench.settings.precisions))
        by_layer = np.arange(1, layers + 1) / layers
        times = _times(bench, sample, plans, "Timing the layers")
        return {plan.precision: Costs(times[plan] * by_layer, 0.0) for plan in plans}
    chains: dict[tuple[str, str], Chain] = {}
    for precision in bench.settings.precisions:
        split = bench.every_head(Plan(precision))
        chains[precision, "whole"] = bench.load(bench.policy(Plan(precision)))
        chains[precision, "split"] = split
        early = tuple(s for s in split.stages if s.depth <= max(1, layers - 1))
        chains[precision, "but last"] = split.with_stages(early)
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


def student_ms(bench: EncoderWorkbench, rows: Sequence[Item]) -> float:
    """Times the student for an input."""
    student, size = bench.open_student(), bench.settings.batch_size

    def run(items: Sequence[Item]) -> None:
        for start in range(0, len(items), size):
            student.run(bench.task, items[start : start + size])

    sample = rows[: timed_count(bench, rows, COST_TOKENS, COST_ROWS)]
    return interleaved({"student": run}, sample, size, "Timing the student")["student"]


def time_ratio(bench: EncoderWorkbench, rows: Sequence[Item], plan: Plan, rival: Plan) -> float:
    """Times a plan against a rival, where neither has exits."""
    sample = rows[: timed_count(bench, rows, COST_TOKENS, COST_ROWS)]
    ms = _times(bench, sample, [plan, rival], f"Timing: {plan}")
    return ms[plan] / ms[rival]


def _times(
    bench: EncoderWorkbench, sample: Sequence[Item], plans: Sequence[Plan], step: str
) -> dict[Plan, float]:
    size = bench.settings.batch_size
    runs = {x: partial(bench.run, bench.load(bench.policy(x)), batch_size=size) for x in plans}
    return interleaved(runs, sample, size, step)


def lighter_costs(
    bench: EncoderWorkbench, rows: Sequence[Item], plan: Plan, rival: Plan, of_rival: Costs
) -> Costs:
    """Estimates the costs of a plan in which each layer does a part of the rival's work.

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


def timed_count(
    bench: EncoderWorkbench, rows: Sequence[Item], tokens: int, least: int = 2 * TURN
) -> int:
    """About that many tokens' worth of rows, in whole batches, and no fewer than `least`."""
    batch_size, tokens = bench.settings.batch_size, tokens * sample_factor(bench.backend)
    fitting = count_within(rows, tokens)
    return -(-max(fitting, least) // batch_size) * batch_size
