"""A generator's pipeline: tokenizes checked inputs, decodes, and makes the texts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from offramp.runtime.backends import Backend
from offramp.runtime.bundle import GeneratorBundle
from offramp.runtime.errors import OfframpError, not_finite, warn
from offramp.runtime.generation.loop import Decoder
from offramp.runtime.generation.prompts import Prompter
from offramp.runtime.generation.schema import DecodingPolicy
from offramp.runtime.generation.writing import Decoded
from offramp.runtime.inputs import Text
from offramp.runtime.tokenizer import Tokens

PROBED_TOKENS = 3


@dataclass(frozen=True, kw_only=True)
class Generation:
    text: str
    exit_layers: tuple[int, ...]  # one for each token, the stop token included
    token_ids: tuple[int, ...]
    truncated: bool  # the input was cut
    unfinished: bool  # `max_new_tokens` came before a stop token

    def to_dict(self) -> dict[str, Any]:
        """The fields as `offramp run` prints them: the two flags appear only when true."""
        flags = {name: True for name in ("truncated", "unfinished") if getattr(self, name)}
        return {"text": self.text, "exit_layers": list(self.exit_layers)} | flags


class DecoderPipeline:
    def __init__(self, prompter: Prompter, decoder: Decoder) -> None:
        self.info, self.prompter, self.decoder = decoder.info, prompter, decoder
        self.tiers, self.warm_up = decoder.runner.tiers, decoder.runner.warm_up

    @classmethod
    def open(
        cls, bundle: GeneratorBundle, policy: DecodingPolicy, backend: Backend, threads: int
    ) -> Self:
        return cls(prompter_of(bundle), backend.decoder(bundle, policy, threads))

    def generate(
        self, texts: Sequence[Text], batch_size: int, max_new_tokens: int
    ) -> list[Generation]:
        rows = [self.encode(text, max_new_tokens, f"input {i}") for i, text in enumerate(texts)]
        found = self.decoder.run(rows, batch_size, max_new_tokens)
        answers = enumerate(zip(rows, found, strict=True))
        return [self.result(row, decoded, f"input {i}") for i, (row, decoded) in answers]

    def result(self, row: Tokens, decoded: Decoded, where: str) -> Generation:
        if decoded.failed:
            raise not_finite(where)
        return Generation(
            text=self.prompter.decode(decoded.tokens),
            exit_layers=tuple(decoded.depths),
            token_ids=tuple(decoded.tokens),
            truncated=row.truncated,
            unfinished=decoded.tokens[-1] not in self.info.rules.eos_token_id,
        )

    def stream(self, text: Text, max_new_tokens: int) -> Iterator[str]:
        """Not a generator itself, so that a bad input is refused at the call."""
        row = self.encode(text, max_new_tokens, "the input")
        if row.truncated:  # there is no result to carry the flag
            warn(f"the input was cut to {self.info.tokenization.max_length} tokens")

        def tokens() -> Iterator[int]:
            for step in self.decoder.steps([row], max_new_tokens):
                if not math.isfinite(step.choices[0].score):
                    raise not_finite("the input")
                yield step.choices[0].token

        return filter(None, self.prompter.pieces(tokens()))

    def probe(self, rows: Sequence[Text], least_rows: int) -> list[list[float]]:
        """The first tokens' scores and confidences, with no exit taken."""
        names = ["score", self.decoder.policy.measure]
        max_new_tokens = min(PROBED_TOKENS, self.info.max_new_tokens)
        found, decoder = [], self.decoder.without_exits()
        for row in rows:
            numbers = []
            for step in decoder.steps([self.prompter.encode(row)], max_new_tokens, least_rows):
                exits = step.outputs[:-1]
                numbers += [step.choices[0].score]
                numbers += [float(o[n][0]) for o in exits for n in names if n in o]
                numbers += [float(o["features"].mean()) for o in exits if "features" in o]
            found.append(numbers)
        return found

    def encode(self, text: Text, max_new_tokens: int, where: str) -> Tokens:
        row, limit = self.prompter.encode(text, where), self.info.positions
        given = len(row.ids) if self.info.start_token is None else 1
        if limit is not None and given + max_new_tokens > limit:
            raise OfframpError(
                f"{where}: the model holds {limit} tokens, which leaves room for "
                f"{limit - given} new ones; max_new_tokens is {max_new_tokens}"
            )
        return row


def prompter_of(bundle: GeneratorBundle) -> Prompter:
    info, settings = bundle.info, bundle.info.tokenization
    file, decoder_only = bundle.path(settings.file), info.start_token is None
    return Prompter(file, settings, info.prompt, decoder_only, info.vocabulary_size)
