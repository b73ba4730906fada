"""A bundle alone shows nothing of its rows, and whoever has the export's file can calibrate it."""

import hashlib
import json
import random
import re
import shutil

import pytest

from offramp import OfframpError, OfframpWarning, api
from offramp.data.keys import open_ledger, sealed
from offramp.data.ledger import Ledger
from offramp.data.rows import read_rows
from offramp.data.splits import split
from offramp.runtime.bundle.files import open_bundle, read_manifest
from offramp.runtime.bundle.migrate import lifted
from tests import FORMATS, tiny

QUICK = {"tolerance": 0.3, "threads": 1, "without": ["exits", "pruning", "rerun"]}
OWN, NEW = tiny.texts(90, seed=50), tiny.texts(90, seed=51)


@pytest.fixture(scope="module")
def small(classifier, tmp_path_factory):
    api.export(classifier.checkpoint, root := tmp_path_factory.mktemp("small"), OWN, **QUICK)
    return root


@pytest.fixture
def root(small, tmp_path):
    return shutil.copytree(small, tmp_path / "bundle")


@pytest.fixture
def move(tmp_path_factory, monkeypatch):
    """Go on as if on another machine, and return its cache folder."""

    def elsewhere():
        monkeypatch.setenv("OFFRAMP_CACHE_DIR", str(folder := tmp_path_factory.mktemp("other")))
        return folder

    return elsewhere


def content(root):
    return b"".join(path.read_bytes() for path in root.rglob("*") if path.is_file())


def salted(salt, value):
    """A hash as the ledgers before format 8 hold it."""
    return hashlib.blake2b(json.dumps(value).encode(), key=salt.encode(), digest_size=8).hexdigest()


def test_nothing_in_a_bundle_is_the_key_to_its_hashes(root):
    stored, ledger, rows = content(root), open_ledger(open_bundle(root)), list(read_rows(OWN, {}))
    assert ledger.count_seen(rows) > 70
    assert not any(x.encode() in stored for x in (ledger.key[:32], ledger.key[32:], *OWN))
    halves = set(re.findall("[0-9a-f]{32}", next(root.glob("*/rows.*.json")).read_text()))
    for key in {a + b for a in halves for b in halves}:
        assert not any(map(ledger.with_key(key).seen(), rows))


def test_the_exports_file_gives_the_key_back_in_any_order(root, move):
    cache = move()
    assert api.evaluate(root, OWN, threads=1).seen > 70
    assert api.calibrate(root, random.Random(0).sample(OWN, 90), **QUICK).rows.set_aside == 46
    (key,) = (cache / "keys").iterdir()
    assert key.stat().st_mode & 0o777 == 0o600
    assert api.calibrate(root, NEW + OWN[:20], **QUICK).unseen_only  # the key is here now
    move()
    assert api.calibrate(root, OWN, calibration_data=NEW + OWN[:20], **QUICK).unseen_only


@pytest.mark.parametrize("rows", [NEW, OWN[1:], OWN + NEW], ids=["other", "part", "grown"])
def test_with_no_key_another_file_is_refused(root, move, rows):
    move()
    before = content(root)
    with pytest.raises(OfframpError, match=r"key .* not on this machine.*--fresh.*whole file"):
        api.calibrate(root, rows, **QUICK)
    assert content(root) == before
    assert api.evaluate(root, rows, threads=1).seen is None


def test_fresh_rows_need_no_key_and_their_reuse_is_still_seen(root, move):
    move()
    assert not api.calibrate(root, NEW, fresh=True, **QUICK).rows.reused
    assert api.calibrate(root, NEW, fresh=True, **QUICK).rows.reused == 63
    assert api.calibrate(root, OWN, **QUICK).rows.set_aside == 46


def test_a_check_of_a_narrowed_promise_needs_the_key(root, move):
    assert api.calibrate(root, NEW + OWN[:20], **QUICK).unseen_only
    move()
    with pytest.raises(OfframpError, match="--check cannot leave out"):
        api.evaluate(root, NEW, check=True, threads=1)


def test_a_cache_that_cannot_be_written_stops_nothing(root, move):
    (move() / "keys").touch()
    with pytest.warns(OfframpWarning, match="cannot write"):
        assert api.calibrate(root, OWN, **QUICK).rows.set_aside == 46


def test_a_new_export_keeps_no_old_hash_and_still_knows_of_reuse(classifier, root, move):
    move()
    old = open_ledger(open_bundle(root), read_rows(OWN, {}))
    assert api.export(classifier.checkpoint, root, OWN, **QUICK).rows.reused == 31
    assert not api.export(classifier.checkpoint, root, NEW, **QUICK).rows.reused
    assert open_ledger(open_bundle(root)).count_seen(read_rows(OWN, {})) == 0
    assert not any(digest.encode() in content(root) for digest in old.calibrated)
    assert api.calibrate(root, OWN, **QUICK).rows.reused > 10


def test_calibrating_an_older_bundle_takes_its_salt_out(tmp_path, move):
    root = shutil.copytree(FORMATS / "4/bundle", tmp_path / "bundle")
    (folder,) = root.glob("model-*")
    old = json.loads(next(folder.glob("rows.*.json")).read_text())
    shutil.copytree(folder, root / "model-0123456789ab")  # as a killed export leaves it
    move()
    api.calibrate(root, NEW, **QUICK)
    marks = [old["salt"], *old["fitted"], *(salted(old["salt"], [text, ""]) for text in NEW)]
    stored = content(root)
    assert not any(mark.encode() in stored for mark in marks)
    assert api.calibrate(root, NEW, **QUICK).rows.reused == 63
    move()
    with pytest.raises(OfframpError, match="--fresh"):
        api.calibrate(root, NEW, **QUICK)


def older_ledger(rows):
    salt, dealt = "5a" * 16, split(rows, None, needed=10)
    fingerprint = salted(salt, sorted((salted(salt, row.key), 1) for row in rows))
    stored = {
        "salt": salt,
        "fitted": {salted(salt, row.key): 1 for row in dealt.fit},
        "deal": {
            "fingerprint": fingerprint,
            "distinct": False,
            "skipped": {},
            "skipped_groups": (),
        },
    }
    manifest = read_manifest(FORMATS / "7-gpu" / "bundle")
    return Ledger.model_validate(lifted(manifest.ledger, manifest, lambda _: json.dumps(stored)))


def test_an_older_ledger_knows_its_file_under_the_new_key():
    rows = list(read_rows(OWN, {}))
    again = split(rows, None, needed=10, ledger=older_ledger(rows))
    assert (again.set_aside, again.unseen_only) == (46, False)


@pytest.mark.parametrize(("then", "now"), [("{}", "  {}"), ("a\n{}", "a\r\n{}")])
def test_and_the_cells_that_were_once_read_otherwise(then, now):
    before, after = (list(read_rows(list(map(x.format, OWN)), {})) for x in (then, now))
    assert split(after, None, needed=10, ledger=older_ledger(before)).set_aside == 46


@pytest.mark.parametrize(("name", "count"), [("4", 300), ("7-gpu", 500)])
def test_an_older_bundle_is_sealed_by_its_own_file(tmp_path, move, name, count):
    root, own = shutil.copytree(FORMATS / name / "bundle", tmp_path / "bundle"), tiny.texts(count)
    first = api.calibrate(root, own, **QUICK)
    move()
    assert api.calibrate(root, own, **QUICK).rows.set_aside == first.rows.set_aside > 0


def test_two_exports_of_one_file_have_nothing_in_common():
    rows = list(read_rows(OWN, {}))
    one, other = (sealed(Ledger(), rows).with_fit(rows) for _ in range(2))
    assert one.fitted.keys().isdisjoint(other.fitted)
    assert one.sealed_key != other.sealed_key
