import json

import numpy as np
import onnx
import pytest
import torch
from onnx.external_data_helper import ExternalDataInfo

import offramp
from offramp import OfframpError
from offramp.calibrate.generation import replay
from offramp.calibrate.plan import ORIGINAL
from offramp.data.rows import Row
from offramp.export import families
from offramp.export.encoder.checkpoint import load_config
from offramp.export.generation import parity
from offramp.export.generation.checkpoint import load_checkpoint
from offramp.export.generation.model import exit_depths
from offramp.export.job import export
from offramp.export.options import ModelOptions
from offramp.graphs.generation.quantize import quantize
from offramp.graphs.weights import WeightStore
from offramp.runtime.bundle.external import weight_bytes
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.generation.pipeline import prompter_of
from offramp.runtime.inputs.parsing import Text
from tests import tiny, tiny_generators
from tests.plans import plan_with

FRESH = tiny.texts(150, seed=9)


def test_a_bf16_chat_model_gets_its_template_and_prefix(exported):
    checkpoint = {"chat": tiny_generators.CHAT, "dtype": torch.bfloat16}
    made = exported("llama", checkpoint=checkpoint, prefix="kan ", max_length=12)
    built, tokenizer = tiny_generators.load(made.checkpoint)

    def prompt(text):
        chat = [{"role": "user", "content": "kan " + text}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    short, long = "lon min  ", " ".join(tiny.WORDS)
    results = offramp.load(made.bundle, full=True).generate([short, long])
    assert [r.truncated for r in results] == [False, True]
    prompts = [prompt(short), prompt(" ".join(tiny.WORDS[:8]))]
    assert tiny_generators.count_ties(built, prompts, [r.token_ids for r in results], 12) == 0


def test_a_prefix_may_be_longer_than_a_computed_probe(exported, monkeypatch):
    monkeypatch.setattr(parity, "COMPUTED_TOKENS", 4)
    prefix = "w1 w2 w3 w4 w5 w6 w7 "
    made = exported("llama", prefix=prefix)
    built, tokenizer = tiny_generators.load(made.checkpoint)
    [result] = offramp.load(made.bundle, full=True).generate(["kan"])
    prompts = tokenizer([prefix + "kan"]).input_ids
    assert tiny_generators.count_ties(built, prompts, [result.token_ids], 12) == 0


def test_a_control_token_with_no_embedding_refuses_only_the_texts_that_hold_it(tmp_path):
    source, bundle = tiny_generators.checkpoint(tmp_path / "checkpoint", "bart"), tmp_path / "b"
    built, tokenizer = tiny_generators.load(source)
    tokenizer.add_special_tokens({"mask_token": "<spare>"})
    assert tokenizer.mask_token_id >= built.config.vocab_size
    tokenizer.save_pretrained(source)
    options = {"tolerance": 0.3, "max_new_tokens": 4, "precision": "fp32"}
    export(str(source), bundle, tiny.texts(80), None, {}, without=("exits", "drafts"), **options)
    model = offramp.load(bundle, full=True)
    [result] = model.generate(["kan"])
    prompts = tokenizer(["kan"]).input_ids
    assert tiny_generators.count_ties(built, prompts, [result.token_ids], 4) == 0
    with pytest.raises(OfframpError, match="'<spare>', for which the model has no embedding"):
        model.generate(["kan", "kan <spare>"])

    tokenizer.add_tokens(["word"])
    tokenizer.save_pretrained(source)
    with pytest.raises(OfframpError, match="the highest token id has no embedding"):
        export(str(source), bundle, tiny.texts(80), None, {}, **options)


def test_the_template_can_be_left_out(exported):
    made = exported("llama", checkpoint={"chat": tiny_generators.CHAT}, no_chat_template=True)
    assert prompter_of(open_bundle(made.bundle)).encode(Text("kan")).ids == [6]


def test_long_input_is_cut_where_the_model_needs_it_least(plain):
    long = " ".join(tiny.WORDS * 20)
    for variant, side in (("t5", "right"), ("gpt2", "left")):
        tokenizer = tiny_generators.tokenizer(variant == "t5", truncation_side=side)
        row = prompter_of(open_bundle(plain(variant).bundle)).encode(Text(long))
        assert (row.ids, row.truncated) == (tokenizer(long, truncation=True).input_ids, True)


@pytest.mark.parametrize(("words", "limit"), [(5, 2048), (1500, 4096), (9000, 19_744)])
def test_a_long_contexts_default_limit_goes_by_the_rows(words, limit, tmp_path):
    tiny_generators.checkpoint(tmp_path, "llama", max_position_embeddings=20_000)
    tiny_generators.tokenizer(model_max_length=20_000).save_pretrained(tmp_path)
    config, rows = load_config(str(tmp_path)), [Row(Text("kan " * words), "")]
    assert (
        load_checkpoint(str(tmp_path), config, ModelOptions(), rows).tokenization.max_length
        == limit
    )


# Random weights give a fit little to find. So most cases show only that the means and the factors,
# which go into norms and biases, add up to the same map.
@pytest.mark.parametrize(
    ("variant", "precision", "most"),
    [
        ("t5", "int8-rows", 1),
        ("llama", "int8-rows", 1),
        *((variant, "int8-rows", 1.5) for variant in ("bart", "gpt2")),
        *((variant, "int8", 1.5) for variant in ("t5", "llama", "bart", "gpt2")),
    ],
)
def test_fitted_8_bits_against_plain_rounding(variant, precision, most, plain, bench_of):
    bench = bench_of(plain(variant).bundle)
    folder, rows = bench.bundle.folder, [bench.prompter.encode(Text(text)) for text in FRESH]

    def scores(plan):
        return np.array([x.scores[0] for x in bench.load(bench.policy(plan)).run(rows, 32, 1)])

    plan, exact = plan_with(precision, encoder_precision=precision), scores(ORIGINAL)
    fitted, weights = scores(plan), WeightStore(folder, "unfitted")
    bench.specs[precision] = quantize(bench.specs["fp32"], precision, folder, weights, {})
    assert np.median(abs(fitted - exact)) < most * np.median(abs(scores(plan) - exact))


def test_adapters_learn_and_classifiers_know_when(translator, bench_of):
    bench = bench_of(translator.bundle)
    rows = [bench.prompter.encode(Text(text)) for text in FRESH]
    trace = replay.record(bench, ORIGINAL, (1, 2, 3), rows)
    assert trace.wrong[:, 1].mean() < 0.2 < trace.wrong[:, 0].mean()
    for measure in ("softmax", "classifier"):
        confidence, wrong = trace.confidence[measure][:, 0], trace.wrong[:, 0]
        assert confidence[~wrong].mean() > confidence[wrong].mean() + 0.03


@pytest.mark.parametrize("variant", ["gpt2", "t5"])
def test_one_token_answers_export(variant, exported):
    made = exported(variant, max_new_tokens=1)
    assert [len(r.token_ids) for r in offramp.load(made.bundle).generate(FRESH[:3])] == [1] * 3


def test_exits_of_a_deep_model_are_few_and_before_its_end():
    assert exit_depths(1) == []
    assert exit_depths(6) == [1, 2, 3, 4, 5]
    for layers in range(10, 81):
        assert 5 <= len(exit_depths(layers)) <= 8
        assert layers * 0.8 <= exit_depths(layers)[-1] < layers


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}


@pytest.mark.parametrize(
    ("variant", "checkpoint", "options", "message"),
    [
        ("llama", DYNAMIC, {}, "rope_type 'dynamic'"),
        ("qwen2", SLIDING, {}, "sliding-window"),
        ("llama", {"head_dim": 24}, {}, "head size 24"),
        ("gpt2", {"activation_function": "mish"}, {}, "activation 'mish'"),
        (
            "llama",
            {"chat": "{{ messages[0].content | upper }}{{ messages[0].content }}"},
            {},
            "template",
        ),
        ("gpt2", {}, {"max_new_tokens": 160}, "below 160"),
        ("gpt2", {}, {"max_new_tokens": 100, "max_length": 61}, "at most 60"),
        ("t5", {}, {"prefix": "kan " * 100}, "no room for text"),
        ("t5", {}, {"task": "classification"}, "generates text"),
        ("t5", {}, {"method": "shared", "without": ()}, "needs ltt"),
        ("t5", {}, {"measure": "meta"}, "generation measure 'meta'"),
        ("t5", {}, {"margin": 0.1}, "--margin"),
        ("t5", {}, {"conditional": True}, "--conditional"),
        ("t5", {}, {"decay": "soon"}, "--decay"),
        ("t5", {}, {"consistency": "risk"}, r"line \d+: no references"),
        ("t5", {}, {"bound": "hoeffding", "tolerance": 0.05}, "too few rows"),
    ],
)
def test_refusals_name_their_cause(variant, checkpoint, options, message, exported):
    with pytest.raises(OfframpError, match=message):
        exported(variant, checkpoint=checkpoint, **options)


@pytest.mark.parametrize(
    "option", [{"prefix": "x"}, {"beams": 2}, {"distance": "f1"}, {"measure": "saturation"}]
)
def test_an_encoder_refuses_generations_options(option, classifier, tmp_path):
    with pytest.raises(OfframpError, match=next(iter(option))):
        export(str(classifier.checkpoint), tmp_path / "b", classifier.data, None, {}, **option)


def test_another_head_on_a_generators_body_is_refused(plain, tmp_path):
    source = tiny_generators.checkpoint(tmp_path / "model", "gpt2")
    config = json.loads((source / "config.json").read_text())
    config["architectures"] = ["GPT2ForSequenceClassification"]
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(OfframpError, match="is a GPT2ForSequenceClassification"):
        export(str(source), tmp_path / "bundle", plain("gpt2").data, None, {}, tolerance=0.3)


def test_a_wrong_graph_fails_the_export_and_leaves_nothing(plain, tmp_path, monkeypatch):
    made, attention = plain("t5"), families.Mapper.attention

    def rescaled(*given, **fields):
        return attention(*given, **fields | ({"score_scale": 0.9} if fields.get("cross") else {}))

    monkeypatch.setattr(families.Mapper, "attention", rescaled)
    with pytest.raises(OfframpError, match="layer 1 differs"):
        export(str(made.checkpoint), tmp_path / "bundle", made.data, None, {}, tolerance=0.3)
    assert not list(tmp_path.iterdir())


def test_the_weights_of_graphs_are_counted_as_onnx_reads_them(plain):
    bundle = open_bundle(plain("t5").bundle)
    paths = [bundle.path(name) for name in bundle.reference.graphs]
    tensors = [x for p in paths for x in onnx.load(p, load_external_data=False).graph.initializer]
    places = [ExternalDataInfo(x) for x in tensors if x.external_data]
    wanted = sum(length for _, _, length in {(x.location, x.offset, x.length) for x in places})
    assert weight_bytes(path.read_bytes() for path in paths * 2) == wanted > 0
