"""Trains an exit head after every layer but the last, and stores it."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from offramp.calibrate.losses import differs
from offramp.data.units import SEED
from offramp.export.backbone import Backbone
from offramp.export.confidence import Meta, fit_temperature, meta_features, train_meta
from offramp.export.examples import Examples
from offramp.export.openmp import small_steps
from offramp.export.predictor import Predictor, rows_trained, train_predictor
from offramp.export.states import StateFile
from offramp.export.teacher import Teacher
from offramp.graphs.spec import ExitHead, Kernel, Linear, Mlp, Weight
from offramp.graphs.weights import WeightStore, read_weight
from offramp.progress import bar
from offramp.runtime.tasks import TASKS, scores_of

MOST_META_ROWS = 20_000


@small_steps()
def train_heads(backbone: Backbone, examples: Examples, teacher: Teacher) -> dict[int, ExitHead]:
    spec, depths = backbone.spec, range(1, len(backbone.spec.layers))
    weights = WeightStore(backbone.folder, "weights.heads")
    seen, unseen = np.flatnonzero(~examples.held_back), np.flatnonzero(examples.held_back)
    own = _own_classifier(backbone) if TASKS[teacher.task].kind == "images" else None
    heads = {}
    with (
        tempfile.TemporaryFile(dir=backbone.folder) as file,  # not /tmp, which may be memory
        torch.random.fork_rng(devices=[]),
        ExitStack() as stack,
    ):
        torch.manual_seed(SEED)
        states = StateFile(file, examples.rows, spec.hidden_size, _final_norm(backbone))
        rows = len(depths) * (len(examples.rows) + rows_trained(states, seen))
        progress = stack.enter_context(bar("Training exit heads", rows))
        for depth in depths:
            states.advance(backbone.layer(depth, examples.precision), progress.update)
            predictor = train_predictor(states, seen, unseen, teacher, own, progress.update)
            state, logits = predictor.on_all(states, unseen)
            logits, wanted = (teacher.choices(x, unseen) for x in (logits, teacher.wanted(unseen)))
            meta = None if TASKS[teacher.task].row_groups else _meta(state, logits, wanted, teacher)
            head = store_head(predictor, meta, fit_temperature(logits, wanted, teacher), weights)
            heads[depth] = head.model_copy(update={"norm": spec.final_norm})
    return heads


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


def _final_norm(backbone: Backbone) -> Callable[[Tensor], Tensor]:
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
