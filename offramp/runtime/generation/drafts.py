"""Draft and verify: a pass checks several guessed tokens, and keeps those that it would write.

A row's drafts depend on that row alone, so its batch changes nothing.
"""

from itertools import islice
from typing import Any

import numpy as np

from offramp.runtime.engine import Array
from offramp.runtime.generation.batch import Batch
from offramp.runtime.generation.copying import Copier
from offramp.runtime.generation.passes import choices_of
from offramp.runtime.generation.runner import Arrays
from offramp.runtime.generation.writing import Choice, Writing
from offramp.runtime.loop import leaves

MOST_FROM_A_HEAD = 6  # tokens in one draft


class DraftingBatch(Batch):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert self._policy.drafts is not None
        self._settings = self._policy.drafts
        self._copiers: dict[Writing, Copier] = {}

    def drop(self, place: int) -> None:
        self._copiers.pop(self.writings[place], None)
        super().drop(place)

    def _add(self, writing: Writing, choice: Choice) -> None:
        self._copier(writing).extend([choice.token])
        super()._add(writing, choice)

    def _copier(self, writing: Writing) -> Copier:
        if writing not in self._copiers:
            self._copiers[writing] = Copier(writing.row.ids)
        return self._copiers[writing]

    def _advance(self) -> list[Arrays]:
        ids = {}  # by seat: its last token, and then its draft
        for seat, writing in self.writings.items():
            tokens = writing.decoded.tokens
            most = writing.limit - len(tokens) - 1 if tokens else 0
            draft = self._copier(writing).draft(self._settings.copied, most)
            ids[seat] = [self._last(tokens), *draft]
        if (confidence := self._settings.confidence) is not None:
            self._ragged.carry(self._draft_from_the_head(ids, confidence))
        rules = self._rules(
            self._history(writing, writing.decoded.tokens + ids[seat][1:stop])
            for seat, writing in self.writings.items()
            for stop in range(1, len(ids[seat]) + 1)
        )
        first_stage = int(confidence is not None)
        outputs = self._passes.whole(list(ids), list(ids.values()), rules, False, first_stage)
        choices = iter(choices_of(outputs, self._info.num_layers))
        for seat, (_, *draft) in ids.items():
            self._verify(seat, draft, list(islice(choices, len(draft) + 1)))
        return []

    def _verify(self, seat: int, draft: list[int], choices: list[Choice]) -> None:
        writing = self.writings[seat]
        for accepted, choice in enumerate(choices):
            self._add(writing, choice)
            if writing.ended or draft[accepted : accepted + 1] != [choice.token]:
                break
        self._ragged.rewind(seat, len(draft) - accepted)
        writing.decoded.drafted += len(draft)
        writing.decoded.accepted += accepted

    def _draft_from_the_head(self, ids: dict[int, list[int]], confidence: float) -> Array:
        """Lengthens `ids` while the head is sure, and returns the first stage's states of them all.

        The later layers go on from those, so no token runs a layer twice.
        """
        states, new = {seat: list[Array]() for seat in ids}, dict(ids)
        while new:
            outputs = self._ragged.run(0, list(new), list(new.values()), {}, False)
            ends = np.cumsum([len(part) for part in new.values()])
            for (seat, part), end in zip(new.items(), ends.tolist(), strict=True):
                states[seat].append(outputs["hidden"][end - len(part) : end])
            sure = leaves(outputs["classifier"][ends - 1], confidence).tolist()
            lines = {
                seat: end - 1
                for seat, end, is_sure in zip(new, ends.tolist(), sure, strict=True)
                if is_sure and self._may_grow(seat, ids[seat])
            }
            new = self._guesses(ids, list(lines), outputs["features"][list(lines.values())])
            for seat, guess in new.items():
                ids[seat] = ids[seat] + guess
        return np.concatenate([part for parts in states.values() for part in parts])

    def _may_grow(self, seat: int, ids: list[int]) -> bool:
        writing, stops = self.writings[seat], self._info.rules.eos_token_id
        room = min(writing.limit - len(writing.decoded.tokens), MOST_FROM_A_HEAD + 1)
        return len(ids) < room and (len(ids) == 1 or ids[-1] not in stops)

    def _guesses(
        self, ids: dict[int, list[int]], seats: list[int], features: Array
    ) -> dict[int, list[int]]:
        if not seats:
            return {}
        rules = self._rules(
            self._history(self.writings[seat], self.writings[seat].decoded.tokens + ids[seat][1:])
            for seat in seats
        )
        tokens = self._ragged.vocabulary(seats, {"features": features}, rules)["token"].tolist()
        return {seat: [token] for seat, token in zip(seats, tokens, strict=True)}
