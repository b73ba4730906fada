"""A generator's pipeline: tokenizes checked inputs, decodes, and makes the texts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from offramp.runtime.backends.table import Backend
from offramp.runtime.bundle.files import GeneratorBundle
from offramp.runtime.errors import OfframpError, not_finite, warn
from offramp.runtime.generation.decoding_loop import Decoder
from offramp.runtime.generation.prompts import Prompter
from offramp.runtime.generation.rules import is_unfinished
from offramp.runtime.generation.schema import DecodingPolicy, GeneratorInfo
from offramp.runtime.generation.sequence import Decoded
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.tokenizer import Tokens
from offramp.runtime.pipeline import Pipeline

PROBED_TOKENS = 3


@dataclass(frozen=True, kw_only=True)
class Generation:
    text: str
    exit_layers: tuple[int, ...]  # one for each token, the stop token included
    token_ids: tuple[int, ...]
    truncated: bool  # the input was cut
    unfinished: bool  # `max_new_tokens` came before a stop token of the model's own choice
    prompt_tokens: int = field(default=0, compare=False, repr=False)  # with the template's

    def to_dict(self) -> dict[str, Any]:
        """The fields as `offramp run` prints them: the two flags appear only when true."""
        flags = {name: True for name in ("truncated", "unfinished") if getattr(self, name)}
        return {"text": self.text, "exit_layers": list(self.exit_layers)} | flags


class TextStream(Iterator[str]):
    """One text's pieces, for a `for` loop. Once they have all been read, `result` is set."""

    def __init__(self, pieces: Iterator[str], finish: Callable[[], Generation | None]) -> None:
        self._pieces, self._finish = pieces, finish

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def result(self) -> Generation | None:
        return self._finish()


class Primed(NamedTuple):
    """A generator's encoded input."""

    rows: list[Tokens]  # always one
    limit: int  # the most new tokens


class DecoderPipeline(Pipeline):
    info: GeneratorInfo
    task: None = None
    audit_backlog = 16

    def __init__(self, prompter: Prompter, decoder: Decoder) -> None:
        self.info, self.prompter, self.decoder = decoder.info, prompter, decoder
        self.batch_classes = decoder.runner.batch_classes

    @classmethod
    def open(
        cls, bundle: GeneratorBundle, policy: DecodingPolicy, backend: Backend, threads: int
    ) -> Self:
        return cls(prompter_of(bundle), backend.decoder(bundle, policy, threads))

    def encode(self, given: Text, where: str, max_new_tokens: int | None = None) -> Primed:
        row, limit = self.prompter.encode(given, where), max_new_tokens or self.info.max_new_tokens
        held, read = self.info.positions, len(row.ids) if self.info.start_token is None else 1
        if held is not None and read + limit > held:
            raise OfframpError(
                f"{where}: the model holds {held} tokens, which leaves room for "
                f"{held - read} new ones; max_new_tokens is {limit}"
            )
        return Primed([row], limit)

    def answer(
        self, items: Sequence[Primed], batch_size: int, places: Sequence[int] = ()
    ) -> list[Generation]:
        """All items of one call have the same limit."""
        rows, limit = [item.rows[0] for item in items], items[0].limit if items else 0
        found = self.decoder.run(rows, batch_size, limit)
        answers = zip(places or range(len(rows)), rows, found, strict=True)
        return [self.result(row, decoded, limit, f"input {i}") for i, row, decoded in answers]

    def warm_up(self, batch_size: int) -> None:
        self.decoder.runner.warm_up(batch_size)

    def result(self, row: Tokens, decoded: Decoded, max_new_tokens: int, where: str) -> Generation:
        if decoded.failed:
            raise not_finite(where)
        return Generation(
            text=self.prompter.decode(decoded.tokens),
            exit_layers=tuple(decoded.depths),
            token_ids=tuple(decoded.tokens),
            truncated=row.truncated,
            prompt_tokens=len(row.ids),
            unfinished=is_unfinished(self.info.rules, decoded.tokens, max_new_tokens),
        )

    def stream(self, item: Primed) -> TextStream:
        ((row,), max_new_tokens), decoded = item, Decoded()
        if row.truncated:  # a caller may read nothing but the pieces
            warn(f"the input was cut to {self.info.tokenization.max_length} tokens")
        result: Generation | None = None

        def tokens() -> Iterator[int]:
            nonlocal result
            for step in self.decoder.steps([row], max_new_tokens):
                decoded.add(step.choices[0])
                if decoded.failed:
                    raise not_finite("the input")
                yield step.choices[0].token
            result = self.result(row, decoded, max_new_tokens, "the input")

        return TextStream(filter(None, self.prompter.pieces(tokens())), lambda: result)

    def probe(self, rows: Sequence[Text], least_rows: int) -> list[list[float]]:
        """The first tokens' scores and confidences, with no exit taken.

        A joined graph shows only the exit that a token takes, so there each is taken in turn too.
        """
        policy, most = self.decoder.policy, min(PROBED_TOKENS, self.info.max_new_tokens)
        names = ["confidence"] if policy.joined else ["score", policy.measure]
        found: list[list[float]] = [[] for _ in rows]
        for stage in policy.stages if policy.joined else policy.stages[-1:]:
            decoder = self.decoder.at_depth(stage.depth)
            for numbers, row in zip(found, rows, strict=True):
                for step in decoder.steps([self.prompter.encode(row)], most, least_rows):
                    exits = step.outputs if policy.joined else step.outputs[:-1]
                    numbers += [step.choices[0].score]
                    numbers += [float(o[n][0]) for o in exits for n in names if n in o]
                    numbers += [float(o["features"].mean()) for o in exits if "features" in o]
        return found

    def meaning(self) -> dict[str, Any]:
        """A prefix, special tokens or a forced first token choose what is read and written."""
        first = self.info.rules.forced_bos_token_id
        found = {
            "prefix": self.info.prompt.prefix,
            "system message": self.info.prompt.system,
            "special tokens": self.prompter.special_tokens(),
        }
        return found | ({"forced_bos_token_id": first} if first else {})


def prompter_of(bundle: GeneratorBundle) -> Prompter:
    info, settings = bundle.info, bundle.info.tokenization
    file, decoder_only = bundle.path(settings.file), info.start_token is None
    return Prompter(file, settings, info.prompt, decoder_only, info.vocabulary_size)
