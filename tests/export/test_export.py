import json

import numpy as np
import pytest
import torch
import transformers

import offramp
from offramp.export import families
from offramp.export.job import export
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.tokenizer import Tokenizer
from tests import tiny

AWKWARD = ["", " ", "Café, 東京 🙂", "kan [PAD] lon [SEP] min", "kan " * 100, "a\0b"]


def run_export(source, tmp_path, inputs=None, **options):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", inputs or tiny.texts(100))
    export(str(source), tmp_path / "bundle", data, None, {}, tolerance=0.2, threads=1, **options)
    return tmp_path / "bundle"


def assert_full_is_the_pipeline(source, bundle, inputs, **options):
    ours = offramp.load(bundle, full=True).predict(inputs)
    for result, theirs in zip(ours, tiny.pipeline(source, inputs, **options), strict=True):
        assert result.score == pytest.approx(theirs["score"], abs=2e-4)
        assert getattr(result, "label", "LABEL_0") == theirs["label"]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("pairs", [False, True], ids=["single", "pairs"])
def test_every_family_exports_and_answers_as_the_pipeline(tmp_path, family, pairs):
    source = tiny.checkpoint(tmp_path / "model", family, num_hidden_layers=2)
    bundle = run_export(source, tmp_path, tiny.pairs(100) if pairs else None)
    inputs = tiny.texts(10, seed=1) + AWKWARD
    inputs = list(zip(inputs, inputs[3:] + inputs[:3], strict=True)) if pairs else inputs
    assert_full_is_the_pipeline(source, bundle, inputs)


@pytest.mark.parametrize(
    ("config", "task"),
    [
        ({"num_labels": 1}, "regression"),
        ({"num_labels": 1, "problem_type": "regression"}, "regression"),
        ({"problem_type": "multi_label_classification"}, "multi-label"),
        ({"num_labels": 1, "problem_type": "multi_label_classification"}, "multi-label"),
        ({"num_hidden_layers": 1}, "classification"),
    ],
    ids=str,
)
def test_the_task_and_score_come_from_the_checkpoint(tmp_path, config, task):
    source = tiny.checkpoint(tmp_path / "model", **{"num_hidden_layers": 2} | config)
    bundle = run_export(source, tmp_path)
    assert open_bundle(bundle).info.task == task
    assert_full_is_the_pipeline(source, bundle, tiny.texts(10, seed=1))


def test_task_and_length_can_be_chosen(tmp_path):
    source = tiny.checkpoint(tmp_path / "model", num_hidden_layers=2)
    bundle = run_export(source, tmp_path, task="multi-label", max_length=8)
    inputs = tiny.texts(10, seed=1)
    assert_full_is_the_pipeline(source, bundle, inputs, max_length=8, function_to_apply="sigmoid")


def test_a_bf16_checkpoint_is_read_in_fp32(tmp_path):
    tiny.model(num_hidden_layers=2).to(torch.bfloat16).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    bundle = run_export(tmp_path / "model", tmp_path)
    assert_full_is_the_pipeline(tmp_path / "model", bundle, tiny.texts(10, seed=1))


def test_a_checkpoint_with_only_a_vocabulary_file(tmp_path):
    source = tmp_path / "model"
    tiny.model(num_hidden_layers=2).save_pretrained(source)
    (source / "vocab.txt").write_text("\n".join(tiny.VOCABULARY))
    bundle = run_export(source, tmp_path)
    limit = open_bundle(bundle).info.tokenization.max_length
    assert limit == tiny.MAX_LENGTH + 2  # the tokenizer names none, so the positions decide
    assert_full_is_the_pipeline(source, bundle, AWKWARD, max_length=limit)


def test_bert_with_a_tokenizer_that_gives_no_token_types(tmp_path):
    source = tiny.checkpoint(tmp_path / "model", num_hidden_layers=2)
    tiny.tokenizer(token_types=False).save_pretrained(source)
    bundle = run_export(source, tmp_path, tiny.pairs(100))
    assert_full_is_the_pipeline(source, bundle, tiny.pairs(10, seed=1))


def test_multi_label_sets_are_the_pipelines_and_the_promise_holds(multi_label):
    texts = tiny.texts(300, seed=2)
    scored = tiny.pipeline(multi_label.checkpoint, texts, top_k=None)
    theirs = [{x["label"] for x in row if x["score"] > 0.5} for row in scored]
    full = offramp.load(multi_label.bundle, full=True).predict(texts)
    assert [set(r.labels) for r in full] == theirs
    served = offramp.load(multi_label.bundle).predict(texts)
    assert np.mean([set(r.labels) != x for r, x in zip(served, theirs, strict=True)]) <= 0.2
    assert np.mean([r.exit_layer for r in served]) < tiny.LAYERS - 0.5


def test_a_regression_names_its_margin_and_keeps_it(regressor):
    pairs = tiny.pairs(300, seed=2)
    theirs = np.array([r["score"] for r in tiny.pipeline(regressor.checkpoint, pairs)])
    model = offramp.load(regressor.bundle)
    margin, served = model.certificate.margin, model.predict(pairs)
    assert margin == pytest.approx(np.ptp(theirs) / 10, rel=0.1)
    assert f"more than {margin} away" in model.certificate.promise
    assert (np.abs([r.score for r in served] - theirs) > margin).mean() <= 0.2
    assert np.mean([r.exit_layer for r in served]) < tiny.LAYERS - 0.5


def test_a_bundle_holds_no_text_and_no_local_path(classifier):
    content = b"".join(p.read_bytes() for p in classifier.bundle.rglob("*") if p.is_file())
    assert not any(text.encode() in content for text in tiny.texts(1200))
    assert str(classifier.checkpoint.parent).encode() not in content


def test_one_wrong_weight_fails_the_export_and_leaves_nothing(classifier, tmp_path, monkeypatch):
    array = families.Mapper.array

    def corrupting(self, tensor):
        if tensor.shape == (64, 32):
            tensor = tensor.clone()
            tensor[0, 0] += 0.5
        return array(self, tensor)

    monkeypatch.setattr(families.Mapper, "array", corrupting)
    with pytest.raises(OfframpError, match="does not match the torch model: layer 1"):
        run_export(classifier.checkpoint, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["data.jsonl"]


def test_a_tokenizer_that_differs_fails_the_export(classifier, tmp_path, monkeypatch):
    encode = Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, row, _: encode(self, row._replace(text=""))
    )
    with pytest.raises(OfframpError, match=r"line \d+: the exported tokenizer differs"):
        run_export(classifier.checkpoint, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "roformer"}, "of the roformer family; for classification.*albert, bart, bert"),
        ({"auto": transformers.AutoModelForMaskedLM}, "no trained head that offramp serves"),
        ({"auto": transformers.AutoModelForMultipleChoice}, "BertForMultipleChoice"),
        ({"is_decoder": True, "hidden_act": "mish"}, "hidden_act='mish'.*is_decoder=True"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"family": "albert", "inner_group_num": 2}, "inner_group_num=2"),
        ({"problem_type": "regression"}, "regression with 3 outputs"),
        ({"vocab_size": 10}, "tokenizer has 32 tokens, its model 10"),
    ],
)
def test_unsupported_models_are_refused(tmp_path, options, message):
    tiny.model(**options).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    with pytest.raises(OfframpError, match=message):
        run_export(tmp_path / "model", tmp_path)


def test_a_head_with_no_weights_is_refused_whatever_the_config_says(tmp_path):
    tiny.model(auto=transformers.AutoModel).save_pretrained(tmp_path / "model")
    config = tmp_path / "model" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": None}))
    with pytest.raises(OfframpError, match="no trained weights for classifier"):
        run_export(tmp_path / "model", tmp_path)


def test_a_model_with_no_tokenizer_is_refused(tmp_path):
    tiny.model().save_pretrained(tmp_path / "model")
    with pytest.raises(OfframpError, match="tokenizer"):
        run_export(tmp_path / "model", tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "regression"}, "does not fit a model with 3"),
        ({"task": "translation"}, "unsupported task"),
        ({"max_length": 43}, "from 4 to 42"),
        ({"inputs": [*tiny.pairs(99), "kan"]}, "line 100 has no text_pair"),
    ],
)
def test_options_that_do_not_fit_are_refused(classifier, tmp_path, options, message):
    with pytest.raises(OfframpError, match=message):
        run_export(classifier.checkpoint, tmp_path, **options)
