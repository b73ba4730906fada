"""Entities in a text that is longer than the model's limit."""

import shutil

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import offramp
from offramp import OfframpError, api
from offramp.runtime.inputs.windows import windows_of
from tests import tiny, tiny_tasks

TASK = "token-classification"


def place_tagger(folder, **tokenizer):
    """It tags `kan` as the beginning of a place and `lon` as its inside, wherever they stand."""
    tags = {"id2label": {0: "O", 1: "B-LOC", 2: "I-LOC"}, "initializer_range": 0.01}
    model = tiny.model("bert", transformers.AutoModelForTokenClassification, **tags)
    with torch.no_grad():
        model.classifier.weight.copy_(torch.eye(3, 32))
        for index, word in enumerate(tiny.VOCABULARY):
            model.bert.embeddings.word_embeddings.weight[
                index, {"kan": 1, "lon": 2}.get(word, 0)
            ] = 5
    model.save_pretrained(folder)
    tiny.tokenizer(**tokenizer).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("aggregation", "side"), [("simple", "right"), ("first", "left")])
def test_an_entity_is_found_once_and_whole_wherever_it_stands(full, tmp_path, aggregation, side):
    predict = full(place_tagger(tmp_path, truncation_side=side), TASK, aggregation)
    texts = ["min " * at + "kan lon lon" + " min" * (100 - at) for at in range(101)]
    for at, result in enumerate(predict(texts)):
        assert [(x.start, x.end, x.word) for x in result.entities] == [
            (4 * at, 4 * at + 11, "kan lon lon")
        ]
        assert not result.truncated


def test_each_token_is_tagged_as_the_pipeline_tags_its_window(full, tmp_path):
    source, words = tiny_tasks.checkpoint(tmp_path, TASK), tiny.WORDS[:20] * 3
    (found,) = full(source, TASK)([" ".join(words[:56])])  # tokens 0 to 38, and 18 to 56
    tag = transformers.pipeline("ner", str(source), aggregation_strategy="simple")
    first, second = tag([" ".join(words[:38]), " ".join(words[18:56])])
    for theirs, ours in ((first[:3], found.entities[:3]), (second[-3:], found.entities[-3:])):
        assert [(x["word"], pytest.approx(x["score"], abs=1e-4)) for x in theirs] == [
            (x.word, x.score) for x in ours
        ]


def test_long_texts_are_calibrated_and_served_in_windows(bundle_for, tmp_path):
    bundle = shutil.copytree(bundle_for(TASK), tmp_path / "bundle")
    rows = tiny_tasks.inputs(TASK, 300, 3) + tiny.texts(30, 4, longest=120)
    certificate = api.calibrate(bundle, rows, tolerance=0.3, fresh=True, threads=1)
    assert (certificate.rows.truncated_share, bool(certificate.exits)) == (0, True)
    model = offramp.load(bundle)
    spans = [[(x.start, x.end) for x in each.entities] for each in model.predict(rows[-30:])]
    assert spans == [[(x.start, x.end) for x in model.predict([t])[0].entities] for t in rows[-30:]]
    assert max(end for each in spans for _, end in each) > 5 * tiny.MAX_LENGTH
    with pytest.raises(OfframpError, match="several windows"):
        api.calibrate(bundle, rows, method="shared", fresh=True, threads=1)


@settings(max_examples=200)
@given(st.integers(0, 2000), st.integers(3, 600))
def test_windows_cover_every_token_and_fit(count, limit):
    windows = windows_of(count, limit - 2, limit, "")
    assert {token for each in windows for token in each} == set(range(count))
    assert max(map(len, windows)) <= limit - 2
    assert len(windows) == 1 or count > limit - 2
