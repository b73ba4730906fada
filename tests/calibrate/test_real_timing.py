"""The other tests fix the costs. Here the clock chooses, on layers that are worth skipping."""

import torch

from offramp import api
from offramp.calibrate.encoder.costs import measure_costs, time_ratio
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.export.encoder.backbone import write_backbone
from offramp.export.encoder.pruning.widths import attention_share
from tests import tiny
from tests.graphs.test_stages import token_rows

CLOCK = EncoderTrials.clock  # as it is before the session's fixtures replace it
WIDE = {"hidden_size": 128, "intermediate_size": 1024, "initializer_range": 0.03}


def test_the_clock_finds_that_idle_layers_can_be_skipped(tmp_path, monkeypatch):
    """All but the first of eight layers change nothing, so no load on the machine can hide it."""
    monkeypatch.setattr("offramp.calibrate.encoder.costs.measure_costs", measure_costs)
    monkeypatch.setattr("offramp.calibrate.encoder.costs.time_ratio", time_ratio)
    monkeypatch.setattr("offramp.export.encoder.heads.examples.MOST_SPLICES_A_ROW", 2)
    monkeypatch.setattr(EncoderTrials, "clock", CLOCK)
    model = tiny.model(num_hidden_layers=8, **WIDE)
    with torch.no_grad():
        for layer in model.bert.encoder.layer[1:]:
            layer.output.dense.weight.zero_()
            layer.attention.output.dense.weight.zero_()
    monkeypatch.setattr(tiny, "model", lambda *_: model)
    source, waived = tiny.checkpoint(tmp_path / "checkpoint"), {"margin": 1, "label_tolerance": 1}
    options = {"tolerance": 0.3, "threads": 1, "without": "pruning", **waived}
    found = api.export(source, tmp_path / "bundle", tiny.texts(400), **options)
    assert found.exits
    assert found.mean_depth < 4
    assert found.speed.served_ms == [*found.speed.by_lever.values()][-1]


def test_heads_and_neurons_are_timed_on_narrowed_layers(tmp_path):
    backbone = write_backbone(tiny.model("modernbert"), tmp_path, threads=1)
    rows = token_rows([20] * 8)
    assert 0.3 <= attention_share(backbone.with_int8(rows), rows, batch_size=1) <= 0.8
