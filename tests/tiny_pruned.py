"""Tiny bundles that are pruned as a real model would be."""

from contextlib import contextmanager

import pytest

from offramp import api
from tests import tiny, tiny_tasks

TOLERANCE = 0.15
FAMILIES = {
    "reranking": "bert",
    "token-classification": "modernbert",
    "question-answering": "deberta-v2",
    "image-classification": "vit",
}


@contextmanager
def pruning_tiny_models():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("offramp.export.encoder.pruning.levels.SMALLEST_LAYER", 0)
        patch.setattr("offramp.export.encoder.pruning.levels.FEWEST_TUNE_ROWS", 0)
        patch.setattr("offramp.export.encoder.effort.LEAST_GAIN", 0)
        patch.setattr("offramp.export.encoder.pruning.sample.TOKENS", (2_000, 2_000))
        patch.setattr("offramp.export.encoder.heads.examples.MOST_SPLICES_A_ROW", 1)
        patch.setattr("offramp.export.encoder.heads.predictor.EPOCHS", (2, 2))
        patch.setattr(
            "offramp.calibrate.encoder.levers.rerun.MEMORY_WEIGHT", 0
        )  # they gain too little
        yield


def export(task, folder):
    if task == "classification":
        source, rows = tiny.checkpoint(folder / "checkpoint"), tiny.texts(900)
    else:
        source = tiny_tasks.checkpoint(folder / "checkpoint", task, FAMILIES[task], 0.3)
        rows = tiny_tasks.rows(task, 180)
    with pruning_tiny_models():
        # With so few neurons, every level moves the scores. These bundles promise the answers.
        asked = {"task": task, "tolerance": TOLERANCE, "margin": 1, "label_tolerance": 1}
        api.export(source, folder / "bundle", rows, threads=1, **asked)
