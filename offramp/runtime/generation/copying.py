"""Drafts by copying what followed the text's last tokens, where they stood before.

This is prompt lookup decoding (Saxena, 2023), with a longer draft after a longer match.
"""

import sys
from collections.abc import Sequence

LONGEST_MATCH = 6  # tokens


class Copier:
    """Tokens are kept as characters too, so that `str.rfind` does the search."""

    def __init__(self, source: Sequence[int]) -> None:
        self._tokens = list(source)
        self._text = _characters(source)

    def extend(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens
        self._text += _characters(tokens)

    def match(self) -> tuple[int, int]:
        """The length of the longest match, and where the tokens after its latest use begin."""
        text, found = self._text, (0, 0)
        for length in range(1, LONGEST_MATCH + 1):
            if (at := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                break
            found = length, at + length
        return found

    def following(self, start: int, count: int) -> list[int]:
        """Where the copy reaches the end of the text, it goes on from its own start."""
        copied = self._tokens[start : start + count]
        return (copied * count)[:count]

    def draft(self, lengths: Sequence[int], most: int) -> list[int]:
        """`lengths` has the tokens to draft after a match of one token, of two, and so on."""
        if not lengths:
            return []
        length, start = self.match()
        count = lengths[min(length, len(lengths)) - 1] if length else 0
        return self.following(start, min(count, most))


def _characters(tokens: Sequence[int]) -> str:
    return "".join(chr(token % sys.maxunicode) for token in tokens)
