"""Milliseconds a generated token, on the user's rows. Rivals take turns."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from offramp.calibrate.generation.workbench import GeneratorWorkbench
from offramp.calibrate.plan import Plan
from offramp.calibrate.timing import ROUNDS, interleaved, sample_factor
from offramp.data.splits import Splits
from offramp.progress import say
from offramp.runtime.encoder.exit_loop import NEVER
from offramp.runtime.generation.decoding_loop import Decoder
from offramp.runtime.generation.sequence import Decoded
from offramp.runtime.inputs.tokenizer import Tokens

K = TypeVar("K")

TIMED_TOKENS = 400  # output tokens; an input token counts for an eighth
FEWEST_ROWS = 4
LEAST_CHECK = 0.1  # of a layer: noise must not make a head look free
# Typical passes over each split, in units of the original's time.
TUNE_PASSES, CALIBRATION_PASSES = 6, 2.2
TIMING_SECONDS = 60


@dataclass(frozen=True)
class TokenCosts:
    """Measured milliseconds for one token."""

    whole: float  # with no exits
    layer: float
    head: float  # a check, with the cut that it makes
    vocabulary: float


class Stopwatch:
    def __init__(
        self,
        bench: GeneratorWorkbench,
        rows: Sequence[Tokens],
        decoded: Sequence[Decoded],
        tokens: int = TIMED_TOKENS,
    ) -> None:
        self._bench, batch_size = bench, bench.settings.batch_size
        work = np.cumsum(
            [len(a.ids) / 8 + len(b.tokens) for a, b in zip(rows, decoded, strict=True)]
        )
        count = max(FEWEST_ROWS, int(np.searchsorted(work, tokens * sample_factor(bench.backend))))
        self._rows = rows[: -(-count // batch_size) * batch_size]

    def times(self, plans: Sequence[Plan], step: str) -> dict[Plan, float]:
        most = self._bench.info.max_new_tokens
        found = self._measure({c: (self._load(c), most) for c in plans}, step)
        return {plan: ms / tokens for plan, (ms, tokens) in found.items()}

    def costs(self, base: Plan, depths: tuple[int, ...]) -> TokenCosts:
        info, whole = self._bench.info, self._load(base)
        runs = {"whole": (whole, info.max_new_tokens), "first": (whole, 1)}
        for measure in ("classifier", "softmax"):
            split = base.with_exits(dict.fromkeys(depths, NEVER), measure)
            runs[measure] = (self._load(split), info.max_new_tokens)
        found = self._measure(runs, "Timing layers and heads")
        ms = {name: total / tokens for name, (total, tokens) in found.items()}
        # What follows a row's first token is free of the time that its input takes.
        (total, tokens), (first, rows) = found["whole"], found["first"]
        step = min(ms["whole"], max((total - first) / max(tokens - rows, 1), 0.01 * ms["whole"]))
        least = LEAST_CHECK * step / info.num_layers
        vocabulary = min(max((ms["softmax"] - ms["classifier"]) / len(depths), least), 0.9 * step)
        head = max((ms["classifier"] - ms["whole"]) / len(depths), least)
        return TokenCosts(ms["whole"], (step - vocabulary) / info.num_layers, head, vocabulary)

    def _load(self, plan: Plan) -> Decoder:
        return self._bench.load(self._bench.policy(plan))

    def _measure(
        self, runs: Mapping[K, tuple[Decoder, int]], step: str
    ) -> dict[K, tuple[float, float]]:
        """Gives each run's milliseconds and generated tokens, over all the timed rows."""
        batch_size, tokens = self._bench.settings.batch_size, dict.fromkeys(runs, 0)

        def run(key: K, rows: Sequence[Tokens]) -> None:
            decoder, most = runs[key]
            tokens[key] += sum(len(row.tokens) for row in decoder.run(rows, batch_size, most))

        calls: dict[K, Callable[[Sequence[Tokens]], None]] = {k: partial(run, k) for k in runs}
        ms = interleaved(calls, self._rows, batch_size, step, turn=1)
        return {key: (ms[key] * len(self._rows), tokens[key] / ROUNDS) for key in runs}


def announce(seconds_a_row: float, splits: Splits, other_rows: float = 0) -> None:
    """Says how long the rest of a job will take, from the original's speed on its first rows."""
    rows = TUNE_PASSES * len(splits.tune) + CALIBRATION_PASSES * len(splits.calibration_rows)
    if (seconds := seconds_a_row * (rows + other_rows)) > TIMING_SECONDS:
        say(f"About {math.ceil((seconds + TIMING_SECONDS) / 60)} minutes to go")
