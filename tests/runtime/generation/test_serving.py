"""The Python API and the commands, as a user meets them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import click
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

import offramp
from offramp import OfframpError, OfframpWarning
from offramp.runtime.backends import cpu
from offramp.runtime.bundle.schema import Prompt, Tokenization
from offramp.runtime.errors import printable
from offramp.runtime.generation.prompts import Prompter
from tests import tiny, tiny_generators
from tests.test_project import NOT_IN_BASE, WITHOUT

TEXTS = tiny.texts(24, seed=4)


@pytest.fixture(scope="module")
def model(translator):
    return offramp.load(translator.bundle, threads=1)


def test_streams_join_to_the_generated_text_even_when_interleaved(model):
    streams = [model.stream(text) for text in TEXTS]
    firsts = [next(stream, "") for stream in streams]
    joined = [first + "".join(stream) for first, stream in zip(firsts, streams, strict=True)]
    assert joined == [result.text for result in model.generate(TEXTS, batch_size=1)]
    assert any(first and first != text for first, text in zip(firsts, joined, strict=True))


@pytest.fixture(scope="module", params=["byte level", "byte fallback"])
def bytewise(request, tmp_path_factory):
    """Ids 0 to 5 are bytes, 6 and 7 a word and a space, and 8 is special."""
    if request.param == "byte level":
        pieces, decoder = ["Ċ", "â", "Ĥ", "¬", "Ã", "©", "Ġa", "Ġ"], decoders.ByteLevel()
    else:
        pieces = [*(f"<0x{byte:02X}>" for byte in "\n€é".encode()), "▁a", "▁"]
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.decoder = decoder
    path = tmp_path_factory.mktemp("bytes") / "tokenizer.json"
    tokenizer.save(str(path))
    limits = {"truncation_side": "right", "token_types": False, "split_special_tokens": False}
    return Prompter(path, Tokenization(file=path.name, max_length=99, **limits), Prompt())


@settings(max_examples=1000)
@given(st.lists(st.integers(0, 9), max_size=10))
def test_pieces_join_to_the_text_whatever_the_bytes(bytewise, ids):
    assert "".join(bytewise.pieces(ids)) == bytewise.decode(ids)


def test_an_empty_context_is_no_context(model):
    assert model.generate([(TEXTS[0], "")]) == model.generate([TEXTS[0]])


def test_threads_get_the_serial_answers(model):
    expected = [model.generate(text) for text in TEXTS]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(model.generate, TEXTS * 4)) == expected * 4


def test_another_length_is_served_with_a_warning(model):
    with pytest.warns(OfframpWarning, match="covers max_new_tokens=12, and no other"):
        results = model.generate(TEXTS, max_new_tokens=2)
    assert max(len(result.exit_layers) for result in results) == 2
    assert {r.unfinished for r in results if r.token_ids[-1] not in tiny_generators.STOPS} == {True}
    with pytest.warns(OfframpWarning, match="cut to 100 tokens"):
        model.stream("kan " * 200)


def test_bad_calls_name_their_cause(model, classifier, plain):
    decoder_only = offramp.load(plain("gpt2").bundle, full=True)
    assert model.generate([]) == []
    assert len(model.generate(["", "\0"])) == 2
    calls = {
        "call `generate`": lambda: model.predict(["kan"]),
        "call `predict`": lambda: offramp.load(classifier.bundle).generate(["kan"]),
        "input 1: expected a string": lambda: model.generate(["kan", 3]),
        "lone surrogate": lambda: model.stream("\ud800"),
        "batch_size": lambda: model.generate(["kan"], 0),
        "max_new_tokens must": lambda: model.generate(["kan"], max_new_tokens=0),
        "input 1 has no tokens": lambda: decoder_only.generate(["kan", ""]),
        "room for 158 new": lambda: decoder_only.generate(["kan lon"], max_new_tokens=159),
    }
    for message, call in calls.items():
        with pytest.raises(OfframpError, match=message):
            call()
    assert decoder_only.generate(["kan lon"], max_new_tokens=158)


def spoil(monkeypatch, change):
    run = cpu.CpuBinding.run

    def spoiled(binding, inputs):
        return {
            k: change(v) if v.dtype == np.float32 else v for k, v in run(binding, inputs).items()
        }

    monkeypatch.setattr(cpu.CpuBinding, "run", spoiled)


def test_output_that_is_not_finite_is_an_error(model, monkeypatch):
    spoil(monkeypatch, lambda values: values * np.nan)
    for call in (lambda: model.generate(["kan"]), lambda: list(model.stream("kan"))):
        with pytest.raises(OfframpError, match="not finite"):
            call()


def test_other_arithmetic_moves_the_canaries(translator, monkeypatch):
    spoil(monkeypatch, lambda values: values * np.float32(1.02))
    with pytest.raises(OfframpError, match=r"canaries.*offramp calibrate"):
        offramp.load(translator.bundle)
    with pytest.warns(OfframpWarning, match="serving the full model"):
        assert offramp.load(translator.bundle, on_mismatch="full").certificate is None


def test_run_prints_json_lines_or_colours(translator, model, command, python, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", TEXTS, id=range(len(TEXTS)))
    lines = python(WITHOUT, NOT_IN_BASE, "run", translator.bundle, "--data", data).splitlines()
    results = model.generate(TEXTS, 32)
    assert list(map(json.loads, lines)) == [{"id": i} | r.to_dict() for i, r in enumerate(results)]

    coloured = command("run", translator.bundle, "--data", data, "--color")
    assert "Exit layer" in coloured.stderr
    plain = [
        line.removesuffix(" [unfinished]") for line in click.unstyle(coloured.stdout).splitlines()
    ]
    assert plain == [result.text for result in results]
    assert re.search(r"\x1b\[38;5;\d+m ?\w+\x1b\[0m", coloured.stdout)
    assert printable("a\x1b[2J\r\n", "\n\t") == "a\\x1b[2J\\r\n"

    short = command("run", translator.bundle, "kan", "--max-new-tokens", 1)
    assert len(json.loads(short.stdout)["exit_layers"]) == 1
    assert short.stderr.startswith("Warning: the certificate covers")


def test_the_commands_from_export_to_evaluate_on_questions(command, tmp_path):
    """With real timing, so what is served may be anything that passes."""
    source = tiny_generators.checkpoint(tmp_path / "model", "t5")
    rows = [{"question": q, "context": c, "references": [q]} for q, c in tiny.pairs(90)]
    data, bundle = tmp_path / "rows.jsonl", tmp_path / "bundle"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--data", data, "--tolerance", 0.4, "--max-new-tokens", 6, "--prefix", "kan "]
    assert "ms a token" in command("export", source, bundle, *flags, "--threads", 1).stderr
    assert "a question and its context, after 'kan '" in command("inspect", bundle).stdout
    report = command("evaluate", bundle, "--data", data).stdout
    assert all(
        name in report for name in ("Distance", "BLEU", "ROUGE-L", "F1", "MFLOPs", "Layer 4")
    )

    built, tokenizer = tiny_generators.load(source)
    prompts = [f"kan question: {row['question']} context: {row['context']}" for row in rows[:4]]
    outputs = [r.token_ids for r in offramp.load(bundle, full=True).generate(rows[:4])]
    assert tiny_generators.count_ties(built, tokenizer(prompts).input_ids, outputs, 6) == 0
