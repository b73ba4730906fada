"""The generation config's rules, as inputs of the vocabulary's graph.

They follow transformers' logits processors, whose history of a decoder-only model includes the
prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from offramp.runtime.engine import Array
from offramp.runtime.generation.schema import Rules


@dataclass(slots=True)
class History:
    source: Sequence[int]  # the model's input
    tokens: list[int]  # what the decoder has read and written


def masks(
    rules: Rules, size: int, rows: Sequence[History], generated: int, max_new_tokens: int
) -> dict[str, Array]:
    """`penalty` and `bans`, each [rows, size], for the token that follows `generated` others."""
    penalty, bans = np.ones((len(rows), size), np.float32), np.zeros((len(rows), size), np.float32)
    for index, row in enumerate(rows):
        if rules.penalizes:
            penalty[index, row.tokens] = rules.repetition_penalty
        forced = rules.forced_bos_token_id if len(row.tokens) == 1 else None
        if generated == max_new_tokens - 1 and rules.forced_eos_token_id is not None:
            forced = rules.forced_eos_token_id
        if forced is None:
            bans[index, _banned(rules, row, generated)] = -np.inf
        else:
            bans[index] = -np.inf
            bans[index, forced] = 0
    return {"penalty": penalty, "bans": bans}


def _banned(rules: Rules, row: History, generated: int) -> list[int]:
    tokens = row.tokens
    banned = [
        *rules.suppress_tokens,
        *_completing(tokens, tokens, rules.no_repeat_ngram_size),
        *_completing(tokens, row.source, rules.encoder_no_repeat_ngram_size),
    ]
    if len(tokens) < rules.min_length or generated < rules.min_new_tokens:
        banned += rules.eos_token_id
    if generated == int(rules.forced_bos_token_id is not None and len(tokens) - generated == 1):
        banned += rules.begin_suppress_tokens
    for *start, end in rules.bad_words_ids:
        if tokens[len(tokens) - len(start) :] == start and (start or end not in rules.eos_token_id):
            banned.append(end)
    return banned


def _completing(tokens: list[int], known: Sequence[int], size: int) -> list[int]:
    """The tokens that would end an n-gram of `known`."""
    if not size or len(known) < size or len(tokens) < size - 1:
        return []
    grams = np.lib.stride_tricks.sliding_window_view(np.asarray(known), size)
    matching = (grams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(1)
    return list(grams[matching, -1])
