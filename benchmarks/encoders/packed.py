"""A packed model against its bundle: the answers in three programs, and the time."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import figures
import numpy as np
import tokenizers
from encoders.works import Work
from harness import HERE, ask, race, start

import offramp
from offramp import api
from offramp.runtime.tasks import scores_of

BATCH_SIZES, TURN = (1, 32), 32


def compare(work: Work, rounds: int | None) -> None:
    bundle, texts = work.bundle(), [row.input.text for row in work.test]
    shutil.rmtree(folder := bundle.with_name("packed"), ignore_errors=True)
    api.pack(bundle, folder, texts[:32])
    with offramp.load(bundle, threads=work.threads) as model:
        wanted = model.predict(texts)
    activation = json.loads((folder / "config.json").read_text())["function_to_apply"]

    def differing(found: list[dict[str, Any]]) -> int:
        scores = scores_of(np.array([each["logits"] for each in found]), activation)
        return sum(
            not np.allclose(own, list(result.scores.values()), atol=1e-4)
            or each.get("exit_layer", result.exit_layer) != result.exit_layer
            for own, each, result in zip(scores, found, wanted, strict=True)
        )

    lines = []
    with ExitStack() as stack:
        ours = stack.enter_context(start(work.threads, sys.executable, "offramp", bundle, "cpu"))
        bare = stack.enter_context(start(work.threads, sys.executable, "packed", folder))
        for size in BATCH_SIZES:
            entrants = {"runtime": (ours, size), "packed": (bare, size)}
            ms, found = race(entrants, texts, rounds or work.task.rounds, TURN)
            name, ratio = f"ONNX Runtime, batch {size}", ms["packed"] / ms["runtime"]
            lines.append([name, differing(found["packed"]), ms["packed"], ratio])
    with start(work.threads, work.peers()[0], "optimum-class", folder) as optimum:
        lines.append(["Optimum's class", differing(ask(optimum, texts, 32)[1]), None, None])
    if "NODE_PATH" in os.environ:
        lines.append(["Node.js", differing(_in_node(folder, texts)), None, None])
    columns = {"rows that differ": "{}", "ms": "{:.2f}", "of the runtime's time": "{:.0%}"}
    figures.table(f"{work.task.title}, packed, on {len(texts):,} rows", columns, lines)


def _in_node(folder: Path, texts: list[str]) -> Any:
    found = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(texts)
    line, ids = ["node", HERE.parent / "examples/packed.js", folder], [each.ids for each in found]
    return json.loads(subprocess.check_output(line, input=json.dumps(ids), text=True))
