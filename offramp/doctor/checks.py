"""Runs the built-in model on a backend, and says whether it computes what it should."""

import tempfile
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from timeit import repeat

import numpy as np

from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.doctor.model import expected_logits, random_bundle
from offramp.runtime.backends.engine import Array
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.cache import caching_in
from offramp.runtime.encoder.exit_loop import NEVER, Chain
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.tokenizer import Tokens

WIDTH, LAYERS, WORDS, LENGTH = 128, ((2, 512), (2, 512)), 200, 32
ROWS, BATCH_SIZE = 48, 8  # few row buckets, so that TensorRT has few profiles to build
# The most that a logit may be off. The logits' spread is about 1.
ALLOWED = {"fp32": 1e-3, "fp16": 0.03, "bf16": 0.25, "int8": 0.25}


@dataclass(frozen=True)
class Finding:
    parity: float  # the largest difference from NumPy's logits
    wrong_exits: int  # rows that left at another layer than their confidence says
    by_batch: float  # the most that a logit moves between running alone and in a batch
    ms: dict[int, float]  # a row, by batch size
    faults: tuple[str, ...]  # the names of the checks that failed


def examine(backend: str, threads: int | None) -> Iterator[tuple[str, Finding | OfframpError]]:
    """Checks each precision that the backend has here."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(2, LENGTH + 1, ROWS)
    rows = [Tokens(rng.integers(WORDS, size=n).tolist(), [0] * n) for n in lengths]
    with tempfile.TemporaryDirectory() as root, caching_in(Path(root, "plans")):
        bundle = random_bundle(Path(root), WIDTH, LAYERS, WORDS, LENGTH)
        expected = np.array([expected_logits(bundle, row.ids) for row in rows])
        bench = EncoderWorkbench(
            bundle, Settings(backend=backend, threads=threads, measure="softmax")
        )
        for precision in BACKENDS[backend].offered:
            if not bench.backend.runs(precision, bundle.info.task):
                continue
            policy = bench.policy(Plan(precision).with_exits({1: NEVER}))
            few = policy.model_copy(update={"most_rows": policy.most_rows and BATCH_SIZE})
            # On the CPU, no row's arithmetic may depend on its batch at all.
            moves = ALLOWED["fp32" if bench.backend.on_host else precision]
            try:
                yield (
                    precision,
                    _checked(bench.load(few), rows, expected, ALLOWED[precision], moves),
                )
            except OfframpError as error:
                yield precision, error


def _checked(
    chain: Chain, rows: list[Tokens], expected: Array, allowed: float, moves: float
) -> Finding:
    (head, last), alone = chain.trace(rows, BATCH_SIZE), chain.run(rows, 1).logits
    parity, by_batch = (float(np.abs(last["logits"] - x).max()) for x in (expected, alone))

    # Two thirds leave, so that batches shrink and their survivors join.
    confidence, exiting = head["confidence"], copy(chain)
    threshold = float(np.quantile(confidence, 1 / 3))
    exiting.stages = (chain.stages[0].model_copy(update={"threshold": threshold}), chain.stages[1])
    found = exiting.run(rows, BATCH_SIZE)
    left = found.depths == 1
    misplaced = (left != (confidence > threshold)) & ~(np.abs(confidence - threshold) < moves / 4)
    own = np.where(left[:, None], head["logits"], last["logits"])
    wrong_exits = int((misplaced | ~(np.abs(found.logits - own).max(1) < moves)).sum())

    def ms_a_row(size: int) -> float:
        return median(repeat(lambda: chain.run(rows, size), repeat=3, number=1)) * 1000 / len(rows)

    passed = {"parity": parity < allowed, "exits": not wrong_exits, "batches": by_batch < moves}
    faults = tuple(name for name, ok in passed.items() if not ok)
    return Finding(parity, wrong_exits, by_batch, {n: ms_a_row(n) for n in (1, BATCH_SIZE)}, faults)
