"""Tiny bundles with a student. Their texts use only some of the words, so others are unfamiliar."""

import random
from contextlib import contextmanager

import pytest

from offramp import api
from tests import tiny

TOLERANCE = 0.15
FAMILIAR, STRANGE = tiny.WORDS[:16], tiny.WORDS[16:]
KINDS = ("classification", "multi-label", "regression", "zero-shot")


def texts(count, seed=0, words=FAMILIAR):
    rng = random.Random(seed)
    return [" ".join(rng.choices(words, k=rng.randint(3, 14))) for _ in range(count)]


def inputs(kind, count, seed=0):
    found = texts(count, seed)
    return list(zip(found, texts(count, seed + 99), strict=True)) if kind == "regression" else found


@contextmanager
def training_students():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("offramp.export.encoder.effort.STUDENT_TOKENS", 200_000)
        yield


def export(kind, folder):
    source, rows, options = folder / "checkpoint", inputs(kind, 900), {}
    if kind == "zero-shot":
        from tests import tiny_sentences as made  # sentence-transformers takes seconds to import

        made.nli(folder / "source", places=False).rename(source)
        options = {"labels": made.TOPICS, "hypothesis": made.HYPOTHESIS, "precision": "fp32"}
        options["label_tolerance"] = 0.5  # two labels are never given, and rest on near misses
    else:
        config = {
            "multi-label": {"problem_type": "multi_label_classification"},
            "regression": {"num_labels": 1},
        }
        tiny.checkpoint(source, "bert", rows[:100], places=False, **config.get(kind, {}))
    if kind == "multi-label":  # its top label is all but a toss-up, so only the set is promised
        options = {"margin": 1}
    data = tiny.write_jsonl(folder / "data.jsonl", rows)
    with training_students():
        api.export(source, folder / "bundle", data, tolerance=TOLERANCE, threads=1, **options)
