"""`MODEL@REVISION` and the hub's errors, with the real client and a hub on this machine."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import offramp
from offramp import OfframpError
from offramp.export.encoder.checkpoint import load_config
from offramp.export.sources import pinned
from offramp.runtime.bundle.files import open_bundle
from tests import tiny

OLD, NEW = "0dd" + "0" * 37, "4e3" + "0" * 37
REFUSALS = {
    "acme/denied": (403, None),
    "acme/gated": (403, "GatedRepo"),
    "acme/private": (401, "RepoNotFound"),
    "acme/broken": (418, None),
    "acme/mirrored": (404, None),
}


@contextmanager
def hub(folders, commits, denied=()):
    """Serves `acme/colors`. Yields its address, and the commits whose files were read."""
    asked = set()

    class Files(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path[1:].partition("/resolve/")
            revision, _, name = rest.partition("/")
            commit, content, status, code = commits.get(revision), b"", 200, None
            if not rest:  # a call of the hub's API
                status, code = 404, "EntryNotFound"
            elif repository != "acme/colors":
                status, code = REFUSALS.get(repository, (404, "RepoNotFound"))
            elif not commit:
                status, code = 404, "RevisionNotFound"
            elif name in denied:
                status = 403
            elif (folders[commit] / name).is_file():
                content = (folders[commit] / name).read_bytes()
                asked.add(commit)
            else:
                status, code = 404, "EntryNotFound"
            self.send_response(status)
            self.send_header("X-Repo-Commit", commit or "")
            self.send_header("X-Error-Code", code or "")
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


@pytest.fixture
def published(classifier, tmp_path, monkeypatch):
    """Yields the folder that this process's client finds as `acme/colors`, and files to deny."""
    folder, denied = shutil.copytree(classifier.checkpoint, tmp_path / "published"), []
    with hub({NEW: folder}, {"main": NEW, NEW: NEW}, denied) as (address, _):
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        # transformers makes its client once, with the address of that moment.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        yield folder, denied


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("acme/denied", r"denies access \(403 Forbidden\)"),
        ("acme/gated", "is gated"),
        ("acme/private", "no such repository. If it is private"),
        ("acme/colours", "no such repository"),
        ("acme/colors@v9", "v9: it has no such revision"),
        ("acme/broken", "status 418"),
        ("acme/mirrored@v9", r"v9: the hub has no config.json under that name and revision"),
    ],
)
def test_the_hubs_errors_name_their_own_cause(published, name, cause):
    with pytest.raises(OfframpError, match=cause) as raised:
        pinned(name)
    assert "LoRA" not in str(raised.value)


@pytest.mark.parametrize("file", ["modules.json", "model_head.pkl", "generation_config.json"])
def test_a_file_that_the_hub_denies_is_not_taken_for_a_missing_one(published, file):
    published[1].append(file)
    with pytest.raises(OfframpError, match="403 Forbidden"):
        load_config(pinned("acme/colors"))


def test_a_setfit_head_on_the_hub_is_found(published):
    (published[0] / "model_head.pkl").write_bytes(b"no pickle")
    with pytest.raises(OfframpError, match="SetFit"):
        load_config(pinned("acme/colors"))


def test_only_an_adapter_gets_advice_about_lora(published):
    (published[0] / "config.json").rename(published[0] / "adapter_config.json")
    with pytest.raises(OfframpError, match="merge_and_unload"):
        pinned("acme/colors")


def test_offline_the_cache_is_the_checkpoint(published, monkeypatch):
    pinned("acme/colors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_config(pinned("acme/colors")).model_type == "bert"
    with pytest.raises(OfframpError, match="HF_HUB_OFFLINE is set"):
        pinned("acme/colours")


def test_every_file_comes_from_the_revision_which_is_recorded(classifier, tmp_path):
    folders = {OLD: classifier.checkpoint, NEW: tiny.checkpoint(tmp_path / "new", num_labels=5)}
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.texts(90))
    line = [sys.executable, "-m", "offramp", "export", "acme/colors@v1", tmp_path / "bundle"]
    line += ["--data", data, "--tolerance", "0.3", "--threads", "1", "--without", "exits"]
    with hub(folders, {"main": NEW, "v1": OLD, OLD: OLD, NEW: NEW}) as (address, asked):
        own = {"HF_HOME": tmp_path / "hf", "HF_ENDPOINT": address}
        done = subprocess.run(line, env=os.environ | own, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    info = open_bundle(tmp_path / "bundle").info
    assert (info.source, info.revision, asked) == ("acme/colors", OLD, {OLD})
    found, wanted = (
        offramp.load(x, full=True).predict("kan") for x in (tmp_path / "bundle", classifier.bundle)
    )
    assert found == wanted


def test_a_folder_has_no_revision(classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "model@2"):
        shutil.copytree(classifier.checkpoint, name)
        assert pinned(name) == name
    for name in ("model@v1", "acme/colors@"):
        with pytest.raises(OfframpError, match="between a hub name and a revision"):
            pinned(name)
    assert open_bundle(classifier.bundle).info.revision is None
