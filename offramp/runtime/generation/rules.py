"""The generation config's rules, as inputs of the vocabulary's graph.

They follow transformers' logits processors, whose history of a decoder-only model includes the
prompt.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from offramp.runtime.backends.engine import Array
from offramp.runtime.generation.schema import Rules


class History(NamedTuple):
    source: list[int]  # the model's input
    tokens: list[int]  # what the decoder has read and written
    generated: int  # how many of those it has written
    limit: int  # and how many it may


RuleEncoder = Callable[[Rules, int, Sequence[History]], dict[str, Array]]  # `masks` or `lists`


def masks(rules: Rules, size: int, rows: Sequence[History]) -> dict[str, Array]:
    """`penalty` and `bans` for each row's next token. Each is [rows, size], if a rule needs it."""
    found = {}
    if rules.penalizes:
        found["penalty"] = penalty = np.ones((len(rows), size), np.float32)
        for index, row in enumerate(rows):
            penalty[index, row.tokens] = rules.repetition_penalty
    if rules.bans:
        found["bans"] = bans = np.zeros((len(rows), size), np.float32)
        for index, row in enumerate(rows):
            if (forced := forced_token(rules, row)) is None:
                bans[index, _banned(rules, row)] = -np.inf
            else:
                bans[index] = -np.inf
                bans[index, forced] = 0
    return found


def lists(rules: Rules, size: int, rows: Sequence[History]) -> dict[str, Array]:
    """What `masks` says, as tokens: `repeated` and `banned` [rows, n], and `forced` [rows].

    `size`, which is no token, fills the spare places.
    """

    def stacked(by_row: list[list[int]]) -> Array:
        found = np.full((len(by_row), max(map(len, by_row))), size, np.int32)
        for line, tokens in zip(found, by_row, strict=True):
            line[: len(tokens)] = tokens
        return found

    found = {"repeated": stacked([row.tokens for row in rows])} if rules.penalizes else {}
    if rules.bans:
        forced = [forced_token(rules, row) for row in rows]
        found["forced"] = np.array([size if each is None else each for each in forced], np.int32)
        found["banned"] = stacked([_banned(rules, row) for row in rows])
    return found


def named(rules: Rules) -> int:
    """How many of the banned tokens the rules can name by themselves."""
    own = rules.suppress_tokens, rules.begin_suppress_tokens, rules.eos_token_id
    return sum(map(len, own)) + len(rules.bad_words_ids)


def forced_token(rules: Rules, row: History) -> int | None:
    if row.generated == row.limit - 1 and rules.forced_eos_token_id is not None:
        return rules.forced_eos_token_id
    return rules.forced_bos_token_id if len(row.tokens) == 1 else None


def is_unfinished(rules: Rules, tokens: Sequence[int], limit: int) -> bool:
    """Says whether the limit ended a text. A stop token that the limit forced does not count."""
    forced = len(tokens) == limit and rules.forced_eos_token_id is not None
    return forced or tokens[-1] not in rules.eos_token_id


def _banned(rules: Rules, row: History) -> list[int]:
    tokens, generated = row.tokens, row.generated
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


def _completing(tokens: list[int], known: list[int], size: int) -> list[int]:
    """The tokens that would end an n-gram of `known`."""
    if not size or len(known) < size or len(tokens) < size - 1:
        return []
    if size == 1:
        return list(known)
    start = tokens[1 - size :]
    ends = (i for i in range(size - 1, len(known)) if known[i - 1] == start[-1])
    return [known[i] for i in ends if known[i + 1 - size : i] == start]
