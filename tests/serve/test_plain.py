import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from service.serving import metric

import offramp
from tests import tiny

TEXTS = [*tiny.texts(30, seed=7, longest=50), "", "\0", "café 東京 🙂"]


@pytest.mark.parametrize("kind", ["classifier", "regressor", "multi_label"])
def test_it_gives_the_librarys_answers(kind, request, start):
    bundle = request.getfixturevalue(kind).bundle
    inputs = (
        [{"text": a, "text_pair": b} for a, b in tiny.pairs(9)] if kind == "regressor" else TEXTS
    )
    client, wanted = start(bundle), offramp.load(bundle).predict(inputs)
    found = client.post("/predict", json={"inputs": inputs}).json()["results"]
    assert [x.pop("score") for x in found] == pytest.approx([r.score for r in wanted], abs=1e-5)
    assert found == [
        json.loads(json.dumps({k: x for k, x in r.to_dict().items() if k != "score"}))
        for r in wanted
    ]
    assert len(client.post("/predict", json={"inputs": inputs[0]}).json()["results"]) == 1
    assert client.post("/predict", json={"inputs": []}).json() == {"results": []}


def test_generation_whole_and_streamed(translator, start):
    client, model = start(translator.bundle), offramp.load(translator.bundle)
    wanted = [r.to_dict() for r in model.generate(TEXTS)]
    assert client.post("/generate", json={"inputs": TEXTS}).json() == {"results": wanted}
    streamed = client.post("/generate", json={"inputs": TEXTS[1], "stream": True})
    *pieces, last = (json.loads(x.removeprefix("data: ")) for x in streamed.text.split("\n\n")[:-1])
    assert streamed.headers["content-type"].startswith("text/event-stream")
    assert ("".join(x["piece"] for x in pieces), last) == (wanted[1]["text"], {"result": wanted[1]})


@pytest.mark.filterwarnings("ignore::offramp.OfframpWarning")
def test_the_limit_on_new_tokens_and_what_is_not_covered(translator, start):
    def ask(**more):
        return client.post("/generate", json={"inputs": ["kan"]} | more).json()

    client = start(translator.bundle)
    assert ask(max_new_tokens=2)["warning"] == "the certificate covers max_new_tokens=12, not 2"
    assert ask(max_new_tokens=13) == {"error": "max_new_tokens is 13; the limit is 12"}
    assert "one input" in ask(inputs=["a", "b"], stream=True)["error"]
    client = start(translator.bundle, limits={"max_new_tokens": 20})
    assert ("warning" in ask(), "warning" in ask(max_new_tokens=20)) == (False, True)


def test_a_piece_arrives_before_the_text_ends_and_a_client_that_leaves_stops_it(
    translator, start, gate, until
):
    model = offramp.load(translator.bundle)
    text = max(TEXTS, key=lambda text: len(model.generate([text])[0].text.split()))
    client = start(translator.bundle)
    with client.stream("POST", "/generate", json={"inputs": text, "stream": True}) as response:
        gate.reached(), gate.step(), gate.step()
        assert next(response.iter_lines()).startswith('data: {"piece"')
    until(lambda: metric(client.get("/metrics").text, "requests_in_progress") == 1)
    gate.open()
    with pytest.warns(offramp.OfframpWarning):
        client.post("/generate", json={"inputs": "kan", "max_new_tokens": 1})
    assert len(gate.sizes) == 4


def test_bad_requests_are_named(classifier, start):
    client = start(classifier.bundle, limits={"max_rows": 3, "max_body": 3000})
    for body, status, cause in [
        ("{", 400, "Invalid JSON"),
        (b'{"inputs": "\xff"}', 400, "Invalid JSON"),
        ("[" * 2000, 400, "recursion limit"),
        ('{"inputs": ["\\ud800"]}', 400, "Invalid JSON"),
        ('{"text": "kan"}', 400, "Extra inputs|Field required"),
        ('{"inputs": ["a", null]}', 400, "input 1: expected a string"),
        ('{"inputs": [["a", "b"]]}', 400, "takes single texts"),
        ('{"inputs": "a", "timeout": 0}', 400, "timeout"),
        ('{"inputs": ["a", "a", "a", "a"]}', 413, "the limit is 3"),
        (" " * 3001, 413, "3,000 bytes"),
        (iter([b" " * 2000] * 2), 413, "3,000 bytes"),  # chunked, with no length
    ]:
        response = client.post("/predict", content=body)
        assert response.status_code == status
        assert any(part in response.json()["error"] for part in cause.split("|"))
    assert client.post("/generate", json={}).json() == {"error": "Not Found"}
    assert client.post("/predict", json={"inputs": "kan"}).is_success


def test_a_full_server_sheds_load_and_still_answers_its_probes(classifier, start, gate, until):
    client = start(classifier.bundle, max_queue=4)

    def ask(inputs, **more):
        return client.post("/predict", json={"inputs": inputs} | more)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(ask, "kan")
        gate.reached()
        queued, late = pool.submit(ask, ["kan"] * 3), pool.submit(ask, "kan", timeout=0.001)
        until(lambda: metric(client.get("/metrics").text, "queue_inputs") == 4)
        refused = ask("kan")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert client.get("/health").is_success
        assert client.get("/ready").is_success
        gate.open()
        assert [x.result().status_code for x in (first, queued, late)] == [200, 200, 503]
    assert ask("kan").is_success


def test_the_rows_of_a_client_that_has_gone_are_not_run(classifier, start, gate, until):
    client = start(classifier.bundle)
    for inputs in ("kan", ["kan"] * 5):
        with pytest.raises(httpx.ReadTimeout):
            client.post("/predict", json={"inputs": inputs}, timeout=0.3)
    gone = 'request_seconds_count{route="predict",status="499"}'
    until(lambda: metric(client.get("/metrics").text, gone) == 2)
    gate.open()
    assert client.post("/predict", json={"inputs": "kan"}).is_success
    assert set(gate.sizes) == {1}


def test_a_body_that_stalls_is_given_up(classifier, start):
    url = start(classifier.bundle, limits={"timeout": 0.1}).base_url
    with socket.create_connection((url.host, url.port), 20) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_the_api_key(classifier, start):
    client = start(classifier.bundle, api_key="s3cret")
    for path in ("/health", "/ready", "/v2/health/ready", "/v2/models/bundle/ready", "/docs"):
        assert client.get(path).is_success
    for key in (b"", b"s3cret", b"Bearer s3cre", b"Bearer \xe9"):
        for path in (
            "/metrics",
            "/certificate",
            "/v2/models/bundle",
            "/v2/health/../models/bundle",
        ):
            assert client.get(path, headers={"Authorization": key}).status_code == 401
        assert client.post("/predict", headers={"Authorization": key}).status_code == 401
    assert client.get("/openapi.json").json()["security"] == [{"key": []}]
    client.headers["Authorization"] = "Bearer s3cret"
    assert "confidence" in client.get("/certificate").json()["promise"]


@pytest.mark.parametrize("kind", ["classifier", "regressor", "translator"])
def test_the_example_in_the_docs_works(kind, request, start):
    client = start(request.getfixturevalue(kind).bundle)
    path, described = next(iter(client.get("/openapi.json").json()["paths"].items()))
    content = described["post"]["requestBody"]["content"]["application/json"]
    assert "inputs" in content["schema"]["required"]
    assert client.post(path, json=content["example"]).json()["results"]


def test_shifted_input_moves_the_metrics(classifier, drifted, start, until):
    def samples():
        families = text_string_to_metric_families(client.get("/metrics").text)
        return {(s.name[8:], *s.labels.values()): s.value for f in families for s in f.samples}

    client = start(classifier.bundle, audit=offramp.Audit(1))
    results = client.post("/predict", json={"inputs": drifted[1][:20]}).json()["results"]
    client.get("/made/up")
    until(lambda: samples()["audits_total",] == 20)
    found = samples()
    for layer in range(1, tiny.LAYERS + 1):
        assert found["exits_total", str(layer)] == sum(r["exit_layer"] == layer for r in results)
    assert found["request_seconds_count", "predict", "200"] == 1
    assert found["request_seconds_count", "none", "404"] == 1
    assert found["audit_loss_sum",] == found["audit_alarm",] == found["full_model",] == 0
    client.post("/predict", json={"inputs": drifted[0]})
    until(lambda: samples()["audit_alarm",] == samples()["full_model",] == 1)
    assert client.get("/certificate").json() is None
