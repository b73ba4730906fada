"""A generator's batches on the CPU: packed tokens, and only those of the rows that take part."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise

import numpy as np

from offramp.runtime.backends.engine import Array, BindableEngine
from offramp.runtime.encoder.packed import by_length
from offramp.runtime.generation.packed.kv_cache import Cache, JoinedCache
from offramp.runtime.generation.packed.sources import Sources
from offramp.runtime.generation.rules import RuleEncoder, masks
from offramp.runtime.generation.runner import Arrays, DecoderRunner
from offramp.runtime.generation.schema import DecodingPolicy, GeneratorInfo
from offramp.runtime.inputs.tokenizer import Tokens

MAX_BATCH_TOKENS = 8192  # places times the longest input, unless there is only one


class PackedDecoding(DecoderRunner):
    prompt_chunk = 512  # bounds attention's scratch memory

    def __init__(
        self,
        info: GeneratorInfo,
        policy: DecodingPolicy,
        open_graph: Callable[[str], BindableEngine],
    ) -> None:
        self.info, self.policy, self.ragged = info, policy, policy.ragged
        self.encode_rules: RuleEncoder = masks
        self.engines = {name: open_graph(name) for name in policy.graphs}
        # Beams share an encoder's states, and each has its own copy of a prompt.
        self.most_tokens = MAX_BATCH_TOKENS // (1 if policy.encoder else policy.beams)
        # The tokens that open every prompt, with each stage's keys and values for them.
        self.prefix: tuple[list[int], list[Array]] = [], []

    def groups(self, rows: Sequence[Tokens], batch_size: int) -> Iterator[list[int]]:
        return by_length(rows, batch_size, self.most_tokens)

    def slots(
        self, rows: Sequence[Tokens], max_new_tokens: int, least_rows: int
    ) -> AbstractContextManager["PackedSlots"]:
        slots = PackedSlots(self)
        slots.admit(list(range(len(rows))), list(rows))
        return nullcontext(slots)


class PackedSlots:
    def __init__(self, owner: PackedDecoding) -> None:
        info, policy, engines, self._sources = owner.info, owner.policy, owner.engines, None
        if policy.encoder and policy.cross:
            self._sources = Sources(info, policy, engines[policy.encoder], engines[policy.cross])
        spans = pairwise([1, *(stage.depth + 1 for stage in policy.stages)])
        sources = self._sources.buffers if self._sources else None
        self._caches: list[Cache]
        if policy.joined:
            self._caches = [JoinedCache(engines[policy.stages[0].graph], info, policy, sources)]
        else:
            self._caches = [
                Cache(engines[stage.graph], range(*span), info, policy, sources)
                for stage, span in zip(policy.stages, spans, strict=True)
            ]
        self._owner, self._beams = owner, policy.beams
        self._vocabulary = engines.get(policy.vocabulary or "")
        self._adapters = [engines.get(policy.adapters.get(x.depth, "")) for x in policy.stages]
        self._latest = 0  # the stage that ran last
        self._hidden: Array = np.empty(0)
        self._taken: set[int] = set()
        self._most_places = self._longest = 0  # that it has held, and so has memory for

    def holds(self, place: int, length: int) -> bool:
        places, longest = max(self._most_places, place + 1), max(self._longest, length)
        return places * longest <= max(self._owner.most_tokens, self._most_places * self._longest)

    def admit(self, places: list[int], rows: list[Tokens], coming: Sequence[Tokens] = ()) -> None:
        self._taken.update(places)
        self._most_places = max(self._most_places, places[-1] + 1)
        self._longest = max(self._longest, *(len(row.ids) for row in rows))
        if self._sources:
            self._sources.admit(places, rows, coming)
        for cache in self._caches:
            cache.reserve(self._end, 1 if self._sources else self._longest + 1)

    def release(self, place: int) -> None:
        self._taken.remove(place)
        if self._sources:
            self._sources.release(place)
        for cache in self._caches:
            for slot in range(place * self._beams, (place + 1) * self._beams):
                cache.clear(slot)

    @property
    def _end(self) -> int:
        """The slot after the last that is taken."""
        return (max(self._taken) + 1) * self._beams

    def run(
        self, index: int, slots: list[int], ids: list[list[int]], rules: Arrays, prompt: bool
    ) -> Arrays:
        if index:
            inputs = {"hidden": self._hidden}
        else:
            inputs = {"input_ids": np.array([token for part in ids for token in part], np.int64)}
        sizes, end = [len(part) for part in ids], self._end
        if self._sources:
            inputs |= self._sources.inputs(slots, sizes, end)
        outputs = self._caches[index].run(slots, sizes, inputs | rules, end, prompt)
        self._hidden, self._latest = outputs.get("hidden", self._hidden), index
        return outputs

    def leave(self, index: int, slots: list[int], leaving: Array) -> None:
        for slot, state in zip(slots, self._hidden[leaving], strict=True):
            for later in self._caches[index + 1 :]:
                later.skipped[slot].append(state)
        self._hidden = self._hidden[~leaving]

    def vocabulary(self, slots: list[int], outputs: Arrays, rules: Arrays) -> Arrays:
        assert self._vocabulary is not None
        adapter = self._adapters[self._latest]
        return self._vocabulary.run((adapter.run(outputs) if adapter else outputs) | rules)

    def rewind(self, slot: int, count: int) -> None:
        for cache in self._caches:
            cache.held[slot] -= count

    def fork(self, slot: int, parent: int, shared: int) -> None:
        for cache in self._caches:
            cache.write(slot, shared, cache.contents(parent, shared))

    def carry(self, hidden: Array) -> None:
        self._hidden = hidden

    def recall(self, slot: int, ids: list[int]) -> bool:
        known, contents = self._owner.prefix
        if known == ids:
            for cache, own in zip(self._caches, contents, strict=True):
                cache.write(slot, 0, own)
        return known == ids

    def remember(self, slot: int, ids: list[int]) -> None:
        self._owner.prefix = ids, [cache.contents(slot).copy() for cache in self._caches]
