"""Inputs that a user's rows may lack, on which an export is compared with the original too."""

from collections.abc import Iterator, Sequence
from typing import Any

from offramp.data.rows import Row
from offramp.runtime.inputs.parsing import Picture, Query, Text

# Of the largest value compared, or of 1 if that is more. Rounding is about 1e-6.
LIMIT = 2e-4
COMPUTED_TOKENS = 1_024  # of a probe that the models run; a longer one is only tokenized
MOST_WORDS = 20_000
ODD = "  Café, NAÏVE 東京 🙂\n\tx"


def probes(
    rows: Sequence[Row], tokenizer: Any, max_length: int, embedded: int | None = None
) -> Iterator[Row]:
    """Yields inputs like `rows` that are empty, odd, full of control tokens, or too long.

    Where `embedded` is given, the control tokens are those with an id below it.
    """
    given = rows[0].input
    if isinstance(given, Picture):
        return
    words = " ".join(row.input.text[:1000] for row in rows[:20]).split() or ["a"]

    def text_of(count: int) -> str:
        return " ".join((words * (count // len(words) + 1))[:count])

    special = zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)
    controls = [token for token, number in special if embedded is None or number < embedded]
    awkward = {
        "an empty text": "",
        "a text with odd characters": ODD,
        "a text with control tokens": " ".join([words[0], *controls[:8]]),
        "a text past the token limit": text_of(min(max_length + 8, MOST_WORDS)),
    }
    if max_length > COMPUTED_TOKENS:
        awkward["a long text"] = text_of(COMPUTED_TOKENS // 4)
    for where, text in awkward.items():
        if isinstance(given, Query):
            yield Row(Query(text_of(3), (text, text_of(5))), where)
        elif any(row.input.text_pair for row in rows):
            yield Row(Text(text_of(3), text), where)
        else:
            yield Row(Text(text), where)
