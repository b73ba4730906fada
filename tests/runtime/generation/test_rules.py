"""The checkpoint's generation config, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import offramp
from offramp.runtime.generation.rules import History, masks
from offramp.runtime.generation.schema import Rules
from offramp.runtime.inputs.parsing import Text
from tests import tiny, tiny_generators
from tests.plans import plan_with

TEXTS = ["kan", *tiny.texts(9, seed=5)]
SIZE = 6
token = st.integers(0, SIZE - 1)
tokens = st.lists(token, min_size=1, max_size=8)
RULES = st.fixed_dictionaries(
    {"eos_token_id": st.lists(token, min_size=1, max_size=2)},
    optional={
        "min_length": st.integers(0, 9),
        "repetition_penalty": st.sampled_from([0.5, 1.3]),
        "no_repeat_ngram_size": st.integers(1, 3),
        "encoder_no_repeat_ngram_size": st.integers(1, 3),
        "bad_words_ids": st.lists(st.lists(token, min_size=2, max_size=3), min_size=1, max_size=3),
        "suppress_tokens": st.lists(token, min_size=1, max_size=2),
        "begin_suppress_tokens": st.lists(token, min_size=1, max_size=2),
    },
)
MODEL = tiny_generators.model("gpt2")


@given(RULES, tokens, st.lists(token, max_size=5))
def test_masks_do_what_the_logits_processors_do(rules, prompt, written):
    config = transformers.GenerationConfig(**rules)
    config._eos_token_tensor = torch.tensor(rules["eos_token_id"])
    processors = MODEL._get_logits_processor(
        config, len(prompt), torch.tensor([prompt]), device="cpu", model_kwargs={}
    )
    scores = np.linspace(-2, 3, SIZE, dtype=np.float32)[None]
    expected = processors(torch.tensor([prompt + written]), torch.tensor(scores))
    found = masks(Rules(**rules), SIZE, [History(prompt, prompt + written, len(written), 20)])
    found = {"penalty": 1, "bans": 0} | found
    ours = (
        np.where(scores < 0, scores * found["penalty"], scores / found["penalty"]) + found["bans"]
    )
    np.testing.assert_allclose(ours, expected, rtol=1e-6)


SUMMARY = {"forced_bos_token_id": 2, "forced_eos_token_id": 1, "min_length": 7, "num_beams": 4}
SUMMARY |= {"no_repeat_ngram_size": 2, "begin_suppress_tokens": list(range(60, 120))}
CHATTY = {"repetition_penalty": 1.8, "min_new_tokens": 5, "min_length": 30, "do_sample": True}
CHATTY |= {"bad_words_ids": [[1], *([n] for n in range(50, 90))], "eos_token_id": [*range(1, 30)]}


@pytest.mark.parametrize(
    ("variant", "generation", "ignored"),
    [("bart", SUMMARY, "num_beams=4"), ("llama", CHATTY, "do_sample=True")],
)
def test_they_hold_in_the_reference(variant, generation, ignored, exported, capsys):
    beams = {"beams": 1} if "num_beams" in generation else {}
    export = exported(variant, checkpoint={"generation": generation}, **beams)
    assert f"greedy output, without {ignored}" in capsys.readouterr().err
    assert any(ignored in note for note in offramp.load(export.bundle).certificate.notes)
    built, tokenizer = tiny_generators.load(export.checkpoint)
    outputs = [r.token_ids for r in offramp.load(export.bundle, full=True).generate(TEXTS, 4)]
    assert tiny_generators.count_ties(built, tokenizer(TEXTS).input_ids, outputs, 12) == 0
    if variant == "llama":
        assert len({output[-1] for output in outputs} & set(generation["eos_token_id"])) > 1


@pytest.mark.parametrize("measure", ["softmax", "classifier"])
def test_they_hold_at_an_exit_and_through_the_screen(measure, exported, bench_of):
    rules = SUMMARY | {"suppress_tokens": list(range(6, 100)), "begin_suppress_tokens": None}
    bench = bench_of(exported("bart", checkpoint={"generation": rules}, beams=1).bundle)
    plan = plan_with("int8", encoder_precision="int8", screen=True).with_exits(
        {1: 0.3, 3: 0.3}, measure
    )
    rows = [bench.prompter.encode(Text(text)) for text in TEXTS]
    decoded = bench.load(bench.policy(plan)).run(rows, 4, 12)
    assert min(depth for row in decoded for depth in row.depths) < tiny_generators.LAYERS
    for row in decoded:
        pairs = list(zip([1, *row.tokens], row.tokens, strict=False))
        assert (row.tokens[0], row.tokens[-1]) == (2, 1)
        assert len(row.tokens) >= 7
        assert len(set(pairs)) == len(pairs)
        assert not set(row.tokens) & set(rules["suppress_tokens"])
