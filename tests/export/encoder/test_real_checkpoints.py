from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import offramp
from offramp import api
from offramp.data.rows import Row
from offramp.export.encoder.backbone import write_backbone
from offramp.export.encoder.checkpoint import load_checkpoint, load_config
from offramp.export.encoder.parity import check_parity
from offramp.export.options import ModelOptions
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.tokenizer import Tokenizer
from offramp.runtime.tasks import TASKS
from tests import ROOT, tiny

pytestmark = pytest.mark.hub

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVIEWS = (ROOT / "examples" / "reviews.txt").read_text("utf-8").splitlines()
AWKWARD = ["", "  Two  spaces ", "Naïve CAFÉ, 東京 🙂\n", "a <pad> b [SEP] <mask>", "word " * 700]


@pytest.mark.parametrize(
    "source", [SST2, "cross-encoder/ms-marco-MiniLM-L6-v2", "cross-encoder/stsb-roberta-base"]
)
def test_graphs_and_tokens_match(tmp_path, source):
    checkpoint = load_checkpoint(source, load_config(source), ModelOptions(), pairs=True)
    (tmp_path / "tokenizer.json").write_text(
        checkpoint.tokenizer.backend_tokenizer.to_str(), "utf-8"
    )
    info = SimpleNamespace(**vars(checkpoint), num_outputs=len(checkpoint.labels))
    task = TASKS[checkpoint.task](info, tmp_path / "tokenizer.json")
    inputs = [Text(a, b) for a in [*AWKWARD[:4], REVIEWS[0]] for b in (None, "", AWKWARD[2])]
    rows = [Row(x, repr(x)) for x in [*inputs, Text(AWKWARD[4], " ".join(REVIEWS[:40]))]]
    backbone = write_backbone(checkpoint.model, tmp_path, threads=1)
    assert check_parity(source, checkpoint, backbone, task, rows) < 1e-4


@pytest.mark.parametrize("name", ["albert/albert-base-v2", "FacebookAI/xlm-roberta-base"])
def test_sentencepiece_tokenizers_match(tmp_path, name):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    theirs.save_pretrained(tmp_path)
    family = "albert" if "albert" in name else "xlm-roberta"
    tiny.model(family, vocab_size=len(theirs)).save_pretrained(tmp_path)
    checkpoint = load_checkpoint(
        str(tmp_path), load_config(str(tmp_path)), ModelOptions(), pairs=True
    )
    (tmp_path / "ours.json").write_text(checkpoint.tokenizer.backend_tokenizer.to_str(), "utf-8")
    ours = Tokenizer(tmp_path / "ours.json", checkpoint.tokenization)
    for text in AWKWARD + REVIEWS[:20]:
        limit = checkpoint.tokenization.max_length
        expected = theirs(text, REVIEWS[0], truncation=True, max_length=limit)["input_ids"]
        assert ours.encode(Text(text, REVIEWS[0])).ids == expected


def test_the_quick_start_on_part_of_its_file(tmp_path, monkeypatch):
    """`.ci/run` runs the command itself, with its splices and its real timing."""
    monkeypatch.setattr("offramp.export.encoder.heads.examples.MOST_SPLICES_A_ROW", 1)
    monkeypatch.setattr("offramp.export.encoder.int8.SAMPLE_TOKENS", 500)
    monkeypatch.setattr("offramp.calibrate.encoder.trials.SPEED_TOKENS", 10)
    levers = {"precision": "int8", "without": ["pruning", "rerun"]}
    certificate = api.export(SST2, tmp_path / "bundle", REVIEWS[:400], tolerance=0.1, **levers)
    assert "at most 10% of inputs" in certificate.promise
    held_out = REVIEWS[500:650]
    with torch.inference_mode():
        theirs = np.array([r["label"] for r in tiny.pipeline(SST2, held_out, batch_size=16)])
    model = offramp.load(tmp_path / "bundle", threads=1)
    results = model.predict(held_out)
    assert ([r.label for r in results] != theirs).mean() <= 0.14  # 10%, and sampling noise
    assert np.mean([r.exit_layer for r in results]) < 5
    for batch_size in (1, 7):
        again = model.predict(held_out[::-1], batch_size)[::-1]
        assert [(r.label, r.exit_layer) for r in again] == [
            (r.label, r.exit_layer) for r in results
        ]
