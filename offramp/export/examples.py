"""What the heads learn from: the fit rows, splices of them, and the model's own outputs."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from offramp.calibrate.encoder.judge import count_rows
from offramp.data.rows import Row
from offramp.data.units import SEED
from offramp.export.backbone import Backbone
from offramp.export.states import BYTES, StateFile
from offramp.graphs.flops import original_flops
from offramp.graphs.spec import EncoderSpec
from offramp.graphs.stages import last_stage
from offramp.progress import bar
from offramp.runtime.engine import Array
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs import Query, Text
from offramp.runtime.tasks import Item, Task
from offramp.runtime.tokenizer import Tokens

MOST_TOKENS = 600_000
TOKENS_WITHOUT_HEADS = 30_000  # for int8 and pruning alone
MOST_BYTES = 3 << 30  # of their states, which lie on disk while the heads are trained
FEWEST_INPUTS = 20  # however long they are
# Splices fill what the real rows leave of this much work: 300,000 tokens of a DistilBERT.
FLOPS_BUDGET = 2.6e13
MOST_SPLICES_A_ROW = 6
HELD_BACK = 0.15  # from the predictors, so that the confidences learn from unseen mistakes
CLOSE_ENOUGH = 0.05  # int8's mean error over the logits' spread, for it to stand in for fp32
PROBED_TOKENS, PROBED_ROWS = 2_000, (12, 64)  # that show whether it does
BATCH_SIZE = 16


@dataclass(frozen=True)
class Examples:
    rows: list[Tokens]  # the real ones first
    items: list[Item]  # that the real rows came from
    owners: Array  # [rows]: the number of each one's input. A splice is an input of its own.
    held_back: Array  # [rows]
    logits: Array  # the model's own, as `Answers` has them
    states: StateFile

    @property
    def num_real(self) -> int:
        return count_rows(self.items)


def make_examples(
    backbone: Backbone, task: Task, given: Sequence[Row], file: IO[bytes]
) -> Examples:
    """`given` come shuffled, and only the first are used. `file` takes the states."""
    spec, items, tokens = backbone.spec, [], 0
    _, most = token_limits(spec, np.ones(1, int), task)
    for row in given:
        items.append(task.encode(row.input, row.where))
        tokens += sum(len(each.ids) for each in items[-1].rows)
        if tokens > most and len(items) >= FEWEST_INPUTS:
            break
    cut = min(round(len(items) * (1 - HELD_BACK)), len(items) - 1)
    parts = slice(cut), slice(cut, len(items))
    seen, unseen = ([row for item in items[part] for row in item.rows] for part in parts)

    real = seen + unseen
    lengths = np.array([len(row.ids) for row in real])
    spare, rng = token_limits(spec, lengths, task)[0] - tokens, random.Random(SEED)
    made = [
        _take(
            _mixed(task, [row.input for row in given[part]], rows, rng),
            MOST_SPLICES_A_ROW * len(rows),
            spare * len(rows) / len(real),
        )
        for part, rows in zip(parts, (seen, unseen), strict=True)
    ]
    added = [[row for splice in part for row in splice] for part in made]
    rows = real + added[0] + added[1]
    if task.exits:
        stages = backbone.stages(_fastest_alike(backbone, real[: _probed(lengths)]))
    else:  # no states are needed
        stages = [backbone.engine(last_stage(spec, 0))]
    states = StateFile(file, rows, spec.hidden_size)
    with bar("Running the model on the fit rows and their splices", len(rows)) as progress:
        logits = states.record(stages, progress.update)
    if not np.isfinite(np.vstack(list(logits))).all():
        raise OfframpError("the model's own outputs are not finite on some rows")
    held_back = np.repeat([False, True] * 2, [len(x) for x in (seen, unseen, *added)])
    sizes = [len(item.rows) for item in items] + [len(splice) for part in made for splice in part]
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return Examples(rows, items, owners, held_back, logits, states)


def token_limits(spec: EncoderSpec, lengths: Array, task: Task) -> tuple[float, int]:
    """For rows of such lengths: the tokens that splices fill up to, and the most of real rows."""
    if not task.exits:
        return 0, TOKENS_WITHOUT_HEADS
    most = min(MOST_TOKENS, MOST_BYTES // (BYTES * spec.hidden_size * len(spec.layers)))
    return min(lengths.sum() * FLOPS_BUDGET / original_flops(spec, lengths), most), most


def _probed(lengths: Array) -> int:
    return int(np.clip(np.searchsorted(lengths.cumsum(), PROBED_TOKENS), *PROBED_ROWS))


def _fastest_alike(backbone: Backbone, rows: Sequence[Tokens]) -> str:
    """The fastest precision whose outputs are like the original's."""
    exact, rounded = (
        np.vstack(list(backbone.whole(precision).run(rows, BATCH_SIZE).logits))
        for precision in ("fp32", "int8")
    )
    return "int8" if np.abs(rounded - exact).mean() < CLOSE_ENOUGH * exact.std(0).mean() else "fp32"


def _mixed(
    task: Task, inputs: Sequence[Any], rows: Sequence[Tokens], rng: random.Random
) -> Iterator[list[Tokens]]:
    """The rows of each splice."""
    pictures = [row.patches for row in rows if row.patches is not None]
    while pictures:  # the top of one picture over the rest of another
        (first, second), at = rng.choices(pictures, k=2), rng.randrange(len(pictures[0]))
        yield [rows[0]._replace(patches=np.concatenate([first[:at], second[at:]]))]
    if isinstance(inputs[0], Query):
        inputs = [Text(query.text, each) for query in inputs for each in query.documents]
    for text in splices(inputs, rng) if rows else ():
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


def _cut(text: str, share: float) -> int:
    """That far into the text, at the start of a word where the script has spaces."""
    at = int(len(text) * share)
    return text.rfind(" ", 0, at) + 1 if " " in text else at


def _take(made: Iterable[list[Tokens]], most_rows: int, most_tokens: float) -> list[list[Tokens]]:
    taken = []
    for rows in made:
        most_tokens -= sum(len(row.ids) for row in rows)
        most_rows -= len(rows)
        if min(most_tokens, most_rows) < 0:
            break
        taken.append(rows)
    return taken
