import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch.utils.flop_counter import FlopCounterMode

import offramp
from offramp import api
from offramp.calibrate.encoder.judge import Judge
from offramp.cli.commands import cli
from offramp.evaluate.job import evaluate
from offramp.graphs.flops import encoder_flops, served_encoder_flops
from offramp.graphs.spec import EncoderSpec
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.encoder.pipeline import task_of
from offramp.runtime.encoder.tracker import Outcome
from offramp.runtime.inputs.tokenizer import Tokens
from offramp.runtime.losses.table import loss_for
from offramp.runtime.tasks import Item
from tests import tiny


def test_counts_agree_with_predictions_and_with_transformers(classifier, tmp_path):
    texts = tiny.texts(300, seed=11)
    gold = [tiny.LABELS[i % 3] for i in range(300)]
    data = tiny.write_jsonl(tmp_path / "d.jsonl", texts, label=[None] * 50 + gold[50:])
    found = evaluate(classifier.bundle, data, {})
    served = offramp.load(classifier.bundle).predict(texts)
    ours = np.array([r.label for r in served])
    theirs = np.array([r["label"] for r in tiny.pipeline(classifier.checkpoint, texts)])
    original = offramp.load(classifier.bundle, full=True).predict(texts)
    assert found.disagreements == sum(map(tiny.differs, served, original)) > (ours != theirs).sum()
    assert found.interval[0] < found.disagreement < found.interval[1]
    assert found.exits == {d: sum(r.exit_layer == d for r in served) for d in found.exits}
    assert sum(found.exits.values()) == 300
    assert found.quality.rows == 250
    assert found.quality.served == pytest.approx((ours == gold)[50:].mean())
    assert found.quality.original == pytest.approx((theirs == gold)[50:].mean())
    assert 0 < found.flops_saved < 1


def test_rows_that_the_bundle_has_seen_are_counted(classifier):
    found = evaluate(classifier.bundle, classifier.data, {})
    assert found.seen >= 600 + 420
    assert found.quality is None


def test_regression_reports_pearson(regressor, tmp_path):
    pairs = tiny.pairs(100, seed=11)
    gold = [5 * r["score"] for r in tiny.pipeline(regressor.checkpoint, pairs)]
    found = evaluate(
        regressor.bundle, tiny.write_jsonl(tmp_path / "d.jsonl", pairs, label=gold), {}
    )
    assert found.quality.metric == "pearson"
    assert 0.5 < found.quality.served < found.quality.original == pytest.approx(1)


def test_flops_are_torchs_count(classifier):
    opened = open_bundle(classifier.bundle)
    spec = opened.read(opened.manifest.specs["fp32"], EncoderSpec)
    model = tiny.model()
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros((1, 9), dtype=torch.long))
    lengths = np.array([9])
    assert encoder_flops(spec, lengths) == counter.get_total_flops()
    # The last layer spares 8 of 9 tokens their query, attention, output and feed-forward.
    spared = 2 * 8 * (2 * 32 * 32 + 2 * 9 * 32 + 2 * 32 * 64)
    assert (
        served_encoder_flops(spec, {}, lengths, np.array([4])) == counter.get_total_flops() - spared
    )


def test_losses(classifier, multi_label, regressor):
    def losses(exported, served, original, margin=None):
        task, item = task_of(open_bundle(exported.bundle)), Item([Tokens([0], [0])])
        ours, theirs = (
            [Outcome([x], [1]) for x in side] for side in (served, original * len(served))
        )
        loss = loss_for(task.info.task, margin, None)
        return Judge(task, loss, [item] * len(ours), theirs).losses(ours).tolist()

    served = [[3, 1, -1], [1, 3, -1], [3, -1, -1], [np.nan, 1, -1]]
    assert losses(classifier, served, [[2, 1, -1]]) == [False, True, False, True]
    assert losses(multi_label, served, [[2, 1, -1]]) == [False, True, True, True]
    assert losses(regressor, [[0.39], [0.41], [np.inf]], [[0.0]], 0.1) == [False, True, True]


def test_gained_labels_and_the_rows_that_differ(classifier, drifted, tmp_path):
    texts, file = drifted[0] + drifted[1][:50], tmp_path / "differing.jsonl"
    found = api.evaluate(classifier.bundle, texts, differing=file)
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    assert [row["text"] for row in rows] == drifted[0]
    changed = [row for row in rows if row["served"]["label"] != row["original"]["label"]]
    for each in found.labels:
        assert each.gained == sum(row["served"]["label"] == each.label for row in changed)
    assert sum(each.given - each.kept for each in found.labels) == len(changed) > 0
    with pytest.raises(offramp.OfframpError, match="must name a new file"):
        api.evaluate(classifier.bundle, texts, differing=file)


def test_a_proof_needs_enough_new_rows_for_every_condition(classifier, drifted, tmp_path):
    def proof(rows):
        return api.evaluate(classifier.bundle, rows, prove=True).proof

    kept = proof(drifted[1][:900])
    assert kept.proven
    assert [each.about for each in kept.parts[1:]] == [*tiny.LABELS]
    assert not proof(drifted[1][:40] * 20).proven  # all rows agree, but each label has too few
    assert not proof(drifted[0] + drifted[1][:300]).proven
    assert not proof(drifted[1][:900] + drifted[0][:1] * 200).proven  # one input is frequent
    assert proof(classifier.data).parts[0].draws <= 1200 - 600 - 420
    data = tiny.write_jsonl(tmp_path / "few.jsonl", drifted[1][:10])
    done = CliRunner().invoke(cli, ["evaluate", str(classifier.bundle), "--data", data, "--prove"])
    assert (done.exit_code, "NOT PROVEN" in done.output) == (3, True)
