"""`offramp serve` as a process, under the benchmark's own traffic."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from service import serving
from service.traffic import drive, request, server

import offramp
from offramp.calibrate.job import calibrate
from tests import tiny

TEXTS = tiny.texts(200, seed=14)


@pytest.fixture(scope="module")
def expected(classifier):
    return [(r.label, r.exit_layer) for r in offramp.load(classifier.bundle).predict(TEXTS)]


def test_many_clients_a_burst_and_sigterm(classifier, expected):
    singles, large = [request("/predict", text) for text in TEXTS], [request("/predict", TEXTS)]
    with server(classifier.bundle, "--threads", 1, "--max-batch", 1, "--max-queue", 4000) as up:
        assert serving.through_triton(up, "bundle", TEXTS) == expected
        burst, _ = drive(up.port, large, lambda client: client.at_rate(2000, 0.05))
        assert {reply.status for reply in burst} == {200, 429}
        assert not serving.wrong(burst, expected, 200)
        after, _ = drive(up.port, singles, lambda client: client.in_turn(16, 400))
        assert {reply.status for reply in after} == {200}
        assert not serving.wrong(after, expected, 1)

        queued, last = serving.stop_under_load(up, large, 20)
        assert queued > 0
        assert [reply.status for reply in last] == [200] * 20
        assert not serving.wrong(last, expected, 200)
        assert up.process.wait(30) == 0
        assert up.process.stderr.read() == ""


def test_sighup_swaps_the_bundle_under_load_or_keeps_the_old_one(classifier, bundle):
    with server(bundle, "--threads", 1) as up, ThreadPoolExecutor() as pool:
        calibrate(bundle, classifier.data, None, {}, tolerance=0.3)
        load = pool.submit(
            drive, up.port, [request("/predict", TEXTS[:8])], lambda c: c.at_rate(100, 2)
        )
        up.process.send_signal(signal.SIGHUP)
        assert up.process.stderr.readline().startswith("Reloaded")
        next(bundle.glob("*/heads.json")).unlink()
        up.process.send_signal(signal.SIGHUP)
        assert "heads.json is missing" in up.process.stderr.readline()
        assert httpx.get(f"{up.url}/certificate").json()["tolerance"] == 0.3
        assert {reply.status for reply in load.result()[0]} == {200}


def test_oversized_requests_under_a_memory_cap(classifier):
    with server(classifier.bundle, "--threads", 1, memory=serving.MEMORY_CAP) as up:
        assert [status for status, _ in serving.oversized(up).values()] == [413, 413, 413, 200]


def test_the_key_from_the_environment_and_the_audits_flags(
    classifier, tmp_path, monkeypatch, command
):
    monkeypatch.setenv("OFFRAMP_API_KEY", "")
    assert "is empty" in command("serve", classifier.bundle, "--port", 0, ok=False).stderr
    monkeypatch.setenv("OFFRAMP_API_KEY", "k")
    flags = ["--audit", 1, "--on-alarm", "full", "--audit-state", tmp_path / "state.json"]
    with server(classifier.bundle, *flags) as up:
        assert httpx.get(f"{up.url}/metrics").status_code == 401
        page = httpx.get(f"{up.url}/metrics", headers={"Authorization": "Bearer k"}).text
    assert "offramp_audit_alarm 0" in page
    assert (tmp_path / "state.json").exists()


def test_mistakes_end_in_one_line(classifier, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = ["--port", taken.getsockname()[1]]
        for flags, cause in [
            ([], "Address already in use"),
            (["--on-alarm", "full"], "need --audit"),
            (["--max-new-tokens", 3], "generate text"),
        ]:
            (line,) = command(
                "serve", classifier.bundle, *port, *flags, ok=False
            ).stderr.splitlines()
            assert cause in line
