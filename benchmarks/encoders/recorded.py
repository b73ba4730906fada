"""Every head's outputs on a task's held-out rows, recorded once."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from encoders.works import Work

from offramp.calibrate.encoder.judge import differs
from offramp.calibrate.encoder.workbench import BATCH_SIZE, EncoderWorkbench
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.progress import Bar
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.bundle.schema import ModelInfo
from offramp.runtime.encoder.pipeline import task_of
from offramp.runtime.tasks import scores_of


def recorded(work: Work, precision: str, count: int | None = None) -> tuple[Array, Array]:
    """Logits [layers, rows, labels] and meta confidences [rows, layers - 1] of the first rows.

    In fp32, the last layer's logits are the original's.
    """
    rows, bundle = work.heldout[:count], open_bundle(work.bundle())
    path = work.folder / f"{bundle.manifest.folder}.{precision}.{len(rows)}.npz"
    if not path.exists():
        encode = task_of(bundle).tokenizer.encode
        with _bench(work) as bench, Bar(f"Recording in {precision}", len(rows)) as progress:
            tokens = [encode(row.input) for row in rows]
            heads = bench.every_head(Plan(precision)).trace(tokens, BATCH_SIZE, progress.update)
        confidence = np.stack([head["confidence"] for head in heads[:-1]], 1)
        np.savez(path, np.stack([head["logits"] for head in heads]), confidence)
    logits, confidence = np.load(path).values()
    return logits, confidence


@contextmanager
def _bench(work: Work) -> Iterator[EncoderWorkbench]:
    with tempfile.TemporaryDirectory() as folder:  # trial graphs are written into the bundle
        copy = shutil.copytree(work.bundle(), Path(folder) / "bundle")
        yield EncoderWorkbench(open_bundle(copy), Settings(threads=work.threads))


def inconsistent(info: ModelInfo, served: Array, original: Array) -> Array:
    """From logits."""
    found, wanted = (scores_of(x, info.activation) for x in (served, original))
    return differs(info.task, found, wanted, info.margin or 0.0)
