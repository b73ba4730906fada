"""Zero-shot classification, against transformers' pipeline."""

import shutil

import numpy as np
import pytest
import transformers

import offramp
from offramp import OfframpError, api
from offramp.export.encoder.checkpoint import load_checkpoint, load_config
from offramp.export.options import ModelOptions
from offramp.runtime.encoder.cascade import outcomes
from offramp.runtime.encoder.pipeline import EncoderPipeline
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.model import pipeline_of
from tests import tiny, tiny_sentences
from tests.tiny_sentences import HYPOTHESIS, TOPICS

TEXTS = [*tiny.texts(20, seed=5), "Café, KAN", "kan lon " * 100]


def assert_as_pipeline(source, bundle, labels, hypothesis):
    pipeline = transformers.pipeline("zero-shot-classification", str(source))
    wanted = pipeline(TEXTS, labels, hypothesis_template=hypothesis)
    for ours, theirs in zip(offramp.load(bundle, full=True).predict(TEXTS), wanted, strict=True):
        assert list(ours.scores) == labels
        assert (ours.label, ours.score) == (theirs["labels"][0], ours.scores[ours.label])
        assert [ours.scores[x] for x in theirs["labels"]] == pytest.approx(
            theirs["scores"], abs=1e-5
        )
    assert ours.truncated
    assert ours.to_dict().keys() == {"label", "score", "scores", "exit_layer", "truncated"}


def test_the_full_model_is_the_pipeline(zero_shot):
    assert_as_pipeline(zero_shot.checkpoint, zero_shot.bundle, TOPICS, HYPOTHESIS)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_keeps_its_entailment_alone(tmp_path, family):
    source = tiny_sentences.nli(tmp_path, family, ["not_entailment", "neutral", "ENTAILMENT"])
    found = load_checkpoint(str(source), load_config(str(source)), ModelOptions("zero-shot"), False)
    whole = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    feed = found.tokenizer("kan lon", "mist", return_tensors="pt")
    assert found.model(**feed).logits.tolist() == [
        [pytest.approx(whole(**feed).logits[0, 2].item(), abs=1e-5)]
    ]


def test_hopeless_labels_leave_early_and_never_score_highest(zero_shot):
    model, texts = offramp.load(zero_shot.bundle), tiny.texts(400, seed=6)
    certificate, pipeline = model.certificate, pipeline_of(model)
    assert (list(certificate.labels), certificate.hypothesis) == (TOPICS, HYPOTHESIS)
    assert isinstance(pipeline, EncoderPipeline)
    items = [pipeline.encode(Text(text), "a text") for text in texts]
    assert any(len(set(x.depths)) > 1 for x in outcomes(pipeline.chain, pipeline.task, items, 8))
    served, original = (
        model.predict(texts),
        offramp.load(zero_shot.bundle, full=True).predict(texts),
    )
    assert len({each.label for each in original}) > 1
    assert np.mean([a.label != b.label for a, b in zip(served, original, strict=True)]) <= 0.2
    for each in served:
        assert max(each.scores, key=each.scores.get) == each.label
        assert sum(each.scores.values()) == pytest.approx(1)
    assert [x.label for x in model.predict(texts[:40], 1)] == [x.label for x in served[:40]]


def test_other_labels_take_no_new_export_and_stay(zero_shot, tmp_path):
    bundle, labels = shutil.copytree(zero_shot.bundle, tmp_path / "bundle"), ["von", "test lon"]
    api.calibrate(bundle, zero_shot.data, labels=labels, threads=1)
    assert_as_pipeline(zero_shot.checkpoint, bundle, labels, HYPOTHESIS)
    assert offramp.load(bundle).predict("kan")[0].scores.keys() == set(labels)
    assert api.calibrate(bundle, zero_shot.data, threads=1).labels == tuple(labels)


def test_evaluate_reads_labels_among_the_certified_ones(zero_shot):
    original = offramp.load(zero_shot.bundle, full=True).predict(TEXTS)
    rows = [
        {"text": text, "label": x.label.upper()} for text, x in zip(TEXTS, original, strict=True)
    ]
    found = api.evaluate(zero_shot.bundle, rows)
    assert (found.quality.original, found.quality.served) == (
        1,
        pytest.approx(1 - found.disagreement),
    )
    assert sum(each.rows for each in found.by_class) == len(TEXTS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"labels": ["kan"]}, "from 2 to"),
        ({"labels": "kan,lon"}, "must be a list"),
        ({"labels": ["kan", "kan"]}, "given twice"),
        ({"labels": ["kan", " "]}, "not empty"),
        ({"labels": ["kan", "lon " * 50]}, "no room"),
        ({"hypothesis": "about"}, "needs one {}"),
        ({"hypothesis": "{} {0.__class__}"}, "no other brace"),
        ({"thresholds": {"kan": 0.5}}, "--threshold is for classifiers"),
        ({"top_k": 2}, "--top-k is for reranking"),
    ],
)
def test_mistakes_are_named(zero_shot, options, cause):
    with pytest.raises(OfframpError, match=cause):
        api.calibrate(zero_shot.bundle, zero_shot.data, **options)


def test_a_model_with_no_entailment_is_refused(classifier, tmp_path):
    with pytest.raises(OfframpError, match="needs an NLI model"):
        api.export(classifier.checkpoint, tmp_path / "bundle", classifier.data, labels=TOPICS)
