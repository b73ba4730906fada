"""BART, decoders and the rotary encoders, from a saved checkpoint to the oracle's results."""

import numpy as np
import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import offramp
from offramp import OfframpError, api
from offramp.graphs.spec import ExitHeads
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.model import info_of
from tests import tiny, tiny_decoders, tiny_sentences
from tests.export.test_users_model import edit
from tests.tiny_decoders import CHAT, END, PAD

ASKED = ["kan lora", f"mist {END} ten {PAD}{PAD}", " ".join(tiny.WORDS * 9), "Café 東京 🙂"]
PAIRS = [(f"{query} .", x) for query in tiny.texts(80, 1, 8) for x in tiny.texts(2, len(query))]
NLI = {"id2label": dict(enumerate(tiny_sentences.NLI)), "label2id": {"entailment": 1}}
QUICK = {"precision": "fp32", "without": ["gate"], "tolerance": 0.3, "threads": 1}


def original(source, rows=None, **options):
    api.export(
        source, bundle := source.parent / "bundle", rows or tiny.texts(90), **QUICK | options
    )
    return offramp.load(bundle, full=True)


@pytest.mark.parametrize("family", ["qwen3", "nomic_bert"])
def test_a_classifier_answers_as_the_pipeline(tmp_path, family):
    source = tiny_decoders.checkpoint(tmp_path / "model", family)
    found = original(source, without=["exits"]).predict(ASKED)
    wanted = tiny.pipeline(source, ASKED)
    assert [x.label for x in found] == [x["label"] for x in wanted]
    assert [x.score for x in found] == pytest.approx([x["score"] for x in wanted], abs=1e-4)
    assert [x.truncated for x in found] == [False, False, True, False]


def test_bart_is_a_zero_shot_classifier_with_exits_along_both_stacks(tmp_path):
    source = tiny_decoders.checkpoint(tmp_path / "model", "bart", **NLI)
    terms = {"labels": tiny_sentences.TOPICS, "hypothesis": tiny_sentences.HYPOTHESIS}
    found = original(source, **terms).predict(ASKED)
    choose = transformers.pipeline("zero-shot-classification", str(source))
    for text, ours in zip(ASKED, found, strict=True):
        theirs = choose(text, terms["labels"], hypothesis_template=terms["hypothesis"])
        assert [ours.scores[x] for x in theirs["labels"]] == pytest.approx(
            theirs["scores"], abs=1e-4
        )
    heads = open_bundle(tmp_path / "bundle").path("heads.json")
    by_depth = ExitHeads.model_validate_json(heads.read_text()).heads
    assert {n: x.reads_last for n, x in by_depth.items()} == {1: False, 2: False, 3: True}


@pytest.mark.parametrize(
    ("family", "pooling", "chat"),
    [("qwen3", "lasttoken", None), ("llama", "mean", CHAT), ("gemma3_text", "mean", None)],
)
def test_an_embedder_gives_the_vectors_of_sentence_transformers(tmp_path, family, pooling, chat):
    body = modules.Transformer(str(tiny_decoders.checkpoint(tmp_path / "body", family, "", chat)))
    parts = [body, modules.Pooling(32, pooling), modules.Normalize()]
    SentenceTransformer(modules=parts, prompts={"query": "kan: "}).save(
        str(source := tmp_path / "model"), create_model_card=False
    )
    if family == "qwen3":  # as Qwen3-Embedding has it
        edit(source / "config.json", architectures=["Qwen3ForCausalLM"])
    ours, theirs = original(source), SentenceTransformer(str(source))
    theirs.tokenizer.sanitize_control_tokens = True
    for name in (None, "query"):
        wanted = theirs.encode(ASKED, prompt_name=name)
        np.testing.assert_allclose(ours.embed(ASKED, prompt_name=name), wanted, atol=1e-4)
    with pytest.raises(OfframpError, match="--task generation does not fit"):
        original(source, task="generation")


@pytest.mark.parametrize(("chat", "saved"), [(None, True), (CHAT, True), (CHAT, False)])
def test_a_language_model_reranks_as_a_cross_encoder(tmp_path, chat, saved):
    source = tiny_decoders.checkpoint(tmp_path / "body", "qwen3", "ForCausalLM", chat)
    if saved:
        made = CrossEncoder(str(source), prompts={"web": "Is it apt?"}, default_prompt_name="web")
        made[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
        made.save(str(source := tmp_path / "model"), create_model_card=False)
    ours = original(source, PAIRS, task=None if saved else "reranking", without=["exits"])
    theirs, documents = CrossEncoder(str(source)), [*ASKED, ""]
    theirs.tokenizer.sanitize_control_tokens = True
    (found,) = ours.predict([("suble ten", documents)])
    wanted = theirs.predict([("suble ten", each) for each in documents])
    np.testing.assert_allclose(found.scores, wanted, atol=1e-4)
    assert found.truncated_documents == (False, False, True, False, False)
    assert bool(info_of(ours).tokenization.computed) == bool(chat)


@pytest.mark.parametrize(
    ("family", "auto", "options", "cause"),
    [
        (
            "llama",
            "ForTokenClassification",
            {},
            "of the llama family; for token-classification.* bert",
        ),
        ("bart", "ForQuestionAnswering", {}, "of the bart family; for question-answering"),
        ("bart", "ForSeq2SeqLM", {"labels": ["a", "b"]}, "generates text; for zero-shot.* bart"),
        ("llama", "ForCausalLM", {"task": "classification"}, "for labels, pass --task choice"),
        ("gemma3_text", "ForCausalLM", {}, "Gemma3ForCausalLM.* for generation.* llama"),
        (
            "gte",
            "ForSequenceClassification",
            {"prompt": "{}", "labels": ["a", "b"]},
            "llama, qwen2",
        ),
    ],
)
def test_a_refusal_names_what_works(tmp_path, family, auto, options, cause):
    with pytest.raises(OfframpError, match=cause):
        original(tiny_decoders.checkpoint(tmp_path / "model", family, auto), **options)


def test_a_bart_whose_tokenizer_writes_no_end_is_refused(tmp_path):
    source = tiny_decoders.checkpoint(tmp_path / "model", "bart")
    tiny_decoders.tokenizer().save_pretrained(source)
    with pytest.raises(OfframpError, match="does not end a text"):
        original(source)
