"""Inputs that are decoded together. Where its slots are ragged, a free place takes a newcomer."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from typing import cast

from offramp.runtime.generation.passes import Passes, choices_of, select
from offramp.runtime.generation.rules import History
from offramp.runtime.generation.runner import Arrays, DecoderRunner, RaggedSlots
from offramp.runtime.generation.schema import DecodingPolicy, GeneratorInfo
from offramp.runtime.generation.sequence import Choice, SequenceState
from offramp.runtime.inputs.tokenizer import Tokens


class DecodingBatch:
    """A batch that decodes greedily, a token a step. Use it within `call`, and close it."""

    def __init__(
        self,
        info: GeneratorInfo,
        policy: DecodingPolicy,
        runner: DecoderRunner,
        sequences: Sequence[SequenceState],
        least_rows: int = 1,
    ) -> None:
        self._info, self._policy, self._runner = info, policy, runner
        self._ruled, self._stack = info.rules.bans or info.rules.penalizes, ExitStack()
        rows, limit = [each.row for each in sequences], max(each.limit for each in sequences)
        slots = self._stack.enter_context(runner.slots(rows, limit, least_rows))
        self._passes, self._ragged = Passes(info, policy, slots), cast(RaggedSlots, slots)
        self.sequences = dict(enumerate(sequences))  # by place; those that have not ended
        self._unread = list(self.sequences) if info.start_token is None else []  # places of prompts

    def close(self) -> None:
        self._stack.close()

    def admit(
        self, waiting: Iterable[SequenceState], size: int, coming: Sequence[Tokens] = ()
    ) -> int:
        """Takes as many of the first as it has room for, up to `size` in all, and says how many.

        `coming` are the rows of `waiting`, or the first of them, if none can be withdrawn.
        """
        if not self._runner.ragged:
            return 0
        new: dict[int, SequenceState] = {}
        free, longest = (place for place in count() if place not in self.sequences), 0
        for sequence, place in zip(waiting, free, strict=False):
            longest = max(longest, len(sequence.row.ids))
            if len(self.sequences) + len(new) >= size or not self._ragged.holds(place, longest):
                break
            new[place] = sequence
        if new:
            self._ragged.admit(list(new), [each.row for each in new.values()], coming[len(new) :])
            self.sequences = dict(sorted((self.sequences | new).items()))
            self._unread = sorted([*self._unread, *new]) if self._info.start_token is None else []
        return len(new)

    def drop(self, place: int) -> None:
        del self.sequences[place]
        self._unread = [each for each in self._unread if each != place]
        if self._runner.ragged:
            self._ragged.release(place)

    def step(self) -> list[Arrays]:
        """Reads the newcomers' prompts. If any text had begun before, it takes them all further.

        Returns the outputs of each engine that ran, where tokens may exit.
        """
        places, self._unread = self._unread, []
        begun = len(self.sequences) > len(places)
        for part in self._read_together(places) if places else ():
            for place, first in self._read(part).items():
                self._begin(place, first)
        self._drop_ended()
        outputs = self._advance() if begun else []
        self._drop_ended()
        return outputs

    def _drop_ended(self) -> None:
        for place in [place for place, each in self.sequences.items() if each.ended]:
            self.drop(place)

    def _advance(self) -> list[Arrays]:
        slots, sequences = list(self.sequences), self.sequences.values()
        ids = [[self._last(each.decoded.tokens)] for each in sequences]
        rules = self._rules(self._history(each, each.decoded.tokens) for each in sequences)
        generated = [len(each.decoded.tokens) for each in sequences]
        choices, outputs = self._passes.exiting(slots, ids, rules, generated)
        for slot, choice in choices.items():
            self._add(self.sequences[slot], choice)
        return outputs

    def _begin(self, place: int, first: Arrays) -> None:
        """A prompt runs every layer, and so the token that follows it comes from the last."""
        self._add(self.sequences[place], *choices_of(first, self._policy.depth))

    def _add(self, sequence: SequenceState, choice: Choice) -> None:
        sequence.decoded.add(choice)
        stops = choice.token in self._info.rules.eos_token_id or not math.isfinite(choice.score)
        sequence.ended = stops or len(sequence.decoded.tokens) == sequence.limit

    def _last(self, tokens: list[int]) -> int:
        """What the decoder reads next, once it has written `tokens`."""
        return tokens[-1] if tokens else cast(int, self._info.start_token)

    def _history(self, sequence: SequenceState, tokens: list[int]) -> History:
        source, start = sequence.row.ids, self._info.start_token
        opening = source if start is None else [start]
        return History(source, opening + tokens, len(tokens), sequence.limit)

    def _rules(self, histories: Iterable[History]) -> Arrays:
        if not self._ruled:
            return {}
        return self._runner.encode_rules(
            self._info.rules, self._info.vocabulary_size, list(histories)
        )

    def _read_together(self, places: list[int]) -> Iterator[list[int]]:
        """Groups neighbouring places, since a pass pads all between its first and its last."""
        part, tokens = places[:1], len(self.sequences[places[0]].row.ids)
        for place in places[1:]:
            tokens += (length := len(self.sequences[place].row.ids))
            if self._runner.ragged and (place > part[-1] + 1 or tokens > self._runner.prompt_chunk):
                yield part
                part, tokens = [], length
            part.append(place)
        yield part

    def _read(self, places: list[int]) -> dict[int, Arrays]:
        """Reads prompts, and gives by place the outputs for the token that follows each."""
        rules = self._rules(self._history(self.sequences[place], []) for place in places)
        prompts = {}
        for line, place in enumerate(places):
            row, slot = self.sequences[place].row, place * self._policy.beams
            # The prefix is always a pass of its own, so that recalling it changes no bit.
            shared = row.ids[: row.shared * self._runner.ragged]
            if shared and not self._ragged.recall(slot, shared):
                self._in_chunks({slot: shared}, select(rules, [line]))
                self._ragged.remember(slot, shared)
            prompts[slot] = row.ids[len(shared) :]
        return dict(zip(places, self._in_chunks(prompts, rules), strict=True))

    def _in_chunks(self, prompts: dict[int, list[int]], rules: Arrays) -> list[Arrays]:
        chunk, found = self._runner.prompt_chunk, dict[int, Arrays]()
        for at in range(0, max(map(len, prompts.values())), chunk):
            left = [(i, slot, ids) for i, (slot, ids) in enumerate(prompts.items()) if ids[at:]]
            lines, slots = [i for i, _, _ in left], [slot for _, slot, _ in left]
            parts = [ids[at : at + chunk] for _, _, ids in left]
            outputs = self._passes.whole(slots, parts, select(rules, lines), prompt=True)
            found |= {line: select(outputs, [i]) for i, line in enumerate(lines)}
        return list(found.values())
