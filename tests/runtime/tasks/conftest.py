import pytest

from offramp.export.encoder.backbone import write_backbone
from offramp.export.encoder.checkpoint import load_checkpoint, load_config
from offramp.runtime.bundle.schema import ModelInfo
from offramp.runtime.encoder.cascade import outcomes
from offramp.runtime.inputs.parsing import parse_inputs
from offramp.runtime.tasks import TASKS
from tests import tiny_tasks

NEW = [*tiny_tasks.TEXT, "image-classification"]


@pytest.fixture
def full(tmp_path_factory):
    """What `--full` would answer, with no head trained: the same task, graph and exit loop."""

    def load(source, task, aggregation="simple"):
        folder, pairs = tmp_path_factory.mktemp("full"), task in ("reranking", "question-answering")
        found = load_checkpoint(str(source), load_config(str(source)), task, None, pairs)
        (file := folder / found.tokenization.file).write_bytes(found.described)
        info = ModelInfo.model_construct(**vars(found), pairs=pairs, aggregation=aggregation)
        reader = TASKS[task](info, file)
        chain = write_backbone(
            found.model, folder, 1, found.tokenizer, found.tokenization.max_length
        ).whole("fp32")

        def predict(inputs):
            items = list(map(reader.encode, parse_inputs(inputs, info.kind)))
            return [
                reader.result(x, y.logits, y.depths)
                for x, y in zip(items, outcomes(chain, reader, items, 8), strict=True)
            ]

        return predict

    return load
