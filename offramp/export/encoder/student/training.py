"""Trains the student, and stores it.

No weight belongs to one token. A token enters through one linear map of the model's own embedding,
which is applied to the whole vocabulary when the student is stored.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from offramp.export.encoder.backbone import Backbone
from offramp.export.encoder.heads.confidence import fit_temperature
from offramp.export.encoder.heads.parallel import Noise, seeded
from offramp.export.encoder.heads.readout import POOLS, STATE_WIDTH, Pooler, store_map
from offramp.export.encoder.heads.teacher import Teacher
from offramp.export.encoder.heads.training import fit_meta
from offramp.export.encoder.student.lessons import COMPONENTS, Lessons
from offramp.graphs.spec import StudentSpec
from offramp.graphs.weights import WeightStore, read_weight
from offramp.progress import Bar
from offramp.runtime.bundle.schema import Terms
from offramp.runtime.tasks import Task

WIDTH, CONVOLUTIONS = 96, 3
DROPOUT = 0.15
STATE_WEIGHT = 8.0  # of the error in the original's inner states, beside that in its logits
BATCH_TOKENS, FEWEST_ROWS = 1_600, 8
LEARNING_RATE, WEIGHT_DECAY = 4e-3, 0.3
FEWEST_STEPS, USUAL_STEPS = 20, 600  # batches shrink to give it the latter
MOST_EPOCHS = 12


class StudentNetwork(nn.Module):
    """The torch twin of `offramp.graphs.encoder.student`, on packed tokens."""

    def __init__(self, embeddings: Tensor, types: int, hidden_size: int, teacher: Teacher) -> None:
        super().__init__()
        self.embeddings = embeddings.sub_(embeddings.mean(0)).div_(embeddings.std() + 1e-12)
        width = min(WIDTH, math.ceil(embeddings.shape[1] / POOLS) * POOLS)
        self.words = nn.Linear(embeddings.shape[1], width)
        self.types = nn.Parameter(torch.zeros(types, width)) if types > 1 else None
        self.pooler, self.noise = Pooler(width, CONVOLUTIONS), Noise()
        # This only guides the training. It leads from each token to the original's state.
        self.guess = nn.Linear(width, min(COMPONENTS, hidden_size))
        self.output = nn.Linear(STATE_WIDTH, teacher.logits.shape[1])
        # Sharper targets than the original's own would teach the answers, and not the scores.
        self.scale = max(teacher.scale(), min(float(teacher.logits.std(0).mean()) / 2, 1))
        self.centre = teacher.logits.mean(0)

    def folded_output(self) -> tuple[Tensor, Tensor]:
        return self.output.weight * self.scale, self.output.bias * self.scale + self.centre

    def forward(self, lessons: Lessons, chosen: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Gives the convolved tokens, and each input's state and logits."""
        distinct, places = torch.cat([lessons.ids[i] for i in chosen]).unique(return_inverse=True)
        x = functional.embedding(places, self.words(self.embeddings[distinct]))
        if self.types is not None:
            types = torch.cat([lessons.types[i] for i in chosen])
            x = x + functional.embedding(types.long(), self.types)
        lengths = torch.tensor([len(lessons.ids[i]) for i in chosen])
        tokens, pooled = self.pooler(self.noise.dropout(x, DROPOUT, self.training), lengths)
        state = functional.gelu(pooled)
        return tokens, state, functional.linear(state, *self.folded_output())


def train_student(
    backbone: Backbone, task: Task, lessons: Lessons, margin: float | None, tokens: float
) -> StudentSpec:
    """It sees about so many `tokens`, over all epochs."""
    teacher, embedding = _teacher(task, lessons, margin), backbone.spec.embedding
    seen, unseen = (np.flatnonzero(np.equal(lessons.held_back, x)) for x in (False, True))
    types = embedding.types.shape[0] if embedding.types and task.info.pairs else 1
    words = torch.from_numpy(read_weight(backbone.folder, embedding.words))
    with seeded():
        network = StudentNetwork(words, types, backbone.spec.hidden_size, teacher)
    _train(network, lessons, torch.from_numpy(seen), teacher, tokens)
    with torch.no_grad():
        parts = (
            network.eval()(lessons, x.tolist())[1:] for x in torch.from_numpy(unseen).split(64)
        )
        state, logits = map(torch.cat, zip(*parts, strict=True))
    meta = fit_meta(state, logits, wanted := teacher.wanted(unseen), teacher)
    for earlier in backbone.folder.glob("weights.student.*"):
        earlier.unlink()
    weights = WeightStore(backbone.folder, "weights.student")
    with torch.no_grad():
        return StudentSpec(
            words=weights.add(network.words(network.embeddings).numpy(), "float16"),
            types=None if network.types is None else weights.add(network.types.numpy()),
            **network.pooler.stored(weights),
            output=store_map(weights, *network.folded_output()),
            meta=meta.stored(weights),
            temperature=fit_temperature(logits, wanted, teacher),
            terms=Terms(labels=task.terms.labels, hypothesis=task.terms.hypothesis),
        )


def _teacher(task: Task, lessons: Lessons, margin: float | None) -> Teacher:
    """To the student, a zero-shot model is a classifier with one output for each label."""
    logits = torch.from_numpy(np.array(lessons.logits))
    if task.terms.labels:
        return Teacher("classification", "softmax", None, logits.log_softmax(1))
    return Teacher(task.info.task, task.info.activation, margin, logits)


def _train(
    network: StudentNetwork, lessons: Lessons, seen: Tensor, teacher: Teacher, tokens: float
) -> None:
    length = float(np.mean([len(lessons.ids[i]) for i in seen.tolist()]))
    rows = min(tokens / length, MOST_EPOCHS * len(seen))  # in all epochs
    size = min(round(max(min(BATCH_TOKENS / length, rows / USUAL_STEPS), FEWEST_ROWS)), len(seen))
    steps = max(int(rows / size), FEWEST_STEPS)
    epochs = math.ceil(steps * size / len(seen))
    order = torch.cat([seen[network.noise.rng.permutation(len(seen))] for _ in range(epochs)])
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps, pct_start=0.1)
    with Bar("Training the student", steps, "step") as progress:
        for batch in order.split(size)[:steps]:
            convolved, _, logits = network(lessons, chosen := batch.tolist())
            states = torch.cat([lessons.states[i] for i in chosen]).float()
            loss = teacher.loss(logits, teacher.logits[batch], network.scale)
            optimizer.zero_grad()
            (loss + STATE_WEIGHT * functional.mse_loss(network.guess(convolved), states)).backward()
            optimizer.step()
            schedule.step()
            progress.update()
