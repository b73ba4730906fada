"""One input on its way to a text, and the tokens that it has so far."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from offramp.runtime.inputs.tokenizer import Tokens


class Choice(NamedTuple):
    token: int
    score: float
    depth: int


@dataclass
class Decoded:
    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    drafted: int = 0  # tokens that were guessed and then checked
    accepted: int = 0  # of those

    @property
    def failed(self) -> bool:
        return not math.isfinite(self.scores[-1])

    def add(self, choice: Choice) -> None:
        self.tokens.append(choice.token)
        self.depths.append(choice.depth)
        self.scores.append(choice.score)

    def choice(self, index: int) -> Choice:
        return Choice(self.tokens[index], self.scores[index], self.depths[index])


@dataclass(eq=False)
class SequenceState:
    row: Tokens
    limit: int  # of new tokens
    decoded: Decoded = field(default_factory=Decoded)
    ended: bool = False  # at a stop token, a score that is not finite, or the limit
