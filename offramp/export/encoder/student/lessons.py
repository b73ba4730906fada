"""What the student learns from: the original's logits, and its inner states for each token.

It shares the heads' examples. Those that it has beyond them keep only what it needs, so that they
can be many more.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise

import numpy as np
import torch
from torch import Tensor

from offramp.calibrate.encoder.recording import starts_of
from offramp.data.rows import Row
from offramp.data.units import SEED
from offramp.export.encoder.backbone import Backbone
from offramp.export.encoder.heads.examples import Examples, made_up, take
from offramp.export.encoder.heads.states import Normalizer
from offramp.export.encoder.heads.training import final_norm
from offramp.progress import Bar
from offramp.runtime.backends.engine import Array, Engine
from offramp.runtime.encoder.packed import batches
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.tokenizer import Tokens
from offramp.runtime.tasks import Task

COMPONENTS = 64  # of a token's state
DEPTH_SHARE = 2 / 3  # of the layers have run, at the states that it learns
FITTED_TOKENS = 20_000  # that the components are found on
BATCH_SIZE, CHUNK = 128, 1_000  # rows, and inputs


class _Components:
    """Projects states onto their principal components. The largest are damped."""

    def __init__(self, sample: Tensor, norm: Normalizer) -> None:
        self._norm, self.width = norm, sample.shape[1]
        self._mean = (normed := norm(sample)).mean(0)
        variances, axes = torch.linalg.eigh((centred := normed - self._mean).T @ centred)
        floor = variances[-1] * 1e-6 + 1e-12
        self._axes = (axes / variances.clamp(min=floor) ** 0.25)[:, -COMPONENTS:]
        self._axes /= self(sample).std() + 1e-12

    def __call__(self, states: Tensor) -> Tensor:
        return torch.matmul(self._norm(states) - self._mean, self._axes)


@dataclass
class Lessons:
    """The lists have an entry for each row. For zero-shot, the first label's stands for all."""

    components: _Components
    depth: int  # of the states
    ids: list[Tensor] = field(default_factory=list)
    types: list[Tensor] = field(default_factory=list)
    states: list[Tensor] = field(default_factory=list)  # [tokens, components], in fp16
    logits: list[Array] = field(default_factory=list)  # for zero-shot, of all labels
    held_back: list[bool] = field(default_factory=list)
    real: int = 0  # the fit rows that were used

    def add(self, row: Tokens, states: Tensor, logits: Array, held_back: bool = False) -> None:
        self.ids.append(torch.tensor(row.ids, dtype=torch.int32))
        self.types.append(torch.tensor(row.types, dtype=torch.uint8))
        self.states.append(states.clamp(-100, 100).half())
        self.logits.append(logits.ravel())
        self.held_back.append(held_back)


def make_lessons(backbone: Backbone, task: Task, examples: Examples) -> Lessons:
    depth = max(1, int(DEPTH_SHARE * len(backbone.spec.layers)))
    step = len(task.terms.labels) or 1
    starts = np.arange(0, len(examples.rows) + 1, step)
    count = np.searchsorted(examples.states.lengths[starts[:-1]].cumsum(), FITTED_TOKENS) + 1
    components = _Components(examples.states.read(depth, starts[:-1][:count]), final_norm(backbone))
    lessons = Lessons(components, depth, real=len(examples.items))
    for start, stop in pairwise(starts):
        states = components(examples.states.read(depth, np.array([start])))
        logits, held_back = examples.logits[start:stop], bool(examples.held_back[start])
        lessons.add(examples.rows[start], states, logits, held_back)
    return lessons


def add_lessons(
    lessons: Lessons,
    backbone: Backbone,
    task: Task,
    examples: Examples,
    given: Sequence[Row],
    more_tokens: float,
) -> None:
    """`more_tokens` go to the fit rows that the heads had no room for, and then to made-up ones."""
    if more_tokens <= 0:
        return
    unused, step = given[lessons.real :], len(task.terms.labels) or 1
    real = take((task.encode(x.input, x.where).rows for x in unused), np.inf, more_tokens)
    lessons.real += len(real)
    flags = [
        *examples.held_back[starts_of(examples.items)[:-1]],
        *[False] * (lessons.real - len(examples.items)),
    ]
    seen = [row.input for row, held_back in zip(given, flags, strict=False) if not held_back]
    made = made_up(task, seen, examples.rows, random.Random(SEED + len(lessons.ids)), spans=True)
    inputs, stages = chain(real, made), backbone.stages(examples.precision)
    with Bar("Labelling more rows for the student", int(more_tokens), "token") as progress:
        for chunk in _chunks(inputs, more_tokens):
            rows = [row for each in chunk for row in each]
            logits, by_row = _labelled(stages, lessons, rows, progress)
            for at in range(0, len(rows), step):
                lessons.add(rows[at], by_row[at], logits[at : at + step])


def _labelled(
    stages: Sequence[Engine], lessons: Lessons, rows: Sequence[Tokens], progress: Bar
) -> tuple[Array, dict[int, Tensor]]:
    """Gives the rows' logits, and the components of each one's states at the lessons' depth."""
    logits, states, components = dict[int, Array](), dict[int, Tensor](), lessons.components
    for positions, state in batches(rows, BATCH_SIZE):
        for done, stage in enumerate(stages, 1):
            state |= stage.run(state)
            if done == lessons.depth:
                found = components(torch.from_numpy(state["hidden"][:, : components.width]))
                states |= zip(positions, found.split(state["lengths"].tolist()), strict=True)
        logits |= zip(positions, state["logits"], strict=True)
        progress.update(sum(len(rows[at].ids) for at in positions))
    if not np.isfinite(stacked := np.array([logits[n] for n in range(len(rows))])).all():
        raise OfframpError("the model's own outputs are not finite on some rows")
    return stacked, states


def _chunks(inputs: Iterator[list[Tokens]], tokens: float) -> Iterator[list[list[Tokens]]]:
    while chunk := take(islice(inputs, CHUNK), np.inf, tokens):
        yield chunk
        tokens -= sum(len(row.ids) for each in chunk for row in each)
        if len(chunk) < CHUNK:
            return
