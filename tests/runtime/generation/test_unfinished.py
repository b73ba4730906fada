"""A stop token that the length limit forces does not finish a text."""

import asyncio

import pytest

import offramp
from offramp.calibrate.plan import ORIGINAL
from offramp.runtime.generation.pipeline import DecoderPipeline
from offramp.runtime.generation.rules import is_unfinished
from offramp.runtime.generation.schema import Rules
from offramp.runtime.inputs.parsing import Text
from tests import tiny
from tests.plans import plan_with

TEXTS = tiny.texts(4, seed=5)


@pytest.fixture(scope="module")
def cut(exported):
    """It searches with two beams, and cannot stop by itself."""
    generation = {"forced_eos_token_id": 1, "min_length": 30, "num_beams": 2}
    return exported("bart", checkpoint={"generation": generation}, max_new_tokens=6).bundle


def test_only_a_stop_of_the_models_own_choice_finishes_a_text():
    free = Rules(eos_token_id=(1,))
    forced = Rules(eos_token_id=(1,), forced_eos_token_id=1)
    texts = [5, 1], [5, 5, 1], [5, 5, 5]
    assert [is_unfinished(free, tokens, 3) for tokens in texts] == [False, False, True]
    assert [is_unfinished(forced, tokens, 3) for tokens in texts] == [False, True, True]


def test_every_way_to_ask_says_that_the_text_was_cut(cut):
    model = offramp.load(cut, full=True)

    async def streamed():
        stream = model.astream(TEXTS[0])
        assert [piece async for piece in stream]
        return stream.result

    stream = model.stream(TEXTS[0])
    assert stream.result is None
    assert "".join(stream) == stream.result.text
    found = [*model.generate(TEXTS), model.submit(TEXTS[0]).result(), asyncio.run(streamed())]
    found += [stream.result, *model.generate(TEXTS, max_new_tokens=3)]
    assert {(x.token_ids[-1], x.unfinished) for x in found} == {(1, True)}


def test_so_does_every_way_to_decode(cut, bench_of):
    bench = bench_of(cut)
    greedy = bench.policy(plan_with(beams=1))
    drafted = bench.policy(plan_with(beams=1, copied=(4,)))
    for policy in (bench.policy(ORIGINAL), greedy, drafted):
        pipeline = DecoderPipeline(bench.prompter, bench.load(policy))
        found = pipeline.answer([pipeline.encode(Text(text), "", 6) for text in TEXTS], 2)
        assert {(x.token_ids[-1], x.unfinished) for x in found} == {(1, True)}


def test_the_summary_counts_them_and_leaves_the_tests_to_json(cut, command):
    printed = command("inspect", cut).stdout
    assert "100% of the original's texts were cut at 6 tokens" in printed
    assert all(name in printed for name in ("2-beam text", "Speed-up", "MB of weights"))
    assert "plans" not in printed
    assert '"plans"' in command("inspect", cut, "--json").stdout
