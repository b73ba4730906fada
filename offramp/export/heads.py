"""Trains an exit head after every layer but the last, and stores it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offramp.calibrate.losses import differs
from offramp.data.units import SEED
from offramp.export.backbone import Backbone
from offramp.export.confidence import Meta, fit_temperature, meta_features, train_meta
from offramp.export.openmp import small_steps
from offramp.export.predictor import Predictor, train_predictor
from offramp.export.states import StateFile, States
from offramp.export.teacher import Teacher
from offramp.graphs.spec import ExitHead, Kernel, Linear, Mlp, Weight
from offramp.graphs.weights import WeightStore, read_weight
from offramp.progress import bar
from offramp.runtime.engine import Array
from offramp.runtime.tasks import TASKS, scores_of

MOST_META_ROWS = 20_000


class Trained(NamedTuple):
    """By the depth that they read."""

    heads: dict[int, ExitHead]
    predictors: dict[int, Predictor]


@small_steps()
def train_heads(
    backbone: Backbone,
    file: StateFile,
    held_back: Array,
    teacher: Teacher,
    stem: str = "weights.heads",
    starts: Mapping[int, Predictor] | None = None,
) -> Trained:
    """`starts` are the original's, where the states are a pruned copy's."""
    if not TASKS[teacher.task].exits:
        return Trained({}, {})
    spec, depths = backbone.spec, range(1, len(backbone.spec.layers))
    weights, norm = WeightStore(backbone.folder, stem), final_norm(backbone)
    seen, unseen = np.flatnonzero(~held_back), np.flatnonzero(held_back)
    own = _own_classifier(backbone) if TASKS[teacher.task].kind == "images" else None
    found = Trained({}, {})
    with (
        torch.random.fork_rng(devices=[]),
        bar("Training exit heads", len(depths), "head") as progress,
    ):
        torch.manual_seed(SEED)
        for depth in depths:
            states, start = States(file, depth, norm), starts[depth] if starts else None
            predictor = train_predictor(states, seen, unseen, teacher, own, start)
            state, logits = predictor.on_all(states, unseen)
            logits, wanted = (teacher.choices(x, unseen) for x in (logits, teacher.wanted(unseen)))
            meta = None if TASKS[teacher.task].row_groups else _meta(state, logits, wanted, teacher)
            head = store_head(predictor, meta, fit_temperature(logits, wanted, teacher), weights)
            found.heads[depth] = head.model_copy(update={"norm": spec.final_norm})
            found.predictors[depth] = predictor
            progress.update()
    return found


def store_head(
    predictor: Predictor, meta: Meta | None, temperature: float | None, weights: WeightStore
) -> ExitHead:
    def linear(weight: Tensor, bias: Tensor) -> Linear:
        return Linear(
            weight=weights.add(weight.T.numpy(force=True)), bias=weights.add(bias.numpy(force=True))
        )

    def kernel(layer: torch.nn.Linear) -> Kernel:
        weight = layer.weight.unflatten(1, (-1, layer.out_features)).transpose(1, 2)
        arrays = (weights.add(each.numpy(force=True)) for each in (weight, layer.bias))
        return Kernel(weight=next(arrays), bias=next(arrays))

    pools, skip, maps = predictor.pools, predictor.folded_skip(), meta.folded() if meta else None
    return ExitHead(
        tokens=linear(*predictor.tokens.folded()) if pools else None,
        pooling=weights.add(predictor.pooling.weight.T.numpy(force=True)) if pools else None,
        pooled=linear(predictor.pooled.weight, predictor.pooled.bias) if pools else None,
        first=linear(*predictor.first.folded()),
        output=linear(*predictor.folded_output()),
        skip=linear(*skip) if skip else None,
        mean_share=(predictor.mix()[1] / predictor.mix().sum()).item() if skip else None,
        neighbours=None if pools else kernel(predictor.neighbours),
        meta=Mlp(up=linear(*maps[0]), activation="relu", down=linear(*maps[1])) if maps else None,
        temperature=temperature,
    )


def _meta(state: Tensor, logits: Tensor, wanted: Tensor, teacher: Teacher) -> Meta:
    if len(state) > MOST_META_ROWS:
        state, logits, wanted = (
            x[:: -(-len(state) // MOST_META_ROWS)] for x in (state, logits, wanted)
        )
    found, original = (scores_of(x.numpy(), teacher.activation) for x in (logits, wanted))
    same = torch.from_numpy(~differs(teacher.task, found, original, teacher.margin or 0.0))
    return train_meta(meta_features(state, logits, teacher), same, teacher)


def final_norm(backbone: Backbone) -> Callable[[Tensor], Tensor]:
    if (norm := backbone.spec.final_norm) is None:
        return lambda x: x
    weight, bias = (_tensor(backbone, each) for each in (norm.weight, norm.bias))
    return lambda x: torch.nn.functional.layer_norm(x, weight.shape, weight, bias, norm.epsilon)


def _own_classifier(backbone: Backbone) -> tuple[Tensor, Tensor]:
    """For one token. A few hundred pictures could not teach a head a thousand classes."""
    classifier, width = backbone.spec.classifier, backbone.spec.hidden_size
    assert isinstance(classifier, Linear)
    weight = _tensor(backbone, classifier.weight)
    return weight[:width].T * (len(weight) // width), _tensor(backbone, classifier.bias)


def _tensor(backbone: Backbone, weight: Weight) -> Tensor:
    return torch.from_numpy(read_weight(backbone.folder, weight))
