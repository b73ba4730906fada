"""Tokenizes only as much of a long text as its first or last tokens depend on."""

import re
from typing import NamedTuple

import tokenizers

from offramp.runtime.errors import OfframpError

LONG = 10_000  # characters; a few milliseconds
CHARACTERS_A_TOKEN = 8  # a first guess, which is generous for prose
GROWTH = 4
MARGIN = 128  # characters between the last token that is used and the cut, more than any token has
WORD_BREAK = re.compile(r"\S \S")


class Excerpt(NamedTuple):
    """The tokens of `text[start:stop]`, with no special ones."""

    encoding: tokenizers.Encoding
    start: int
    stop: int
    whole: bool


def excerpt(tokenizer: tokenizers.Tokenizer, text: str, count: int, from_end: bool) -> Excerpt:
    """Gives the text, or a part whose first (or last) `count` tokens are those of the whole."""
    size = count * CHARACTERS_A_TOKEN + 2 * MARGIN
    while 2 * size < len(text):
        start = len(text) - size if from_end else 0
        encoding = encoded(tokenizer, part := text[start : start + size])
        if len(encoding) > count and _is_settled(encoding, part, count, from_end):
            return Excerpt(encoding, start, start + size, False)
        size *= GROWTH
    return Excerpt(encoded(tokenizer, text), 0, len(text), True)


def encoded(
    tokenizer: tokenizers.Tokenizer, text: str, special: bool = False
) -> tokenizers.Encoding:
    """`encode` holds the GIL, which would stall a host's event loop. `encode_batch` does not, but
    it starts a pool of threads, so only long texts take it."""
    try:
        if len(text) < LONG:
            return tokenizer.encode(text, add_special_tokens=special)
        return tokenizer.encode_batch([text], add_special_tokens=special)[0]
    except Exception as error:  # it raises nothing narrower
        raise OfframpError(f"the model's tokenizer fails on this text: {error}") from error


def _is_settled(encoding: tokenizers.Encoding, part: str, count: int, from_end: bool) -> bool:
    """Whether a word ends between those tokens and the cut, so that the cut cannot change them.

    A tokenizer finds words from the left, as when it takes digits in threes. So before the last
    tokens only a space will do.
    """
    index = len(encoding) - count if from_end else count - 1
    begins, ends = encoding.token_to_chars(index) or (0, len(part))
    gap = part[:begins] if from_end else part[ends:]
    if len(gap) < MARGIN:
        return False
    if WORD_BREAK.search(gap):
        return True
    word, last = (encoding.token_to_word(at) or 0 for at in (index, len(encoding) - 1))
    return not from_end and last > word + 1
