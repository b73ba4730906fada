"""Draft and verify changes the time, and no token."""

import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offramp
from offramp import api
from offramp.calibrate.generation.levers import drafts as drafting
from offramp.calibrate.plan import ORIGINAL, Plan
from offramp.cli.reports.generation import serves
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.encoder.exit_loop import NEVER
from offramp.runtime.generation.copying import LONGEST_MATCH, Copier
from offramp.runtime.generation.packed import kv_cache as cache
from offramp.runtime.generation.schema import Drafts, Rules
from offramp.runtime.inputs.parsing import Text
from tests import tiny, tiny_generators
from tests.plans import plan_with

TEXTS = ["kan", *tiny.texts(15, seed=5, longest=30)]
# The tokens to copy, and the head that drafts. Only stored bundles have such a head.
DRAFTERS = [((2, 5, 16), None), ((), (3, 0.05)), ((2, 5, 16), (2, 0.2))]
tokens = st.lists(st.integers(0, 3), min_size=1, max_size=20)


def drafting_policy(bench, plan, copied, head):
    if head is None:
        return bench.policy(plan.using(drafting.Copying(copied)))
    # As in those bundles, the stage itself gives the features, which it now does only for softmax.
    policy = bench.policy(plan.with_exits({head[0]: NEVER}, "softmax"), ["classifier"])
    drafts = Drafts(copied=copied, confidence=head[1])
    return policy.model_copy(update={"measure": None, "drafts": drafts})


def decoded(bench, plan, batch_size, most=40, drafter=None):
    rows = [bench.prompter.encode(Text(text)) for text in TEXTS]
    policy = drafting_policy(bench, plan, *drafter) if drafter else bench.policy(plan)
    return bench.load(policy).run(rows, batch_size, most)


@pytest.mark.parametrize("variant", tiny_generators.VARIANTS)
def test_in_fp32_drafts_change_no_token(variant, plain, bench_of, monkeypatch):
    monkeypatch.setattr(cache, "SPARE_TOKENS", 1)
    bench, checked = bench_of(plain(variant).bundle), []
    original = decoded(bench, ORIGINAL, 1)
    for drafter in DRAFTERS:
        found = decoded(bench, ORIGINAL, 5, drafter=drafter)
        assert [x.tokens for x in found] == [x.tokens for x in original]
        assert [x.depths for x in found] == [x.depths for x in original]
        checked += found
    assert 0 < sum(x.accepted for x in checked) < sum(x.drafted for x in checked)


def test_drafts_keep_the_checkpoints_rules_through_the_screen(exported, bench_of):
    rules = {"forced_eos_token_id": 1, "min_length": 9, "no_repeat_ngram_size": 3}
    export = exported("bart", checkpoint={"generation": rules | {"repetition_penalty": 1.1}})
    bench = bench_of(export.bundle)
    wanted = [x.tokens for x in decoded(bench, plan_with(screen=True), 1, 12)]
    for drafter in DRAFTERS:
        found = decoded(bench, plan_with(screen=True), 4, 12, drafter)
        assert [x.tokens for x in found] == wanted
        assert sum(x.drafted for x in found)


@pytest.mark.parametrize("variant", ["t5", "llama"])
def test_in_8_bits_a_row_has_the_same_bits_in_any_batch(variant, plain, bench_of):
    bench = bench_of(plain(variant).bundle)
    for drafter in DRAFTERS:
        alone, *batched = (
            decoded(bench, Plan("int8-rows"), n, drafter=drafter) for n in (1, 3, 16)
        )
        assert batched == [alone, alone]


def test_a_draft_stays_within_the_models_positions(plain, bench_of):
    bench = bench_of(plain("gpt2").bundle)
    bench.info = bench.bundle.info = bench.info.model_copy(update={"rules": Rules()})  # no stop
    row = bench.prompter.encode(Text("kan " * 20))
    room = bench.info.positions - len(row.ids)
    (found,) = bench.load(drafting_policy(bench, ORIGINAL, *DRAFTERS[-1])).run([row], 1, room)
    assert len(found.tokens) == room


@given(tokens, tokens)
def test_the_copier_finds_the_latest_use_of_the_longest_match(source, written):
    copier, text = Copier(source), source + written
    copier.extend(written)
    sizes = range(1, LONGEST_MATCH + 1)
    uses = [(n, at) for n in sizes for at in range(n, len(text)) if text[at - n : at] == text[-n:]]
    assert copier.match() == max(uses, default=(0, 0))


def test_the_replay_counts_the_passes_that_decoding_takes(plain, bench_of):
    bench, lengths = bench_of(plain("t5").bundle), (1, 2, 3, 4, 5, 6)
    for text, row in zip(TEXTS, decoded(bench, plan_with(copied=lengths), 4), strict=True):
        runs = drafting.copy_runs(bench.prompter.encode(Text(text)).ids, row.tokens)
        assert drafting.passes(runs, lengths) == len(row.tokens) - row.accepted


def test_a_longer_match_gets_a_longer_draft_and_new_text_gets_none():
    rng = np.random.default_rng(0)
    sources = rng.integers(60, size=(40, 50)).tolist()
    quoting = [drafting.copy_runs(x, [*rng.integers(60, size=9), *x[9:29]]) for x in sources]
    assert all(x[0] < x[2] for x in drafting.copy_lengths(quoting, 1.03))
    assert drafting.copy_lengths(quoting, 1.03)
    new = [drafting.copy_runs(x, rng.integers(60, size=30).tolist()) for x in sources]
    assert not drafting.copy_lengths(new, 1.03)


@pytest.fixture(scope="module")
def drafted(exported):
    """A model that soon repeats itself."""
    bundle = exported("llama", checkpoint={"initializer_range": 0.02}, max_new_tokens=30).bundle
    api.calibrate(bundle, tiny.texts(200, seed=3), tolerance=0.3, without=["exits"], threads=1)
    return bundle


def test_calibration_serves_drafts_and_says_what_they_gain(drafted):
    bundle = open_bundle(drafted)
    policy, certificate = bundle.target("cpu")
    assert any(policy.drafts.copied)
    assert certificate.tokens_a_pass > certificate.speed.gains["drafts"] > 1.1
    assert 0.3 < certificate.accepted_share <= 1
    assert certificate.mean_depth == tiny_generators.LAYERS
    assert "drafts from copying" in serves(bundle, "cpu")


def test_streams_and_the_queue_give_the_same_texts(drafted):
    model = offramp.load(drafted, max_batch=4)
    wanted = model.generate(TEXTS, 1)
    assert asyncio.run(model.agenerate(TEXTS)) == wanted
    assert ["".join(model.stream(text)) for text in TEXTS] == [x.text for x in wanted]


@pytest.mark.parametrize("why", ["asked", "slower"])
def test_drafts_can_be_off(why, drafted, bench_of, monkeypatch):
    if why == "slower":
        monkeypatch.setattr("tests.conftest.DRAFTED", 2)
    bundle, without = bench_of(drafted).bundle.root, ["exits", *["drafts"] * (why == "asked")]
    found = api.calibrate(bundle, tiny.texts(200, seed=4), without=without, threads=1)
    assert (found.certified, found.tokens_a_pass) == (True, None)
    assert open_bundle(bundle).target("cpu")[0].drafts is None
