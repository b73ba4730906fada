"""Writes the part of a bundle that is fixed at export: a bundle with no target yet."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from offramp import store
from offramp.calibrate.settings import Settings
from offramp.data.labels import gold_scores
from offramp.data.ledger import Ledger
from offramp.data.splits import Splits
from offramp.export.backbone import head_name, write_backbone
from offramp.export.checkpoint import load_checkpoint, source_name
from offramp.export.duration import announce
from offramp.export.examples import make_examples
from offramp.export.heads import train_heads
from offramp.export.options import ModelOptions
from offramp.export.parity import check_parity
from offramp.export.pretrained import commit_of
from offramp.export.pruning.levels import Pruner, allowance
from offramp.export.teacher import Teacher
from offramp.graphs.spec import ExitHeads
from offramp.graphs.stages import head_graph
from offramp.progress import say
from offramp.runtime.bundle import Bundle
from offramp.runtime.engine import Array
from offramp.runtime.errors import OfframpError
from offramp.runtime.pipelines import thread_count
from offramp.runtime.schema import ModelInfo
from offramp.runtime.tasks import TASKS, scores_of


def write_model(
    source: str,
    config: Any,
    folder: Path,
    splits: Splits,
    settings: Settings,
    ledger: Ledger,
    options: ModelOptions,
    *,
    pairs: bool,
) -> Bundle:
    threads = thread_count(settings.threads)
    checkpoint = load_checkpoint(source, config, options.task, options.max_length, pairs)
    task, labels, activation = checkpoint.task, checkpoint.labels, checkpoint.activation
    family, tokenization = checkpoint.model.config.model_type, checkpoint.tokenization
    measure, terms = settings.encoder_measure, settings.terms
    margin = settings.margin if TASKS[task].objective == "regression" else None
    if settings.conditional:
        gold_scores(
            splits.calibration_rows, task, settings.labels or labels
        )  # refuse unknown labels early
    say(f"Exporting {source}: {family}, {task}{' on pairs' if pairs else ''}")

    store.put(folder, tokenization.file, checkpoint.described)
    backbone = write_backbone(checkpoint.model, folder, threads, checkpoint.tokenizer)
    info = ModelInfo(
        source=source_name(source),
        revision=commit_of(source),
        family=family,
        task=task,
        labels=labels,
        activation=activation,
        pairs=pairs,
        margin=margin,
        num_layers=len(backbone.spec.layers),
        tokenization=tokenization,
        heads="heads.json",
        parity_error=0,
        aggregation=(options.aggregation or "simple") if TASKS[task].aggregates else None,
        vectors=checkpoint.vectors,
    )
    reader = TASKS[task](info, folder / tokenization.file, None, terms)
    parity_error = check_parity(source, checkpoint, backbone, reader, splits.fit)
    del checkpoint  # the exported graphs do the rest

    allowed = allowance(backbone.spec, splits, settings)
    announce(backbone, reader, splits, prunes=bool(allowed))
    items = (reader.encode(row.input, row.where) for row in splits.fit)
    backbone = backbone.with_int8(row for item in items for row in item.rows)
    with tempfile.TemporaryFile(dir=folder) as file:  # not in /tmp, which may be memory
        examples = make_examples(backbone, reader, splits.fit, file)
        if reader.objective == "regression" and margin is None:
            margin = _default_margin(scores_of(examples.logits[: examples.num_real], activation))
        teacher = Teacher.of(task, activation, margin, examples.logits, examples.owners)
        heads, predictors = train_heads(backbone, examples.states, examples.held_back, teacher)
    for depth, head in heads.items():
        store.put(folder, head_name(depth), head_graph(backbone.spec, head, task, measure))
    store.put(folder, info.heads, ExitHeads(heads=heads, measure=measure))

    info = info.model_copy(update={"margin": margin, "parity_error": parity_error})
    if allowed:
        reader = TASKS[task](info, folder / tokenization.file, settings.top_k, terms)
        levels = Pruner(backbone, reader, examples, teacher, predictors, settings).levels(allowed)
        info = info.model_copy(update={"pruned": levels})
    fitted = splits.recorded(ledger, len(examples.items))
    reference = backbone.policy("fp32").model_copy(update=terms.terms)
    manifest = store.commit_export(folder, info, reference, fitted, backbone.spec_files)
    return Bundle(folder.parent, manifest)


def _default_margin(scores: Array) -> float:
    """A tenth of the scores' range, to three figures, so that the promise names it exactly."""
    margin = float(f"{np.ptp(scores) / 10:.3g}")
    if not margin:
        raise OfframpError("the model gives every fit row the same score; pass --margin")
    return margin
