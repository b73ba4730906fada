"""One pass through the stages. With exits, each token runs them until a head is confident."""

import math
from collections.abc import Sequence

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.encoder.exit_loop import NEVER, leaves
from offramp.runtime.generation.runner import Arrays, Slots
from offramp.runtime.generation.schema import DecodingPolicy, GeneratorInfo
from offramp.runtime.generation.sequence import Choice


class Passes:
    def __init__(self, info: GeneratorInfo, policy: DecodingPolicy, batch: Slots) -> None:
        self._info, self._policy, self._batch = info, policy, batch
        # Where one graph takes the exits itself: their thresholds, by the names of its inputs.
        self._joined = {
            f"threshold_{stage.depth}": stage.threshold
            for stage in policy.stages
            if policy.joined and stage.threshold is not None
        }

    def whole(
        self,
        slots: list[int],
        ids: list[list[int]],
        rules: Arrays,
        prompt: bool = False,
        first_stage: int = 0,
    ) -> Arrays:
        """The last layer's `token` and `score`, with no exit taken."""
        if self._joined:
            never = np.full(len(slots), NEVER)
            return self._batch.run(
                0, slots, ids, rules | dict.fromkeys(self._joined, never), prompt
            )
        for index in range(first_stage, len(self._policy.stages)):
            outputs = self._batch.run(index, slots, ids, rules, prompt)
        return self._with_tokens(slots, outputs, rules)

    def exiting(
        self, slots: list[int], ids: list[list[int]], rules: Arrays, generated: Sequence[int]
    ) -> tuple[dict[int, Choice], list[Arrays]]:
        """Gives one token for each slot, and what each engine gave for the rows that reached it.

        `generated` counts each slot's tokens so far.
        """
        if self._joined:
            limits = {
                name: np.full(len(slots), self._threshold(threshold, generated))
                for name, threshold in self._joined.items()
            }
            outputs = self._batch.run(0, slots, ids, rules | limits, False)
            found = map(Choice, *(outputs[name].tolist() for name in ("token", "score", "depth")))
            return dict(zip(slots, found, strict=True)), [outputs]
        policy, batch, choices, every = self._policy, self._batch, {}, []
        for index, stage in enumerate(policy.stages):
            every.append(outputs := batch.run(index, slots, ids, rules, False))
            if stage.threshold is None or policy.measure is None:
                continue
            if policy.measure == "softmax":
                self._with_tokens(slots, outputs, rules)
            leaving = leaves(outputs[policy.measure], self._threshold(stage.threshold, generated))
            if not leaving.any():
                continue
            gone = [slot for slot, left in zip(slots, leaving.tolist(), strict=True) if left]
            batch.leave(index, gone, leaving)
            if len(gone) == len(slots):
                break
            theirs = (select(arrays, leaving) for arrays in (outputs, rules))
            choices.update(self._choose(gone, stage.depth, *theirs))
            staying = np.flatnonzero(~leaving).tolist()
            slots, ids = [slots[i] for i in staying], [ids[i] for i in staying]
            generated, rules = [generated[i] for i in staying], select(rules, staying)
        return choices | self._choose(slots, stage.depth, outputs, rules), every

    def _threshold(self, threshold: float, generated: Sequence[int]) -> float | Array:
        if (decay := self._policy.decay) is None:
            return threshold
        most = self._info.max_new_tokens
        return np.array([decayed(threshold, decay, count, most) for count in generated])

    def _with_tokens(self, slots: list[int], outputs: Arrays, rules: Arrays) -> Arrays:
        if "token" not in outputs:
            outputs |= self._batch.vocabulary(slots, outputs, rules)
        return outputs

    def _choose(
        self, slots: list[int], depth: int, outputs: Arrays, rules: Arrays
    ) -> dict[int, Choice]:
        choices = choices_of(self._with_tokens(slots, outputs, rules), depth)
        return dict(zip(slots, choices, strict=True))


def decayed(threshold: float, temperature: float, generated: int, max_new_tokens: int) -> float:
    """Gives CALM's decaying threshold: early tokens must be surer, as later ones build on them."""
    return min(
        max(0.9 * threshold + 0.1 * math.exp(-temperature * generated / max_new_tokens), 0.0), 1.0
    )


def choices_of(outputs: Arrays, depth: int) -> list[Choice]:
    found = zip(outputs["token"].tolist(), outputs["score"].tolist(), strict=True)
    return [Choice(token, score, depth) for token, score in found]


def select(arrays: Arrays, rows: Array | list[int]) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}
