"""A fine-tuning on a budget of time, and how it goes on after a break."""

from itertools import count

import pytest
import torch

from offramp import OfframpError
from offramp.export.generation import budget, finetune
from offramp.export.generation.forcing import Memories, forced
from offramp.runtime.bundle.files import open_bundle
from tests import tiny_generators


@pytest.fixture
def steps(monkeypatch):
    """Each takes ten seconds. The list has the first layer's weights as each step finds them."""
    clock, seen = count(0, 10), []

    def watched(model, *arguments):
        if torch.is_grad_enabled():
            seen.append(next(finetune.decoder_layers(model).parameters()).detach().clone())
            if len(seen) == 9:
                raise KeyboardInterrupt
        return forced(model, *arguments)

    monkeypatch.setattr(budget, "monotonic", lambda: next(clock))
    monkeypatch.setattr(finetune, "forced", watched)
    return seen


def test_it_goes_on_from_the_last_full_minute(exported, steps, tmp_path, capsys):
    saved = tmp_path / "bundle.finetuning"
    with pytest.raises(KeyboardInterrupt):
        exported("t5", folder=tmp_path, finetune_minutes=2)
    assert (saved.exists(), (tmp_path / "bundle").exists()) == (True, False)
    with pytest.raises(OfframpError, match="on other rows"):
        exported("t5", 90, folder=tmp_path, finetune_minutes=2)

    made = exported("t5", folder=tmp_path, finetune_minutes=2)
    assert "Going on from 1.0 minutes" in capsys.readouterr().err
    assert len(steps) == 9 + 6
    assert (steps[9].equal(steps[6]), steps[9].equal(steps[0])) == (True, False)
    assert open_bundle(made.bundle).info.finetuned
    assert not saved.exists()


def test_a_damaged_file_is_named_and_kept(tmp_path):
    (saved := tmp_path / "saved").write_text("not one")
    with pytest.raises(OfframpError, match=r"cannot read .*saved; delete it"):
        next(budget.Timed(1, saved).shares({}, "", ""))
    assert saved.read_text() == "not one"


def test_an_encoder_reads_each_batch_once():
    built, calls = tiny_generators.model("t5"), []
    batches = [[([7, 8, 1], [9, 1])], [([8, 7, 1], [9, 1])]]
    wanted = [forced(built, 0, pairs)[1] for pairs in batches]
    built.encoder.register_forward_hook(lambda *_: calls.append(1))
    memories = Memories(built)
    for pairs, features in zip(batches * 2, wanted * 2, strict=True):
        assert forced(built, 0, pairs, memories)[1].equal(features)
    assert len(calls) == 2
