"""A generator's batches on the CPU: packed tokens, and only those of the rows that take part."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import TypeVar

import numpy as np

from offramp.runtime.batches import by_length, pack
from offramp.runtime.engine import Array, BindableEngine
from offramp.runtime.generation.cache import Cache
from offramp.runtime.generation.schema import DecodingPolicy, GeneratorInfo
from offramp.runtime.tokenizer import Tokens

T = TypeVar("T")

FIRST_CAPACITY = 64  # new tokens; a cache that fills up doubles
MAX_BATCH_TOKENS = 8192


class PackedDecoding:
    prompt_chunk = 512  # bounds attention's scratch memory

    def __init__(
        self,
        info: GeneratorInfo,
        policy: DecodingPolicy,
        open_graph: Callable[[str], BindableEngine],
    ) -> None:
        self._info, self._policy = info, policy
        self._engines = {name: open_graph(name) for name in policy.graphs}

    def groups(self, rows: Sequence[Tokens], batch_size: int) -> Iterator[list[int]]:
        return by_length(rows, batch_size, MAX_BATCH_TOKENS)

    def call(self, work: Callable[[], T]) -> T:
        return work()

    def seats(
        self, rows: Sequence[Tokens], max_new_tokens: int, least_rows: int
    ) -> AbstractContextManager["PackedSeats"]:
        info, policy, engines, source = self._info, self._policy, self._engines, {}
        if policy.encoder and policy.cross:
            state = pack(rows)
            source = engines[policy.cross].run(state | engines[policy.encoder].run(state))
            source["source_lengths"] = state["lengths"].astype(np.int32)
        opening = max(len(row.ids) for row in rows) if info.start_token is None else 1
        spans = pairwise([1, *(stage.depth + 1 for stage in policy.stages)])
        sizes = len(rows), opening + FIRST_CAPACITY
        caches = [
            Cache(engines[stage.graph], range(*span), info, *sizes, source)
            for stage, span in zip(policy.stages, spans, strict=True)
        ]
        return nullcontext(PackedSeats(caches, engines.get(policy.vocabulary or "")))


class PackedSeats:
    def __init__(self, caches: list[Cache], vocabulary: BindableEngine | None) -> None:
        self._caches, self._vocabulary = caches, vocabulary
        self._hidden: Array = np.empty(0)

    def run(
        self,
        index: int,
        seats: list[int],
        ids: list[list[int]],
        rules: dict[str, Array],
        prompt: bool,
    ) -> dict[str, Array]:
        if index:
            inputs = {"hidden": self._hidden}
        else:
            inputs = {"input_ids": np.array([token for part in ids for token in part], np.int64)}
        sizes = [len(part) for part in ids]
        outputs = self._caches[index].run(seats, sizes, inputs | rules, prompt)
        self._hidden = outputs.get("hidden", self._hidden)
        return outputs

    def leave(self, index: int, seats: list[int], leaving: Array) -> None:
        for seat, state in zip(seats, self._hidden[leaving], strict=True):
            for later in self._caches[index + 1 :]:
                later.skipped[seat].append(state)
        self._hidden = self._hidden[~leaving]

    def vocabulary(
        self, seats: list[int], outputs: dict[str, Array], rules: dict[str, Array]
    ) -> dict[str, Array]:
        assert self._vocabulary is not None
        return self._vocabulary.run(outputs | rules)
