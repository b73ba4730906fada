from functools import cache

import pytest

from offramp import api
from offramp.export.backbone import write_backbone
from offramp.export.checkpoint import load_checkpoint, load_config
from offramp.runtime.inputs import parse_inputs
from offramp.runtime.schema import ModelInfo
from offramp.runtime.tasks import TASKS
from offramp.runtime.tracker import outcomes
from tests import tiny_tasks

NEW = [*tiny_tasks.TEXT, "image-classification"]


@pytest.fixture(scope="session")
def bundle_for(tmp_path_factory, fixed_costs):
    """One whose exits pay, for each task."""

    @cache
    def make(task):
        folder, family = tmp_path_factory.mktemp(task), "vit" if "image" in task else "bert"
        source = tiny_tasks.checkpoint(folder / "model", task, family, damping=0.1)
        rows = tiny_tasks.rows(task, 240 if TASKS[task].row_groups else 600)
        api.export(source, folder / "bundle", rows, task=task, tolerance=0.25, threads=1)
        return folder / "bundle"

    return make


@pytest.fixture
def full(tmp_path_factory):
    """What `--full` would answer, with no head trained: the same task, graph and exit loop."""

    def load(source, task, aggregation="simple"):
        folder, pairs = tmp_path_factory.mktemp("full"), task in ("reranking", "question-answering")
        found = load_checkpoint(str(source), load_config(str(source)), task, None, pairs)
        (file := folder / found.tokenization.file).write_bytes(found.described)
        info = ModelInfo.model_construct(**vars(found), pairs=pairs, aggregation=aggregation)
        reader = TASKS[task](info, file)
        chain = write_backbone(found.model, folder, 1, found.tokenizer).whole("fp32")

        def predict(inputs):
            items = list(map(reader.encode, parse_inputs(inputs, info.kind)))
            return [
                reader.result(x, y.logits, y.depths)
                for x, y in zip(items, outcomes(chain, reader, items, 8), strict=True)
            ]

        return predict

    return load
