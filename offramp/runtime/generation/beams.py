"""A batch of beam searches. A text is known only once its search is over."""

from typing import Any

import numpy as np

from offramp.runtime.generation.batch import DecodingBatch
from offramp.runtime.generation.beam_search import BeamSearch
from offramp.runtime.generation.passes import select
from offramp.runtime.generation.rules import forced_token
from offramp.runtime.generation.runner import Arrays
from offramp.runtime.generation.sequence import Choice


class BeamBatch(DecodingBatch):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._searches: dict[int, BeamSearch] = {}  # by place

    def drop(self, place: int) -> None:
        self._searches.pop(place, None)
        super().drop(place)

    def _search(self, place: int) -> BeamSearch:
        if place not in self._searches:
            info, limit = self._info, self.sequences[place].limit
            assert info.beams is not None
            stops = info.rules.eos_token_id
            self._searches[place] = BeamSearch(info.beams, self._policy.beams, stops, limit)
        return self._searches[place]

    def _advance(self) -> list[Arrays]:
        beams = [(place, beam) for place in self.sequences for beam in self._search(place).running]
        slots = [place * self._policy.beams + beam.slot for place, beam in beams]
        ids = [[self._last(beam.tokens)] for _, beam in beams]
        rules = self._rules(self._history(self.sequences[place], x.tokens) for place, x in beams)
        outputs, owners = self._passes.whole(slots, ids, rules), np.array([p for p, _ in beams])
        for place in self.sequences:
            self._begin(place, select(outputs, owners == place))
        return []

    def _begin(self, place: int, first: Arrays) -> None:
        """Any step's outputs are taken as those that follow a prompt are."""
        info, sequence, search = self._info, self.sequences[place], self._search(place)
        tokens, scores = first["token"], first["score"]
        history = self._history(sequence, search.running[0].tokens)
        if (forced := forced_token(info.rules, history)) is not None:  # it is certain
            tokens, scores = np.full_like(tokens[:, :1], forced), np.zeros_like(scores[:, :1])
        opening, start = len(history.tokens) - history.generated, place * self._policy.beams
        for slot, parent, shared in search.advance(tokens, scores):
            self._ragged.fork(
                start + slot, start + parent, 0 if shared is None else opening + shared
            )
        if not search.running:
            for token, score in zip(search.best.tokens, search.best.scores, strict=True):
                sequence.decoded.add(Choice(token, score, info.num_layers))
            sequence.ended = True
