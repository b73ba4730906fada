"""Compares an export's results with those of a pipeline or of sentence-transformers.

Each loads the checkpoint by itself and goes from text to result, so it shares no assumption with
offramp's own loading. transformers 5 has no pipeline for extractive answers or for a choice.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from offramp.data.rows import Row
from offramp.export.encoder import sentence_models
from offramp.export.encoder.checkpoint import EncoderCheckpoint
from offramp.export.encoder.tasks import SCORED
from offramp.export.probes import COMPUTED_TOKENS, LIMIT
from offramp.export.sources import from_pretrained
from offramp.progress import Bar
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.encoder.cascade import outcomes
from offramp.runtime.encoder.exit_loop import Chain
from offramp.runtime.encoder.pipeline import result_of
from offramp.runtime.encoder.tracker import Outcome
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import Query
from offramp.runtime.tasks import Item, Task
from offramp.runtime.tasks.answers import Extract
from offramp.runtime.tasks.base import trimmed
from offramp.runtime.tasks.embeddings import Embed
from offramp.runtime.tasks.entities import Tag
from offramp.runtime.tasks.images import ClassifyImage
from offramp.runtime.tasks.labels import Choose
from offramp.runtime.tasks.zero_shot import ClassifyZeroShot

MOST_DOCUMENTS = 8  # of a query that is compared
Agrees = Callable[[Any, Any, Outcome], bool]  # of an input, offramp's result and its logits


def check_results(
    source: str,
    checkpoint: EncoderCheckpoint,
    chain: Chain,
    task: Task,
    items: Sequence[tuple[Row, Item]],
) -> None:
    if isinstance(task, Extract | Choose) or (isinstance(task, Tag) and task.marks_ends):
        return  # the pipeline does not know such tags either
    items = [
        (row, Item(item.rows[:MOST_DOCUMENTS], top_k=1) if task.kind is Kind.QUERIES else item)
        for row, item in items
        if max(len(each.ids) for each in item.rows) <= COMPUTED_TOKENS
        and not (isinstance(task, Tag) and item.rows[1:])  # the pipeline would cut such a text
    ]
    theirs = checkpoint.sentence_model
    name = "transformers' pipeline" if theirs is None else type(theirs).__name__
    agrees = _oracle(source, checkpoint, task)
    with Bar(f"Comparing with {name}", len(items)) as progress, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for row, item in items:
            (outcome,) = outcomes(chain, task, [item], 1)
            if not agrees(row.input, result_of(task, item, outcome, row.where), outcome):
                raise OfframpError(f"{row.where}: the export's result differs from that of {name}")
            progress.update()


def pairs_of(given: Any) -> list[tuple[str, Any]]:
    return [(given.text, x) for x in given.documents] if isinstance(given, Query) else [given]


def _oracle(source: str, checkpoint: EncoderCheckpoint, task: Task) -> Agrees:
    limit = checkpoint.tokenization.max_length
    if (encoder := checkpoint.sentence_model) is not None:
        cut = None
        if limit != sentence_models.limit(
            encoder
        ):  # by `--max-length`, or by the model's positions
            cut = {
                "common": {"max_length": limit, "truncation": checkpoint.tokenization.truncation}
            }
        if isinstance(task, Embed):
            return partial(_same_vectors, partial(encoder.encode, processing_kwargs=cut), task)
        return partial(_as_cross_encoder, partial(encoder.predict, processing_kwargs=cut), task)

    def pipeline(name: str, **options: Any) -> Any:
        load = partial(transformers.pipeline, name, device="cpu", dtype=torch.float32)
        return from_pretrained(load, source, **options)

    if isinstance(task, ClassifyImage):  # with the PIL processor, also where torchvision is at hand
        classify = pipeline("image-classification", image_processor=checkpoint.tokenizer)
        return lambda given, ours, _: _same_label(classify(task.decoded(given, "")), ours)
    if isinstance(task, Tag):
        tag = pipeline("token-classification", aggregation_strategy=task.info.aggregation)
        tag.tokenizer.model_max_length = limit
        return partial(_same_entities, tag)
    if isinstance(task, ClassifyZeroShot):
        choose = pipeline("zero-shot-classification")
        choose.tokenizer.model_max_length = limit
        return partial(_same_scores, choose, task)
    options: dict[str, Any] = {"top_k": None, "truncation": True, "max_length": limit}
    if checkpoint.retasked:
        options["function_to_apply"] = checkpoint.activation
    classify = pipeline("text-classification", **options)
    return lambda given, ours, _: _same_label(classify([given._asdict()])[0], ours)


def _as_cross_encoder(predict: Any, task: Task, given: Any, ours: Any, _: Outcome) -> bool:
    pairs = [(a, b or "") for a, b in pairs_of(given)[:MOST_DOCUMENTS]]
    if task.info.task in SCORED:
        return _close(getattr(ours, "scores", None) or [ours.score], predict(pairs))
    (logits,) = predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True)
    scores = logits.softmax(0) if task.info.activation == "softmax" else logits.sigmoid()
    named = zip(task.info.labels, scores.tolist(), strict=True)
    return _same_label([{"label": label, "score": score} for label, score in named], ours)


def _same_vectors(encode: Any, task: Embed, given: Any, ours: Any, _: Outcome) -> bool:
    vectors = dict(zip(task.texts(given), [ours.embedding, *ours.others], strict=True))
    for name, prompt in [(None, task.vectors.default_prompt), *task.vectors.prompts.items()]:
        (theirs,) = encode([given.text], prompt_name=name)
        found, size = np.array(vectors[prompt + given.text, None]), np.abs(theirs).max() or 1
        if found.shape != theirs.shape or not _close(found / size, theirs / size):
            return False
    return True


def _same_scores(choose: Any, task: Task, given: Any, ours: Any, _: Outcome) -> bool:
    if not given.text:  # which the pipeline refuses
        return True
    theirs = choose(given.text, list(task.labels), hypothesis_template=task.terms.hypothesis)
    return _close([ours.scores[label] for label in theirs["labels"]], theirs["scores"])


def _same_label(theirs: Sequence[dict[str, Any]], ours: Any) -> bool:
    """Compares labels by their scores, since two may tie within rounding."""
    own = [x["score"] for x in theirs if x["label"] == getattr(ours, "label", x["label"])]
    return bool(own) and _close([ours.score] * 2, [max(own), max(x["score"] for x in theirs)])


def _same_entities(tag: Any, given: Any, ours: Any, outcome: Outcome) -> bool:
    (found,) = tag([given.text])
    theirs = [(x["entity_group"], *trimmed(given.text, x["start"], x["end"])) for x in found]
    if theirs == [(x.entity_group, x.start, x.end) for x in ours.entities]:
        return _close([x.score for x in ours.entities], [x["score"] for x in found])
    second, first = np.sort(outcome.logits[0])[:, -2:].T
    return bool((first - second).min() <= LIMIT)  # a tie within rounding


def _close(ours: Sequence[float] | Array, theirs: Sequence[float] | Array) -> bool:
    return bool(np.allclose(ours, theirs, rtol=5 * LIMIT, atol=5 * LIMIT))
