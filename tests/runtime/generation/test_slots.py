"""Continuous batching, and the prefix that all prompts share."""

from unittest.mock import Mock

import numpy as np
import pytest

import offramp
from offramp.calibrate.plan import ORIGINAL, Plan
from offramp.runtime.batching.generator import GeneratorScheduler
from offramp.runtime.generation.batch import DecodingBatch
from offramp.runtime.generation.packed import runner as packed
from offramp.runtime.inputs.parsing import Text
from tests import tiny, tiny_generators

TEXTS = tiny.texts(30, seed=8)


@pytest.mark.parametrize("variant", ["t5", "bart", "llama"])
def test_a_finished_slot_is_refilled_at_once_and_changes_no_bit(
    variant, plain, bench_of, monkeypatch
):
    bench, sizes, step = bench_of(plain(variant).bundle), [], DecodingBatch.step
    rows = [bench.prompter.encode(Text(text)) for text in TEXTS]
    decoder = bench.load(bench.policy(Plan("int8-rows")))
    alone = decoder.run(rows, 1, 30)
    monkeypatch.setattr(DecodingBatch, "step", lambda x: sizes.append(len(x.sequences)) or step(x))
    assert decoder.run(rows, 4, 30) == alone
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] == 4


def test_a_row_that_is_not_finite_spoils_no_later_row_of_its_slot(plain, bench_of, monkeypatch):
    bench = bench_of(plain("t5").bundle)
    rows = [bench.prompter.encode(Text(text)) for text in TEXTS]
    decoder, admit = bench.load(bench.policy(ORIGINAL)), packed.PackedSlots.admit
    wanted = decoder.run(rows, 1, 12)

    def spoiled(slots, places, given, *coming):
        admit(slots, places, given, *coming)
        if not coming:  # the batch's first rows
            slots._sources.buffers.array[:, 0] = np.nan

    monkeypatch.setattr(packed.PackedSlots, "admit", spoiled)
    found = decoder.run(rows, 4, 12)
    assert sum(row.failed for row in found) == 1
    assert all(a.failed or a.tokens == b.tokens for a, b in zip(found, wanted, strict=True))


def queue(bench, size):
    scheduler = GeneratorScheduler(bench.pipeline(bench.policy(ORIGINAL)), size)

    def step(text, limit):
        row = bench.prompter.encode(Text(text))
        request = Mock(encoded=([row], limit), max_new_tokens=limit, on_piece=None)
        request.wanted = lambda: not request.answer.called
        scheduler.step([request] if scheduler.room(1) else [])
        return request

    return scheduler, step


def test_a_stream_of_one_token_requests_holds_up_no_text(plain, bench_of):
    bench = bench_of(plain("llama").bundle)
    _, step = queue(bench, 4)
    first = step(TEXTS[0], 8)
    assert not first.answer.called
    assert all(step(text, 1).answer.called for text in TEXTS[:7])
    assert first.answer.called


def test_batches_that_long_inputs_made_narrow_give_way_to_a_wide_one(plain, bench_of, monkeypatch):
    monkeypatch.setattr(packed, "MAX_BATCH_TOKENS", 100)
    bench = bench_of(plain("llama").bundle)
    scheduler, step = queue(bench, 8)
    widths = []
    for text in ["kan " * 50] * 3 + ["kan lora"] * 60:
        step(text, 12)
        widths += [len(batch.sequences) for batch in scheduler._batches]
    assert widths[0] <= 2 < max(widths)


def test_the_template_and_the_prefix_are_computed_once(exported, monkeypatch):
    prefix = "w1 w2 w3 w4 w5 w6 "
    export = exported("llama", checkpoint={"chat": tiny_generators.CHAT}, prefix=prefix)
    built, tokenizer = tiny_generators.load(export.checkpoint)
    prompts = tokenizer([f"<user> {prefix}{text} </s> <bot>" for text in TEXTS]).input_ids
    model, read, run = offramp.load(export.bundle, full=True), [], packed.PackedSlots.run

    def counted(slots, index, numbers, ids, rules, prompt):
        read.extend(len(part) * prompt for part in ids)
        return run(slots, index, numbers, ids, rules, prompt)

    monkeypatch.setattr(packed.PackedSlots, "run", counted)
    outputs = [result.token_ids for result in model.generate(TEXTS, 4)]
    assert sum(read) <= sum(map(len, prompts)) - 6 * (len(TEXTS) - 1)
    assert tiny_generators.count_ties(built, prompts, outputs, 12) == 0
