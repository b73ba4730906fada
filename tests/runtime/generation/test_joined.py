"""A graph that takes its own exits, against an engine for each stage, on tiny random models."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from offramp.calibrate.plan import ORIGINAL
from offramp.runtime.encoder.exit_loop import NEVER
from offramp.runtime.generation.packed import kv_cache, runner
from offramp.runtime.inputs.parsing import Text
from tests import tiny
from tests.plans import in_stages, median_confidence, plan_with

TEXTS = ["kan", *tiny.texts(11, seed=5, longest=30)]
MEASURES = ["softmax", "saturation", "classifier"]


def encoded(bench):
    return [bench.prompter.encode(Text(text)) for text in TEXTS]


def halving(bench, exits, measure, base=ORIGINAL, decay=None):
    rows = encoded(bench)
    thresholds = {x: median_confidence(bench, rows, (x,), measure, base) for x in exits}
    return base.with_exits(thresholds, measure, decay)


def assert_as_in_stages(bench, plan):
    rows, joined = encoded(bench), bench.load(bench.policy(plan))
    assert joined.policy.joined
    expected = in_stages(bench, plan).run(rows, 12, 20)
    assert len({depth for row in expected for depth in row.depths}) > 1
    for batch_size in (1, 5):  # at 5, newcomers take the places of rows that have ended
        for ours, theirs in zip(joined.run(rows, batch_size, 20), expected, strict=True):
            assert (ours.tokens, ours.depths) == (theirs.tokens, theirs.depths)
            assert ours.scores == pytest.approx(theirs.scores, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("exits", [(1, 2, 3), (2,)])
@pytest.mark.parametrize("variant", ["t5", "bart", "gpt2", "llama"])
def test_tokens_leave_as_they_do_between_engines(
    variant, exits, measure, plain, bench_of, monkeypatch
):
    # Small, so that prompts come in several chunks and the cache has to grow.
    monkeypatch.setattr(runner.PackedDecoding, "prompt_chunk", 7)
    monkeypatch.setattr(kv_cache, "SPARE_TOKENS", 1)
    bench = bench_of(plain(variant).bundle)
    assert_as_in_stages(bench, halving(bench, exits, measure))


@pytest.mark.parametrize("variant", ["t5", "gpt2"])
def test_so_they_do_under_rules_by_the_own_head_and_with_decay(variant, exported, bench_of):
    rules = {"generation": {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2}}
    bench = bench_of(exported(variant, checkpoint=rules, heads="own").bundle)
    for measure in ("softmax", "saturation"):
        assert_as_in_stages(bench, halving(bench, (1, 3), measure, plan_with(screen=True), 4.0))


@pytest.mark.parametrize("variant", ["t5", "llama"])
def test_a_row_has_the_same_bits_beside_any_other(variant, plain, bench_of):
    """Another row that stays has this one's skipped tokens written early, which must not show."""
    bench = bench_of(plain(variant).bundle)
    plan = halving(bench, (1, 2), "saturation", plan_with("int8-rows"))
    decoder, rows = bench.load(bench.policy(plan)), encoded(bench)

    def states(batch):
        found = [[] for _ in batch]
        for step in decoder.steps(batch, 12):
            for line, slot in enumerate(step.choices if step.outputs else []):
                found[slot].append(step.outputs[0]["hidden"][line].tobytes())
        return found

    assert states(rows) == [states([row])[0] for row in rows]
    assert any(states(rows))


@pytest.mark.parametrize("variant", ["t5", "llama"])
def test_a_row_that_is_not_finite_fails_alone(variant, plain, bench_of, monkeypatch):
    bench = bench_of(plain(variant).bundle)
    decoder = bench.load(bench.policy(ORIGINAL.with_exits({1: NEVER}, "classifier")))
    rows = [x for x in encoded(bench) if len(decoder.run([x], 1, 6)[0].tokens) == 6][:4]
    run, wanted = kv_cache.JoinedCache.run, decoder.run(rows, 4, 6)

    def spoiled(cache, slots, *others):
        cache.buffers.array[:2, 0] = np.nan  # the first layer's keys and values of the first slot
        if sources := cache._sources:
            sources.array[:2, 0] = np.nan
        return run(cache, slots, *others)

    monkeypatch.setattr(kv_cache.JoinedCache, "run", spoiled)
    found = decoder.run(rows, 4, 6)
    assert sum(row.failed for row in found) == 1
    assert all(a.failed or a.tokens == b.tokens for a, b in zip(found, wanted, strict=True))


def test_the_vocabulary_is_packed_for_every_exit(plain, bench_of):
    """Where it is not, its kernel is a slow one whose scores depend on the batch."""
    bench = bench_of(plain("t5").bundle)
    plan = ORIGINAL.with_exits(dict.fromkeys((1, 2, 3), NEVER), "softmax")
    decoder, rows = bench.load(bench.policy(plan)), encoded(bench)
    assert decoder.run(rows, 1, 12) == decoder.run(rows, 5, 12)


@pytest.mark.parametrize("part", ["features", "verdict"])
@pytest.mark.parametrize("variant", ["t5", "llama"])
def test_the_canaries_see_each_adapter_and_classifier(variant, part, plain, bench_of):
    bench = bench_of(plain(variant).bundle)
    plan, heads = ORIGINAL.with_exits({1: 0.5, 2: 0.5}, "classifier"), bench.heads["fp32"]

    def probed():
        return np.concatenate(
            bench.pipeline(bench.policy(plan)).probe(list(map(Text, TEXTS[:5])), 1)
        )

    before = probed()
    for depth in (1, 2):
        own = heads[depth]
        heads[depth] = own.model_copy(update={part: getattr(heads[3], part)})
        assert probed() != pytest.approx(before, abs=1e-3)
        heads[depth] = own


def test_a_text_can_fill_every_position(exported, bench_of):
    """The spare token after the last one needs a position too."""
    endless = {"max_position_embeddings": 32, "generation": {"min_new_tokens": 12}}
    bench = bench_of(exported("llama", checkpoint=endless).bundle)
    row = bench.prompter.encode(Text("kan " * 40))
    decoder = bench.load(bench.policy(ORIGINAL.with_exits({2: NEVER}, "classifier")))
    (ours,), (theirs,) = decoder.run([row], 1, 12), bench.original([row], "Decoding")
    assert len(row.ids) + len(ours.tokens) >= 32
    assert ours.tokens == theirs.tokens


def test_only_what_a_token_needs_is_run(translator, bench_of, monkeypatch, tmp_path):
    """By ONNX Runtime's own profile: no later layer for one that leaves, and else no adapter."""
    real = onnxruntime.InferenceSession

    def profiled(path, options, **others):
        options.enable_profiling = "stage_" in path
        options.profile_file_prefix = str(tmp_path / "profile")
        return real(path, options, **others)

    bench = bench_of(translator.bundle)
    plan = halving(bench, (1,), "saturation")
    monkeypatch.setattr(onnxruntime, "InferenceSession", profiled)
    decoder = bench.load(bench.policy(plan))
    depths = np.concatenate([row.depths for row in decoder.run(encoded(bench), 1, 12)])
    session = decoder.runner.engines[decoder.policy.stages[0].graph]._session
    events = json.loads(Path(session.end_profiling()).read_text())
    nodes = [event["args"] for event in events if event["cat"] == "Node"]

    def inputs(kind):
        return [x["input_type_shape"][0]["float"] for x in nodes if x["op_name"] == kind]

    assert len(inputs("GroupQueryAttention")) == 2 * depths.sum()
    adapted = sum(rows for rows, _ in inputs("Relu"))  # this model's own activation is another
    assert 0 < adapted == (depths == 1).sum() < len(depths)
