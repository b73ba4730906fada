"""The table of families, tasks and backends in docs/tasks.md."""

import re

import onnx
import pytest

from offramp import OfframpError
from offramp.export.encoder.backbone import write_backbone
from offramp.export.encoder.checkpoint import load_checkpoint, load_config
from offramp.export.encoder.tasks import families_for
from offramp.export.families import FOR_IMAGES
from offramp.export.options import ModelOptions
from offramp.graphs.lowerings import encoder_graphs
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.tasks import TASKS
from tests import ROOT, tiny, tiny_sentences, tiny_tasks

PAGE = (ROOT / "docs/tasks.md").read_text("utf-8")
ROWS = [
    [re.findall(r"`(.+?)`", cell) for cell in line.split("|")[1:-1]]
    for line in PAGE.split("## What is supported")[1].split("\n\n")[1].splitlines()[2:]
]
LISTED = {
    x: (tasks, on) for families, tasks, on in ROWS for x in families if tasks != ["generation"]
}


def test_it_names_everything():
    for task in (*TASKS, "generation"):
        assert {x for own, tasks, _ in ROWS if task in tasks for x in own} == {*families_for(task)}
    for _, tasks, backends in ROWS:
        assert backends == [n for n, x in BACKENDS.items() if x.tried(tasks[0])]


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *FOR_IMAGES])
def test_a_family_has_graphs_for_exactly_its_tasks(family, tmp_path):
    tasks, backends = LISTED[family]
    for task in sorted(TASKS.keys() - {"choice"}):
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
        asked = str(folder), load_config(str(folder)), ModelOptions(task), False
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
