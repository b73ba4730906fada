"""The table of families, tasks and backends in docs/tasks.md."""

import re

import onnx
import pytest

from offramp import OfframpError
from offramp.export.encoder.backbone import write_backbone
from offramp.export.encoder.checkpoint import load_checkpoint, load_config
from offramp.export.families import FAMILIES, FOR_IMAGES, GENERATORS
from offramp.graphs.lowerings import encoder_graphs
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.tasks import TASKS
from tests import ROOT, tiny_sentences, tiny_tasks

PAGE = (ROOT / "docs/tasks.md").read_text("utf-8")
ROWS = [
    [re.findall(r"`(.+?)`", cell) for cell in line.split("|")[1:-1]]
    for line in PAGE.split("## What is supported")[1].split("\n\n")[1].splitlines()[2:]
]
LISTED = {family: (tasks, backends) for families, tasks, backends in ROWS for family in families}


def test_it_names_everything():
    assert LISTED.keys() == FAMILIES.keys() | GENERATORS.keys()
    assert {task for _, tasks, _ in ROWS for task in tasks} == {*TASKS, "generation"}
    for _, tasks, backends in ROWS:
        assert backends == [n for n, x in BACKENDS.items() if x.tried(tasks[0])]
    assert all(LISTED[family][0] == ["generation"] for family in GENERATORS)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_graphs_for_exactly_its_tasks(family, tmp_path):
    tasks, backends = LISTED[family]
    for task in TASKS:
        folder, options = tmp_path / task, {"num_hidden_layers": 1}
        if family in FOR_IMAGES:
            tiny_tasks.checkpoint(folder, "image-classification", family, **options)
        elif task == "embedding":
            folder, _ = tiny_sentences.embedder(folder, family, config=options)
        elif task == "zero-shot":
            tiny_sentences.nli(folder, family)
        else:
            head = task if task in tiny_tasks.TEXT else "reranking"
            labels = {"num_labels": 3} if task in ("classification", "multi-label") else {}
            tiny_tasks.checkpoint(folder, head, family, **options | labels)
        asked = str(folder), load_config(str(folder)), task, None, False
        if task not in tasks:
            with pytest.raises(OfframpError, match="does not fit"):
                load_checkpoint(*asked)
            continue
        found = load_checkpoint(*asked)
        spec = write_backbone(found.model, folder, 1, found.tokenizer).spec
        for name in backends:
            graph = encoder_graphs(BACKENDS[name].lowering, "fp32").last_stage(spec, 0)
            (output,) = onnx.load_from_string(graph).graph.output
            size = found.vectors.dimensions if found.vectors else len(found.labels)
            assert output.type.tensor_type.shape.dim[-1].dim_value == size
        assert found.task == task
