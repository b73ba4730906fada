"""Puts a caller's text into a chat template, which the export has rendered to plain strings."""

import re
from collections.abc import Iterator, Sequence

import tokenizers

from offramp.runtime.bundle.schema import Prompt
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.excerpts import CHARACTERS_A_TOKEN, encoded, excerpt
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.tokenizer import Tokenizer, Tokens
from offramp.runtime.inputs.windows import windowed

MARKERS = re.compile("[\U000f0000\U000f0001]")  # transformers drops these where it sanitizes
LEAST_ROOM = 0.25  # of the limit: a query that leaves a document less gets no windows

Offsets = tuple[int, int] | None  # a token's characters; None for one that the tokenizer added


def cleaned(prompt: Prompt, message: str) -> str:
    """Gives a message as the template writes it."""
    message = MARKERS.sub("", message) if prompt.plain_ids else message
    return message.strip() if prompt.strip else message


def tokens_of(
    tokenizer: tokenizers.Tokenizer, prompt: Prompt, messages: Sequence[str], where: str
) -> tuple[list[int], list[Offsets]]:
    """With `plain_ids`, the messages' control tokens are spelled out, so none can end the turn."""
    text, found = prompt.opening, list[tuple[int, int]]()
    for number, message in enumerate(messages):
        text += prompt.middle * bool(number)
        found += [
            (len(text) + x.start(), len(text) + x.end()) for x in prompt.controls.finditer(message)
        ]
        text += message
    text += prompt.closing
    stops = [start for start, _ in found] + [len(text)]
    # A chat template writes its own special tokens.
    encoding = encoded(tokenizer, text[: stops[0]], special=not prompt.chat)
    owned = zip(encoding.offsets, encoding.sequence_ids, strict=True)
    ids, spans = encoding.ids, [None if owner is None else span for span, owner in owned]
    for (start, end), stop in zip(found, stops[1:], strict=True):
        if not (plain := prompt.plain_ids[control := text[start:end]]):
            raise OfframpError(f"{where}: the tokenizer cannot read {control!r} as plain text")
        after, offsets = within_a_text(tokenizer, text[end:stop])
        ids += [*plain, *after]
        spans += [(start, end)] * len(plain) + [(end + a, end + b) for a, b in offsets]
    return ids, spans


def within_a_text(
    tokenizer: tokenizers.Tokenizer, piece: str
) -> tuple[list[int], list[tuple[int, int]]]:
    """Tokenizes a piece as after a line break, where SentencePiece puts no space before it."""
    newline, encoding = encoded(tokenizer, "\n").ids, encoded(tokenizer, "\n" + piece)
    if piece and encoding.ids[: len(newline)] == newline:
        offsets = [(start - 1, end - 1) for start, end in encoding.offsets[len(newline) :]]
        return encoding.ids[len(newline) :], offsets
    encoding = encoded(tokenizer, piece)
    return encoding.ids, encoding.offsets


class TemplatedTokenizer(Tokenizer):
    """The tokenizer of a model that answers at the end of a template, which a cut must spare."""

    @property
    def _prompt(self) -> Prompt:
        if (prompt := self._settings.templates.get(self._settings.prefix)) is None:
            raise OfframpError("damaged bundle: it has no template for one of its prompts")
        return prompt

    def encode(self, row: Text, where: str = "an input") -> Tokens:
        return self._cut([row.text, *self.second_texts(row)], where)

    def pairs(self, text: str, others: Sequence[str], where: str) -> Iterator[Tokens]:
        return (self._cut([text, other], where) for other in others)

    def windows(self, text: str, others: Sequence[str], where: str) -> list[Tokens]:
        """Each window has the whole template, and a pair's first text."""
        prompt, limit = self._prompt, self._settings.max_length
        messages = self._messages([text, *others])
        ids, spans = tokens_of(self._tokenizer, prompt, messages, where)
        start = len(prompt.opening + prompt.middle.join([*messages[:-1], prompt.prefix]))
        lead = sum(span is not None and span[1] <= start for span in spans)
        lead, room = max(lead, len(self._settings.computed)), limit - len(prompt.ending)
        if room - lead < (LEAST_ROOM * limit if others else 1):
            return [self._cut([text, *others], where)]
        parts = windowed(ids[: len(ids) - len(prompt.ending)], lead, room, limit, where)
        return [self._row([*part, *prompt.ending], False, where) for part in parts]

    def _messages(self, texts: Sequence[str]) -> list[str]:
        prompt = self._prompt
        return [cleaned(prompt, prompt.prefix + text + prompt.suffix) for text in texts]

    def _cut(self, texts: Sequence[str], where: str) -> Tokens:
        prompt, limit = self._prompt, self._settings.max_length
        messages = [
            x[: excerpt(self._tokenizer, x, limit + 1, False).stop]
            if len(x) > 2 * CHARACTERS_A_TOKEN * limit
            else x
            for x in self._messages(texts)
        ]
        ids, _ = tokens_of(self._tokenizer, prompt, messages, where)
        if truncated := len(ids) > limit:
            ids[limit - len(prompt.ending) :] = prompt.ending
        return self._row(ids, truncated, where)

    def _row(self, ids: list[int], truncated: bool, where: str) -> Tokens:
        count = len(computed := self._settings.computed)
        if tuple(ids[:count]) != computed:
            raise OfframpError(f"{where}: its first characters join the prompt's last token")
        return self._read(Tokens(ids[count:], [0] * (len(ids) - count), truncated), where)
