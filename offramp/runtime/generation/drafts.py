"""Draft and verify: a pass checks several guessed tokens, and keeps those that it would write.

A row's drafts depend on that row alone, so its batch changes nothing.
"""

from itertools import islice
from typing import Any

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.encoder.exit_loop import leaves
from offramp.runtime.generation.batch import DecodingBatch
from offramp.runtime.generation.copying import Copier
from offramp.runtime.generation.passes import choices_of
from offramp.runtime.generation.runner import Arrays
from offramp.runtime.generation.sequence import Choice, SequenceState

MOST_FROM_A_HEAD = 6  # tokens in one draft


class DraftingBatch(DecodingBatch):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert self._policy.drafts is not None
        self._settings = self._policy.drafts
        self._copiers: dict[SequenceState, Copier] = {}

    def drop(self, place: int) -> None:
        self._copiers.pop(self.sequences[place], None)
        super().drop(place)

    def _add(self, sequence: SequenceState, choice: Choice) -> None:
        self._copier(sequence).extend([choice.token])
        super()._add(sequence, choice)

    def _copier(self, sequence: SequenceState) -> Copier:
        if sequence not in self._copiers:
            self._copiers[sequence] = Copier(sequence.row.ids)
        return self._copiers[sequence]

    def _advance(self) -> list[Arrays]:
        ids = {}  # by slot: its last token, and then its draft
        for slot, sequence in self.sequences.items():
            tokens = sequence.decoded.tokens
            most = sequence.limit - len(tokens) - 1 if tokens else 0
            draft = self._copier(sequence).draft(self._settings.copied, most)
            ids[slot] = [self._last(tokens), *draft]
        if (confidence := self._settings.confidence) is not None:
            self._ragged.carry(self._draft_from_the_head(ids, confidence))
        rules = self._rules(
            self._history(sequence, sequence.decoded.tokens + ids[slot][1:stop])
            for slot, sequence in self.sequences.items()
            for stop in range(1, len(ids[slot]) + 1)
        )
        first_stage = int(confidence is not None)
        outputs = self._passes.whole(list(ids), list(ids.values()), rules, False, first_stage)
        choices = iter(choices_of(outputs, self._policy.depth))
        for slot, (_, *draft) in ids.items():
            self._verify(slot, draft, list(islice(choices, len(draft) + 1)))
        return []

    def _verify(self, slot: int, draft: list[int], choices: list[Choice]) -> None:
        sequence = self.sequences[slot]
        for accepted, choice in enumerate(choices):
            self._add(sequence, choice)
            if sequence.ended or draft[accepted : accepted + 1] != [choice.token]:
                break
        self._ragged.rewind(slot, len(draft) - accepted)
        sequence.decoded.drafted += len(draft)
        sequence.decoded.accepted += accepted

    def _draft_from_the_head(self, ids: dict[int, list[int]], confidence: float) -> Array:
        """Lengthens `ids` while the head is sure, and returns the first stage's states of them all.

        The later layers go on from those, so no token runs a layer twice.
        """
        states, new = {slot: list[Array]() for slot in ids}, dict(ids)
        while new:
            outputs = self._ragged.run(0, list(new), list(new.values()), {}, False)
            ends = np.cumsum([len(part) for part in new.values()])
            for (slot, part), end in zip(new.items(), ends.tolist(), strict=True):
                states[slot].append(outputs["hidden"][end - len(part) : end])
            sure = leaves(outputs["classifier"][ends - 1], confidence).tolist()
            lines = {
                slot: end - 1
                for slot, end, is_sure in zip(new, ends.tolist(), sure, strict=True)
                if is_sure and self._may_grow(slot, ids[slot])
            }
            new = self._guesses(ids, list(lines), outputs["features"][list(lines.values())])
            for slot, guess in new.items():
                ids[slot] = ids[slot] + guess
        return np.concatenate([part for parts in states.values() for part in parts])

    def _may_grow(self, slot: int, ids: list[int]) -> bool:
        sequence, stops = self.sequences[slot], self._info.rules.eos_token_id
        room = min(sequence.limit - len(sequence.decoded.tokens), MOST_FROM_A_HEAD + 1)
        return len(ids) < room and (len(ids) == 1 or ids[-1] not in stops)

    def _guesses(
        self, ids: dict[int, list[int]], slots: list[int], features: Array
    ) -> dict[int, list[int]]:
        if not slots:
            return {}
        rules = self._rules(
            self._history(self.sequences[slot], self.sequences[slot].decoded.tokens + ids[slot][1:])
            for slot in slots
        )
        tokens = self._ragged.vocabulary(slots, {"features": features}, rules)["token"].tolist()
        return {slot: [token] for slot, token in zip(slots, tokens, strict=True)}
