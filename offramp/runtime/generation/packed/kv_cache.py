"""One stage's keys and values for a batch, written in place.

A token that exits leaves its state with every later stage. Such a stage computes that token's keys
and values from it when a later token of the same row arrives, and never if none does.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from offramp.runtime.backends.engine import Array, BindableEngine
from offramp.runtime.generation.runner import Arrays
from offramp.runtime.generation.schema import DecodingPolicy, GeneratorInfo

SPARE_TOKENS = 64  # at least, in a cache that has just grown


class Buffers:
    """Keys and values of several layers in one array, which grows when it must."""

    def __init__(self, stem: str, layers: range, info: GeneratorInfo) -> None:
        self.names = [f"{stem}{kind}_{number}" for number in layers for kind in ("key", "value")]
        # [names, slots, heads, capacity, head size]
        self.array = np.zeros((len(self.names), 0, info.kv_heads, 0, info.head_size), np.float32)

    def reserve(self, slots: int, tokens: int, spare: int) -> None:
        """If it has no room for so many `tokens` in a slot, it gets `spare` more than that."""
        names, old_slots, heads, capacity, size = self.array.shape
        if slots > old_slots or tokens > capacity:
            slots = max(slots, 2 * old_slots) if slots > old_slots else old_slots
            tokens = tokens + spare if tokens > capacity else capacity
            old, self.array = self.array, np.zeros((names, slots, heads, tokens, size), np.float32)
            self.array[:, :old_slots, :, :capacity] = old

    def window(self, start: int, stop: int) -> dict[str, Array]:
        """Gives those slots, by the names of a graph's inputs."""
        return dict(zip(self.names, self.array[:, start:stop], strict=True))


class Cache:
    def __init__(
        self,
        engine: BindableEngine,
        layers: range,
        info: GeneratorInfo,
        policy: DecodingPolicy,
        sources: Buffers | None,
    ) -> None:
        self._binding, self._first = engine.bind(), layers.start == 1
        self._sources, self._beams = sources, policy.beams
        # A chunk of one token takes another kernel, which rounds differently. So only a pass that
        # has one token a row in any batch may use it: the first stage's, once prompts are read.
        self._least = 1 if self._first and not policy.drafts else 2
        self.buffers = Buffers("", layers, info)
        self.held: dict[int, int] = defaultdict(int)  # tokens, by slot
        self.skipped: dict[int, list[Array]] = defaultdict(list)
        self._layouts = ["layout"]  # the inputs that give a chunk's width
        self._bound: object = None

    def run(
        self, slots: Sequence[int], sizes: Sequence[int], inputs: Arrays, end: int, prompt: bool
    ) -> Arrays:
        """Pass `sizes` new tokens for each of `slots` through the stage. None from `end` is taken.

        The graph sees a window of the slots, which is kept from one token to the next.
        """
        held, waiting = self.held, tuple(len(self.skipped[slot]) for slot in slots)
        if self._first:
            spans = zip(slots, sizes, strict=True)
            positions = [held[slot] + i for slot, size in spans for i in range(size)]
            inputs["positions"] = np.array(positions, np.int64)
        elif any(waiting):
            inputs["skipped"] = np.array([state for slot in slots for state in self.skipped[slot]])
        else:
            inputs["skipped"] = inputs["hidden"][:0]
        window, least = _window(slots, end, prompt), 2 if prompt else self._least
        inputs |= _slot_layout(window, tuple(slots), waiting, tuple(sizes), least, prompt)
        widest = max(inputs[name].shape[1] for name in self._layouts)
        # The kernel wants room for the widest chunk after every slot's tokens.
        longest = max(held[slot] for slot in window)
        self.reserve(end, longest + widest + 1, longest)
        self._bind(window)
        for slot, count, size in zip(slots, waiting, sizes, strict=True):
            held[slot] += count + size
            self.skipped[slot].clear()
        inputs["last_positions"] = np.array([max(held[slot] - 1, 0) for slot in window], np.int32)
        return self._binding.run(inputs)

    def reserve(self, slots: int, tokens: int, spare: int = 0) -> None:
        self.buffers.reserve(slots, tokens, max(spare, SPARE_TOKENS))

    def clear(self, slot: int) -> None:
        self.held[slot], self.skipped[slot] = 0, []

    def contents(self, slot: int, start: int = 0) -> Array:
        return self.buffers.array[:, slot, :, start : self.held[slot]]

    def write(self, slot: int, start: int, contents: Array) -> None:
        """The slot then ends with these tokens' keys and values."""
        self.held[slot] = stop = start + contents.shape[2]
        self.buffers.array[:, slot, :, start:stop] = contents

    def _bind(self, window: range) -> None:
        sources = self._sources
        # An array that is replaced has another shape.
        if (
            state := (window, self.buffers.array.shape, sources and sources.array.shape)
        ) != self._bound:
            self._bound, buffers = state, self.buffers.window(window.start, window.stop)
            places = window.stop // self._beams
            self._binding.keep(buffers | (sources.window(0, places) if sources else {}))


class JoinedCache(Cache):
    """All layers, for a graph that takes its exits itself. `held` counts skipped tokens too."""

    def __init__(
        self,
        engine: BindableEngine,
        info: GeneratorInfo,
        policy: DecodingPolicy,
        sources: Buffers | None,
    ) -> None:
        super().__init__(engine, range(1, info.num_layers + 1), info, policy, sources)
        # By an exit's depth and then by slot: the states that the stage after it has not seen.
        self._unseen = {x.depth: defaultdict[int, list[Array]](list) for x in policy.stages[:-1]}
        self._layouts += [f"layout_{depth}" for depth in self._unseen]
        self._none = np.zeros((0, engine.width(f"skipped_{min(self._unseen)}")), np.float32)

    def run(
        self, slots: Sequence[int], sizes: Sequence[int], inputs: Arrays, end: int, prompt: bool
    ) -> Arrays:
        window = _window(slots, end, prompt)
        for depth, unseen in self._unseen.items():
            waiting = tuple(len(unseen[slot]) for slot in slots)
            states = [state for slot in slots for state in unseen[slot]]
            inputs[f"skipped_{depth}"] = np.array(states) if states else self._none
            # What a slot has waiting depends on the other rows, and attention rounds a lone token
            # differently. So a spare one follows each slot's, and is overwritten later.
            own = _slot_layout(window, tuple(slots), waiting, tuple(sizes), 2, prompt, spare=1)
            inputs |= {f"{name}_{depth}": own[name] for name in ("layout", "counts", "picks")}
        outputs = super().run(slots, sizes, inputs, end, prompt)
        deepest = max(outputs["depth"].tolist())
        for depth, unseen in self._unseen.items():
            for line, slot in enumerate(slots):
                if depth < deepest:
                    unseen[slot].clear()
                else:
                    unseen[slot].append(outputs["hidden"][line])
        return outputs

    def clear(self, slot: int) -> None:
        super().clear(slot)
        for unseen in self._unseen.values():
            unseen[slot].clear()


def _window(slots: Sequence[int], end: int, prompt: bool) -> range:
    return range(slots[0], slots[-1] + 1) if prompt else range(end)


@lru_cache(maxsize=256)
def _slot_layout(
    window: range,
    slots: tuple[int, ...],
    waiting: tuple[int, ...],
    sizes: tuple[int, ...],
    least: int,
    prompt: bool,
    spare: int = 0,
) -> Arrays:
    """Maps the packed tokens (all skipped ones, then all new ones) to the slots, and back."""
    chunk = max(least, spare + max(map(sum, zip(waiting, sizes, strict=True))))
    layout, counts = np.zeros((len(window), chunk), np.int64), np.zeros(len(window), np.int32)
    picks: list[int] = []
    old, new = 0, sum(waiting)
    for slot, count, size in zip(map(window.index, slots), waiting, sizes, strict=True):
        layout[slot, : count + size] = [*range(old, old + count), *range(new, new + size)]
        counts[slot] = count + size + spare
        # Never another row's token: were that one not finite, its weight of 0 would not hide it.
        layout[slot, count + size : counts[slot]] = new + size - 1
        picks += range(slot * chunk + count, slot * chunk + count + size)
        old, new = old + count, new + size
    scored = np.cumsum(sizes) - 1 if prompt else np.arange(len(picks))
    return {
        "layout": layout,
        "counts": counts,
        "picks": np.array(picks, np.int64),
        "newest": scored.astype(np.int64),
    }
