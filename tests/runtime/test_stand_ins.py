"""A model takes the calls of the objects that it replaces, and gives results of their shapes."""

import asyncio
import gc
import shutil
import weakref

import numpy as np
import pytest
import transformers

import offramp
from offramp import OfframpError, OfframpWarning
from offramp.runtime.model import pipeline_of
from tests import FORMATS, tiny

TEXTS = tiny.texts(5, seed=17)


def near(found):
    """Makes nested results compare equal where only their floats' last digits differ."""
    if isinstance(found, dict):
        return {name: near(each) for name, each in found.items()}
    if isinstance(found, list):
        return list(map(near, found))
    return pytest.approx(found, abs=1e-4) if isinstance(found, float | np.floating) else found


def test_a_classifier_is_called_as_its_pipeline_is(classifier):
    model = offramp.load(classifier.bundle)
    pipeline = transformers.pipeline("text-classification", classifier.checkpoint, device="cpu")
    for inputs in (TEXTS[0], TEXTS):
        for settings in ({}, {"top_k": None}, {"top_k": 2}, {"truncation": True, "batch_size": 2}):
            assert model(inputs, full=True, **settings) == near(pipeline(inputs, **settings))
    assert [x["label"] for x in model(TEXTS)] == [x.label for x in model.predict(TEXTS)]
    with pytest.warns(OfframpWarning, match="an input was cut"):
        model("kan " * 500)
    with pytest.raises(OfframpError, match="`max_length` would change the answer"):
        model(TEXTS, max_length=5)


def test_a_pair_and_zero_shot_are_called_as_their_pipelines_are(regressor, zero_shot):
    pair, model = (
        {"text": TEXTS[0], "text_pair": TEXTS[1]},
        offramp.load(regressor.bundle, full=True),
    )
    pipeline = transformers.pipeline("text-classification", regressor.checkpoint, device="cpu")
    assert [model(pair), model([pair])] == near([pipeline(pair), pipeline([pair])])
    model = offramp.load(zero_shot.bundle)
    pipeline = transformers.pipeline("zero-shot-classification", zero_shot.checkpoint, device="cpu")
    labels, settings = (
        model.certificate.labels,
        {"hypothesis_template": model.certificate.hypothesis},
    )
    for inputs in (TEXTS[0], TEXTS):
        wanted = pipeline(inputs, list(labels), **settings)
        assert model(inputs, np.array(labels[::-1]), **settings, full=True) == near(wanted)
    with pytest.raises(OfframpError, match="`multi_label`"):
        model(TEXTS, labels, multi_label=True)


def test_an_embedder_encodes_as_sentence_transformers_does(embedder):
    from sentence_transformers import SentenceTransformer

    model, theirs = offramp.load(embedder.bundle), SentenceTransformer(str(embedder.checkpoint))
    for texts in (TEXTS[0], TEXTS):
        for settings in ({"show_progress_bar": False}, {"normalize_embeddings": True}):
            found = model.encode(texts, "query", full=True, **settings)
            wanted = theirs.encode(texts, "query", **settings)
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(found, wanted, atol=1e-4)
    with pytest.raises(OfframpError, match="`truncate_dim`"):
        model.encode(TEXTS, truncate_dim=8)


def test_a_cross_encoder_scores_pairs_by_their_querys_ranking(regressor):
    model, queries = offramp.load(FORMATS / "8-ranking/bundle"), ["kan", "lon lora"]
    scorer = model.as_cross_encoder()
    found = scorer.predict((query, text) for text in TEXTS for query in queries)
    for number, query in enumerate(queries):
        ranked = scorer.rank(query, TEXTS, batch_size=4)
        scores = found[number::2][[each["corpus_id"] for each in ranked]]
        assert scores.tolist() == pytest.approx([each["score"] for each in ranked])
    assert scorer.predict(("kan", "lon")).shape == ()
    model, pairs = offramp.load(regressor.bundle), tiny.pairs(4)
    wanted = [each.score for each in model.predict(pairs)]
    assert model.as_cross_encoder().predict(pairs).tolist() == pytest.approx(wanted)


def test_a_generator_is_called_as_its_pipeline_is():
    model, chat = offramp.load(FORMATS / "5-chat/bundle"), [{"role": "user", "content": "kan"}]
    text = model.generate(["kan"])[0].text
    assert model(chat) == [{"generated_text": [*chat, {"role": "assistant", "content": text}]}]
    assert model(["kan"], return_full_text=False, do_sample=False) == [[{"generated_text": text}]]
    assert model({"text": "kan"}) == model("kan") == [{"generated_text": "kan" + text}]
    with pytest.raises(OfframpError, match="`do_sample`"):
        model("kan", do_sample=True)


def test_full_on_a_call_is_the_originals_answer_and_changes_no_other():
    model = offramp.load(bundle := FORMATS / "7-thresholds/bundle")
    before, wanted = model.predict(TEXTS), offramp.load(bundle, full=True).predict(TEXTS)
    assert asyncio.run(model.apredict(TEXTS, full=True)) == wanted != before
    assert model.predict(TEXTS, full=True) == wanted
    assert model.submit(TEXTS[0], full=True).result() == wanted[0]
    assert model.predict(TEXTS) == before
    model = offramp.load(bundle := FORMATS / "8-generator/bundle")
    wanted = offramp.load(bundle, full=True).generate(TEXTS)
    assert model.generate(TEXTS, full=True) == wanted
    assert "".join(model.stream(TEXTS[0], full=True)) == wanted[0].text


def test_full_is_refused_where_the_original_is_not_there(tmp_path):
    with pytest.raises(OfframpError, match="is a slim copy"):
        offramp.load(FORMATS / "7-slim/bundle").predict(TEXTS, full=True)
    model = offramp.load(shutil.copytree(FORMATS / "4/bundle", tmp_path / "bundle"))
    shutil.rmtree(tmp_path / "bundle")
    shutil.copytree(FORMATS / "8-student/bundle", tmp_path / "bundle")
    with pytest.raises(OfframpError, match="now holds another export"):
        model.predict(TEXTS, full=True)
    assert len(model.predict(TEXTS)) == 5


def test_a_refused_second_opinion_does_not_keep_the_engines():
    async def ask():
        try:
            await model.apredict(TEXTS, full=True)
        except OfframpError as error:
            return str(error)

    pipeline = weakref.ref(pipeline_of(model := offramp.load(FORMATS / "7-slim/bundle")))
    gc.disable()
    try:
        assert "slim copy" in asyncio.run(ask())
        model.close()
        assert pipeline() is None
    finally:
        gc.enable()


def test_a_bundle_with_windows_refuses_to_be_asked_for_a_cut():
    model = offramp.load(FORMATS / "8-bart/bundle")
    assert model("kan", truncation=False) == model("kan")
    with pytest.raises(OfframpError, match="`truncation`"):
        model("kan", truncation=True)
