"""A slim copy serves what the whole bundle does, and says what it cannot."""

import shutil

import pytest
from click.testing import CliRunner

import offramp
from offramp import OfframpError, api
from offramp.cli.commands import cli
from offramp.runtime.bundle.files import open_bundle, sha256
from tests import tiny, tiny_tasks
from tests.runtime.bundle.test_formats import FOLDERS

WHOLE = [folder for folder in FOLDERS if "slim" not in folder.name]


def answers(bundle):
    model, info = offramp.load(bundle), open_bundle(bundle).info
    if info.task == "generation":
        return model.generate(tiny.texts(6))
    special = info.task in (*tiny_tasks.TEXT, "image-classification")
    inputs = tiny_tasks.inputs(info.task, 20) if special else tiny.texts(40)
    return model.predict(inputs, top_k=model.certificate.settings.get("top_k"))


@pytest.mark.parametrize("folder", WHOLE, ids=lambda folder: folder.name)
def test_a_copy_of_every_format_answers_the_same(folder, tmp_path):
    api.slim(folder / "bundle", tmp_path / "slim")
    whole, slim = open_bundle(folder / "bundle"), open_bundle(tmp_path / "slim")
    assert answers(slim.root) == answers(whole.root)
    assert slim.size < whole.size
    for ours, theirs in zip(slim.manifest.all_targets, whole.manifest.all_targets, strict=True):
        copied, original = slim.certificate(ours.certificate), whole.certificate(theirs.certificate)
        assert copied.slimmed_from == sha256(whole.path(theirs.certificate))
        own = {"artifacts", "slimmed_from"}
        assert copied.model_dump(exclude=own) == original.model_dump(exclude=own)


def test_it_says_what_it_gives_up(classifier, tmp_path):
    done = CliRunner().invoke(cli, ["slim", str(classifier.bundle), str(slim := tmp_path / "slim")])
    assert "no --full" in done.stderr
    assert "a slim copy" in CliRunner().invoke(cli, ["inspect", str(slim)]).stdout
    assert not any(slim.glob("*/rows.*"))
    for options in ({"full": True}, {"on_mismatch": "full"}, {"audit": offramp.Audit(0.1)}):
        with pytest.raises(OfframpError, match="is a slim copy"):
            offramp.load(slim, **options)
    for command in ("calibrate", "evaluate", "profile"):
        done = CliRunner().invoke(cli, [command, str(slim), "--data", str(classifier.data)])
        assert "is a slim copy" in str(done.exception)
    with pytest.raises(OfframpError, match="offramp slim WHOLE"):
        offramp.load(slim, backend="openvino")


def test_it_replaces_a_slim_copy_and_nothing_else(bundle, tmp_path):
    before = answers(bundle)
    for _ in range(2):
        api.slim(bundle, slim := tmp_path / "slim")
    assert len(list(slim.glob("model-*"))) == 1
    (mine := tmp_path / "mine").mkdir()
    shutil.copy(__file__, mine)
    for source, target, cause in (
        (bundle, bundle, "whole bundle"),
        (slim, bundle, "whole bundle"),
        (slim, slim, "the bundle itself"),
        (bundle, mine, "not a bundle"),
    ):
        with pytest.raises(OfframpError, match=cause):
            api.slim(source, target)
    assert answers(bundle) == answers(slim) == before


def test_a_table_of_real_size_is_copied_in_half_precision(tmp_path):
    words = 300_000
    source = tiny.checkpoint(tmp_path / "model", vocab_size=words, num_hidden_layers=2)
    api.export(source, tmp_path / "whole", tiny.texts(100), tolerance=0.3, precision="int8")
    api.slim(tmp_path / "whole", slim := tmp_path / "slim")
    assert 2**24 < words * 32 * 2 < open_bundle(slim).size < words * 32 * 3
    assert answers(slim) == answers(tmp_path / "whole")


def test_its_weights_are_checked_at_load(classifier, tmp_path):
    api.slim(classifier.bundle, tmp_path)
    (file,) = tmp_path.glob("*/weights.*")
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(OfframpError, match="does not match its hash"):
        offramp.load(tmp_path)
