from functools import partial

import pytest

from offramp.export.encoder.backbone import write_backbone
from offramp.export.encoder.checkpoint import load_checkpoint, load_config
from offramp.export.options import ModelOptions
from offramp.runtime.bundle.schema import NO_TERMS, ModelInfo
from offramp.runtime.encoder.cascade import outcomes
from offramp.runtime.inputs.parsing import parse_inputs
from offramp.runtime.tasks import TASKS
from tests import tiny_tasks

NEW = [*tiny_tasks.TEXT, "image-classification"]


@pytest.fixture
def full(tmp_path_factory):
    """What `--full` would answer, with no head trained: the same task, graph and exit loop."""
    return partial(untrained, tmp_path_factory)


def untrained(factory, source, task, aggregation="simple", terms=NO_TERMS, pairs=False, **options):
    folder, pairs = factory.mktemp("full"), pairs or task in ("reranking", "question-answering")
    found = load_checkpoint(
        str(source), load_config(str(source)), ModelOptions(task, **options), pairs
    )
    (file := folder / (settings := found.tokenization).file).write_bytes(found.described)
    info = ModelInfo.model_construct(**vars(found), pairs=pairs, aggregation=aggregation)
    reader = TASKS[task](info, file, None, terms)
    parts = found.model, folder, 1, found.tokenizer, settings.max_length, settings.computed
    chain = write_backbone(*parts).whole("fp32")

    def predict(inputs):
        items = list(map(reader.encode, parse_inputs(inputs, info.kind)))
        return [
            reader.result(x, y.logits, y.depths)
            for x, y in zip(items, outcomes(chain, reader, items, 8), strict=True)
        ]

    predict.reader = reader
    return predict
