"""`swap` takes only a bundle whose results mean the same, and no call sees two bundles."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

import offramp
from offramp import OfframpError, api
from offramp.runtime.bundle.files import open_bundle
from tests import FORMATS, tiny
from tests.runtime.bundle.test_files import edit_certificate, edit_manifest, replace_file

TEXTS = tiny.texts(3, seed=1)


def changed(name, folder, file, **changes):
    """A copy of a stored bundle, with other fields in its `model` or its `reference`."""
    opened = open_bundle(root := shutil.copytree(FORMATS / name / "bundle", folder / "bundle"))
    file = getattr(opened.manifest, file)
    fields = json.loads(opened.path(file).read_text()) | changes
    replace_file(root, file, json.dumps(fields).encode())
    edit_manifest(root, targets={})
    return root


@pytest.mark.parametrize(
    ("name", "file", "changes", "cause"),
    [
        ("1", "model", {"labels": ["sea", "land", "air"]}, "labels"),
        ("1", "model", {"labels": ["blue", "green", "red"]}, "labels"),
        ("1", "reference", {"thresholds": {"red": 0.9}}, "thresholds"),
        ("7-zero-shot", "reference", {"labels": ["a", "b"], "hypothesis": "ten {} ."}, "labels"),
        (
            "7-zero-shot",
            "reference",
            {"labels": ["kan", "lora", "mist", "suble"], "hypothesis": "kan {}"},
            "hypothesis",
        ),
        ("3-entities", "model", {"aggregation": "max"}, "aggregation"),
        ("3-ranking", "model", {"activation": "none"}, "activation"),
        ("2", "model", {"prompt": {"prefix": "suble mist "}}, "prefix"),
    ],
    ids=str,
)
def test_other_terms_are_refused(tmp_path, name, file, changes, cause):
    model = offramp.load(FORMATS / name / "bundle", full=True)
    with pytest.raises(OfframpError, match=f"has the {cause} .* and this model"):
        model.swap(changed(name, tmp_path, file, **changes))


def test_another_source_language_is_refused(tmp_path):
    def translating_from(language):
        opened = open_bundle(root := shutil.copytree(FORMATS / "2/bundle", tmp_path / language))
        tokenizer = Tokenizer.from_file(str(opened.path(file := opened.info.tokenization.file)))
        known = [(language, tokenizer.token_to_id(language))]
        tokenizer.post_processor = TemplateProcessing(f"{language} $A", special_tokens=known)
        replace_file(root, file, tokenizer.to_str().encode())
        edit_manifest(root, targets={})
        return root

    model = offramp.load(first := translating_from("kan"), full=True)
    model.swap(first)
    with pytest.raises(OfframpError, match=r"special tokens \['lora'\], and this model \['kan'\]"):
        model.swap(translating_from("lora"))


def test_another_classifier_with_the_same_labels_is_taken():
    model = offramp.load(FORMATS / "1/bundle")
    for name in ("4", "7-slim"):
        model.swap(FORMATS / name / "bundle")
        assert model.predict(TEXTS) == offramp.load(FORMATS / name / "bundle").predict(TEXTS)


def test_only_the_same_models_vectors_are_taken(embedder, tmp_path):
    source, options = shutil.copytree(embedder.checkpoint, tmp_path / "source"), {"threads": 1}
    options |= {"tolerance": 0.3, "precision": "fp32"}
    api.export(source, again := tmp_path / "again", tiny.texts(90), max_length=20, **options)
    weights = load_file(file := source / "model.safetensors")
    weights[next(x for x in weights if x.endswith("output.dense.weight"))] *= 1.05
    save_file(weights, file, {"format": "pt"})
    api.export(source, tuned := tmp_path / "tuned", tiny.texts(90), **options)
    api.calibrate(again, tiny.texts(60, seed=3), precision="int8", threads=1)
    for root in (again, tuned):
        api.slim(root, f"{root}-slim")

    model = offramp.load(embedder.bundle)
    for same in (again, f"{again}-slim", embedder.bundle):
        model.swap(same)
        before = model.embed(TEXTS)
        for other in (tuned, f"{tuned}-slim"):
            with pytest.raises(OfframpError, match="another model"):
                model.swap(other)
        assert np.array_equal(model.embed(TEXTS), before)
    with pytest.raises(OfframpError, match="dimensions 16, and this model 32"):
        model.swap(FORMATS / "7-embedding/bundle")


def test_a_slim_copy_with_no_digest_is_compared_by_its_canaries(tmp_path):
    api.slim(whole := FORMATS / "7-embedding/bundle", slim := tmp_path / "slim")
    edit_manifest(slim, original=None)
    model = offramp.load(whole)
    model.swap(slim)
    model.swap(whole)

    def turn(fields):
        for canary in fields["canaries"]:
            canary["outputs"].reverse()

    edit_certificate(slim, turn)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("offramp.runtime.targets.canaries.replay", lambda *_: True)
        with pytest.raises(OfframpError, match="another model"):
            model.swap(slim)


@pytest.mark.parametrize("call", ["embed", "predict", "rank"])
def test_a_call_ends_on_the_bundle_that_it_began_with(embedder, tmp_path, call):
    first, second = FORMATS / "3-ranking/bundle", FORMATS / "5-ranking/bundle"
    if call != "rank":
        first, second = embedder.bundle, shutil.copytree(embedder.bundle, tmp_path / "bundle")
        api.calibrate(second, tiny.texts(60, seed=3), tolerance=0.3, precision="fp32", threads=1)
    model = offramp.load(first)

    def answer(texts):
        if call == "rank":
            return model.rank("kan", texts)
        return model.embed(texts).tolist() if call == "embed" else model.predict(texts)

    def slowly():
        yield TEXTS[0]
        model.swap(second)
        yield from TEXTS[1:]

    before = answer(TEXTS)
    assert answer(slowly()) == before != answer(TEXTS)
