"""Beam search against transformers', and as the original that a bundle is certified against."""

import asyncio
from dataclasses import replace

import pytest
import torch

import offramp
from offramp import OfframpError, api
from offramp.calibrate.plan import ORIGINAL
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.generation.packed import kv_cache as cache
from offramp.runtime.generation.schema import Rules
from offramp.runtime.inputs.parsing import Text
from tests import tiny, tiny_generators
from tests.plans import plan_with

TEXTS = ["kan", *tiny.texts(9, seed=5, longest=20)]
SUMMARY = {"forced_bos_token_id": 2, "forced_eos_token_id": 1, "min_length": 5, "eos_token_id": 1}
SUMMARY |= {"no_repeat_ngram_size": 2, "length_penalty": 2.0, "early_stopping": True}
SEARCHES = [
    ("t5", 4, {}),
    ("bart", 4, SUMMARY),
    ("gpt2", 3, {"early_stopping": "never", "length_penalty": 0.6, "repetition_penalty": 1.3}),
    ("llama", 2, {"length_penalty": -0.5, "min_new_tokens": 3, "renormalize_logits": True}),
]


def searched(checkpoint, beams, most):
    built, tokenizer = tiny_generators.load(checkpoint)
    for ids in tokenizer(TEXTS).input_ids:
        inputs, sequence = torch.tensor([ids]), built.config.is_encoder_decoder
        options = {"max_new_tokens": most, "use_cache": not sequence}
        options |= {"num_beams": beams} if beams else {}
        found = built.generate(inputs, attention_mask=torch.ones_like(inputs), **options)
        yield found[0, 1 if sequence else len(ids) :].tolist()


@pytest.mark.parametrize(("variant", "beams", "generation"), SEARCHES)
def test_any_width_gives_transformers_tokens(
    variant, beams, generation, exported, bench_of, monkeypatch
):
    export = exported(
        variant, checkpoint={"generation": generation | {"num_beams": 5}}, beams=beams
    )
    monkeypatch.setattr(cache, "SPARE_TOKENS", 1)
    bench, texts = bench_of(export.bundle), []
    rows = [bench.prompter.encode(Text(text)) for text in TEXTS]
    for width in {beams, 2, 1}:
        decoder = bench.load(bench.policy(ORIGINAL if width == beams else plan_with(beams=width)))
        texts.append([row.tokens for row in decoder.run(rows, 3, 16)])
        assert texts[-1] == list(searched(export.checkpoint, width, 16))
    assert texts[0] != texts[-1]


@pytest.fixture(scope="module")
def beamed(exported):
    return exported("t5-1.1", checkpoint={"damping": 0.05, "generation": {"num_beams": 4}}).bundle


def test_the_promise_is_about_the_search_and_a_loose_one_buys_fewer_beams(beamed, bench_of):
    bundle, served = bench_of(beamed).bundle.root, []
    for tolerance in (0.15, 0.9):
        found = api.calibrate(bundle, tiny.texts(300, seed=3), tolerance=tolerance, threads=1)
        assert "the original model's 4-beam text" in found.promise
        served.append(open_bundle(bundle).target("cpu")[0].beams)
    assert served == [4, 1]
    assert found.speed.gains["beams"] > 2
    assert found.observed_loss > 0.15
    assert api.evaluate(bundle, tiny.texts(60, seed=4)).distance > 0.15


def test_in_8_bits_and_through_the_screen_a_search_ignores_its_batch(beamed, bench_of):
    bench = bench_of(beamed)
    rows = [bench.prompter.encode(Text(text)) for text in TEXTS]
    plan = plan_with("int8-rows", encoder_precision="int8-rows", screen=True)
    decoder = bench.load(bench.policy(plan))
    assert decoder.run(rows, 1, 12) == decoder.run(rows, 4, 12)
    screened = bench.load(bench.policy(plan_with(screen=True))).run(rows, 4, 12)
    exact = bench.load(bench.reference).run(rows, 4, 12)
    assert sum(a.tokens == b.tokens for a, b in zip(screened, exact, strict=True)) >= 8


def test_forbidden_tokens_take_none_of_the_screens_candidates(beamed, bench_of):
    bench = bench_of(beamed)
    rules = bench.info.rules.model_dump() | {"suppress_tokens": tuple(range(6, 128))}
    bench.info = bench.bundle.info = bench.info.model_copy(update={"rules": Rules(**rules)})
    rows = [bench.prompter.encode(Text(text)) for text in TEXTS]
    exact, screened = (
        [x.tokens for x in bench.load(bench.policy(plan_with(screen=on, beams=2))).run(rows, 4, 6)]
        for on in (False, True)
    )
    assert sum(a == b for a, b in zip(exact, screened, strict=True)) >= 9
    assert max(map(max, screened)) < 6


def test_saved_beams_are_the_default(beamed):
    found = offramp.load(beamed, full=True).generate(TEXTS)
    own = searched(beamed.with_name("checkpoint"), None, 12)
    assert [list(x.token_ids) for x in found] == list(own)
    assert not open_bundle(beamed).info.ignored


def test_saved_beams_are_refused_on_a_gpu(beamed, tmp_path, monkeypatch):
    monkeypatch.setitem(BACKENDS, "cuda", replace(BACKENDS["cuda"], environment=dict))
    source, rows = beamed.with_name("checkpoint"), tiny.texts(80)
    with pytest.raises(OfframpError, match=r"num_beams=4.*cpu backend.*--beams 1"):
        api.export(source, tmp_path / "bundle", rows, tolerance=0.3, backend="cuda")


def test_streams_and_the_queue_give_the_winning_text(beamed):
    model = offramp.load(beamed, full=True, max_batch=3)
    wanted = model.generate(TEXTS, 1)
    assert asyncio.run(model.agenerate(TEXTS)) == wanted
    assert ["".join(model.stream(text)) for text in TEXTS] == [x.text for x in wanted]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beams": 0}, "beams"),
        ({"beams": 17}, "at most 16"),
        ({"beams": 2, "backend": "cuda"}, "needs the cpu backend"),
    ],
)
def test_bad_options_are_refused_before_a_model_is_read(options, message, tmp_path):
    with pytest.raises(OfframpError, match=message):
        api.export("no-such-model", tmp_path / "bundle", TEXTS, **options)
