"""One ONNX file answers as the bundle does, in programs that know nothing of offramp."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import transformers

import offramp
from offramp import OfframpError, api
from offramp.graphs.encoder.cascade import cascade_graph
from offramp.runtime.backends.table import CPU
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.bundle.schema import Curve, Curves, Rerun
from offramp.runtime.encoder.cascade import outcomes
from offramp.runtime.encoder.pipeline import EncoderPipeline
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.tasks import scores_of
from tests import FORMATS, tiny

TEXTS = [*tiny.texts(60, seed=31), "kan " * 300]
STUDENT = FORMATS / "8-student/bundle"


def run(folder, inputs, side="right"):
    """Runs the folder with transformers' tokenizer and a bare session."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side)
    texts = [inputs] if isinstance(inputs[0], str) else map(list, zip(*inputs, strict=True))
    feed = tokenizer(*texts, padding=True, truncation=True, return_tensors="np")
    return onnxruntime.InferenceSession(folder / "model.onnx").run(None, dict(feed))


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    api.pack(STUDENT, folder := tmp_path_factory.mktemp("packed"), TEXTS)
    return folder


@pytest.mark.parametrize("name", ["classifier", "multi_label", "regressor", "embedder"])
def test_it_answers_as_the_bundle_does_with_padding_on_either_side(name, request, tmp_path):
    bundle = request.getfixturevalue(name).bundle
    inputs = tiny.pairs(40, seed=3) if name == "regressor" else TEXTS
    api.pack(bundle, tmp_path / "packed", inputs[:5])
    wanted = offramp.load(bundle).predict(inputs)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "packed")
    for side in ("left", "right"):
        output, layers = run(tmp_path / "packed", inputs, side)
        assert layers.tolist() == [each.exit_layer for each in wanted]
        if name == "embedder":
            np.testing.assert_allclose(output, [each.embedding for each in wanted], atol=1e-5)
            continue
        scores = scores_of(output, config.function_to_apply)
        assert scores.max(1) == pytest.approx([each.score for each in wanted], abs=1e-4)
        if name != "regressor":
            assert [config.id2label[x] for x in scores.argmax(1)] == [x.label for x in wanted]


def random_policy(rng, policy, finest):
    def rule(old):
        outputs = rng.sample([None, 0, 1, 2], rng.randint(0, 2))
        factors = [Curve(output=x, boundary=rng.gauss(0, 1), slope=3, intercept=1) for x in outputs]
        activation = rng.choice(["softmax", "sigmoid"])
        update = {
            "threshold": rng.uniform(0.2, 0.8),
            "curves": Curves(activation=activation, factors=factors) if factors else None,
            "ceilings": rng.choice([{}, {"blue": -1.5}, {"red": -1.0, "green": -0.7}]),
        }
        return old.model_copy(update=update)

    gate = policy.gate.model_copy(update={"graph": rng.choice([None, finest])})
    update = {
        "student": rng.choice([None, rule(policy.student)]),
        "stages": (*map(rule, policy.stages[:-1]), policy.stages[-1]),
        "gate": rng.choice([None, gate]),
        "rerun": rng.choice([None, Rerun(gap=rng.uniform(0.2, 2), precision="fp32", graph=finest)]),
        "thresholds": rng.choice([{}, {"red": 0.3}, {"red": 0.6, "blue": 0.2}]),
    }
    return policy.model_copy(update=update)


def test_any_policy_decides_in_the_graph_as_in_the_runtime():
    bundle, rng, ways = open_bundle(STUDENT), random.Random(0), set()
    for _ in range(25):
        policy = random_policy(rng, bundle.target("cpu")[0], bundle.reference.stages[0].graph)
        served = EncoderPipeline(bundle, policy, CPU, 1)
        items = [served.encode(Text(text), "a text") for text in TEXTS]
        wanted = outcomes(served.chain, served.task, items, 8)
        ways |= {(*each.depths, each.rerun, each.unfamiliar) for each in wanted}
        model = cascade_graph(bundle.folder, policy, served.task)
        ids = np.array([[*x.rows[0].ids, *[-7] * 40][:40] for x in items])
        session = onnxruntime.InferenceSession(model.SerializeToString())
        for rows in (slice(None), slice(0, 1), slice(1, 2)):
            feed = {"input_ids": ids[rows], "attention_mask": (ids[rows] >= 0).astype(np.int64)}
            logits, layers = session.run(None, feed)
            assert layers.tolist() == [each.depths[0] for each in wanted[rows]]
            np.testing.assert_allclose(logits, [x.logits[0] for x in wanted[rows]], atol=1e-4)
    assert ways == {(0, 0, 0), (1, 0, 0), (4, 0, 0), (4, 1, 0), (4, 0, 1)}


def test_it_is_valid_onnx_and_carries_its_certificate_and_canaries(packed):
    onnx.checker.check_model(packed / "model.onnx")
    session = onnxruntime.InferenceSession(packed / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    promise = offramp.load(STUDENT).certificate.promise
    assert json.loads(metadata["offramp.certificate"])["promise"] == promise
    canaries = json.loads(metadata["offramp.canaries"])
    assert len(canaries) == 4
    for canary in canaries:
        ids = np.array([canary["input_ids"]])
        logits, layers = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
        assert logits[0] == pytest.approx(canary["output"], abs=1e-3)
        assert layers[0] == canary["exit_layer"]


def test_the_folder_holds_the_thresholds_that_the_caller_must_apply(tmp_path):
    api.pack(FORMATS / "7-thresholds/bundle", tmp_path, TEXTS)
    for name in ("config.json", "certificate.json"):
        assert json.loads((tmp_path / name).read_text())["thresholds"] == {"red": 0.8, "blue": 0.3}


@pytest.mark.parametrize("mask", [np.ones((1, 41), np.int64), np.array([[1, 1], [0, 0]])])
def test_a_row_that_is_empty_or_past_the_limit_fails_by_name(packed, mask):
    session = onnxruntime.InferenceSession(packed / "model.onnx")
    with pytest.raises(Exception, match="each_row_must_have_1_to_40_tokens"):
        session.run(None, {"input_ids": mask, "attention_mask": mask})


@pytest.mark.parametrize("name", ["7-zero-shot", "8-ranking", "4-entities", "4-images", "5-chat"])
def test_a_task_with_steps_outside_a_graph_is_refused(name, tmp_path):
    with pytest.raises(OfframpError, match="outside a graph; ship it with `offramp slim`"):
        api.pack(FORMATS / name / "bundle", tmp_path / "packed", TEXTS)
    assert not any(tmp_path.iterdir())


def test_nothing_is_written_if_an_answer_differs_or_over_other_files(tmp_path, monkeypatch):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(OfframpError, match="is no empty folder"):
        api.pack(STUDENT, tmp_path, TEXTS)
    monkeypatch.setattr("offramp.graphs.encoder.cascade._double", lambda g, _: g.constant(9, "f8"))
    with pytest.raises(OfframpError, match="as the bundle does, so none was written"):
        api.pack(STUDENT, tmp_path / "packed", TEXTS)
    assert [each.name for each in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.skipif("NODE_PATH" not in os.environ, reason="needs onnxruntime-node in NODE_PATH")
def test_node_answers_as_the_bundle_does(packed):
    ids = transformers.AutoTokenizer.from_pretrained(packed)(TEXTS, truncation=True).input_ids
    script = Path(__file__).parents[2] / "examples/packed.js"
    line = [shutil.which("node"), script, packed]
    done = subprocess.run(line, input=json.dumps(ids), capture_output=True, text=True, check=True)
    found = [
        (tiny.LABELS[np.argmax(x["logits"])], x["exit_layer"]) for x in json.loads(done.stdout)
    ]
    assert found == [(x.label, x.exit_layer) for x in offramp.load(STUDENT).predict(TEXTS)]
