"""Turns texts into token ids, as transformers does for the checkpoint."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self

import tokenizers

from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Tokenization
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.excerpts import GROWTH, Excerpt, encoded, excerpt
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.windows import windowed

GREY = 128  # the pixel value that a graph gets as 0


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]
    truncated: bool = False
    patches: Array | None = None  # an image's [tokens, values], in uint8; its `ids` mean nothing
    shared: int = 0  # a prompt's first tokens that are the bundle's own, and so open others too


def open_tokenizer(path: Path, settings: Tokenization) -> tokenizers.Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # it raises nothing narrower
        raise OfframpError(f"tokenizers cannot load {path}: {error}") from error
    tokenizer.encode_special_tokens = settings.split_special_tokens
    tokenizer.no_padding()
    # The library's truncation builds every combination of a pair's overflowing pieces
    # (tokenizers 0.23), which is quadratic in time and memory. Callers cut by themselves.
    tokenizer.no_truncation()
    return tokenizer


def some_text(tokenizer: tokenizers.Tokenizer) -> str:
    """Finds a text that has tokens, whatever script the vocabulary is in."""
    for token in range(-1, tokenizer.get_vocab_size()):
        text = "a" if token < 0 else tokenizer.decode([token])
        if tokenizer.decode(encoded(tokenizer, text).ids).strip(" \N{REPLACEMENT CHARACTER}"):
            return text
    raise OfframpError("the model's tokenizer has no tokens but special ones")


class Template:
    """Where a tokenizer puts its special tokens around one text or two, and the token types."""

    def __init__(self, example: tokenizers.Encoding, typed: bool) -> None:
        types = example.type_ids if typed else [0] * len(example)
        tokens = zip(example.sequence_ids, types, example.ids, strict=True)
        # The number of a text or None, a token type, and the special tokens.
        self._segments = [
            (owner, kind, [token for *_, token in run] if owner is None else [])
            for (owner, kind), run in groupby(tokens, lambda token: token[:2])
        ]
        self.specials = sum(len(ids) for *_, ids in self._segments)

    def filled(self, texts: Sequence[list[int]], truncated: bool) -> Tokens:
        row = Tokens([], [], truncated)
        for owner, kind, specials in self._segments:
            ids = specials if owner is None else texts[owner]
            row.ids.extend(ids)
            row.types.extend([kind] * len(ids))
        return row

    def start_of(self, number: int, texts: Sequence[list[int]]) -> int:
        """The position in the row of that text's first token."""
        segments = self._segments[: [owner for owner, *_ in self._segments].index(number)]
        return sum(len(ids if owner is None else texts[owner]) for owner, _, ids in segments)


class _Lazy:
    """A text that is tokenized no further than needed. Its `ids` stop at one more than `room`."""

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, text: str, room: int, from_end: bool
    ) -> None:
        self._tokenizer, self._text, self._from_end = tokenizer, text, from_end
        self._read(room + 1)
        ids = self.excerpt.encoding.ids
        self.ids: list[int] = ids[-room - 1 :] if from_end else ids[: room + 1]

    def kept(self, count: int) -> list[int]:
        return self.ids[max(len(self.ids) - count, 0) :] if self._from_end else self.ids[:count]

    def is_longer(self, other: "_Lazy") -> bool:
        """Reads on until the shorter one ends."""
        while not (behind := other if other._known < self._known else self).excerpt.whole:
            behind._read(behind._known * GROWTH)
        return behind is other

    def _read(self, count: int) -> None:
        self.excerpt: Excerpt = excerpt(self._tokenizer, self._text, count, self._from_end)
        self._known = len(self.excerpt.encoding) if self.excerpt.whole else count


class Tokenizer:
    """The checkpoint's tokenizer, with the bundle's truncation. Threads can share it."""

    def __init__(self, path: Path, settings: Tokenization) -> None:
        self._settings = settings
        self._tokenizer = tokenizer = open_tokenizer(path, settings)
        self.marks_subwords = bool(getattr(tokenizer.model, "continuing_subword_prefix", None))
        text = some_text(tokenizer)
        self.single = Template(tokenizer.encode(text), settings.token_types)
        self.pair = Template(tokenizer.encode(text, text), settings.token_types)
        if settings.max_length <= self.single.specials:
            raise OfframpError(f"a limit of {settings.max_length} tokens leaves no room for a text")

    def with_prefix(self, prefix: str) -> Self:
        """Gives one that reads each text with another of the model's prompts."""
        other = copy(self)
        other._settings = self._settings.model_copy(update={"prefix": prefix})
        return other

    def second_texts(self, row: Text) -> list[str]:
        """transformers' pipelines read a pair with an empty second text as a single text."""
        paired = row.text_pair or (row.text_pair is not None and self._settings.empty_pairs)
        return [row.text_pair or ""] if paired else []

    def encode(self, row: Text, where: str = "an input") -> Tokens:
        if row.text_pair is not None and (others := self.second_texts(row)):
            return next(self.pairs(row.text, others, where))
        room = self._settings.max_length - self.single.specials
        found = self._lazy(self._settings.prefix + row.text, room)
        return self._read(self.single.filled([found.kept(room)], len(found.ids) > room), where)

    def pairs(self, text: str, others: Sequence[str], where: str) -> Iterator[Tokens]:
        """`text` with each of `others`. It is tokenized once for all of them."""
        room = self._settings.max_length - self.pair.specials
        first = self._lazy(self._settings.prefix + text, room)
        for other in others:
            second = self._lazy(other, room)
            if cut := len(first.ids) + len(second.ids) > room:
                share = self._share_of_first(first, second, room, where)
                ids = first.kept(share), second.kept(room - share)
            else:
                ids = first.ids, second.ids
            yield self._read(self.pair.filled(ids, cut), where)

    def windows(self, text: str, others: Sequence[str], where: str) -> list[Tokens]:
        """Reads a long text, or the longer of a pair, in windows. Each has a row for each other.

        A pair's shorter text is cut only if it would take over half of the room.
        """
        settings, template = self._settings, self.pair if others else self.single
        first, *seconds = (self.whole(x).ids for x in (settings.prefix + text, *others))
        room, tokens = settings.max_length - template.specials, settings.max_length
        longest, strategy = max(map(len, seconds), default=0), settings.truncation
        in_first = {"only_first": True, "only_second": not others}.get(
            strategy, len(first) >= longest
        )
        beside = longest if in_first else len(first)
        kept = min(beside, room // 2 if strategy == "longest_first" else room - 1)
        if in_first:
            lead = min(len(self.whole(settings.prefix.rstrip())), (room - kept) // 2)
            parts = windowed(first, lead, room - kept, tokens * max(len(others), 1), where)
            rows = [[part, second[:kept]] for part in parts for second in seconds or [[]]]
        else:
            rows = [[first[:kept], x] for x in windowed(seconds[0], 0, room - kept, tokens, where)]
        return [self._read(template.filled(each, kept < beside), where) for each in rows]

    def first_ids(self, text: str, count: int) -> list[int]:
        return _Lazy(self._tokenizer, text, count, False).kept(count)

    def whole(self, text: str) -> tokenizers.Encoding:
        return encoded(self._tokenizer, text)

    def piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""

    def joined(self, pieces: list[str]) -> str:
        decoder = self._tokenizer.decoder
        return str(decoder.decode(pieces)) if decoder else " ".join(pieces)

    def _read(self, row: Tokens, where: str) -> Tokens:
        """Drops the last tokens that a decoder's classifier skips. They change no earlier one."""
        while len(row.ids) > 1 and row.ids[-1] == self._settings.unread_id:
            del row.ids[-1], row.types[-1]
        return with_tokens(row, where)

    def _lazy(self, text: str, room: int) -> _Lazy:
        return _Lazy(self._tokenizer, text, room, self._settings.truncation_side == "left")

    def _share_of_first(self, first: _Lazy, second: _Lazy, room: int, where: str) -> int:
        """Gives the first text's part of the room, as transformers' truncation has it."""
        ones, others, strategy = len(first.ids), len(second.ids), self._settings.truncation
        if strategy != "longest_first":
            if (spared := others if strategy == "only_first" else ones) >= room:
                raise OfframpError(
                    f"{where}: this model's truncation is {strategy}, and the other text fills "
                    f"its {self._settings.max_length} tokens"
                )
            return room - spared if strategy == "only_first" else spared
        share = min(ones, others, room // 2)
        # Only where an odd token is left over does it matter which of two long texts is longer.
        longer = first.is_longer(second) if ones == others > room and room % 2 else ones > others
        return room - share if longer else share


def with_tokens(row: Tokens, where: str) -> Tokens:
    if not row.ids:
        raise OfframpError(f"{where} has no tokens, and this model needs at least one")
    return row
