"""What the heads learn from: the fit rows, splices of them, and the model's own outputs."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from offramp.data.rows import Row
from offramp.data.units import SEED
from offramp.export.backbone import Backbone
from offramp.graphs.flops import original_flops
from offramp.progress import bar
from offramp.runtime.engine import Array
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs import Query, Text
from offramp.runtime.loop import Chain
from offramp.runtime.tasks import Task
from offramp.runtime.tokenizer import Tokens

MOST_TOKENS = 600_000  # of real rows
# Splices fill what the real rows leave of this much work: 300,000 tokens of a DistilBERT.
FLOPS_BUDGET = 2.6e13
MOST_SPLICES_A_ROW = 6
HELD_BACK = 0.15  # from the predictors, so that the confidences learn from unseen mistakes
CLOSE_ENOUGH = 0.05  # int8's mean error over the logits' spread, for it to stand in for fp32
BATCH_SIZE = 16


@dataclass(frozen=True)
class Examples:
    rows: list[Tokens]  # the real ones first
    logits: Array  # as `Answers` has them
    num_real: int
    num_inputs: int  # that the real rows came from
    owners: Array  # [rows]: the number of each one's input. A splice is an input of its own.
    held_back: Array  # [rows]
    precision: str  # the fastest whose states are like the original's


def make_examples(backbone: Backbone, task: Task, given: Sequence[Row]) -> Examples:
    """`given` come shuffled, and only the first `num_inputs` are used."""
    items, tokens = [], 0
    for row in given:
        items.append(task.encode(row.input, row.where))
        if (tokens := tokens + sum(len(each.ids) for each in items[-1].rows)) > MOST_TOKENS:
            break
    cut = min(round(len(items) * (1 - HELD_BACK)), len(items) - 1)
    parts = slice(cut), slice(cut, len(items))
    seen, unseen = ([row for item in items[part] for row in item.rows] for part in parts)
    logits = _run(
        backbone.whole("fp32"), real := seen + unseen, "Running the model on the fit rows"
    )
    if not np.isfinite(flat := np.vstack(list(logits))).all():
        raise OfframpError("the model's own outputs are not finite on some rows")
    probe = np.vstack(list(backbone.whole("int8").run(real[:64], BATCH_SIZE).logits))
    close = np.abs(probe - flat[: len(probe)]).mean() < CLOSE_ENOUGH * flat.std(0).mean()
    precision = "int8" if close else "fp32"

    lengths = np.array([len(row.ids) for row in real])
    spare = tokens * (FLOPS_BUDGET / original_flops(backbone.spec, lengths) - 1)
    spare, rng = min(spare, MOST_TOKENS - tokens), random.Random(SEED)
    made = [
        _take(
            _mixed(task, [row.input for row in given[part]], rows, rng),
            MOST_SPLICES_A_ROW * len(rows),
            spare * len(rows) / len(real),
        )
        for part, rows in zip(parts, (seen, unseen), strict=True)
    ]
    if spliced := made[0] + made[1]:
        more = _run(backbone.whole(precision), spliced, "Running it on spliced rows")
        logits = np.concatenate([logits, more])
    held_back = np.repeat([False, True] * 2, [len(x) for x in (seen, unseen, *made)])
    sizes = [len(item.rows) for item in items] + [1] * len(spliced)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return Examples(real + spliced, logits, len(real), len(items), owners, held_back, precision)


def _mixed(
    task: Task, inputs: Sequence[Any], rows: Sequence[Tokens], rng: random.Random
) -> Iterator[Tokens]:
    pictures = [row.patches for row in rows if row.patches is not None]
    while pictures:  # the top of one picture over the rest of another
        (first, second), at = rng.choices(pictures, k=2), rng.randrange(len(pictures[0]))
        yield rows[0]._replace(patches=np.concatenate([first[:at], second[at:]]))
    if isinstance(inputs[0], Query):
        inputs = [Text(query.text, each) for query in inputs for each in query.documents]
    for text in splices(inputs, rng) if rows else ():
        with suppress(OfframpError):  # such as one that the model's truncation cannot cut
            yield task.tokenizer.encode(text)


def splices(texts: Sequence[Text], rng: random.Random) -> Iterator[Text]:
    """The start of one row and the end of another, without end.

    The model labels them itself, and they show a head what it makes of mixed evidence. A pair's
    two texts are cut at like places, so that they stay about as related as they were.
    """
    while True:
        first = rng.choice(texts)
        second = rng.choice(texts)
        stop = rng.random()
        start = rng.random()
        yield Text(
            *(
                a[: _cut(a, stop)] + b[_cut(b, start) :]
                for a, b in zip(first, second, strict=True)
                if a is not None and b is not None
            )
        )


def _cut(text: str, share: float) -> int:
    """That far into the text, at the start of a word where the script has spaces."""
    at = int(len(text) * share)
    return text.rfind(" ", 0, at) + 1 if " " in text else at


def _take(rows: Iterable[Tokens], most_rows: int, most_tokens: float) -> list[Tokens]:
    taken: list[Tokens] = []
    for row in rows:
        most_tokens -= len(row.ids)
        if most_tokens < 0 or len(taken) == most_rows:
            break
        taken.append(row)
    return taken


def _run(chain: Chain, rows: Sequence[Tokens], step: str) -> Array:
    with bar(step, len(rows)) as progress:
        return chain.run(rows, BATCH_SIZE, progress.update).logits
