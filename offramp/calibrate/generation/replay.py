"""Guesses which exits are worth decoding with, from one recorded pass in which none was taken.

An exit changes the cache and the later tokens, so nothing here is evidence. It only shortlists.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from offramp.calibrate.generation.timing import TokenCosts
from offramp.calibrate.generation.workbench import BATCH_SIZE, GeneratorWorkbench
from offramp.calibrate.plan import Plan
from offramp.progress import Bar
from offramp.runtime.backends.engine import Array
from offramp.runtime.encoder.exit_loop import NEVER, leaves
from offramp.runtime.generation.passes import decayed
from offramp.runtime.generation.schema import MEASURES, GeneratorInfo
from offramp.runtime.inputs.tokenizer import Tokens

# CALM's grid, with finer steps at the top, where a tolerance of a few percent is decided.
THRESHOLDS = (0.999, 0.997, 0.99, 0.98, 0.97, *(step / 20 for step in range(19, 0, -1)))
MOST_LIVE = 3  # a check costs about as much as a small layer
FILL = 0.1  # of a layer: the later cost of a skipped token's keys and values


@dataclass(frozen=True)
class Trace:
    """A line for each token that may exit, and a column for each of `depths`."""

    depths: tuple[int, ...]
    confidence: dict[str, Array]  # by measure
    wrong: Array  # the exit names another token than the last layer
    generated: Array  # [lines]: tokens before it in its row
    remaining: Array  # [lines]: the share of its row's text that starts with it
    rows: int
    tokens: int  # with those that cannot exit


class Option(NamedTuple):
    time: float
    harm: float  # wrong tokens a row, each weighed by the share of the text that it can change
    plan: Plan


def record(
    bench: GeneratorWorkbench, base: Plan, depths: tuple[int, ...], rows: Sequence[Tokens]
) -> Trace:
    every = base.with_exits(dict.fromkeys(depths, NEVER), "softmax")
    decoder = bench.load(bench.policy(every, MEASURES), remember=True)
    found: dict[str, list[Array]] = {name: [] for name in (*MEASURES, "wrong")}
    lengths, owners, generated = np.zeros(len(rows), int), [], []
    with Bar("Reading every exit on the tune rows", len(rows)) as progress:
        for positions, step in decoder.walk(
            rows, BATCH_SIZE, bench.info.max_new_tokens, progress.update
        ):
            going = [positions[slot] for slot in step.choices]
            if step.outputs:
                *exits, last = step.outputs
                for name in MEASURES:
                    found[name].append(np.column_stack([outputs[name] for outputs in exits]))
                found["wrong"].append(np.column_stack([o["token"] != last["token"] for o in exits]))
                owners += going
                generated += lengths[going].tolist()
            lengths[going] += 1
    arrays = {k: np.concatenate([np.zeros((0, len(depths)), bool), *v]) for k, v in found.items()}
    before = np.array(generated, int)
    remaining = 1 - before / lengths[owners]
    wrong = arrays.pop("wrong")
    return Trace(depths, arrays, wrong, before, remaining, len(rows), int(lengths.sum()))


def frontier(options: Iterable[Option]) -> list[Option]:
    """Keeps each option that is faster than all safer ones, the safest first."""
    kept: list[Option] = []
    for option in sorted(options, key=lambda option: (option.harm, option.time)):
        if not kept or option.time < kept[-1].time:
            kept.append(option)
    return kept


def options(
    trace: Trace,
    base: Plan,
    measure: str,
    decays: Sequence[float | None],
    costs: TokenCosts,
    info: GeneratorInfo,
) -> Iterator[Option]:
    layers, most = info.num_layers, info.max_new_tokens
    columns = range(len(trace.depths))
    subsets = [live for n in range(1, MOST_LIVE + 1) for live in combinations(columns, n)]
    harms = (trace.wrong * trace.remaining[:, None]).T
    # A softmax check chooses the token, so it is wasted only on a token that stays.
    wasted = costs.vocabulary if measure == "softmax" else 0
    for threshold, decay in product(THRESHOLDS, decays):
        limit = np.full(most, threshold)
        if decay is not None:
            limit = np.array([decayed(threshold, decay, t, most) for t in range(most)])
        sure = leaves(trace.confidence[measure].T, limit[trace.generated])
        for live in subsets:
            staying, change, harm = np.ones(len(trace.generated), bool), 0.0, 0.0
            for column in live:
                leaving = staying & sure[column]
                reached, left = np.count_nonzero(staying), np.count_nonzero(leaving)
                change += reached * costs.head + (reached - left) * wasted
                change -= left * (layers - trace.depths[column]) * costs.layer * (1 - FILL)
                harm += harms[column] @ leaving
                staying &= ~leaving
            plan = base.with_exits({trace.depths[n]: threshold for n in live}, measure, decay)
            yield Option(costs.whole + change / trace.tokens, harm / trace.rows, plan)
