"""`MODEL@REVISION`, with the real hub client and a repository on this machine."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import offramp
from offramp import OfframpError
from offramp.export.pretrained import pinned
from offramp.runtime.bundle import open_bundle
from tests import tiny

OLD, NEW = "0dd" + "0" * 37, "4e3" + "0" * 37


def test_every_file_comes_from_the_revision_which_is_recorded(classifier, tmp_path):
    folders = {OLD: classifier.checkpoint, NEW: tiny.checkpoint(tmp_path / "new", num_labels=5)}
    commits, asked = {"main": NEW, "v1": OLD, OLD: OLD, NEW: NEW}, set()

    class Files(BaseHTTPRequestHandler):
        def do_HEAD(self):
            start, _, rest = self.path.partition("/resolve/")
            revision, _, name = rest.partition("/")
            commit = commits.get(revision) if start == "/acme/colors" else None
            found = commit and (folders[commit] / name).is_file()
            content = (folders[commit] / name).read_bytes() if found else b""
            asked.update([commit] * bool(found))
            self.send_response(200 if found else 404)
            self.send_header("X-Repo-Commit", commit or "")
            self.send_header(
                *("ETag", hashlib.sha256(content).hexdigest())
                if found
                else ("X-Error-Code", "EntryNotFound")
            )
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.texts(90))
    line = [sys.executable, "-m", "offramp", "export", "acme/colors@v1", tmp_path / "bundle"]
    line += ["--data", data, "--tolerance", "0.3", "--threads", "1", "--without", "exits"]
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever).start()
        own = {"HF_HOME": tmp_path / "hf", "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        done = subprocess.run(line, env=os.environ | own, capture_output=True, text=True)
        server.shutdown()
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
