"""One process with a classifier, an embedder, a reranker and a generator."""

import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from prometheus_client.parser import text_string_to_metric_families
from service.traffic import server

import offramp
from offramp.serve.server import serve
from offramp.serve.service import Limits
from tests import FORMATS, tiny

STORED = {"labels": "8-student", "vectors": "7-embedding", "ranks": "8-ranking", "chat": "5-chat"}
TEXTS, KEY = tiny.texts(6, seed=8), {"Authorization": "Bearer key"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    for name, stored in STORED.items():
        shutil.copytree(FORMATS / stored / "bundle", folder / name)
    return folder


@pytest.fixture(scope="module")
def up(folder):
    options = "--threads", 1, "--api-key", "key", "--max-queue", 64, "--max-batch", 2
    with server(*(folder / name for name in STORED), *options) as running:
        yield running


@pytest.fixture
def http(up):
    with httpx.Client(base_url=up.url, headers=KEY, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def library():
    return {name: offramp.load(FORMATS / stored / "bundle") for name, stored in STORED.items()}


def samples(http, name):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {
        tuple(x.labels.values()): x.value for f in families for x in f.samples if x.name == name
    }


def test_with_one_overloaded_the_others_answer_as_the_library_does(up, http, library):
    done, statuses = Event(), set()
    texts = [each.text for each in library["chat"].generate(TEXTS * 8)]

    def flood():
        while not done.is_set():
            found = http.post("/generate", json={"inputs": TEXTS * 8})
            statuses.add(found.status_code)
            assert found.status_code == 429 or [x["text"] for x in found.json()["results"]] == texts

    with ThreadPoolExecutor() as pool:
        floods, rounds = [pool.submit(flood) for _ in range(4)], 0
        try:
            while (rounds := rounds + 1) < 4 or (len(statuses) < 2 and rounds < 500):
                found = http.post("/predict", json={"model": "labels", "inputs": TEXTS}).json()
                wanted = [(x.label, x.exit_layer) for x in library["labels"].predict(TEXTS)]
                assert [(x["label"], x["exit_layer"]) for x in found["results"]] == wanted
                found = http.post("/embed", json={"inputs": TEXTS, "normalize": False}).json()
                np.testing.assert_allclose(found, library["vectors"].embed(TEXTS), atol=1e-6)
                found = http.post("/v2/rerank", json={"query": "kan", "documents": TEXTS}).json()
                wanted = [each["corpus_id"] for each in library["ranks"].rank("kan", TEXTS)]
                assert [each["index"] for each in found["results"]] == wanted
        finally:
            done.set()
        assert [each.result() for each in floods] == [None] * 4
    assert statuses == {200, 429}
    assert samples(http, "offramp_inputs_total")["labels",] >= rounds * len(TEXTS) - len(TEXTS)
    assert {key[-1] for key in samples(http, "offramp_labels_total")} == {"labels"}


def test_a_model_is_chosen_by_its_name_or_its_path(up, http, library):
    client = openai.OpenAI(base_url=f"{up.url}/v1", api_key="key")
    assert [each.id for each in client.models.list()] == list(STORED)
    assert client.models.retrieve("chat").id == "chat"
    chunks = client.completions.create(model="chat", prompt="kan", stream=True)
    assert "".join(x.choices[0].text for x in chunks) == library["chat"].generate(["kan"])[0].text
    best = InferenceClient(f"{up.url}/models/labels", token="key").text_classification("kan")[0]
    assert best.label == library["labels"].predict(["kan"])[0].label
    assert http.get("/v2/models/ranks").json()["name"] == "ranks"
    for path in ("/models/vectors/certificate", "/certificate?model=vectors"):
        assert http.get(path).json()["promise"] == library["vectors"].certificate.promise
    assert "/models/chat/openapi.json" in http.get("/models/chat/docs").text
    for path, body, status, cause in (
        ("/predict", {"inputs": "kan"}, 400, "one of labels, vectors, ranks"),
        ("/predict", {"inputs": "kan", "model": "other"}, 404, "no model 'other'"),
        ("/predict", {"inputs": "kan", "model": [1]}, 400, "model: "),
        ("/models/labels/predict", {"inputs": "kan", "model": "vectors"}, 404, "no model"),
        ("/v2/models/other/infer", {}, 404, "no model 'other'"),
        ("/embed", {"inputs": "kan", "model": "labels"}, 404, "no model 'labels' has this route"),
        ("/", {"inputs": "kan"}, 400, "one of labels, vectors, ranks"),
        ("/embed", [], 400, "the body"),
        ("/embed", {"inputs": "k" * 3_000_000}, 413, "over the limit"),
    ):
        found = http.post(path, json=body)
        assert (found.status_code, cause in found.json()["error"]) == (status, True), path


def test_only_probes_need_no_key(up):
    for path in ("/health", "/ready", "/v2/health/ready", "/v2/models/chat/ready"):
        assert httpx.get(up.url + path).status_code == 200
    for path in ("/metrics", "/v1/models", "/models/chat/certificate", "/models/other/docs", "/v2"):
        assert httpx.get(up.url + path).status_code == 401
    assert httpx.post(f"{up.url}/models/labels/predict", json={"inputs": "a"}).status_code == 401
    assert "labels" not in httpx.get(f"{up.url}/v2/models/other/ready").text


def test_a_failed_reload_leaves_the_rest_alone_and_bad_requests_are_logged_once(up, http, folder):
    for _ in range(20):
        with socket.create_connection(("127.0.0.1", up.port)) as connection:
            connection.sendall(b"no request\r\n\r\n")
            connection.recv(100)
    next((folder / "vectors").glob("*/tokenizer.json")).unlink()
    up.process.send_signal(signal.SIGHUP)
    lines = [up.process.stderr.readline() for _ in range(5)]
    assert "Invalid HTTP" in lines[0]
    assert [line.startswith("Reloaded") for line in lines[1:]] == [True, False, True, True]
    swaps = samples(http, "offramp_swaps_total")
    assert set(swaps) == {(x, "failed" if x == "vectors" else "done") for x in STORED}
    assert http.post("/embed", json={"inputs": "kan"}).status_code == 200


def test_two_bundles_cannot_share_a_name():
    with pytest.raises(offramp.OfframpError, match="two bundles are named 'bundle'"):
        serve([str(FORMATS / x / "bundle") for x in "14"], "127.0.0.1", 0, Limits(), None)
