"""Batches of packed rows: every row's tokens end to end, with no padding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from offramp.runtime.backends.cpu import CpuEngine
from offramp.runtime.backends.engine import Array, Engine
from offramp.runtime.bundle.schema import Policy
from offramp.runtime.encoder.runner import Abandoned, EncoderRunner, always, ragged
from offramp.runtime.inputs.tokenizer import GREY, Tokens

# In a batch, whatever `batch_size` is. More no longer fit the cores' caches between two nodes, and
# are slower.
TOKENS_A_THREAD, LEAST_TOKENS, MAX_BATCH_TOKENS = 256, 512, 4096
PADDED = 2  # only attention pads, so rows times the longest row may be this many times more
MOST_TOGETHER = 128  # of one input's rows
POOLED_RUNS = (
    8  # row groups share a batch up to this many runs' tokens, to sort their rows by length
)
BY_TOKEN = ("hidden", "token_logits")
STATE = ("hidden", "sizes", "lengths")  # that passes from one stage to the next

State = dict[str, Array]


def batches(rows: Sequence[Tokens], batch_size: int) -> Iterator[tuple[Array, State]]:
    """Yield positions in `rows`, and those rows packed."""
    for chosen in by_length(rows, batch_size, LEAST_TOKENS):
        yield np.array(chosen), pack([rows[i] for i in chosen])


def by_length(
    rows: Sequence[Tokens], batch_size: int, most_tokens: int, padded: int = 1
) -> Iterator[list[int]]:
    """Yield positions in `rows`, so that rows of like length go together."""
    return _by_length([len(row.ids) for row in rows], batch_size, most_tokens, padded)


def _by_length(
    lengths: list[int], batch_size: int, most_tokens: int, padded: int
) -> Iterator[list[int]]:
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    start = 0
    while start < len(order):
        coming = [lengths[i] for i in order[start : start + min(batch_size, most_tokens)]]
        chosen = order[start : start + _fitting(coming, most_tokens, padded)]
        yield chosen
        start += len(chosen)


def _fits(lengths: list[int], most_tokens: int) -> bool:
    return _fitting(lengths, most_tokens, PADDED) == len(lengths)


def _fitting(lengths: list[int], most_tokens: int, padded: int) -> int:
    """How many of the first make a batch: at least one."""
    tokens = longest = 0
    for count, length in enumerate(lengths):
        tokens, longest = tokens + length, max(longest, length)
        if count and (tokens > most_tokens or (count + 1) * longest > padded * most_tokens):
            return count
    return len(lengths)


def pack(rows: Sequence[Tokens]) -> State:
    lengths = np.array([len(row.ids) for row in rows], np.int64)
    if rows[0].patches is not None:
        return {
            "patches": centred(np.concatenate([row.patches for row in rows])),
            "lengths": lengths,
        }
    return {
        "input_ids": np.fromiter(chain.from_iterable(row.ids for row in rows), np.int64),
        "token_type_ids": np.fromiter(chain.from_iterable(row.types for row in rows), np.int64),
        "lengths": lengths,
    }


def centred(pixels: Array) -> Array:
    return (pixels.astype(np.float32) - GREY) / GREY


class PackedRunner(EncoderRunner):
    """An encoder's policy on the CPU. It keeps no state, so threads can share it."""

    def __init__(
        self,
        folder: Path,
        policy: Policy,
        threads: int,
        engine: Callable[[Path, int], Engine] = CpuEngine,
    ) -> None:
        self._engines = {name: engine(folder / name, threads) for name in policy.graphs}
        self.most_tokens = min(max(TOKENS_A_THREAD * threads, LEAST_TOKENS), MAX_BATCH_TOKENS)

    def groups(self, rows: Sequence[Tokens], batch_size: int) -> Iterator[list[int]]:
        return by_length(rows, batch_size, self.most_tokens, PADDED)

    def most_together(self, rows: Sequence[Tokens]) -> int:
        return MOST_TOGETHER

    def pools(self, tokens: int) -> bool:
        return tokens <= POOLED_RUNS * self.most_tokens

    def batch(
        self, rows: Sequence[Tokens], least_rows: int, wanted: Callable[[], bool] = always
    ) -> "PackedBatch":
        return PackedBatch(self._engines, pack(rows), self.most_tokens, wanted)


class PackedBatch:
    def __init__(
        self,
        engines: Mapping[str, Engine],
        state: State,
        most_tokens: int,
        wanted: Callable[[], bool],
    ) -> None:
        self._wanted = wanted
        self._engines, self._state, self._most_tokens = engines, state, most_tokens

    def run(self, graph: str) -> State:
        engine, lengths = self._engines[graph], self._state["lengths"]
        if len(lengths) == 1 or _fits(lengths.tolist(), self._most_tokens):
            outputs = engine.run(self._state)
        else:
            outputs = self._run_in_slices(engine)
        if "hidden" in outputs:
            # A stage that merges tokens also gives their `sizes`, and the rows' new lengths.
            passed = {name: outputs.pop(name) for name in STATE if name in outputs}
            self._state = {"lengths": lengths} | passed
        if "token_logits" in outputs:
            outputs["logits"] = ragged(np.split(outputs.pop("token_logits"), lengths.cumsum()[:-1]))
        return outputs

    def _run_in_slices(self, engine: Engine) -> State:
        """Row groups may make a batch too large for one run. Rows of like length go together."""
        state, lengths = self._state, self._state["lengths"]
        starts, outputs = lengths.cumsum() - lengths, State()
        for rows in _by_length(lengths.tolist(), len(lengths), self._most_tokens, PADDED):
            if not self._wanted():
                raise Abandoned
            own = lengths[rows]
            tokens = np.repeat(starts[rows] - own.cumsum() + own, own) + np.arange(own.sum())
            given = {n: own if n == "lengths" else x[tokens] for n, x in state.items()}
            for name, x in engine.run(given).items():
                places, count = (
                    (tokens, lengths.sum()) if name in BY_TOKEN else (rows, len(lengths))
                )
                if name not in outputs:
                    outputs[name] = np.empty((count, *x.shape[1:]), x.dtype)
                outputs[name][places] = x
        return outputs

    def keep(self, staying: Array) -> None:
        tokens = np.repeat(staying, self._state["lengths"])
        self._state = {n: x[staying if n == "lengths" else tokens] for n, x in self._state.items()}

    def joinable(self) -> bool:
        return 2 * len(self._state["hidden"]) <= self._most_tokens

    def set_aside(self) -> None:
        """Does nothing, since this batch owns its states."""

    def join(self, other: "PackedBatch") -> bool:
        states = self._state, other._state
        lengths = np.concatenate([state["lengths"] for state in states])
        if not _fits(lengths.tolist(), self._most_tokens):
            return False
        self._state = {name: np.concatenate([s[name] for s in states]) for name in self._state}
        return True
