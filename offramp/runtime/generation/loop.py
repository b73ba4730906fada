"""The decoding loop: each token runs the stages until a head is confident."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from offramp.runtime.batches import by_length, pack
from offramp.runtime.engine import Array, Engine
from offramp.runtime.generation.cache import Cache
from offramp.runtime.generation.decay import decayed
from offramp.runtime.generation.rules import History, masks
from offramp.runtime.generation.schema import DecodingPolicy, GeneratorInfo
from offramp.runtime.loop import NEVER, leaves
from offramp.runtime.tokenizer import Tokens

PROMPT_CHUNK = 512  # tokens of a row in one pass, which bounds attention's scratch memory
FIRST_CAPACITY = 64  # new tokens; a cache that fills up doubles
MAX_BATCH_TOKENS = 8192


class Choice(NamedTuple):
    token: int
    score: float
    depth: int


class Step(NamedTuple):
    """One more token for each unfinished row."""

    choices: dict[int, Choice]  # by seat
    outputs: list[dict[str, Array]]  # of each stage that ran, for the rows that reached it


@dataclass
class Decoded:
    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return not math.isfinite(self.scores[-1])


class Decoder:
    """A policy, loaded. It keeps no state between calls, so threads can share it."""

    def __init__(
        self, info: GeneratorInfo, policy: DecodingPolicy, open_graph: Callable[[str], Engine]
    ) -> None:
        self.info, self.policy = info, policy
        self._engines = {name: open_graph(name) for name in policy.graphs}
        self._ruled = info.rules.bans or info.rules.penalizes

    def without_exits(self) -> "Decoder":
        """The same engines. Every head is still read, and no token leaves by one."""
        stages = tuple(
            stage if stage.threshold is None else stage.model_copy(update={"threshold": NEVER})
            for stage in self.policy.stages
        )
        policy = self.policy.model_copy(update={"stages": stages, "decay": None})
        return Decoder(self.info, policy, self._engines.__getitem__)

    def run(
        self,
        rows: Sequence[Tokens],
        batch_size: int,
        most: int,
        done: Callable[[int], object] | None = None,
    ) -> list[Decoded]:
        """In the order of `rows`. `done` hears each batch's size."""
        found = [Decoded() for _ in rows]
        for positions, step in self.walk(rows, batch_size, most, done):
            for seat, choice in step.choices.items():
                row = found[positions[seat]]
                row.tokens.append(choice.token)
                row.depths.append(choice.depth)
                row.scores.append(choice.score)
        return found

    def walk(
        self,
        rows: Sequence[Tokens],
        batch_size: int,
        most: int,
        done: Callable[[int], object] | None = None,
    ) -> Iterator[tuple[list[int], Step]]:
        """Every step of every batch, with the position in `rows` of each seat."""
        for positions in by_length(rows, batch_size, MAX_BATCH_TOKENS):
            for step in self.steps([rows[i] for i in positions], most):
                yield positions, step
            if done:
                done(len(positions))

    def steps(self, rows: Sequence[Tokens], most: int) -> Iterator[Step]:
        """Decode one batch. A row ends at a stop token, a score that is not finite, or `most`."""
        info, start = self.info, self.info.start_token
        histories = [History(row.ids, list(row.ids) if start is None else [start]) for row in rows]
        caches = self._caches(rows, max(len(history.tokens) for history in histories))
        seats = list(range(len(rows)))
        for generated in range(most):
            rules = {}
            if self._ruled:
                going = [histories[seat] for seat in seats]
                rules = masks(info.rules, info.vocabulary_size, going, generated, most)
            if start is None and not generated:
                step = self._read_prompts(caches, rows, rules)
            else:
                ids = [histories[seat].tokens[-1:] for seat in seats]
                step = self._pass(caches, seats, ids, rules, generated)
            yield step
            seats = []
            for seat, choice in sorted(step.choices.items()):
                histories[seat].tokens.append(choice.token)
                if choice.token not in info.rules.eos_token_id and math.isfinite(choice.score):
                    seats.append(seat)
            if not seats:
                return

    def _caches(self, rows: Sequence[Tokens], longest: int) -> list[Cache]:
        policy, source = self.policy, {}
        if policy.encoder and policy.cross:
            state = pack(rows)
            source = self._engines[policy.cross].run(
                state | self._engines[policy.encoder].run(state)
            )
            source["source_lengths"] = state["lengths"].astype(np.int32)
        spans = pairwise([1, *(stage.depth + 1 for stage in policy.stages)])
        sizes = len(rows), longest + FIRST_CAPACITY
        return [
            Cache(self._engines[stage.graph], range(*span), self.info, *sizes, source)
            for stage, span in zip(policy.stages, spans, strict=True)
        ]

    def _read_prompts(
        self, caches: list[Cache], rows: Sequence[Tokens], rules: dict[str, Array]
    ) -> Step:
        """A prompt runs every layer, and so the token that follows it comes from the last."""
        choices: dict[int, Choice] = {}
        for at in range(0, max(len(row.ids) for row in rows), PROMPT_CHUNK):
            seats = [seat for seat, row in enumerate(rows) if len(row.ids) > at]
            ids = [rows[seat].ids[at : at + PROMPT_CHUNK] for seat in seats]
            choices |= self._pass(caches, seats, ids, _select(rules, seats), None).choices
        return Step(choices, [])

    def _pass(
        self,
        caches: list[Cache],
        seats: list[int],
        ids: list[list[int]],
        rules: dict[str, Array],
        generated: int | None,
    ) -> Step:
        """Run new tokens through the stages. With `generated` None they are a prompt's."""
        policy, step = self.policy, Step({}, [])
        sizes = [len(part) for part in ids]
        inputs = {"input_ids": np.array([token for part in ids for token in part], np.int64)}
        for index, stage in enumerate(policy.stages):
            outputs = caches[index].run(seats, sizes, inputs | rules, generated is None)
            step.outputs.append(outputs)
            if stage is policy.stages[-1]:
                break
            inputs = {"hidden": outputs["hidden"]}
            if stage.threshold is None or generated is None or policy.measure is None:
                continue
            if policy.measure == "softmax":
                outputs |= self._vocabulary(outputs, rules)
            leaving = leaves(outputs[policy.measure], self._threshold(stage.threshold, generated))
            if not leaving.any():
                continue
            gone = [seat for seat, left in zip(seats, leaving.tolist(), strict=True) if left]
            for seat, state in zip(gone, outputs["hidden"][leaving], strict=True):
                for later in caches[index + 1 :]:
                    later.skipped[seat].append(state)
            if len(gone) == len(seats):
                break
            self._choose(
                step, gone, stage.depth, _select(outputs, leaving), _select(rules, leaving)
            )
            seats = [seat for seat in seats if seat not in step.choices]
            sizes, inputs, rules = (
                sizes[: len(seats)],
                *(_select(x, ~leaving) for x in (inputs, rules)),
            )
        self._choose(step, seats, stage.depth, outputs, rules)
        return step

    def _choose(
        self,
        step: Step,
        seats: list[int],
        depth: int,
        outputs: dict[str, Array],
        rules: dict[str, Array],
    ) -> None:
        if "token" not in outputs:
            outputs |= self._vocabulary(outputs, rules)
        found = zip(seats, outputs["token"].tolist(), outputs["score"].tolist(), strict=True)
        step.choices.update((seat, Choice(token, score, depth)) for seat, token, score in found)

    def _vocabulary(self, outputs: dict[str, Array], rules: dict[str, Array]) -> dict[str, Array]:
        assert self.policy.vocabulary is not None
        return self._engines[self.policy.vocabulary].run(outputs | rules)

    def _threshold(self, threshold: float, generated: int) -> float:
        if self.policy.decay is None:
            return threshold
        return decayed(threshold, self.policy.decay, generated, self.info.max_new_tokens)


def _select(arrays: dict[str, Array], rows: Array | list[int]) -> dict[str, Array]:
    return {name: array[rows] for name, array in arrays.items()}
