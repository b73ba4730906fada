"""A decoder with fewer feed-forward neurons."""

import shutil

import numpy as np
import pytest
import torch

import offramp
from offramp import api
from offramp.calibrate.generation.timing import Stopwatch
from offramp.calibrate.generation.workbench import Workbench
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.export.generation import pruning
from offramp.runtime.bundle import open_bundle
from offramp.runtime.inputs import Text
from tests import tiny, tiny_generators

NEURONS, LIVE = 256, 192
FRESH = tiny.texts(60, seed=7)


@pytest.fixture
def with_dead_neurons(monkeypatch):
    """A quarter of them adds nothing, at places that only a score can find."""
    real = tiny_generators.model

    def model(*arguments, **options):
        built = real(*arguments, **options)
        for name, weight in built.named_parameters():
            if name.endswith(("wo.weight", "down_proj.weight")):
                weight.data[:, torch.randperm(NEURONS)[LIVE:]] = 0
            elif name.endswith("mlp.c_proj.weight"):
                weight.data[torch.randperm(NEURONS)[LIVE:]] = 0
        return built

    monkeypatch.setattr(tiny_generators, "model", model)
    monkeypatch.setattr(pruning, "TOKENS_A_NEURON", 1)
    monkeypatch.setattr(pruning, "LEAST_A_NEURON", 0.5)


def test_a_neuron_that_others_make_up_for_goes_and_is_not_missed():
    torch.manual_seed(0)
    x = torch.randn(4000, LIVE)
    x = torch.cat([x, x @ torch.randn(LIVE, NEURONS - LIVE) / LIVE], 1)[:, torch.randperm(NEURONS)]
    weight = torch.randn(NEURONS, 8)
    kept, refitted = pruning.narrowed(x.T @ x, weight)
    error, plain = ((x[:, kept] @ each - x @ weight).norm() for each in (refitted, weight[kept]))
    assert len(kept) == LIVE
    assert error < plain / 3


@pytest.mark.parametrize(
    ("variant", "size"), [("t5", "d_ff"), ("llama", "intermediate_size"), ("gpt2", "n_inner")]
)
def test_it_writes_as_the_whole_decoder_and_can_be_served(
    exported, with_dead_neurons, variant, size, monkeypatch
):
    times = Stopwatch.times

    def narrower_is_faster(watch, plans, step):
        return {x: ms * (0.8 if x.narrowed else 1) for x, ms in times(watch, plans, step).items()}

    monkeypatch.setattr(Stopwatch, "times", narrower_is_faster)
    made = exported(variant, 120, {size: NEURONS}, tolerance=0.6)
    policy, certificate = open_bundle(made.bundle).target("cpu")
    assert policy.weights == pruning.NAME
    assert certificate.speed.gains["pruning"] > 1.1
    assert len(offramp.load(made.bundle).generate(FRESH[:3])) == 3

    copy = shutil.copytree(made.bundle, made.bundle.with_name("copy"))
    bench = Workbench(open_bundle(copy), Settings(threads=1))
    assert bench.specs["pruned-75.int8"].decoder.blocks[0].feed_forward.down.inputs == LIVE
    rows = [bench.prompter.encode(Text(text)) for text in FRESH]
    original = bench.original(rows, "")
    for precision in ("int8", "int8-rows"):
        found = bench.decode(Plan(precision, weights=pruning.NAME), rows, "")
        assert (
            np.mean([a.tokens[0] == b.tokens[0] for a, b in zip(found, original, strict=True)])
            > 0.8
        )

    pruned = api.evaluate(made.bundle, FRESH).flops_per_token.served
    assert not api.calibrate(
        made.bundle, made.data, without=["pruning", "exits", "drafts"]
    ).speed.gains.get("pruning")
    assert pruned < api.evaluate(made.bundle, FRESH).flops_per_token.served
