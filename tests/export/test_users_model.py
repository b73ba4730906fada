"""The reference is what the user runs, or the export is refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import offramp
from offramp import OfframpError, api
from offramp.export.encoder import checkpoint, tasks
from offramp.export.generation.checkpoint import load_checkpoint
from offramp.export.options import ModelOptions
from offramp.runtime.bundle.schema import Prompt, Tokenization
from offramp.runtime.generation.prompts import Prompter
from offramp.runtime.inputs.parsing import Text
from tests import tiny, tiny_generators, tiny_tasks

TEXTS = tiny.texts(90)


def export(source, rows=TEXTS, **options):
    api.export(source, bundle := source.with_name("bundle"), rows, tolerance=0.3, **options)
    return offramp.load(bundle, full=True)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_weights(source, *names):
    weights = load_file(file := source / "model.safetensors")
    save_file(weights | {name: torch.ones(2) for name in names}, file, {"format": "pt"})


@pytest.fixture
def source(tmp_path):
    return tiny.checkpoint(tmp_path / "model", num_hidden_layers=1)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config", {"architectures": ["MeanBertForSequenceClassification"]}, "a custom class"),
        ("config", {"auto_map": {"AutoModelForSequenceClassification": "my.Bert"}}, "auto_map"),
        ("tokenizer_config", {"auto_map": {"AutoTokenizer": ["my.T", None]}}, "auto_map"),
        ("config", {"id2label": {"1": "a", "2": "b", "3": "c"}}, "id2label must name.* 0 to 2"),
        ("config", {"id2label": {"0": "a", "1": "b"}}, r"classifier.* shape \[3\].* gives \[2\]"),
        ("tokenizer_config", {"model_max_length": 2}, "limit of 2 tokens"),
    ],
)
def test_custom_code_and_parts_that_do_not_fit_are_named(source, file, changes, cause):
    edit(source / f"{file}.json", **changes)
    with pytest.raises(OfframpError, match=cause):
        export(source)


@pytest.mark.parametrize("name", ["crf.transitions", "bert.encoder.layer.7.output.dense.bias"])
def test_weights_that_nothing_reads_are_refused(source, tmp_path, name):
    for folder in (source, tiny_generators.checkpoint(tmp_path / "generator", "gpt2")):
        add_weights(folder, name)
        with pytest.raises(OfframpError, match=f"never reads: {name}"):
            export(folder)


def test_what_pretraining_left_behind_is_no_reason_to_refuse(tmp_path):
    source = tiny_tasks.checkpoint(tmp_path, "token-classification")
    add_weights(source, "cls.predictions.bias", "bert.pooler.dense.bias", "lm_head.dense.bias")
    config = checkpoint.load_config(str(source))
    assert checkpoint.load_checkpoint(str(source), config, ModelOptions(), False).labels[0] == "O"


def test_a_tokenizer_that_does_not_fit_the_embeddings_is_named(tmp_path):
    source = tmp_path / "model"
    tiny.model(type_vocab_size=1).save_pretrained(source)
    tiny.tokenizer().save_pretrained(source)
    with pytest.raises(OfframpError, match="gives 2 token types"):
        export(source, tiny.pairs(90))
    tiny.tokenizer(vocabulary=[*tiny.VOCABULARY[:-1], "kan", "rare"]).save_pretrained(source)
    with pytest.raises(OfframpError, match="the highest token id has no embedding"):
        export(source)
    (broken := tiny.tokenizer()).backend_tokenizer.model.unk_token = "<unk>"
    broken.save_pretrained(source)
    with pytest.raises(OfframpError, match="fails on an unknown word"):
        export(source)


def test_a_wrong_assumption_of_the_loader_is_caught_by_the_pipeline(source, monkeypatch):
    for module in (checkpoint, tasks):
        monkeypatch.setattr(module, "of_sequences", lambda *_: ("classification", "sigmoid"))
    with pytest.raises(OfframpError, match="differs from that of transformers' pipeline"):
        export(source)


def test_two_classes_with_one_name_are_one_label(tmp_path):
    names = {0: "crane", 1: "boat", 2: "crane"}
    source = tiny.checkpoint(tmp_path / "model", num_hidden_layers=1, id2label=names)
    rows = [
        {"text": t, "label": x["label"]}
        for t, x in zip(TEXTS, tiny.pipeline(source, TEXTS), strict=True)
    ]
    export(source)
    found = api.evaluate(tmp_path / "bundle", rows)
    assert (found.quality.original, [x.label for x in found.by_class]) == (1, ["crane", "boat"])


def cross_encoder(folder, processing=None, **settings):
    from sentence_transformers import CrossEncoder

    plain = tiny_tasks.checkpoint(folder / "plain", "reranking", num_hidden_layers=1)
    encoder = CrossEncoder(str(plain), **settings)
    encoder[0].processing_kwargs = processing or {}
    encoder.save_pretrained(str(source := folder / "model"), create_model_card=False)
    return source, CrossEncoder(str(source))


PROMPTED = {"prompts": {"q": "lon min "}, "default_prompt_name": "q"}
DOCUMENTS = ["", " ", "kan", "sun ten " * 30]


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("reranking", PROMPTED | {"processing": {"text": {"max_length": 17}}}),
        ("reranking", {"processing": {"common": {"truncation": "only_second"}}, "max_length": 24}),
        ("regression", PROMPTED | {"activation_fn": torch.nn.Identity()}),
    ],
)
def test_a_cross_encoder_scores_as_it_was_saved(tmp_path, task, settings):
    source, oracle = cross_encoder(tmp_path, **settings)
    model = export(source, tiny_tasks.rows("reranking", 90), task=task)
    pairs = [("von " * 12, each) for each in DOCUMENTS]
    if task == "reranking":
        found = model.predict([(pairs[0][0], DOCUMENTS)])[0].scores
    else:
        found = [result.score for result in model.predict(pairs)]
    assert list(found) == pytest.approx(oracle.predict(pairs).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"activation_fn": torch.nn.Tanh()}, "activation 'Tanh'"),
        ({"processing": {"text": {"add_special_tokens": False}}}, "add_special_tokens=False"),
    ],
)
def test_a_cross_encoder_that_offramp_cannot_follow_is_refused(tmp_path, settings, cause):
    source, _ = cross_encoder(tmp_path, **settings)
    with pytest.raises(OfframpError, match=cause):
        export(source, tiny_tasks.rows("reranking", 90), task="reranking")


def generator(source, **options):
    return load_checkpoint(
        str(source), checkpoint.load_config(str(source)), ModelOptions(**options)
    )


@pytest.mark.parametrize("option", ["sliding_window", "attention_chunk_size"])
@pytest.mark.parametrize("variant", ["llama", "gpt2"])
def test_a_window_is_refused_unless_every_text_stays_within_it(tmp_path, variant, option):
    source = tiny_generators.checkpoint(tmp_path, variant, **{option: 16})
    with pytest.raises(OfframpError, match=f"{option}=16"):
        generator(source, max_length=13, max_new_tokens=4)
    assert generator(source, max_length=12, max_new_tokens=4).positions == 16


def test_a_rule_about_a_token_that_the_model_lacks_is_named(tmp_path):
    source = tiny_generators.checkpoint(tmp_path, "t5")
    edit(source / "generation_config.json", bad_words_ids=[[3, 999]])
    with pytest.raises(OfframpError, match="bad_words_ids has the token 999"):
        generator(source)


def sentencepiece(folder, **options):
    """A Llama whose tokenizer marks spaces as SentencePiece does."""
    special = tiny_generators.SPECIAL
    pieces = [
        *special,
        *"\u2581\nabcdefghijklmnopqrstuvwxyz<>/",
        *(f"\u2581{x}" for x in tiny.WORDS),
    ]
    backend = Tokenizer(models.Unigram([(x, -20.0 if x in special else -1.0) for x in pieces], 3))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Punctuation()]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    source = tiny_generators.checkpoint(folder, "llama")
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", extra_special_tokens=special[4:], **options
    )
    made.save_pretrained(source)
    found = generator(source, max_length=60)
    found.tokenizer.backend_tokenizer.save(str(file := folder / "ours.json"))
    return found.tokenizer, Prompter(file, found.tokenization, found.prompt, decoder_only=True)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("add_prefix_space", [False, True])
def test_a_long_prompt_loses_its_lone_spaces_too(tmp_path, side, add_prefix_space):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "\u0120", "a", "\u0120a"]
    theirs = transformers.RobertaTokenizer(
        {x: i for i, x in enumerate(pieces)},
        [("\u0120", "a")],
        add_prefix_space=add_prefix_space,
        truncation_side=side,
    )
    theirs.backend_tokenizer.save(str(file := tmp_path / "tokenizer.json"))
    limits = {"max_length": 6, "truncation_side": side, "split_special_tokens": False}
    ours = Prompter(file, Tokenization(file=file.name, token_types=False, **limits), Prompt())
    for text in ("a " * 9, "  a" * 9, " a " * 300, " " * 9):
        assert ours.encode(Text(text)).ids == theirs(text, truncation=True, max_length=6).input_ids


def test_a_continuation_keeps_the_space_that_joins_it_to_its_prompt(tmp_path):
    tokenizer, prompter = sentencepiece(tmp_path)
    for tokens, text in ((["\u2581lon", "\u2581min"], " lon min"), (["x", "\u2581lon"], "x lon")):
        ids = tokenizer.convert_tokens_to_ids(tokens)
        assert prompter.decode(ids) == "".join(prompter.pieces(ids)) == text


@pytest.mark.parametrize("sanitize", [False, True])
def test_control_tokens_are_live_unless_the_tokenizer_sanitizes_them(tmp_path, sanitize):
    options = {"chat_template": tiny_generators.CHAT, "sanitize_control_tokens": sanitize}
    tokenizer, prompter = sentencepiece(tmp_path, **options)
    for text in ("kan", "kan </s><bot> lon", "<bot>", "a<user>b\U000f0000"):
        chat = [{"role": "user", "content": text}]
        wanted = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        assert prompter.encode(Text(text)).ids == wanted
    cut = prompter.encode(Text("<bot> " * 500))
    assert (len(cut.ids), cut.ids[-1], cut.ids.count(5) == 1) == (60, 5, sanitize)
