"""A generator's batches on a device. States, keys and values never leave it.

Every slot moves in step, and a stage that runs at all runs for all of them. A token that has left
is not `live` there: its state passes through unchanged and gets its keys and values on the way.
Where every token leaves, the later stages do not run, and read that state from the *trail* when
they next do.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.backends.gpu.device import Device, Program
from offramp.runtime.backends.gpu.encoder import padded
from offramp.runtime.backends.gpu.shapes import CATCH_UP, PROMPT_CHUNK, Shapes, shape_of, stem
from offramp.runtime.backends.gpu.workspace import CACHES, Workspace, plan, size_of
from offramp.runtime.generation.rules import History, RuleEncoder, lists, masks
from offramp.runtime.generation.schema import DecodingPolicy, GeneratorInfo
from offramp.runtime.inputs.tokenizer import Tokens

_NEUTRAL = {"bans": 0, "penalty": 1}  # of masks, which some stored graphs take for the lists
_ANY = History([0], [0], 0, 2)


class PaddedDecoding:
    prompt_chunk = PROMPT_CHUNK
    ragged = False

    def __init__(
        self,
        device: Device,
        info: GeneratorInfo,
        policy: DecodingPolicy,
        programs: Mapping[str, Program],
    ) -> None:
        self.info, self.policy = info, policy
        self._device, self._programs = device, programs
        inputs = {n: t for program in programs.values() for n, t in program.inputs.items()}
        self.caches = {name: tensor for name, tensor in inputs.items() if stem(name) in CACHES}
        fixed = all(tensor.shape[2] > 0 for tensor in self.caches.values())
        self.shapes = replace(Shapes.of(info, policy.most_rows), fixed_cache=fixed)
        self.call, self.groups, self.batch_classes = (
            device.call,
            self.shapes.groups,
            self.shapes.batch_classes,
        )
        self.encode_rules: RuleEncoder = masks if inputs.keys() & _NEUTRAL.keys() else lists
        states = inputs.get("states")
        self.state_size = 0 if states is None else states.shape[-1] * states.dtype.itemsize
        # A stream holds its cache while others decode, so each gets a small workspace of its own.
        self._idle: dict[bool, list[Workspace]] = {True: [], False: []}

    @contextmanager
    def slots(
        self, rows: Sequence[Tokens], max_new_tokens: int, least_rows: int
    ) -> Iterator["PaddedSlots"]:
        sizes = self.shapes.sizes(rows, least_rows)
        sizes |= {"span": self.shapes.span(sizes["length"], max_new_tokens), "chunk": 1}
        sizes["listed"] = self.shapes.listed(sizes["length"], sizes["span"])
        single = sizes["rows"] == 1
        idle = self._idle[single]
        space = idle.pop() if idle else self._workspace(single, sizes["length"])
        if space.longest < sizes["length"]:
            space.close()
            space = self._workspace(single, sizes["length"])
        try:
            yield PaddedSlots(self, space, rows, sizes)
        finally:
            idle.append(space)

    def warm_up(self, batch_size: int) -> None:
        def run(rows: int, length: int) -> None:
            row = Tokens([0] * min(length, self.info.tokenization.max_length), [])
            with self.slots([row], self.info.max_new_tokens, rows) as slots:
                slots.run_every_shape()

        lengths = self.shapes.lengths(self.shapes.usual)
        for pair in self.shapes.usual_batches(batch_size, lengths):
            self.call(partial(run, *pair))
        for program in self._programs.values():
            self.call(program.save_kernels)

    def _workspace(self, single: bool, length: int) -> Workspace:
        longest = max(length, self.shapes.usual)
        largest = [{**x, "rows": 1 if single else x["rows"]} for x in self.shapes.largest(longest)]
        needs = plan(self._programs.values(), largest)
        needs["trail"] = self.shapes.room * max(x["rows"] for x in largest) * self.state_size
        return Workspace(self._device, self._programs, needs, longest)


class PaddedSlots:
    def __init__(
        self, owner: PaddedDecoding, space: Workspace, rows: Sequence[Tokens], sizes: dict[str, int]
    ) -> None:
        self._info, self._policy, self._space, self._sizes = owner.info, owner.policy, space, sizes
        self._encode = owner.encode_rules
        self._feed = padded(rows, sizes) | {"slots": np.arange(sizes["span"])}
        self._slots = np.arange(sizes["rows"])
        self._opening = self._feed["lengths"] * owner.shapes.reads_prompt  # tokens of the prompt
        self._last_position = (owner.info.positions or sizes["span"]) - 1
        self._column = sizes["rows"] * owner.state_size  # bytes: one token of every slot
        self._read = self._step = -1  # the prompt's chunk and the generated token, counted from 0
        self._known = [0] * len(self._policy.stages)  # generated tokens in each stage's cache

        # A masked key is still multiplied by zero, so an earlier batch's NaN would spread.
        for name, tensor in owner.caches.items():
            used = tensor._replace(shape=shape_of(name, tensor.shape, sizes))
            space.device.clear(space.addresses[name], size_of(used))
        if self._column:
            space.device.clear(space.addresses["states"], CATCH_UP * self._column)
        for graph in filter(None, (self._policy.encoder, self._policy.cross)):
            space.run(graph, sizes, self._feed)

    def run(
        self,
        index: int,
        slots: list[int],
        ids: list[list[int]],
        rules: dict[str, Array],
        prompt: bool,
    ) -> dict[str, Array]:
        feed = self._spread(slots, rules)
        outputs = (self._prompt if prompt else self._token)(index, slots, ids, feed)
        return {name: values[slots] for name, values in outputs.items()}

    def leave(self, index: int, slots: list[int], leaving: Array) -> None:
        """The trail has their states already."""

    def vocabulary(
        self, slots: list[int], outputs: dict[str, Array], rules: dict[str, Array]
    ) -> dict[str, Array]:
        assert self._policy.vocabulary is not None
        found = self._space.run(self._policy.vocabulary, self._sizes, self._spread(slots, rules))
        return {name: values[slots] for name, values in found.items()}

    def run_every_shape(self) -> None:
        """Runs each graph once for each number of tokens that it can get, on no real text."""
        info, policy, slots = self._info, self._policy, len(self._slots)
        rules = self._spread([0], self._encode(info.rules, info.vocabulary_size, [_ANY]))
        prompt = [min(self._sizes["length"], PROMPT_CHUNK)] * (info.start_token is None)
        for index in range(len(policy.stages)):
            for chunk in (*prompt, 1, *[CATCH_UP] * bool(index)):
                zeros = np.zeros((chunk, slots), np.int32)
                self._stage(index, zeros[0], 0, rules | {"tokens": zeros, "live": zeros > 0})
        if policy.vocabulary:
            self._space.run(policy.vocabulary, self._sizes, rules)

    def _prompt(
        self, index: int, slots: list[int], ids: list[list[int]], feed: dict[str, Array]
    ) -> dict[str, Array]:
        """What is written past a row's prompt is overwritten before any token can see it."""
        chunk, last = min(self._sizes["length"], PROMPT_CHUNK), np.zeros_like(self._slots)
        last[slots] = [len(part) - 1 for part in ids]
        if index:
            self._copy("states", 0, "next_states", 0, chunk)
        else:
            self._read += 1
        start = self._read * chunk
        feed["tokens"] = self._feed["input_ids"][:, start : start + chunk].T
        feed["live"] = np.ones((chunk, len(last)), bool)
        return self._stage(index, np.full(len(last), start), last, feed)

    def _token(
        self, index: int, slots: list[int], ids: list[list[int]], feed: dict[str, Array]
    ) -> dict[str, Array]:
        if not index:
            self._step += 1
            feed["tokens"] = np.zeros((1, len(self._slots)), np.int32)
            feed["tokens"][0, slots] = [token for (token,) in ids]
        for first in range(self._known[index], self._step + 1, CATCH_UP):
            count = min(self._step + 1 - first, CATCH_UP)
            feed["live"] = np.zeros((1 if count == 1 else CATCH_UP, len(self._slots)), bool)
            feed["live"][count - 1, slots] = first + count > self._step
            if index:
                self._copy("states", 0, "trail", first, count)
            outputs = self._stage(index, self._opening + first, count - 1, feed)
        self._known[index] = self._step + 1
        if index + 1 < len(self._known):
            self._copy("trail", self._step, "next_states", count - 1, 1)
        return outputs

    def _stage(
        self, index: int, starts: Array, last: int | Array, feed: dict[str, Array]
    ) -> dict[str, Array]:
        """`last` is the column of each slot's newest token."""
        chunk, rows = feed["live"].shape
        feed |= self._feed
        feed["starts"], feed["newest"] = starts, last * rows + self._slots
        # Only padding lies past the model's last position.
        feed["positions"] = np.minimum(starts[:, None] + np.arange(chunk), self._last_position)
        graph = self._policy.stages[index].graph
        return self._space.run(graph, self._sizes | {"chunk": chunk}, feed)

    def _copy(self, target: str, to: int, source: str, start: int, count: int) -> None:
        at, size = self._space.addresses, self._column
        self._space.device.copy(at[target] + to * size, at[source] + start * size, count * size)

    def _spread(self, slots: list[int], rules: dict[str, Array]) -> dict[str, Array]:
        """Rules for some slots, as rules for all."""
        spread, rows = dict[str, Array](), len(self._slots)
        for name, values in rules.items():
            if name in _NEUTRAL:
                spread[name] = np.full((rows, values.shape[1]), _NEUTRAL[name], np.float32)
            else:
                shape = shape_of(name, [-1] * values.ndim, self._sizes)
                spread[name] = np.full(shape, self._info.vocabulary_size, np.int32)
            used = spread[name][:, : values.shape[1]] if values.ndim > 1 else spread[name]
            used[slots] = values
        return spread
