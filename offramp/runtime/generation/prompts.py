"""Turns a caller's text into a generator's prompt, and its tokens back into text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tokenizers.decoders import DecodeStream

from offramp.runtime.bundle.schema import Prompt, Tokenization
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.excerpts import CHARACTERS_A_TOKEN, encoded, excerpt
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.templates import cleaned, tokens_of
from offramp.runtime.inputs.tokenizer import Tokens, open_tokenizer, some_text

QUESTION = "question: {} context: {}"  # as T5 was trained on SQuAD
BYTE = re.compile("<0x[0-9A-F]{2}>")
LEAST_SHARED = 2  # tokens that are worth computing once for all prompts


def message(prompt: Prompt, row: Text) -> str:
    """The prefix and the caller's text."""
    return prompt.prefix + (QUESTION.format(*row) if row.text_pair else row.text)


class Prompter:
    """The tokenizer with the prefix and the chat template. Threads can share it.

    A `decoder_only` model with no chat template continues its input, so its text keeps the space
    that joins the two. Where `embedded` is given, the model can read only the ids below it.
    """

    def __init__(
        self,
        path: Path,
        settings: Tokenization,
        prompt: Prompt,
        decoder_only: bool = False,
        embedded: int | None = None,
    ) -> None:
        self._settings, self._prompt, self._embedded = settings, prompt, embedded
        self._tokenizer = tokenizer = open_tokenizer(path, settings)
        # SentencePiece drops the space of the first token that it decodes, so another goes before.
        marks_spaces = tokenizer.decoder and tokenizer.decoder.decode(["a", "\u2581b"]) == "a b"
        continues = decoder_only and not prompt.chat and marks_spaces
        self._lead = encoded(tokenizer, some_text(tokenizer)).ids if continues else []
        self._lead_length = len(tokenizer.decode(self._lead))
        self._shared = self._opening_ids() if decoder_only else []

    def special_tokens(self) -> list[str]:
        """Lists the tokens that are put around a text. NLLB's name the source language."""
        found = encoded(self._tokenizer, some_text(self._tokenizer), special=not self._prompt.chat)
        owned = zip(found.tokens, found.sequence_ids, strict=True)
        return [token for token, owner in owned if owner is None]

    def _opening_ids(self) -> list[int]:
        """Tokenizes the template and prefix, less the last token, which may join the text."""
        text = self._prompt.opening + self._prompt.prefix
        ids = encoded(self._tokenizer, text, special=not self._prompt.chat).ids[:-1]
        return ids if len(ids) >= LEAST_SHARED else []

    def encode(self, row: Text, where: str = "an input") -> Tokens:
        """A long input loses tokens of the caller's text, never of the prefix or the template."""
        tokens, count = self._encode(row, where), len(self._shared)
        if self._embedded is not None and (highest := max(tokens.ids)) >= self._embedded:
            name = self._tokenizer.id_to_token(highest)
            raise OfframpError(
                f"{where} holds the token {name!r}, for which the model has no embedding"
            )
        opens = len(tokens.ids) > count and tokens.ids[:count] == self._shared
        return tokens._replace(shared=count) if opens else tokens

    def _encode(self, row: Text, where: str) -> Tokens:
        prompt, limit = self._prompt, self._settings.max_length
        from_end = self._settings.truncation_side == "left"
        text = cleaned(prompt, message(prompt, row))
        if len(text) > 2 * CHARACTERS_A_TOKEN * limit:
            prefix, own = text[: len(prompt.prefix)], text[len(prompt.prefix) :]
            _, start, stop, _ = excerpt(self._tokenizer, own, limit + 1, from_end)
            text = prefix + own[start:stop]
        ids, spans = tokens_of(self._tokenizer, prompt, [text], where)
        if not ids:
            raise OfframpError(f"{where} has no tokens, and this model needs one to start from")
        if (excess := len(ids) - limit) <= 0:
            return Tokens(ids, [])
        first, last = len(prompt.opening + prompt.prefix), len(prompt.opening + text)
        places = [i for i, span in enumerate(spans) if span and _is_within(span, first, last)]
        if len(places) <= excess:
            raise OfframpError(
                f"{where}: the prefix and template leave no room for text in {limit} tokens"
            )
        cut = set(places[:excess] if from_end else places[-excess:])
        return Tokens([token for i, token in enumerate(ids) if i not in cut], [], truncated=True)

    def decode(self, ids: Sequence[int]) -> str:
        text = str(self._tokenizer.decode([*self._lead, *ids], skip_special_tokens=True))
        return text[self._lead_length :]

    def pieces(self, ids: Iterable[int]) -> Iterator[str]:
        """The text that each token adds, which is empty while a character is incomplete.

        One more piece follows the last token's: the rest, if the text ends inside a character.
        """
        stream, seen, fed, given = DecodeStream(skip_special_tokens=True), [], 0, 0
        if self._lead:
            stream.step(self._tokenizer, self._lead)
        for token in ids:
            seen.append(token)
            # One bad byte turns a whole run of byte tokens into replacement characters, so a run
            # waits for its end. A special token decodes to nothing and does not end it.
            is_byte = BYTE.fullmatch(self._tokenizer.id_to_token(token) or "")
            if is_byte or (fed < len(seen) - 1 and not self._tokenizer.decode([token])):
                yield ""
                continue
            piece = stream.step(self._tokenizer, seen[fed:]) or ""
            fed, given = len(seen), given + len(piece)
            yield piece
        yield self.decode(seen)[given:]


def _is_within(span: tuple[int, int], first: int, last: int) -> bool:
    """A tokenizer that trims offsets, as BART's does, gives a lone space an empty span."""
    start, end = span
    return (end > first or first == 0) and (start < last or end == last)
