"""Inputs that are decoded together. Where its seats are ragged, a free place takes a newcomer."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from typing import cast

from offramp.runtime.generation.passes import Passes, choices_of, select
from offramp.runtime.generation.rules import History
from offramp.runtime.generation.runner import Arrays, RaggedSeats, Runner
from offramp.runtime.generation.schema import DecodingPolicy, GeneratorInfo
from offramp.runtime.generation.writing import Choice, Writing
from offramp.runtime.tokenizer import Tokens


class Batch:
    """It decodes greedily, a token a step. Use it within `Runner.call`, and close it."""

    def __init__(
        self,
        info: GeneratorInfo,
        policy: DecodingPolicy,
        runner: Runner,
        writings: Sequence[Writing],
        least_rows: int = 1,
    ) -> None:
        self._info, self._policy, self._runner = info, policy, runner
        self._ruled, self._stack = info.rules.bans or info.rules.penalizes, ExitStack()
        rows, limit = [each.row for each in writings], max(each.limit for each in writings)
        seats = self._stack.enter_context(runner.seats(rows, limit, least_rows))
        self._passes, self._ragged = Passes(info, policy, seats), cast(RaggedSeats, seats)
        self.writings = dict(enumerate(writings))  # by place; those that have not ended
        self._unread = list(self.writings) if info.start_token is None else []  # places of prompts

    def close(self) -> None:
        self._stack.close()

    def admit(self, waiting: Iterable[Writing], size: int, coming: Sequence[Tokens] = ()) -> int:
        """Takes as many of the first as it has room for, up to `size` in all, and says how many.

        `coming` are the rows of `waiting`, or the first of them, if none can be withdrawn.
        """
        if not self._runner.ragged:
            return 0
        new: dict[int, Writing] = {}
        free, longest = (place for place in count() if place not in self.writings), 0
        for writing, place in zip(waiting, free, strict=False):
            longest = max(longest, len(writing.row.ids))
            if len(self.writings) + len(new) >= size or not self._ragged.holds(place, longest):
                break
            new[place] = writing
        if new:
            self._ragged.admit(list(new), [each.row for each in new.values()], coming[len(new) :])
            self.writings = dict(sorted((self.writings | new).items()))
            self._unread = sorted([*self._unread, *new]) if self._info.start_token is None else []
        return len(new)

    def drop(self, place: int) -> None:
        del self.writings[place]
        self._unread = [each for each in self._unread if each != place]
        if self._runner.ragged:
            self._ragged.release(place)

    def step(self) -> list[Arrays]:
        """Reads the newcomers' prompts. If any text had begun before, it takes them all further.

        Returns the outputs of each stage that ran, where tokens may exit.
        """
        places, self._unread = self._unread, []
        begun = len(self.writings) > len(places)
        for part in self._read_together(places) if places else ():
            for place, first in self._read(part).items():
                self._begin(place, first)
        self._drop_ended()
        outputs = self._advance() if begun else []
        self._drop_ended()
        return outputs

    def _drop_ended(self) -> None:
        for place in [place for place, each in self.writings.items() if each.ended]:
            self.drop(place)

    def _advance(self) -> list[Arrays]:
        seats, writings = list(self.writings), self.writings.values()
        ids = [[self._last(each.decoded.tokens)] for each in writings]
        rules = self._rules(self._history(each, each.decoded.tokens) for each in writings)
        generated = [len(each.decoded.tokens) for each in writings]
        choices, outputs = self._passes.exiting(seats, ids, rules, generated)
        for seat, choice in choices.items():
            self._add(self.writings[seat], choice)
        return outputs

    def _begin(self, place: int, first: Arrays) -> None:
        """A prompt runs every layer, and so the token that follows it comes from the last."""
        self._add(self.writings[place], *choices_of(first, self._info.num_layers))

    def _add(self, writing: Writing, choice: Choice) -> None:
        writing.decoded.add(choice)
        stops = choice.token in self._info.rules.eos_token_id or not math.isfinite(choice.score)
        writing.ended = stops or len(writing.decoded.tokens) == writing.limit

    def _last(self, tokens: list[int]) -> int:
        """What the decoder reads next, once it has written `tokens`."""
        return tokens[-1] if tokens else cast(int, self._info.start_token)

    def _history(self, writing: Writing, tokens: list[int]) -> History:
        source, start = writing.row.ids, self._info.start_token
        opening = source if start is None else [start]
        return History(source, opening + tokens, len(tokens), writing.limit)

    def _rules(self, histories: Iterable[History]) -> Arrays:
        if not self._ruled:
            return {}
        return self._runner.encode_rules(
            self._info.rules, self._info.vocabulary_size, list(histories)
        )

    def _read_together(self, places: list[int]) -> Iterator[list[int]]:
        """Neighbours, since a pass pads all seats between its first and its last."""
        part, tokens = places[:1], len(self.writings[places[0]].row.ids)
        for place in places[1:]:
            tokens += (length := len(self.writings[place].row.ids))
            if self._runner.ragged and (place > part[-1] + 1 or tokens > self._runner.prompt_chunk):
                yield part
                part, tokens = [], length
            part.append(place)
        yield part

    def _read(self, places: list[int]) -> dict[int, Arrays]:
        """By place, the outputs for the token that follows its prompt."""
        rules = self._rules(self._history(self.writings[place], []) for place in places)
        prompts = {}
        for line, place in enumerate(places):
            row, seat = self.writings[place].row, place * self._policy.beams
            # The prefix is always a pass of its own, so that recalling it changes no bit.
            shared = row.ids[: row.shared * self._runner.ragged]
            if shared and not self._ragged.recall(seat, shared):
                self._in_chunks({seat: shared}, select(rules, [line]))
                self._ragged.remember(seat, shared)
            prompts[seat] = row.ids[len(shared) :]
        return dict(zip(places, self._in_chunks(prompts, rules), strict=True))

    def _in_chunks(self, prompts: dict[int, list[int]], rules: Arrays) -> list[Arrays]:
        chunk, found = self._runner.prompt_chunk, dict[int, Arrays]()
        for at in range(0, max(map(len, prompts.values())), chunk):
            left = [(i, seat, ids) for i, (seat, ids) in enumerate(prompts.items()) if ids[at:]]
            lines, seats = [i for i, _, _ in left], [seat for _, seat, _ in left]
            parts = [ids[at : at + chunk] for _, _, ids in left]
            outputs = self._passes.whole(seats, parts, select(rules, lines), prompt=True)
            found |= {line: select(outputs, [i]) for i, line in enumerate(lines)}
        return list(found.values())
