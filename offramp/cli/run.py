"""What `run` reads and prints: a line for each row, in the order of the input."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle, groupby, islice
from pathlib import Path
from typing import Any, cast

import click

from offramp.cli.colors import colored, legend
from offramp.data.queries import queries
from offramp.data.records import usable
from offramp.data.rows import Row, read_pairs, read_rows
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.errors import OfframpError
from offramp.runtime.generation.pipeline import DecoderPipeline
from offramp.runtime.inputs.parsing import parse_input
from offramp.runtime.model import Model, answers, info_of, pipeline_of
from offramp.runtime.tasks.labels import printed

BATCHES_SORTED_TOGETHER = 16


def rows_of(
    kind: Kind,
    texts: Sequence[str],
    pairs: Sequence[str],
    data: Path | None,
    columns: Mapping[str, str],
) -> Iterator[Row]:
    if data is not None and kind is Kind.QUERIES:
        return queries(read_pairs(data, columns, in_place=True))
    if data is not None:
        return read_rows(data, {"group": ""} | dict(columns), kind, in_place=True)
    given = enumerate(zip(cycle(texts), pairs, strict=False) if pairs else texts, 1)
    each = Kind.PAIRS if kind is Kind.QUERIES else kind
    rows = (Row(parse_input(item, each, f"TEXT {n}"), f"TEXT {n}") for n, item in given)
    return queries(rows) if kind is Kind.QUERIES else rows


def prompted(rows: Iterator[Row], name: str) -> Iterator[Row]:
    """A row's own `prompt_name` goes before this one, as in `Model.embed`."""
    for row in rows:
        own = getattr(row.input, "prompt_name", name)
        yield replace(row, input={"text": row.input.text, "prompt_name": own})


def print_answers(
    model: Model,
    rows: Iterator[Row],
    batch_size: int,
    max_new_tokens: int | None,
    color: bool,
    all_scores: bool = False,
    top_k: int | None = None,
) -> None:
    answered = _answered(model, rows, batch_size, max_new_tokens, top_k)
    if color:
        click.echo(legend(info_of(model).num_layers), err=True, color=True)
        for _, result in answered:
            click.echo(colored(cast(DecoderPipeline, pipeline_of(model)), result), color=True)
        return
    lines: Iterator[tuple[Any, dict[str, Any]]]
    if info_of(model).kind is Kind.QUERIES:
        lines = _by_pair(answered)
    else:
        lines = ((row.id, printed(result, all_scores)) for row, result in answered)
    for name, fields in lines:
        named = {} if usable(name, "the id (--column id= ignores it)") is None else {"id": name}
        click.echo(json.dumps(named | fields, default=str))


def _answered(
    model: Model,
    rows: Iterator[Row],
    batch_size: int,
    max_new_tokens: int | None,
    top_k: int | None,
) -> Iterator[tuple[Row, Any]]:
    for is_padding, alike in groupby(rows, lambda row: row.padding):
        while chunk := list(islice(alike, batch_size * BATCHES_SORTED_TOGETHER)):
            try:
                with naming([row.where for row in chunk]):
                    inputs = [row.input for row in chunk]
                    results = answers(model, inputs, batch_size, max_new_tokens, top_k)
            except OfframpError:
                if is_padding:  # it ends the file, so no answer moves up
                    return
                raise
            yield from zip(chunk, results, strict=True)


@contextmanager
def naming(places: Sequence[str]) -> Iterator[None]:
    """The model names an input by its place in the call, and the user knows it by its line."""
    try:
        yield
    except OfframpError as error:
        message = re.sub(r"\binput (\d+)", lambda found: places[int(found[1])], str(error), count=1)
        raise OfframpError(message) from error


def _by_pair(answered: Iterator[tuple[Row, Any]]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """A document beyond `top_k` keeps its line, with a null `rank` and `score`."""
    lines = {}
    for row, found in answered:
        ranks = {index: rank for rank, index in enumerate(found.order, 1)}
        for index, (place, name) in enumerate(row.members):
            fields = {
                "rank": ranks.get(index),
                "score": found.scores[index],
                "exit_layer": found.exit_layers[index],
            }
            lines[place] = name, fields | found.flags_of(index)
    return (lines[place] for place in range(len(lines)))
