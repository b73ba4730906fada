"""Which heads an export gives a generator, and what a check of each kind runs."""

import numpy as np
import pytest
import torch

import offramp
from offramp.calibrate.plan import ORIGINAL
from offramp.export.generation.forcing import forced, output_embedding, shared_features
from offramp.runtime.encoder.exit_loop import NEVER
from offramp.runtime.inputs.parsing import Text
from tests import tiny, tiny_generators

TEXTS = tiny.texts(12, seed=5)
LONG = {"generation": {"eos_token_id": 1}}  # texts, in which a wrong token does much harm


def test_no_adapter_is_trained_where_exits_cannot_pass(exported, bench_of, capsys):
    made = exported("t5-1.1", 300, LONG, heads="estimated", tolerance=0.05, without=("drafts",))
    said = capsys.readouterr().err
    assert ("too little" in said, "Training the adapters" in said) == (True, False)
    assert not bench_of(made.bundle).heads["fp32"]
    assert any("no exit heads" in note for note in offramp.load(made.bundle).certificate.notes)


def test_a_measure_that_is_asked_for_gets_its_heads(exported, bench_of):
    made = exported("t5-1.1", 300, LONG, heads="estimated", tolerance=0.05, measure="saturation")
    assert list(bench_of(made.bundle).heads["fp32"]) == [1, 2, 3]


def test_a_checkpoint_whose_layers_agree_exits_through_its_own_head(exported, bench_of):
    options = {"heads": "estimated", "without": ("drafts",), "precision": "fp32"}
    made = exported("llama", 200, {"damping": 0.0}, **options)
    assert all(x.up is x.features is None for x in bench_of(made.bundle).heads["int8"].values())
    layers = [n for x in offramp.load(made.bundle).generate(TEXTS) for n in x.exit_layers[1:]]
    assert np.mean(layers) < 3


@pytest.mark.parametrize("variant", ["t5", "bart", "m2m_100", "gpt2"])
def test_the_own_head_reads_an_early_state_as_transformers_would(variant, exported, bench_of):
    made = exported(variant, heads="own", max_new_tokens=3)
    bench, (built, _) = bench_of(made.bundle), tiny_generators.load(made.checkpoint)
    policy = bench.policy(ORIGINAL.with_exits({2: NEVER}, "classifier"), ["classifier"])
    rows = (bench.prompter.encode(Text(text)) for text in TEXTS)
    row = next(x for x in rows if len(bench.load(policy).run([x], 1, 3)[0].tokens) == 3)
    steps = list(bench.load(policy).steps([row], 3))
    pair = row.ids, [step.choices[0].token for step in steps]
    states, _ = forced(built, bench.info.start_token, [pair])
    ours = np.concatenate([step.outputs[0]["features"] for step in steps if step.outputs])
    weight, _ = output_embedding(built)
    wanted = shared_features(built, states[1]) @ weight.T
    assert (torch.tensor(ours) @ weight.T).allclose(wanted, atol=1e-3)
