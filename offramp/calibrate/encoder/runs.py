"""Runs a plan on its own graphs, batched in each way that serving may batch it."""

from collections.abc import Callable, Sequence

import numpy as np

from offramp.calibrate.encoder.judge import count_rows, depths_of
from offramp.calibrate.encoder.workbench import BATCH_SIZE, EncoderWorkbench
from offramp.calibrate.plan import Plan
from offramp.calibrate.trials import Run
from offramp.progress import Bar
from offramp.runtime.backends.engine import Array
from offramp.runtime.encoder.packed import MAX_BATCH_TOKENS, PackedRunner
from offramp.runtime.encoder.tracker import Outcome
from offramp.runtime.errors import OfframpError
from offramp.runtime.loaded import MAX_BATCH
from offramp.runtime.tasks import Item

RUN_ALONE = 64  # of the served plan's rows, to show that batching changes nothing
SAME_LOSS = 1e-3  # a user's loss may read the scores
ROUNDING_SHARE = 0.002  # of rows may sit so near a threshold that rounding moves them
LossesOf = Callable[[Sequence[Outcome]], Array]  # to [inputs, 1 + conditions]


def alone_and_batched(
    bench: EncoderWorkbench, plan: Plan, items: Sequence[Item], losses: LossesOf
) -> Run:
    """Runs a plan on a CPU: the first inputs alone, and the rest in batches."""
    chain = bench.load(bench.policy(plan))
    if isinstance(chain.runner, PackedRunner):  # as with the most threads, so long rows batch
        chain.runner.most_tokens = MAX_BATCH_TOKENS
    parts = (items[:RUN_ALONE], 1), (items[RUN_ALONE:], BATCH_SIZE)
    with Bar("Confirming on the served graphs", count_rows(items)) as progress:
        found = [x for part, n in parts for x in bench.run(chain, part, n, progress.update)]
    return _run_of(found, losses(found))


def require_as_recorded(plan: Plan, run: Run, depths: Array, losses: Array) -> None:
    """A recording is made in other batches, so it holds only if those change nothing."""
    pairs = (run.depths, depths), (run.losses, losses)
    moved = max(int((~np.isclose(a, b, atol=SAME_LOSS)).sum()) for a, b in pairs)
    if moved > max(1, ROUNDING_SHARE * len(run.depths)):
        raise OfframpError(
            f"{moved} of {len(run.depths)} rows change with their batch in "
            f"{plan.precision} on this machine, so no certificate would hold"
        )


def in_buckets(bench: EncoderWorkbench, plan: Plan, items: Sequence[Item], losses: LossesOf) -> Run:
    """Runs a plan on a GPU. An input counts its worst loss over all ways to batch it."""
    buckets = bench.backend.row_buckets
    batchings = [*((size, size) for size in buckets), (MAX_BATCH, 1), (buckets[-1], 1)]
    chain, worst = bench.load(bench.policy(plan)), np.zeros((len(items), 1))
    with Bar("Testing in every batch bucket", len(batchings) * count_rows(items)) as shown:
        for size, least_rows in batchings:
            found = bench.run(chain, items, size, shown.update, least_rows)
            worst = np.maximum(worst, losses(found))
    return _run_of(found, worst)


def _run_of(found: Sequence[Outcome], table: Array) -> Run:
    return Run(
        table[:, 0],
        depths_of(found),
        reruns=sum(each.rerun for each in found),
        unfamiliar=sum(each.unfamiliar for each in found),
        further=table[:, 1:],
    )
