"""A generator on each backend with padded graphs, against the CPU backend and transformers."""

import gc

import numpy as np
import onnx
import pytest

import offramp
from offramp.calibrate.generation.workbench import GeneratorWorkbench
from offramp.calibrate.job import calibrate
from offramp.calibrate.plan import ORIGINAL
from offramp.calibrate.settings import Settings
from offramp.evaluate.job import evaluate
from offramp.profile.generation import GeneratorSystems
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.encoder.exit_loop import NEVER
from offramp.runtime.generation import passes
from offramp.runtime.inputs.parsing import Text
from tests import tiny, tiny_generators
from tests.plans import in_stages, median_confidence, plan_with
from tests.runtime.backends.gpu.conftest import on_one_host
from tests.runtime.backends.gpu.host import host

TEXTS = ["kan", *tiny.texts(11, seed=5, longest=30)]
FAMILIES = ["t5", "bart", "gpt2", "llama"]


@pytest.fixture
def benches_of(backend, copied):
    def make(export):
        bundle = open_bundle(copied(export.bundle))
        return [
            GeneratorWorkbench(bundle, Settings(backend=name, threads=1))
            for name in (backend, "cpu")
        ]

    return make


def encoded(bench, texts=TEXTS):
    return [bench.prompter.encode(Text(text)) for text in texts]


def assert_same(ours, theirs):
    assert [(r.tokens, r.depths) for r in ours] == [(r.tokens, r.depths) for r in theirs]
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found.scores, expected.scores, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("variant", tiny_generators.VARIANTS)
def test_the_full_model_gives_transformers_tokens(backend, variant, plain):
    export = plain(variant)
    built, tokenizer = tiny_generators.load(export.checkpoint)
    texts = [*TEXTS[:5], " ".join(tiny.WORDS * 2 if variant == "qwen2" else tiny.WORDS * 4)[:280]]
    model = offramp.load(export.bundle, backend=backend, full=True)
    outputs = [result.token_ids for result in model.generate(texts, 4, max_new_tokens=16)]
    assert tiny_generators.count_ties(built, tokenizer(texts).input_ids, outputs, 16) <= 1


@pytest.mark.parametrize(("exits", "share"), [((1, 2, 3), 0.45), ((2,), 0.93)])
@pytest.mark.parametrize("variant", FAMILIES)
def test_skipped_layers_are_filled_as_on_the_cpu(
    variant, exits, share, plain, benches_of, monkeypatch
):
    """At the higher share, a stage is skipped for longer than one pass can make up."""
    plan = ORIGINAL.with_exits(dict.fromkeys(exits, 0.5), "classifier")

    def decode(bench, count):
        rng = np.random.default_rng(0)
        monkeypatch.setattr(passes, "leaves", lambda found, _: rng.random(len(found)) < share)
        rows = sorted(encoded(bench), key=lambda row: -len(row.ids))[
            :count
        ]  # the same slots on both
        return in_stages(bench, plan).run(rows, count, 60)

    benches = benches_of(plain(variant))
    for count in (1, 2, 11):
        ours, theirs = (decode(bench, count) for bench in benches)
        assert_same(ours, theirs)
    assert sum(np.count_nonzero(np.diff(row.depths) > 0) for row in ours) > 1


@pytest.mark.parametrize("measure", ["softmax", "saturation", "classifier"])
@pytest.mark.parametrize("variant", ["t5", "llama"])
def test_tokens_leave_as_on_the_cpu_at_any_batch_size(variant, measure, plain, benches_of):
    bench, cpu = benches_of(plain(variant))
    rows = encoded(bench)
    threshold = median_confidence(cpu, rows, (1, 3), measure)
    plan = ORIGINAL.with_exits(dict.fromkeys((1, 3), threshold), measure)
    expected = cpu.load(cpu.policy(plan)).run(rows, 12, 12)
    assert len({depth for row in expected for depth in row.depths}) > 1
    decoder = bench.load(bench.policy(plan))
    for batch_size in (1, 5, 12):
        assert_same(decoder.run(rows, batch_size, 12), expected)


@pytest.mark.parametrize("variant", FAMILIES)
def test_fp16_stays_near_fp32(variant, plain, benches_of):
    bench, cpu = benches_of(plain(variant))
    rows = encoded(bench, tiny.texts(30, seed=3))
    narrow = plan_with(
        "fp16", encoder_precision="fp32" if bench.info.start_token is None else "fp16"
    )
    near, exact = bench.load(bench.policy(narrow)).run(rows, 16, 4), cpu.original(rows, "")
    ours, theirs = (np.array([row.scores[0] for row in side]) for side in (near, exact))
    assert 0 < np.median(np.abs(ours - theirs)) < 0.02 * np.abs(theirs).mean()
    assert np.mean([a.tokens == b.tokens[:4] for a, b in zip(near, exact, strict=True)]) > 0.6


@pytest.fixture(scope="module")
def ruled(exported):
    rules = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 4}
    rules |= {"suppress_tokens": [5, 6], "forced_eos_token_id": 7, "bad_words_ids": [[8, 9]]}
    rules |= {"eos_token_id": [*tiny_generators.STOPS, 7]}
    return exported("gpt2", checkpoint={"generation": rules})


def test_the_checkpoints_rules_are_kept(backend, ruled):
    ours, theirs = (offramp.load(ruled.bundle, backend=b, full=True) for b in (backend, "cpu"))
    assert (found := ours.generate(TEXTS, 5)) == theirs.generate(TEXTS, 5)
    assert {(x.token_ids[-1], x.unfinished) for x in found if len(x.token_ids) == 12} == {(7, True)}
    graph = onnx.load(open_bundle(ruled.bundle).folder / "whole.fp32.plain.onnx", None, False).graph
    inputs = {each.name for each in graph.input}
    assert inputs >= {"repeated", "banned", "forced"}
    assert not inputs & {"penalty", "bans"}


@pytest.mark.parametrize("variant", ["t5", "llama"])
@on_one_host
def test_no_shape_is_new_after_the_warm_up(variant, plain, benches_of, binds, monkeypatch):
    bench, _ = benches_of(plain(variant))
    decoder = bench.load(bench.policy(ORIGINAL.with_exits({2: 0.5}, "classifier")))
    rng = np.random.default_rng(0)
    monkeypatch.setattr(passes, "leaves", lambda found, _: rng.random(len(found)) < 0.8)
    decoder.runner.warm_up(3)
    assert (count := len(binds))
    for size in (1, 3):
        decoder.run(encoded(bench), size, bench.info.max_new_tokens)
    assert len(binds) == count


def test_the_cache_grows_for_a_long_prompt(backend, plain, monkeypatch):
    monkeypatch.setattr("offramp.runtime.backends.gpu.shapes.USUAL_LENGTH", 32)
    bundle, device = plain("llama").bundle, BACKENDS[backend].device()
    ours, theirs = (offramp.load(bundle, backend=b, full=True) for b in (backend, "cpu"))
    free = []
    for texts in (["kan", "lon"], [" ".join(tiny.WORDS * 4)] * 2, ["kan", "lon"]):
        assert ours.generate(texts) == theirs.generate(texts)
        gc.collect()
        free.append(device.free_bytes())
    assert free[1] == free[2]
    assert free[0] > free[1] or BACKENDS[backend].lowering == "plain"  # whose cache is fixed


@on_one_host
def test_streams_interleave_in_steady_memory(backend, plain):
    model = offramp.load(plain("t5").bundle, backend=backend, full=True)
    device, expected = BACKENDS[backend].device(), [r.text for r in model.generate(TEXTS)]

    def free_after_serving():
        streams = [model.stream(text) for text in TEXTS[:3]]
        firsts = [next(stream, "") for stream in streams]
        assert [r.text for r in model.generate(TEXTS)] == expected
        assert [a + "".join(b) for a, b in zip(firsts, streams, strict=True)] == expected[:3]
        next(model.stream(TEXTS[1]), "")  # abandoned
        gc.collect()
        return device.free_bytes()

    assert len({free_after_serving() for _ in range(4)}) == 1


def test_the_cache_never_comes_to_the_host(plain, benches_of):
    bench, _ = benches_of(plain("t5"))
    if bench.backend.device is not host:
        pytest.skip("copies are counted on the host")
    policy = bench.policy(ORIGINAL.with_exits({2: NEVER}, "classifier"))
    decoder, before = bench.load(policy), host().traffic.copy()
    steps = len(list(decoder.steps(encoded(bench), 12)))
    used = host().traffic - before
    assert used["downloads"] == 2 * steps  # a confidence, and the token
    assert used["bytes_down"] <= 3 * 512 * steps


@on_one_host
def test_calibration_certifies_exits_there(backend, translator, copied, tmp_path):
    bundle = copied(translator.bundle)
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.texts(70, seed=7))
    options = {"backend": backend, "tolerance": 0.5, "measure": "softmax", "decay": "none"}
    found = calibrate(bundle, data, None, {}, **options)
    assert (found.certified, found.precision) == (True, "fp16")
    results = offramp.load(bundle, backend=backend).generate(TEXTS)
    assert min(min(result.exit_layers) for result in results) < tiny_generators.LAYERS
    fresh = tiny.write_jsonl(tmp_path / "fresh.jsonl", tiny.texts(100, seed=8))
    assert evaluate(bundle, fresh, {}, backend).distance <= 0.5
    assert offramp.load(bundle).certificate.backend == "cpu"
    settings = Settings(backend=backend).for_task("generation")
    assert GeneratorSystems(open_bundle(bundle), settings).precisions == ["fp32", "fp16"]
