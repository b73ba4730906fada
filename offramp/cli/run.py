"""What `run` reads and prints: a line for each row, in the order of the input."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, cast

import click

from offramp.cli.colors import colored, legend
from offramp.data.queries import queries
from offramp.data.records import usable
from offramp.data.rows import Row, read_pairs, read_rows
from offramp.runtime.errors import OfframpError, warn
from offramp.runtime.generation.pipeline import DecoderPipeline
from offramp.runtime.inputs import parse_input
from offramp.runtime.model import Model, beyond_the_top, info_of, pipeline_of
from offramp.runtime.schema import Kind
from offramp.runtime.tasks.labels import printed

BATCHES_SORTED_TOGETHER = 16


def rows_of(
    kind: Kind,
    texts: Sequence[str],
    pairs: Sequence[str],
    data: Path | None,
    columns: Mapping[str, str],
) -> Iterator[Row]:
    if data is not None and kind == "queries":
        return queries(read_pairs(data, columns))
    if data is not None:
        return read_rows(data, {"group": ""} | dict(columns), kind)
    given = enumerate(zip(cycle(texts), pairs, strict=False) if pairs else texts, 1)
    each = True if kind == "queries" else kind
    rows = (Row(parse_input(item, each, f"TEXT {n}"), f"TEXT {n}") for n, item in given)
    return queries(rows) if kind == "queries" else rows


def prompted(rows: Iterator[Row], name: str) -> Iterator[Row]:
    return (replace(row, input={"text": row.input.text, "prompt_name": name}) for row in rows)


def print_answers(
    model: Model,
    rows: Iterator[Row],
    batch_size: int,
    max_new_tokens: int | None,
    color: bool,
    all_scores: bool = False,
) -> None:
    answered = _answered(model, rows, batch_size, max_new_tokens)
    if color:
        click.echo(legend(info_of(model).num_layers), err=True, color=True)
        for _, result in answered:
            click.echo(colored(cast(DecoderPipeline, pipeline_of(model)), result), color=True)
        return
    lines: Iterator[tuple[Any, dict[str, Any]]]
    if info_of(model).kind == "queries":
        lines = _by_pair(model, answered)
    else:
        lines = ((row.id, printed(result, all_scores)) for row, result in answered)
    for name, fields in lines:
        named = {} if usable(name, "the id (--column id= ignores it)") is None else {"id": name}
        click.echo(json.dumps(named | fields, default=str))


def _answered(
    model: Model, rows: Iterator[Row], batch_size: int, max_new_tokens: int | None
) -> Iterator[tuple[Row, Any]]:
    generates = info_of(model).task == "generation"
    answer: Any = (
        partial(model.generate, max_new_tokens=max_new_tokens) if generates else model.predict
    )
    while chunk := list(islice(rows, batch_size * BATCHES_SORTED_TOGETHER)):
        with naming([row.where for row in chunk]):
            results = answer([row.input for row in chunk], batch_size)
        yield from zip(chunk, results, strict=True)


@contextmanager
def naming(places: Sequence[str]) -> Iterator[None]:
    """The model names an input by its place in the call, and the user knows it by its line."""
    try:
        yield
    except OfframpError as error:
        message = re.sub(r"\binput (\d+)", lambda found: places[int(found[1])], str(error), count=1)
        raise OfframpError(message) from error


def _by_pair(
    model: Model, answered: Iterator[tuple[Row, Any]]
) -> Iterator[tuple[Any, dict[str, Any]]]:
    lines, longest = {}, 0
    for row, found in answered:
        longest = max(longest, len(found.order))
        for rank, index in enumerate(found.order, 1):
            place, name = row.members[index]
            fields = {
                "rank": rank,
                "score": found.scores[index],
                "exit_layer": found.exit_layers[index],
            }
            lines[place] = (
                name,
                fields | {x: True for x in ("truncated", "rerun") if getattr(found, x)},
            )
    if note := beyond_the_top(model.certificate, longest):
        warn(note)
    return (lines[place] for place in range(len(lines)))
