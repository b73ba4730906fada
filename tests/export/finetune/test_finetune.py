"""`finetune`: what it learns and writes, how it goes on after a break, and the export after it."""

import json
from itertools import count

import pytest
import torch

import offramp
from offramp import OfframpError, api
from offramp.data.labels import references_of
from offramp.data.rows import Row
from offramp.export.finetune import budget, training, tuning
from offramp.export.generation.forcing import Memories, decoder_layers, forced, shared_features
from offramp.export.trained_rows import TRAINED_ROWS
from offramp.runtime.inputs.parsing import Text
from tests import tiny, tiny_generators

TEXTS = tiny.texts(300, seed=3, longest=12)
NEW = [f"w2 {text}" for text in dict.fromkeys(TEXTS)][:150]
SHORT = {"max_new_tokens": 8, "threads": 1}
QUICKLY = SHORT | {"tolerance": 0.3, "without": ("exits", "drafts"), "precision": "fp32"}


@pytest.fixture(scope="module", autouse=True)
def small_batches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "BATCH_TOKENS", 128)
        patch.setattr(training, "RELATIVE_RATE", 0.02)
        patch.setattr(training, "MOST_EPOCHS", 4)
        patch.setattr("offramp.export.generation.int8.MOST_TOKENS", 1)
        yield


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    saved = {"repetition_penalty": 1.1, "num_beams": 2}
    source = tiny_generators.checkpoint(folder / "stock", "t5-1.1", saved)
    return source, folder / "new", api.finetune(source, folder / "new", TEXTS, **SHORT)


def test_early_layers_come_to_agree_with_the_last(tuned):
    *_, report = tuned
    assert report.tuned.agreement[-1] == report.stock.agreement[-1] == 1
    assert sum(report.tuned.agreement) > sum(report.stock.agreement) + 0.2
    assert (report.referenced, report.tuned.quality, report.epochs) == (0, {}, 4)
    assert report.trained_rows + report.held_out_rows == len(set(TEXTS))


def test_only_the_decoders_layers_change_and_the_settings_stay(tuned):
    source, new, _ = tuned
    stock, changed = (tiny_generators.load(x)[0].state_dict() for x in (source, new))
    differing = {name for name in stock if not stock[name].equal(changed[name])}
    assert differing == {name for name in stock if name.startswith("decoder.block.")}
    for file in ("generation_config.json", "config.json"):
        assert json.loads((new / file).read_text()) == json.loads((source / file).read_text())
    assert sorted(path.name for path in new.parent.iterdir()) == ["new", "stock"]


def test_it_is_exported_as_any_other_original(tuned, tmp_path):
    _, new, _ = tuned
    rows = [f"w1 {text}" for text in TEXTS[:80]]
    assert not api.export(new, tmp_path / "bundle", rows, beams=1, **QUICKLY).untrained_only
    built, tokenizer = tiny_generators.load(new)
    outputs = [x.token_ids for x in offramp.load(tmp_path / "bundle", full=True).generate(rows[:8])]
    assert tiny_generators.count_ties(built, tokenizer(rows[:8]).input_ids, outputs, 8) == 0


@pytest.mark.parametrize("elsewhere", [False, True])
def test_an_export_refuses_the_file_that_trained_it(elsewhere, tuned, tmp_path, monkeypatch):
    if elsewhere:  # the file itself gives the key
        monkeypatch.setenv("OFFRAMP_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(OfframpError, match=r"fine-tuned on them, and that leaves (none|too few)"):
        api.export(tuned[1], tmp_path / "bundle", TEXTS, beams=1, **QUICKLY)


def test_white_space_makes_no_row_new(tuned, tmp_path):
    with pytest.raises(OfframpError, match="fine-tuned on them"):
        api.export(tuned[1], tmp_path / "b", [f"{x}\n" for x in TEXTS], beams=1, **QUICKLY)


def test_with_no_key_the_rows_must_be_called_fresh(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("OFFRAMP_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(OfframpError, match=r"export with --fresh .* or copy \w+\.key"):
        api.export(tuned[1], tmp_path / "bundle", TEXTS[1:], beams=1, **QUICKLY)
    assert api.export(tuned[1], tmp_path / "bundle", NEW, beams=1, fresh=True, **QUICKLY).rows.fit


def test_trained_rows_are_never_tested_on(tuned, tmp_path):
    rows, bundle = NEW + TEXTS[:100], tmp_path / "bundle"
    first = api.export(tuned[1], bundle, rows, beams=1, **QUICKLY)
    assert "leaving out those that the checkpoint was fine-tuned on" in first.promise
    assert first.rows.fit + first.rows.tune + first.rows.calibration < len(NEW) + 20
    for fresh in (False, True):  # the export's own file is still known for what it is
        again = api.calibrate(bundle, rows, fresh=fresh, threads=1)
        assert (again.untrained_only, again.unseen_only) == (True, False)
        assert again.rows.set_aside == first.rows.fit
        with pytest.raises(OfframpError, match="fine-tuned on them"):
            api.calibrate(bundle, NEW, calibration_data=TEXTS[:100], tolerance=0.1, fresh=fresh)
    assert api.evaluate(bundle, TEXTS[:100], threads=1).seen > 80


def test_rows_with_one_input_share_their_references():
    rows = [Row(Text(text), "", references=x) for text in NEW for x in ("w1", "w2", None)]
    training, held_out = tuning._split(rows)
    assert {references_of(row) for row in training + held_out} == {("w1", "w2")}


def test_the_checkpoint_does_not_show_its_rows(tuned):
    assert "key" not in json.loads((tuned[1] / TRAINED_ROWS).read_text())


@pytest.mark.parametrize("variant", ["bart", "llama"])
def test_it_learns_references(variant, tmp_path):
    source = tiny_generators.checkpoint(tmp_path / "stock", variant)
    rows = [{"text": text, "references": "w7 w8 w9"} for text in TEXTS]
    report = api.finetune(source, tmp_path / "new", rows, **SHORT)
    assert report.referenced == report.held_out_rows
    assert report.tuned.quality["rouge-l"] > report.stock.quality["rouge-l"] + 30


@pytest.mark.parametrize("variant", tiny_generators.VARIANTS)
def test_the_shared_head_is_the_models_own(variant):
    built = tiny_generators.model(variant)
    start = 0 if built.config.is_encoder_decoder else None
    states, features = forced(built, start, [([7, 8, 9], [9, 10, 1])])
    assert shared_features(built, states[-1]).allclose(features, atol=1e-6)


@pytest.fixture
def steps(monkeypatch):
    """Each takes ten seconds. The list has the first layer's weights as each step finds them."""
    clock, seen = count(0, 10), []

    def watched(model, *arguments):
        if torch.is_grad_enabled():
            seen.append(next(decoder_layers(model).parameters()).detach().clone())
            if len(seen) == 9:
                raise KeyboardInterrupt
        return forced(model, *arguments)

    monkeypatch.setattr(budget, "monotonic", lambda: next(clock))
    monkeypatch.setattr(training, "forced", watched)
    return seen


def test_it_goes_on_from_the_last_full_minute(steps, tmp_path, capsys):
    source = tiny_generators.checkpoint(tmp_path / "stock", "t5")
    new, saved = tmp_path / "new", tmp_path / "new.finetuning"
    with pytest.raises(KeyboardInterrupt):
        api.finetune(source, new, TEXTS[:100], minutes=2, **SHORT)
    assert (saved.stat().st_mode & 0o777, new.exists()) == (0o600, False)
    with pytest.raises(OfframpError, match="on other rows"):
        api.finetune(source, new, TEXTS[:99], minutes=2, **SHORT)
    capsys.readouterr()

    api.finetune(source, new, TEXTS[:100], minutes=2, **SHORT)
    said = capsys.readouterr().err
    assert ("Going on from 1.0 minutes" in said, "Writing texts" in said) == (True, False)
    assert len(steps) == 9 + 6
    assert (steps[9].equal(steps[5]), steps[9].equal(steps[0])) == (True, False)
    assert (saved.exists(), new.exists()) == (False, True)


def test_a_damaged_file_is_named_and_kept(tmp_path):
    (saved := tmp_path / "saved").write_text("not one")
    with pytest.raises(OfframpError, match=r"cannot read .*saved; delete it"):
        budget.Budget(1, saved, "")
    assert saved.read_text() == "not one"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": 0}, "above 0"),
        ({"minutes": float("nan")}, "above 0"),
        ({"tolerance": 0.1}, "option 'tolerance'"),
        ({"data": TEXTS[:20]}, "too few rows"),
    ],
)
def test_bad_options_are_refused(options, message, tuned, tmp_path):
    with pytest.raises(OfframpError, match=message):
        api.finetune(tuned[0], tmp_path / "new", **{"data": TEXTS} | options)
    assert not list(tmp_path.iterdir())


def test_no_folder_is_overwritten_and_no_encoder_trained(tuned, classifier, tmp_path):
    with pytest.raises(OfframpError, match="not an empty folder"):
        api.finetune(tuned[0], tuned[0], TEXTS)
    with pytest.raises(OfframpError, match="for models that generate text"):
        api.finetune(classifier.checkpoint, tmp_path / "new", TEXTS)


def test_the_command_prints_both_checkpoints(command, tuned, tmp_path):
    rows = [{"text": text, "references": text} for text in TEXTS[:60]]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = "--data", data, "--minutes", 0.01, "--max-new-tokens", 8, "--threads", 1
    said = command("finetune", tuned[0], tmp_path / "new", *options).stderr
    assert all(words in said for words in ("ROUGE-L", " fine-tuned, ", " stock", "Layer 3"))


def test_an_encoder_reads_each_input_once():
    built, calls = tiny_generators.model("t5"), []
    short, long = ([7, 8, 1], [9, 1]), ([8, 7, 9, 9, 1], [9, 1])
    batches = [[short], [long, short], [short, long]]
    wanted = [forced(built, 0, pairs)[1] for pairs in batches]
    built.encoder.register_forward_hook(lambda *_: calls.append(1))
    memories = Memories(built)
    for pairs, features in zip(batches, wanted, strict=True):
        assert forced(built, 0, pairs, memories)[1].allclose(features, atol=1e-5)
    assert len(calls) == 2
