"""A real Ray on this machine's loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from service import serving
from service.traffic import Server

import offramp
from tests import tiny

TEXTS = tiny.texts(120, seed=15)


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch, socket.socket() as nowhere:
        # Even with its usage statistics off, Ray asks cloud metadata addresses where it runs. A
        # proxy that never listens keeps those requests on this machine.
        nowhere.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "https_proxy"):
            patch.setenv(name, f"http://127.0.0.1:{nowhere.getsockname()[1]}")
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback alone, on Linux too
        import ray

        ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=200_000_000)
        yield ray
        ray.shutdown()


def test_two_replicas_give_the_librarys_answers(ray, classifier):
    from ray import serve

    from offramp.ray import application

    with socket.create_server(("127.0.0.1", 0)) as free:
        up = Server(None, free.getsockname()[1])
    wanted = [(r.label, r.exit_layer) for r in offramp.load(classifier.bundle).predict(TEXTS)]
    serve.start(http_options={"host": "127.0.0.1", "port": up.port})
    try:
        handle = serve.run(application(classifier.bundle, replicas=2))
        (deployment,) = serve.status().applications["default"].deployments.values()
        assert deployment.replica_states == {"RUNNING": 2}
        calls = [handle.answer.remote([text]) for text in TEXTS]
        assert [(r.label, r.exit_layer) for call in calls for r in call.result()] == wanted
        assert serving.through_triton(up, "bundle", TEXTS) == wanted
        with httpx.Client(base_url=up.url, timeout=30) as client, ThreadPoolExecutor(16) as pool:
            replies = pool.map(lambda text: client.post("/predict", json={"inputs": text}), TEXTS)
            assert [x.json()["results"][0]["label"] for x in replies] == [x for x, _ in wanted]
            assert client.post("/predict", json={"inputs": [1]}).status_code == 400
            pages = [client.get("/metrics").text for _ in range(40)]
        answered = {
            serving.metric(x, 'request_seconds_count{route="predict",status="200"}') for x in pages
        }
        assert 0 < min(answered) <= max(answered) < len(TEXTS)  # so both took a share
    finally:
        serve.shutdown()


def test_ray_lets_a_burst_fill_a_batch(ray, classifier):
    from offramp.ray import application

    assert application(classifier.bundle)._bound_deployment.max_ongoing_requests >= 32


def test_only_a_gpu_backend_asks_for_a_gpu(ray, classifier):
    from offramp.ray import application

    def gpus(backend):
        deployment = application(classifier.bundle, backend=backend)._bound_deployment
        return deployment.ray_actor_options["num_gpus"]

    assert [gpus(name) for name in ("cpu", "openvino", "cuda", "tensorrt")] == [0, 0, 1, 1]
    with pytest.raises(offramp.OfframpError, match="unsupported backend 'gpu'"):
        gpus("gpu")


@pytest.mark.parametrize("kind", ["regressor", "translator"])
def test_a_batch_job_keeps_every_row_and_column(ray, kind, request):
    from offramp.ray import answer

    bundle, pairs = request.getfixturevalue(kind).bundle, tiny.pairs(90)
    rows = [{"id": i, "text": a, "second": b} for i, (a, b) in enumerate(pairs)]
    dataset = ray.data.from_items(rows, override_num_blocks=4)
    found = answer(dataset, bundle, text_pair="second", actors=2, batch_size=16).take_all()
    found.sort(key=lambda row: row["id"])
    assert [{name: row[name] for name in rows[0]} for row in found] == rows
    model = offramp.load(bundle)
    if kind == "regressor":
        wanted = [r.score for r in model.predict(pairs)]
        assert [row["offramp_score"] for row in found] == pytest.approx(wanted, abs=1e-5)
    else:
        wanted = [(r.text, r.exit_layers) for r in model.generate([a for a, _ in pairs])]
        assert [(row["offramp_text"], tuple(row["offramp_exit_layers"])) for row in found] == wanted
