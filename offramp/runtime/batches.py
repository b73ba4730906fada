"""Batches of packed rows: every row's tokens end to end, with no padding."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from offramp.runtime.engine import Array
from offramp.runtime.tokenizer import Tokens

# Rows times the longest row. Bounds a batch's scratch memory whatever `batch_size` is.
MAX_BATCH_TOKENS = 4096

State = dict[str, Array]


def batches(rows: Sequence[Tokens], batch_size: int) -> Iterator[tuple[Array, State]]:
    """Yield positions in `rows`, and those rows packed."""
    for chosen in by_length(rows, batch_size, MAX_BATCH_TOKENS):
        yield np.array(chosen), pack([rows[i] for i in chosen])


def by_length(rows: Sequence[Tokens], batch_size: int, most_tokens: int) -> Iterator[list[int]]:
    """Yield positions in `rows`, so that rows of like length go together."""
    order = sorted(range(len(rows)), key=lambda i: -len(rows[i].ids))
    start = 0
    while start < len(order):
        fitting = max(1, most_tokens // len(rows[order[start]].ids))
        chosen = order[start : start + min(batch_size, fitting)]
        yield chosen
        start += len(chosen)


def pack(rows: Sequence[Tokens]) -> State:
    return {
        "input_ids": np.fromiter(chain.from_iterable(row.ids for row in rows), np.int64),
        "token_type_ids": np.fromiter(chain.from_iterable(row.types for row in rows), np.int64),
        "lengths": np.array([len(row.ids) for row in rows], np.int64),
    }


def select(state: State, keep: Array) -> State:
    """The hidden state of the rows where `keep` [rows] is true."""
    lengths = state["lengths"]
    return {"hidden": state["hidden"][np.repeat(keep, lengths)], "lengths": lengths[keep]}
