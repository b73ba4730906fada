"""The OpenVINO backend, against ONNX Runtime on the same weights."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import offramp
from offramp import OfframpError, api
from offramp.export.encoder.backbone import write_backbone
from offramp.graphs.lowerings import encoder_graphs
from offramp.graphs.spec import EncoderSpec
from offramp.runtime.backends.openvino import OpenVinoEngine
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.bundle.schema import QDQ
from offramp.runtime.encoder.packed import pack
from tests import FORMATS, tiny, tiny_tasks
from tests.graphs.test_stages import token_rows

CONVOLVING = {"conv_kernel_size": 3, "conv_act": "gelu"}
FAMILIES = [*((x, {}) for x in tiny.FAMILIES), ("deberta-v2", CONVOLVING)]


@pytest.mark.parametrize(("family", "options"), FAMILIES, ids=str)
def test_it_computes_what_onnx_runtime_does_alone_and_batched(tmp_path, family, options):
    backbone = write_backbone(tiny.model(family, num_hidden_layers=2, **options), tmp_path, 1)
    backbone = backbone.with_int8(token_rows([2, 5, 10, 20] * 8, seed=1))
    rows = token_rows([2, tiny.MAX_LENGTH, 7, 13])
    for precision, near in (("fp32", 1e-5), ("int8", 5e-3)):
        spec = EncoderSpec.model_validate_json((tmp_path / f"spec.{precision}.json").read_text())
        (path := tmp_path / "qdq.onnx").write_bytes(
            encoder_graphs(QDQ, precision).last_stage(spec, 0)
        )
        engine, wanted = OpenVinoEngine(path, 1), backbone.whole(precision).run(rows, 4).logits
        alone = np.concatenate([engine.run(pack([row]))["logits"] for row in rows])
        np.testing.assert_allclose(alone, wanted, atol=near)
        np.testing.assert_allclose(engine.run(pack(rows))["logits"], alone, atol=1e-5)
    nodes = [node.get_rt_info() for node in engine._model.get_runtime_model().get_ops()]
    kinds = [(x["layerType"].astype(str), x["runtimePrecision"].astype(str)) for x in nodes]
    assert kinds.count(("FullyConnected", "u8")) >= 2 * 6  # every product of both layers


def test_it_has_its_own_certificate_and_threads_can_share_it(classifier, bundle, tmp_path):
    with pytest.raises(OfframpError, match="--backend openvino"):
        offramp.load(bundle, backend="openvino")
    on_cpu = offramp.load(bundle).certificate
    found = api.calibrate(bundle, classifier.data, backend="openvino")
    assert (found.certified, found.precision, bool(found.exits)) == (True, "int8", True)
    assert "openvino" in found.environment
    assert offramp.load(bundle).certificate == on_cpu

    texts, model = tiny.texts(300, seed=4), offramp.load(bundle, backend="openvino")
    with ThreadPoolExecutor(4) as pool:
        alone = [x for (x,) in pool.map(model.predict, texts)]
    batched = model.predict(texts)
    assert [(x.label, x.exit_layer) for x in alone] == [(x.label, x.exit_layer) for x in batched]
    assert api.evaluate(bundle, texts, backend="openvino").interval[0] < found.tolerance


@pytest.mark.parametrize("name", ["3-answers", "3-ranking", "4-entities", "4-images"])
def test_every_kind_of_head_is_certified_there(name, tmp_path):
    bundle = shutil.copytree(FORMATS / name / "bundle", tmp_path / "bundle")
    rows = tiny_tasks.rows(open_bundle(bundle).info.task, 80, 2)
    assert api.calibrate(bundle, rows, backend="openvino", tolerance=0.3, margin=1).exits


def test_a_generator_is_refused(tmp_path):
    bundle = shutil.copytree(FORMATS / "2" / "bundle", tmp_path / "bundle")
    with pytest.raises(OfframpError, match="runs only encoders"):
        api.calibrate(bundle, tiny.texts(99), backend="openvino")
    with pytest.raises(OfframpError, match="runs only encoders"):
        offramp.load(bundle, backend="openvino", full=True)


def test_its_telemetry_is_never_loaded_and_its_extra_is_named(python):
    script = """
import sys, offramp
sys.modules.update(dict.fromkeys(sys.argv[2:]))
try:
    offramp.load(sys.argv[1], backend="openvino", full=True).predict("kan")
except offramp.OfframpError as error:
    print(error)
print([name for name in sys.modules if "telemetry" in name or "ovc" in name])
"""
    assert python(script, FORMATS / "1" / "bundle") == "[]"
    assert "`openvino` extra" in python(script, FORMATS / "1" / "bundle", "openvino")


FORKING = """
import os, signal, sys, offramp
from offramp.runtime.backends import openvino

def answer(backend):
    try:
        return len(offramp.load(sys.argv[1], backend=backend, full=True, threads=2).predict("kan"))
    except offramp.OfframpError as error:
        return error

def in_a_child(work):
    if os.fork() == 0:
        signal.alarm(20)
        print(work(), flush=True)
        sys.exit()
    assert os.wait()[1] == 0

openvino.environment()
in_a_child(lambda: answer("openvino"))
model = offramp.load(sys.argv[1], backend="openvino", full=True, threads=2)
futures = [model.submit("kan lon") for _ in range(300)]
for next_state in (futures[-1].result, model.close, lambda: None):  # at work, idle and closed
    for work in (lambda: None, model.close, lambda: answer("cpu"), lambda: answer("openvino")):
        in_a_child(work)
    next_state()
print(answer("openvino"))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_gets_an_answer_or_an_error_and_ends_well(python):
    before, *children, parent = python(FORKING, FORMATS / "1" / "bundle").splitlines()
    assert (before, parent) == ("1", "1")
    refusal = "OpenVINO was in use before a fork"
    assert [line.split(",")[0] for line in children] == ["None", "None", "1", refusal] * 3
