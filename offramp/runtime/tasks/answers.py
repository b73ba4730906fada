"""Extractive question answering, with the defaults of transformers 4.57's pipeline."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.windows import overlap, windows_of
from offramp.runtime.tasks.base import OF_SCORES, Item, Task, scores_of, trimmed
from offramp.runtime.tasks.labels import Score

WINDOW = 384  # tokens
LONGEST_ANSWER = 15  # tokens
CANDIDATES = 12  # of each window; those with the same text add their scores


@dataclass(frozen=True, kw_only=True)
class Answer(Score):
    answer: str
    start: int
    end: int


class _Window(NamedTuple):
    first: int  # where the context begins in its row
    tokens: range  # the context's tokens that it holds


class _Context(NamedTuple):
    context: str
    encoding: tokenizers.Encoding  # of the context
    windows: list[_Window]


class Extract(Task):
    """Question answering. A context's windows leave together, once one is sure of its answer."""

    objective = "span"
    architecture = "ForQuestionAnswering"
    kind = Kind.PAIRS
    outputs = {"answer": "BYTES", "start": "INT32", "end": "INT32"} | OF_SCORES
    windows = row_groups = has_scores = True

    def encode(self, given: Text, where: str = "an input") -> Item:
        limit, template = self.info.tokenization.max_length, self.tokenizer.pair
        question = self.tokenizer.first_ids(given.text, limit)
        encoding = self.tokenizer.whole(context := given.text_pair or "")
        if not (ids := encoding.ids):
            return Item([], _Context(context, encoding, []))
        room, shared = limit - template.specials - len(question), overlap(limit)
        crowded = room < len(ids) and room <= shared  # the question leaves a window no way forward
        if cut := crowded and len(question) > (limit - shared) // 2:
            question = question[: (limit - shared) // 2]
            room = limit - template.specials - len(question)
        first, parts = template.start_of(1, [question]), windows_of(len(ids), room, limit, where)
        rows = [template.filled([question, ids[x.start : x.stop]], cut) for x in parts]
        windows = [_Window(first, each) for each in parts]
        return Item(rows, _Context(context, encoding, windows))

    def result(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> Answer:
        context, found = item.details.context, _candidates(item, logits)
        score, start, end = max(found, key=lambda span: span[0], default=(0.0, 0, 0))
        common: dict[str, Any] = {"exit_layer": max(depths, default=0), "truncated": item.truncated}
        return Answer(answer=context[start:end], start=start, end=end, score=score, **common)

    def gap(self, item: Item, logits: Sequence[Any], depths: Sequence[int]) -> float:
        """The logarithm of how many times likelier the answer is than the next."""
        scores = sorted((span[0] for span in _candidates(item, logits)), reverse=True)
        return math.log(scores[0] / scores[1]) if scores[1:] and scores[1] > 0 else math.inf

    def sureness(self, confidence: Array, active: Array, top_k: int) -> Array:
        best = np.where(active, confidence, -np.inf).max(-1, keepdims=True)
        return np.broadcast_to(best, confidence.shape)


def _candidates(item: Item, logits: Sequence[Any]) -> list[list[Any]]:
    """The score, start and end of each distinct text."""
    context, encoding, windows = item.details
    found: dict[str, list[Any]] = {}
    for window, each in zip(windows, logits, strict=True):
        for score, first, last in _spans(window, each):
            start, end = trimmed(context, *_whole_words(encoding, window.tokens, first, last))
            found.setdefault(context[start:end].lower(), [0.0, start, end])[0] += score
    return list(found.values())


def _spans(window: _Window, logits: Array) -> Iterator[tuple[float, int, int]]:
    """The likeliest first, each with the numbers of its first and last token in the context."""
    count = len(window.tokens)
    # The first token, which stands for "no answer", takes its share and is never chosen.
    among = np.concatenate([logits[:1], logits[window.first : window.first + count]])
    starts, ends = scores_of(among.T, "softmax")[:, 1:]
    padded = np.concatenate([ends, np.full(LONGEST_ANSWER - 1, np.nan, ends.dtype)])
    scores = starts[:, None] * np.lib.stride_tricks.sliding_window_view(padded, LONGEST_ANSWER)
    for index in np.argsort(-scores.ravel())[:CANDIDATES].tolist():  # NaN sorts last
        first, more = divmod(index, LONGEST_ANSWER)
        if (last := first + more) < count:
            yield float(scores[first, more]), window.tokens[first], window.tokens[last]


def _whole_words(encoding: Any, window: range, first: int, last: int) -> tuple[int, int]:
    """The characters of those tokens, and of the rest of their words within the window."""
    word_of = encoding.token_to_word
    while first - 1 in window and word_of(first - 1) == word_of(first):
        first -= 1
    while last + 1 in window and word_of(last + 1) == word_of(last):
        last += 1
    return encoding.token_to_chars(first)[0], encoding.token_to_chars(last)[1]
