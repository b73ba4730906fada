"""What the heads learn from: the fit rows, their splices and spans, and the model's outputs."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any, NamedTuple

import numpy as np

from offramp.calibrate.encoder.judge import count_rows
from offramp.data.rows import Row
from offramp.data.units import SEED
from offramp.export.encoder.backbone import Backbone
from offramp.export.encoder.heads.states import BYTES, StateFile
from offramp.graphs.encoder.stages import last_stage
from offramp.graphs.flops import encoder_flops
from offramp.graphs.spec import EncoderSpec
from offramp.progress import Bar
from offramp.runtime.backends.engine import Array
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import Query, Text
from offramp.runtime.inputs.tokenizer import Tokens
from offramp.runtime.tasks import Item, Task

MOST_TOKENS = 600_000
TOKENS_WITHOUT_HEADS = 30_000  # for int8 and pruning alone
MOST_BYTES = 3 << 30  # of their states, which lie on disk while the heads are trained
FEWEST_INPUTS = 20  # however long they are
# Splices fill what the real rows leave of this much work: 300,000 tokens of a DistilBERT.
FLOPS_BUDGET = 2.6e13
MOST_SPLICES_A_ROW = 8  # with spans
SPAN_SHARES = (0.12, 0.7)  # of a text
HELD_BACK = 0.15  # from the predictors, so that the confidences learn from unseen mistakes
CLOSE_ENOUGH = 0.05  # int8's mean error over the logits' spread, for it to stand in for fp32
PROBED_TOKENS, PROBED_ROWS = 2_000, (12, 64)  # that show whether it does
BATCH_SIZE = 16


class TokenLimits(NamedTuple):
    filled: (
        float  # the tokens that made-up rows fill the real ones up to. With 0, no states are kept.
    )
    real: float  # the most tokens of real rows


@dataclass(frozen=True)
class Examples:
    rows: list[Tokens]  # the real ones first
    items: list[Item]  # that the real rows came from
    owners: Array  # [rows]: the number of each one's input. A splice is an input of its own.
    held_back: Array  # [rows]
    logits: Array  # the model's own, as `Answers` has them
    states: StateFile
    precision: str  # in which the model ran

    @property
    def num_real(self) -> int:
        return count_rows(self.items)


def make_examples(
    backbone: Backbone, task: Task, given: Sequence[Row], file: IO[bytes], limits: TokenLimits
) -> Examples:
    """`given` come shuffled, and only the first are used. `file` takes the states."""
    spec, items, tokens = backbone.spec, [], 0
    for row in given:
        items.append(task.encode(row.input, row.where))
        tokens += sum(len(each.ids) for each in items[-1].rows)
        if tokens > limits.real and len(items) >= FEWEST_INPUTS:
            break
    cut = min(round(len(items) * (1 - HELD_BACK)), len(items) - 1)
    parts = slice(cut), slice(cut, len(items))
    seen, unseen = ([row for item in items[part] for row in item.rows] for part in parts)

    real = seen + unseen
    lengths = np.array([len(row.ids) for row in real])
    spare, rng = limits.filled - tokens, random.Random(SEED)
    made = [
        take(
            made_up(task, [row.input for row in given[part]], rows, rng, spans=rows is seen),
            MOST_SPLICES_A_ROW * len(rows),
            spare * len(rows) / len(real),
        )
        for part, rows in zip(parts, (seen, unseen), strict=True)
    ]
    added = [[row for splice in part for row in splice] for part in made]
    rows = real + added[0] + added[1]
    precision = "fp32"
    if limits.filled:
        precision = _fastest_alike(backbone, real[: _probed(lengths)])
        stages = backbone.stages(precision)
    else:  # no states are needed
        stages = [backbone.engine(last_stage(spec, 0))]
    states = StateFile(file, rows, spec.hidden_size)
    with Bar("Running the model on the fit rows and their splices", len(rows)) as progress:
        logits = states.record(stages, progress.update)
    if not np.isfinite(np.vstack(list(logits))).all():
        raise OfframpError("the model's own outputs are not finite on some rows")
    held_back = np.repeat([False, True] * 2, [len(x) for x in (seen, unseen, *added)])
    sizes = [len(item.rows) for item in items] + [len(splice) for part in made for splice in part]
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return Examples(rows, items, owners, held_back, logits, states, precision)


def token_limits(spec: EncoderSpec, lengths: Array, learns: bool) -> TokenLimits:
    """Gives the usual limits, for rows of such lengths. `learns`: heads or a student are wanted."""
    if not learns:
        return TokenLimits(0, TOKENS_WITHOUT_HEADS)
    most = min(MOST_TOKENS, MOST_BYTES // (BYTES * spec.hidden_size * len(spec.layers)))
    return TokenLimits(min(lengths.sum() * FLOPS_BUDGET / encoder_flops(spec, lengths), most), most)


def _probed(lengths: Array) -> int:
    return int(np.clip(np.searchsorted(lengths.cumsum(), PROBED_TOKENS), *PROBED_ROWS))


def _fastest_alike(backbone: Backbone, rows: Sequence[Tokens]) -> str:
    """The fastest precision whose outputs are like the original's."""
    exact, rounded = (
        np.vstack(list(backbone.whole(precision).run(rows, BATCH_SIZE).logits))
        for precision in ("fp32", "int8")
    )
    return "int8" if np.abs(rounded - exact).mean() < CLOSE_ENOUGH * exact.std(0).mean() else "fp32"


def made_up(
    task: Task, inputs: Sequence[Any], rows: Sequence[Tokens], rng: random.Random, spans: bool
) -> Iterator[list[Tokens]]:
    """Yields the rows of each splice or span. No confidence should learn from `spans`."""
    pictures = [row.patches for row in rows if row.patches is not None]
    while pictures:  # the top of one picture over the rest of another
        (first, second), at = rng.choices(pictures, k=2), rng.randrange(len(pictures[0]))
        yield [rows[0]._replace(patches=np.concatenate([first[:at], second[at:]]))]
    if isinstance(inputs[0], Query):
        inputs = [Text(query.text, each) for query in inputs for each in query.documents]
    texts = splices(inputs, rng)
    if spans and task.has_student and not task.info.pairs:
        parts = spans_of(inputs, rng)
        texts = chain.from_iterable(zip(texts, parts, parts, strict=False))
    for text in texts if rows else ():
        with suppress(OfframpError):  # such as one that the model's truncation cannot cut
            yield task.encode(text).rows if task.terms.labels else [task.tokenizer.encode(text)]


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


def spans_of(texts: Sequence[Text], rng: random.Random) -> Iterator[Text]:
    """Short parts of rows, without end. The model labels many of them for the price of one row."""
    while True:
        text, share = rng.choice(texts).text, math.exp(rng.uniform(*map(math.log, SPAN_SHARES)))
        start = rng.uniform(0, 1 - share)
        yield Text(text[_cut(text, start) : _cut(text, start + share)] or text)


def _cut(text: str, share: float) -> int:
    """Finds the place that far into the text, at a word's start if the script has spaces."""
    at = int(len(text) * share)
    return text.rfind(" ", 0, at) + 1 if " " in text else at


def take(made: Iterable[list[Tokens]], most_rows: float, most_tokens: float) -> list[list[Tokens]]:
    taken = []
    for rows in made:
        most_tokens -= sum(len(row.ids) for row in rows)
        most_rows -= len(rows)
        if min(most_tokens, most_rows) < 0:
            break
        taken.append(rows)
    return taken
