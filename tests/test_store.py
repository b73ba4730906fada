import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
from service import crashes

import offramp
from offramp import OfframpError, store
from offramp.calibrate.job import calibrate
from offramp.evaluate.job import evaluate
from offramp.export.job import export
from offramp.profile import job
from offramp.profile.schema import Footprint
from offramp.runtime.bundle.files import open_bundle, unfinished_exports
from offramp.runtime.encoder.pipeline import task_of
from offramp.runtime.targets import canaries
from tests import tiny


@pytest.fixture
def data(tmp_path):
    return tiny.write_jsonl(tmp_path / "small.jsonl", tiny.texts(120, seed=4))


def small_export(classifier, root, data):
    return export(str(classifier.checkpoint), root, data, None, {}, tolerance=0.25, threads=1)


def stop_half_way(classifier, root, how):
    line = ["-m", "offramp", "export", classifier.checkpoint, root, "--data", classifier.data]
    with subprocess.Popen([sys.executable, *line], stderr=subprocess.PIPE, text=True) as process:
        assert any(step.startswith("Training exit heads") for step in process.stderr)
        process.send_signal(how)
        return process.stderr.read().strip(), process.wait(60)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_bundle_survives_a_killed_export(classifier, bundle, data, how):
    before = open_bundle(bundle).manifest
    said, code = stop_half_way(classifier, bundle, how)
    assert code != 0
    assert open_bundle(bundle).manifest == before
    if how == signal.SIGTERM:
        assert said.startswith("Error: interrupted")
        assert "\n" not in said
    else:
        bundle.rename(bundle.with_name("elsewhere"))
        with pytest.raises(OfframpError, match="export has not finished, or was killed"):
            offramp.load(bundle)
        small_export(classifier, bundle, data)
    assert not unfinished_exports(bundle)


def test_a_new_export_replaces_the_bundle_and_keeps_the_users_files(classifier, bundle, data):
    (bundle / "README.md").write_text("mine")
    serving = offramp.load(bundle)
    before = serving.predict(["kan lon"])
    small_export(classifier, bundle, data)
    assert offramp.load(bundle).certificate.tolerance == 0.25
    assert len(list(bundle.glob("model-*"))) == 1
    assert (bundle / "README.md").read_text() == "mine"
    assert serving.predict(["kan lon"]) == before


@contextmanager
def weights_mapped():
    """As on Windows, no weight file can be deleted, nor a folder that holds one be renamed."""

    def refusing(function, refused):
        def call(path, *more, **options):
            if refused(Path(path)):
                raise PermissionError(13, "The file is being used by another process", str(path))
            return function(path, *more, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "unlink", refusing(os.unlink, lambda x: x.suffix == ".bin"))
        patch.setattr(os, "rename", refusing(os.rename, lambda x: any(x.rglob("*.bin"))))
        yield


@pytest.mark.parametrize("replacing", [True, False])
def test_weights_that_cannot_be_deleted_are_left_for_the_next_export(bundle, replacing):
    source = open_bundle(shutil.copytree(bundle, bundle.with_name("source")))
    root = bundle if replacing else bundle.with_name("new")

    def publish():
        with store.staging(root) as folder:
            shutil.copytree(source.folder, folder, dirs_exist_ok=True)
            store.commit(folder.parent, source.manifest.model_copy(update={"folder": folder.name}))
        assert open_bundle(root).folder.name == folder.name

    with weights_mapped():
        publish()
    left = set(root.glob("model-*/*")) - set(open_bundle(root).folder.iterdir())
    assert {path.suffix for path in left} == ({".bin", ".onnx"} if replacing else set())
    publish()
    assert len(list(root.glob("model-*"))) == 1
    assert not unfinished_exports(root)


def test_a_sweep_leaves_them_for_the_next_one(bundle):
    folder = open_bundle(bundle).folder
    for name in ("unlisted.bin", "unlisted.json"):
        (folder / name).touch()
    with weights_mapped():
        store.sweep(bundle)
    assert [path.name for path in folder.glob("unlisted.*")] == ["unlisted.bin"]
    store.sweep(bundle)
    assert not any(folder.glob("unlisted.*"))


def test_exporting_again_on_the_same_rows_is_a_reuse(classifier, tmp_path, data):
    assert small_export(classifier, tmp_path / "bundle", data).rows.reused == 0
    assert small_export(classifier, tmp_path / "bundle", data).rows.reused == 42


def test_a_bundle_that_lost_its_files_can_be_replaced(classifier, bundle, data):
    shutil.rmtree(open_bundle(bundle).folder)
    small_export(classifier, bundle, data)
    assert offramp.load(bundle).certificate.tolerance == 0.25


def test_a_load_that_a_writer_overtakes_serves_the_new_bundle(
    classifier, bundle, data, monkeypatch
):
    def overtaken(opened, *_):
        monkeypatch.undo()
        small_export(classifier, bundle, data)
        return task_of(opened)

    monkeypatch.setattr("offramp.runtime.encoder.pipeline.task_of", overtaken)
    assert offramp.load(bundle).certificate.tolerance == 0.25


def test_a_folder_of_something_else_is_never_replaced(classifier, data):
    shutil.copytree(classifier.checkpoint, data.parent / "model-202501311200")
    (data.parent / "manifest.json").write_text("{}")
    for root, message in [(data.parent, "is not a bundle"), (data, "is a file")]:
        with pytest.raises(OfframpError, match=message):
            small_export(classifier, root, data)


def test_an_export_at_work_is_not_taken_for_an_abandoned_one(classifier, tmp_path, data):
    with store.staging(tmp_path / "bundle") as folder:
        small_export(classifier, tmp_path / "bundle", data)
        assert folder.exists()
        (folder.parent / "manifest.json").write_text("{}")


def test_a_calibration_that_fails_at_any_write_leaves_the_bundle(bundle, data, monkeypatch):
    fsync, writes = os.fsync, []

    def count(descriptor):
        writes.append(descriptor)
        if len(writes) == failing:
            raise OSError(28, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", count)
    failing = None
    calibrate(bundle, data, None, {}, tolerance=0.3, threads=1)
    before, total = open_bundle(bundle).manifest, len(writes)
    for failing in [*range(1, total, 3), total]:  # noqa: B007
        writes.clear()
        with pytest.raises(OSError, match="No space"):
            calibrate(bundle, data, None, {}, tolerance=0.3, threads=1)
        assert open_bundle(bundle).manifest == before


@pytest.mark.parametrize("name", ["export", "calibrate"])
def test_random_kills_and_a_full_disk_leave_a_bundle(classifier, data, name):
    source = [classifier.checkpoint] * (name == "export")
    command = [name, *source, crashes.HERE, "--data", data, "--tolerance", 0.25, "--threads", 1]
    assert crashes.killed(classifier.bundle, command, 2).total() == 2  # it loads after each
    if not shutil.which("unshare") or subprocess.run([*crashes.UNSHARE, "true"]).returncode:
        pytest.skip("a small disk needs a mount namespace")
    assert crashes.disk_full(classifier.bundle, command, 2) == {
        "error, the earlier bundle loads": 2
    }


@pytest.mark.parametrize("name", [".manifest.json.tmp", ".lock"])
def test_nothing_is_written_through_a_link(bundle, data, tmp_path, name):
    (outside := tmp_path / "notes.txt").write_text("notes")
    (bundle / name).unlink(missing_ok=True)
    (bundle / name).symlink_to(outside)
    with pytest.raises(OfframpError, match="is a link") if name == ".lock" else nullcontext():
        calibrate(bundle, data, None, {}, tolerance=0.3, threads=1)
    assert outside.read_text() == "notes"
    assert offramp.load(bundle).certificate.tolerance == (0.1 if name == ".lock" else 0.3)


def test_a_finished_export_that_waits_for_the_lock_is_not_abandoned(bundle, monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr(store, "say", lambda _: waiting.set())

    def finished():
        with store.staging(bundle) as folder:
            (folder / "weights").write_text("an hour's work")
            (folder.parent / "manifest.json").write_text("new")

    with ThreadPoolExecutor() as pool, store.locked(bundle):
        first = pool.submit(finished)
        assert waiting.wait(20)
        with pytest.raises(KeyError), store.staging(bundle):
            raise KeyError
    first.result()
    assert [path.read_text() for path in bundle.glob("*/weights")] == ["an hour's work"]


@pytest.mark.parametrize("name", ["evaluate", "profile"])
def test_a_reader_outlives_a_calibration_that_commits_meanwhile(bundle, data, monkeypatch, name):
    checked, commits = canaries.checked, []

    def overtaken(*arguments):
        commits.append(commits or calibrate(bundle, data, None, {}, tolerance=0.3, threads=1))
        return checked(*arguments)

    monkeypatch.setattr(canaries, "checked", overtaken)
    monkeypatch.setattr(job, "footprint", lambda *_: Footprint(load_ms=0, loaded_mb=0, peak_mb=0))
    if name == "evaluate":
        assert evaluate(bundle, data, {}).tolerance == 0.1
    else:
        report = bundle.with_name("page.html")
        job.profile(bundle, data, {}, rows=8, batch_sizes=[8], repeats=1, report=report)
        assert "at most 10%" in report.read_text()
    assert len(commits) == 1
