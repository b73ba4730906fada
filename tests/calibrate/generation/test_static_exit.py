"""A decoder that is served without its last layers."""

import pytest

import offramp
from offramp import api
from offramp.calibrate.generation.levers.static_exit import StaticExit
from offramp.calibrate.generation.timing import Stopwatch, TokenCosts
from offramp.cli.reports.generation import serves
from offramp.export.generation.forcing import decoder_layers, forced, output_embedding
from offramp.profile.job import profile
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.inputs.parsing import Text
from tests import tiny, tiny_generators
from tests.plans import plan_with

TEXTS = tiny.texts(12, seed=5)


@pytest.mark.parametrize("variant", ["t5", "bart", "gpt2", "llama"])
def test_it_writes_what_transformers_does_with_those_layers(variant, plain, bench_of):
    export = plain(variant)
    bench, (built, _) = bench_of(export.bundle), tiny_generators.load(export.checkpoint)
    del decoder_layers(built)[2:]
    (weight, bias), rows = output_embedding(built), [bench.prompter.encode(Text(x)) for x in TEXTS]
    start = bench.info.start_token
    for drafts in (False, (2, 2)):
        decoder = bench.load(bench.policy(plan_with(copied=drafts).using(StaticExit(2))))
        for row, found in zip(rows, decoder.run(rows, 5, 10), strict=True):
            pair = row.ids, found.tokens
            pair = (row.ids[:-1], [row.ids[-1], *found.tokens]) if start is None else pair
            if pair[0]:
                scores = (forced(built, start, [pair])[1] @ weight.T + bias).numpy()
                ruled = slice(-1) if bench.info.rules.forced_eos_token_id else slice(None)
                assert scores.argmax(1).tolist()[ruled] == found.tokens[ruled]
            assert set(found.depths) == {2}


def test_calibration_serves_one_where_the_late_layers_do_nothing(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(Stopwatch, "costs", lambda *_: TokenCosts(4, 1, 4, 1))  # no check pays
    options = {"heads": "own", "without": ("drafts",), "precision": "fp32"}
    made = exported("t5-1.1", 200, {"damping": 0.0}, **options)
    model = offramp.load(made.bundle)
    depths = {layer for result in model.generate(TEXTS) for layer in result.exit_layers}
    assert len(depths) == 1
    assert model.certificate.mean_depth == min(depths) < tiny_generators.LAYERS
    assert not any("exits are off" in note for note in model.certificate.notes)
    assert f"every token leaves after layer {min(depths)}" in serves(
        open_bundle(made.bundle), "cpu"
    )

    fresh = tiny.texts(200, seed=8)
    assert api.evaluate(made.bundle, fresh).loss <= model.certificate.tolerance
    (run,) = profile(made.bundle, made.data, {}, rows=4, repeats=1, batch_sizes=[1]).runs
    assert run.exit_gain is not None
    assert f"layer {min(depths) + 1}" not in run.split_ms
    api.slim(made.bundle, tmp_path / "slim")
    assert offramp.load(tmp_path / "slim").generate(TEXTS) == model.generate(TEXTS)

    api.calibrate(made.bundle, made.data, without=("exits", "drafts"), threads=1)
    assert offramp.load(made.bundle).certificate.mean_depth == tiny_generators.LAYERS
