"""The real hub client, against a repository on this machine."""

import hashlib
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

COMMIT = "c0ffee12" * 5
REFUSALS = {  # by repository: the status and the X-Error-Code
    "/acme/gated": (401, "GatedRepo"),
    "/acme/forbidden": (403, ""),
    "/acme/checkpoint": (404, "EntryNotFound"),
    "/acme/colors": (404, "RevisionNotFound"),
}
LOAD = """
import sys, time, offramp
time.sleep = lambda _: None  # between the client's tries
for name in sys.argv[1:]:
    try:
        print(len(offramp.load(name, threads=1).predict("kan")))
    except offramp.OfframpError as error:
        print(error)
"""


@pytest.fixture
def hub(bundle, tmp_path):
    asked = []

    class Files(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            start, _, name = self.path.partition("/resolve/")
            revision, _, name = name.partition("/")
            if start != "/acme/colors" or revision not in ("main", "v1", COMMIT):
                status, code = REFUSALS.get(start, (404, "RepoNotFound"))
                self.send_response(status)
                self.send_header("X-Error-Code", code)
                return self.end_headers() or b""
            content = (bundle / name).read_bytes()
            self.send_response(200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    def run(name, script=None, **more):
        own = {"HF_HOME": tmp_path / "hf", "OFFRAMP_CACHE_DIR": tmp_path / "cache"}
        own["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        line = [sys.executable, "-m", "offramp", "run", name, "kan"]
        if script:
            line = [sys.executable, "-c", script, *name.split()]
        asked.clear()
        return subprocess.run(
            line, env=os.environ | own | more, cwd=tmp_path, capture_output=True, text=True
        )

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever).start()
        yield run, asked
        server.shutdown()


def test_a_repository_is_fetched_once_and_then_works_offline(hub):
    run, asked = hub
    wanted = run("bundle").stdout
    assert "label" in wanted
    assert run("acme/colors").stdout == wanted
    assert run("acme/colors@v1").stdout == wanted
    assert {path.rpartition("/")[2] for path in asked if "/resolve/" in path} == {"manifest.json"}
    assert run("acme/colors", HF_HUB_OFFLINE="1").stdout == wanted
    assert not asked


def test_a_damaged_or_missing_repository_is_named(hub, bundle):
    run, _ = hub
    next(bundle.glob("*/heads.json")).write_text("{}")
    assert "heads.json does not match its hash" in run("acme/colors").stderr
    said = run("acme/other").stderr
    assert "Error: no bundle at acme/other: it is no folder here, and the hub shows no such" in said
    assert "Traceback" not in said


def test_each_refusal_names_its_own_cause(hub, tmp_path):
    run, _ = hub
    causes = {
        "acme/gated": "is gated",
        "acme/forbidden": "refused access",
        "acme/checkpoint": "has no manifest.json at main",
        "acme/colors@v2": "no branch, tag or commit 'v2'",
        f"acme/colors@{'1' * 40}": "no branch, tag or commit '111",
        "acme/colors": "a cache cannot be used",
    }
    (tmp_path / "cache/bundles/acme/colors").mkdir(parents=True)
    (tmp_path / "cache/bundles/acme/colors" / COMMIT).touch()  # where a folder belongs
    lines = run(" ".join(causes), LOAD).stdout.splitlines()
    for cause, line in zip(causes.values(), lines, strict=True):
        assert cause in line


@pytest.fixture(params=["offline", "unreachable"])
def no_hub(request):
    """The variables of a process that cannot ask the hub, and the cause that it names."""
    if request.param == "offline":
        yield {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"
        return
    with socket.socket() as nowhere:  # it never listens
        nowhere.bind(("127.0.0.1", 0))
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{nowhere.getsockname()[1]}"}, "gave no answer"


DOWNLOAD = """
import pathlib, huggingface_hub
for path in pathlib.Path("bundle").rglob("[a-z]*.*"):
    name = path.relative_to("bundle").as_posix()
    huggingface_hub.hf_hub_download("acme/colors", name, revision="v1")
"""


def test_the_hubs_own_cache_is_enough(hub, no_hub, tmp_path):
    (run, _), (variables, cause) = hub, no_hub
    assert not run("", DOWNLOAD).returncode
    names = f"acme/colors@v1 acme/colors@{COMMIT} acme/colors"
    *found, absent = run(names, LOAD, **variables).stdout.splitlines()
    assert found == ["1", "1"]
    assert cause in absent
    shutil.rmtree(tmp_path / "cache")
    next(tmp_path.glob("hf/hub/*/snapshots/*/*/heads.json")).unlink()
    assert "heads.json at v1" in run("acme/colors@v1", LOAD, **variables).stdout


def test_offramps_own_cache_is_enough(hub, no_hub, tmp_path):
    (run, _), (variables, _) = hub, no_hub
    assert run("acme/colors acme/colors@v1", LOAD).stdout.split() == ["1"] * 2
    shutil.rmtree(tmp_path / "hf")
    names = f"acme/colors acme/colors@v1 acme/colors@{COMMIT}"
    assert run(names, LOAD, **variables).stdout.split() == ["1"] * 3


def test_a_slip_in_a_local_path_fetches_nothing(hub, tmp_path):
    run, asked = hub
    (tmp_path / "acme").mkdir()
    assert "no such folder" in run("acme/colors").stderr
    assert not asked
