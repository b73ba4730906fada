"""Trains an exit head after every layer but the last, and stores it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offramp.calibrate.encoder.judge import differs
from offramp.export.encoder.backbone import Backbone
from offramp.export.encoder.heads.confidence import Meta, fit_temperature, meta_features, train_meta
from offramp.export.encoder.heads.parallel import seeded, side_by_side
from offramp.export.encoder.heads.predictor import TOKENS_SEEN, Predictor, train_predictor
from offramp.export.encoder.heads.readout import store_map
from offramp.export.encoder.heads.states import StateFile, States
from offramp.export.encoder.heads.teacher import Teacher
from offramp.graphs.spec import ExitHead, Kernel, Linear, Weight
from offramp.graphs.weights import WeightStore, read_weight
from offramp.progress import Bar
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.losses.table import MARGIN
from offramp.runtime.tasks import TASKS, scores_of

MOST_META_ROWS = 20_000


class Trained(NamedTuple):
    """The trained heads and their torch twins, by the depth that they read."""

    heads: dict[int, ExitHead]
    predictors: dict[int, Predictor]


def train_heads(
    backbone: Backbone,
    file: StateFile,
    held_back: Array,
    teacher: Teacher,
    stem: str = "weights.heads",
    starts: Mapping[int, Predictor] | None = None,
    tokens: float = TOKENS_SEEN,
    meanwhile: Callable[[], None] = lambda: None,
) -> Trained:
    """`starts` are the original's, where the states are a pruned copy's.

    Each head sees so many `tokens`. `meanwhile` takes one of the cores for as long as it runs.
    """
    spec, depths = backbone.spec, range(1, len(backbone.spec.layers))
    weights, norm = WeightStore(backbone.folder, stem), final_norm(backbone)
    seen, unseen = np.flatnonzero(~held_back), np.flatnonzero(held_back)
    own = _own_classifier(backbone) if TASKS[teacher.task].kind is Kind.IMAGES else None

    def train(depth: int) -> tuple[Predictor, Meta | None, float | None]:
        states = States(file, depth, norm, spec.layers[depth - 1].attention.causal)
        start = starts[depth] if starts else None
        predictor = train_predictor(states, seen, unseen, teacher, own, start, tokens)
        state, logits = predictor.on_all(states, unseen)
        logits, wanted = (teacher.choices(x, unseen) for x in (logits, teacher.wanted(unseen)))
        meta = None if TASKS[teacher.task].row_groups else fit_meta(state, logits, wanted, teacher)
        progress.update()
        return predictor, meta, fit_temperature(logits, wanted, teacher)

    with Bar("Training exit heads", len(depths), "head") as progress:
        trained = side_by_side([partial(train, n) for n in depths], backbone.threads, meanwhile)
    found = Trained({}, {})
    for depth, parts in zip(depths, trained, strict=True):
        found.heads[depth] = store_head(*parts, weights).model_copy(
            update={"norm": spec.final_norm}
        )
        found.predictors[depth] = parts[0]
    return found


def store_head(
    predictor: Predictor, meta: Meta | None, temperature: float | None, weights: WeightStore
) -> ExitHead:
    linear = partial(store_map, weights)

    def kernel(layer: torch.nn.Linear) -> Kernel:
        weight = layer.weight.unflatten(1, (-1, layer.out_features)).transpose(1, 2)
        arrays = (weights.add(each.numpy(force=True)) for each in (weight, layer.bias))
        return Kernel(weight=next(arrays), bias=next(arrays))

    pools, skip = predictor.pools, predictor.folded_skip()
    return ExitHead(
        tokens=linear(*predictor.tokens.folded()) if pools else None,
        **(predictor.pooler.stored(weights) if pools else {"pooling": None, "pooled": None}),
        first=linear(*predictor.first.folded()),
        reads_last=predictor.reads_last,
        output=linear(*predictor.folded_output()),
        skip=linear(*skip) if skip else None,
        mean_share=(predictor.mix()[1] / predictor.mix().sum()).item() if skip else None,
        neighbours=None if pools else kernel(predictor.neighbours),
        meta=meta.stored(weights) if meta else None,
        temperature=temperature,
    )


def fit_meta(state: Tensor, logits: Tensor, wanted: Tensor, teacher: Teacher) -> Meta:
    if len(state) > MOST_META_ROWS:
        state, logits, wanted = (
            x[:: -(-len(state) // MOST_META_ROWS)] for x in (state, logits, wanted)
        )
    found, original = (scores_of(x.numpy(), teacher.activation) for x in (logits, wanted))
    same = ~differs(teacher.task, found, original, teacher.margin or 0.0)
    if teacher.objective != "regression":  # the default loss looks at the scores too
        same &= (np.abs(found - original).max(1) <= MARGIN) & (
            found.argmax(1) == original.argmax(1)
        )
    with seeded():
        return train_meta(meta_features(state, logits, teacher), torch.from_numpy(same), teacher)


def final_norm(backbone: Backbone) -> Callable[[Tensor], Tensor]:
    if (norm := backbone.spec.final_norm) is None:
        return lambda x: x
    weight = _tensor(backbone, norm.weight)
    if norm.bias is None:
        return lambda x: torch.nn.functional.rms_norm(x, weight.shape, weight, norm.epsilon)
    bias = _tensor(backbone, norm.bias)
    return lambda x: torch.nn.functional.layer_norm(x, weight.shape, weight, bias, norm.epsilon)


def _own_classifier(backbone: Backbone) -> tuple[Tensor, Tensor]:
    """Gives the model's classifier. A few hundred pictures cannot teach a thousand classes."""
    classifier, width = backbone.spec.classifier, backbone.spec.hidden_size
    assert isinstance(classifier, Linear)
    weight = _tensor(backbone, classifier.weight)
    return weight[:width].T * (len(weight) // width), _tensor(backbone, classifier.bias)


def _tensor(backbone: Backbone, weight: Weight | None) -> Tensor:
    return torch.from_numpy(read_weight(backbone.folder, weight))
