"""What is saved beside the weights, or in the config, counts as it does for the user's model."""

import inspect
import pickle
import re
from importlib import import_module

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from offramp import OfframpError
from offramp.export.encoder import checkpoint
from offramp.export.encoder.backbone import write_backbone
from offramp.export.families import FAMILIES, check_options, mapper
from offramp.export.options import ModelOptions
from offramp.runtime.inputs.tokenizer import Tokens
from tests import tiny, tiny_generators, tiny_sentences
from tests.export.test_users_model import edit, export

LONG = " ".join(tiny.WORDS * 5)


def load(source, task=None, max_length=None):
    config = checkpoint.load_config(str(source))
    return checkpoint.load_checkpoint(str(source), config, ModelOptions(task, max_length), False)


@pytest.mark.parametrize("task", [None, "classification"])
def test_a_decoder_with_a_classifiers_head_is_named(tmp_path, task):
    source = tiny_generators.checkpoint(tmp_path / "model", "gpt2")
    edit(source / "config.json", architectures=["GPT2ForSequenceClassification"])
    nearest = "GPT2ForSequenceClassification of the gpt2 family; for classification.* llama"
    with pytest.raises(OfframpError, match=nearest):
        export(source, task=task)


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("task", [None, "embedding"])
@pytest.mark.parametrize("file", ["model_head.pkl", "config_setfit.json"])
def test_a_setfit_classifier_is_refused_and_never_unpickled(tmp_path, file, task):
    source, _ = tiny_sentences.embedder(tmp_path)
    (source / file).write_bytes(pickle.dumps(Trap(tmp_path / "unpickled")))
    with pytest.raises(OfframpError, match=f"{file}.* SetFit classifier"):
        export(source, task=task)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("file", ["custom_generate/generate.py", "generation_config.json"])
def test_a_file_that_transformers_would_pass_over_is_named(tmp_path, file):
    source = tiny_generators.checkpoint(tmp_path / "model", "gpt2")
    (source / file).parent.mkdir(exist_ok=True)
    (source / file).write_text('{"num_beams": 4,')
    with pytest.raises(OfframpError, match=file):
        export(source)


def test_modules_beside_a_head_need_a_task(tmp_path):
    source, _ = tiny_sentences.embedder(tmp_path)
    edit(source / "config.json", architectures=None)
    assert load(source).task == "embedding"
    tiny.model().save_pretrained(source)
    with pytest.raises(OfframpError, match=r"--task embedding for the modules.* classification"):
        load(source)
    assert load(source, "classification").labels == tuple(tiny.LABELS)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_option_is_refused_only_where_transformers_reads_it(family):
    name = family.replace("-", "_").removesuffix("_text")
    code = inspect.getsource(import_module(f"transformers.models.{name}.modeling_{name}"))
    code = re.sub(r">>> .*|config\.\w+ = ", "", code)  # examples and assignments read nothing
    for option in mapper.OPTIONS.keys() - {"quantization_config"}:
        read = re.search(rf'config(\.|, "){option}\b', code)
        before = option == "position_embedding_type" and family in (
            *("albert", "bert", "camembert", "electra", "roberta", "xlm-roberta"),
        )
        config = type("Config", (), {"model_type": family, option: "sans_pos"})
        if read or before:
            with pytest.raises(OfframpError, match=f"{option}='sans_pos'"):
                check_options(config)
        else:
            check_options(config)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("modernbert", {"position_embedding_type": "sans_pos"}),
        ("deberta-v2", {}),
        ("deberta-v2", {"position_buckets": 7}),
        ("deberta-v2", {"position_buckets": -1}),
        ("deberta-v2", {"max_relative_positions": 70}),
    ],
)
def test_a_model_with_no_table_of_positions_reads_its_saved_length(tmp_path, family, options):
    tiny.model(family, num_hidden_layers=2, **options).save_pretrained(tmp_path)
    tiny.tokenizer(False, model_max_length=100).save_pretrained(tmp_path)
    found = load(tmp_path)
    assert (found.tokenization.max_length, load(tmp_path, None, 300).tokenization.max_length) == (
        100,
        300,
    )
    ids = found.tokenizer(LONG, truncation=True).input_ids
    (folder := tmp_path / "graphs").mkdir()
    chain = write_backbone(found.model, folder, 1, None, 100).whole("fp32")
    with torch.inference_mode():
        wanted = found.model(torch.tensor([ids])).logits
    np.testing.assert_allclose(chain.run([Tokens(ids, [0] * 100)], 1).logits, wanted, atol=2e-6)


def test_a_table_of_positions_is_a_limit_and_so_is_a_tokenizer_with_none(tmp_path):
    tiny.model("deberta-v2", position_biased_input=True).save_pretrained(tmp_path)
    tiny.tokenizer(False, model_max_length=100).save_pretrained(tmp_path)
    assert load(tmp_path).tokenization.max_length == tiny.MAX_LENGTH + 2
    tiny.model("deberta-v2").save_pretrained(tmp_path)
    tiny.tokenizer(False, model_max_length=int(1e30)).save_pretrained(tmp_path)
    assert load(tmp_path).tokenization.max_length == tiny.MAX_LENGTH + 2


def test_a_long_embedder_is_exported_whole(tmp_path):
    source, _ = tiny_sentences.embedder(tmp_path, "modernbert", config={"num_hidden_layers": 1})
    edit(source / "sentence_bert_config.json", max_seq_length=100)
    wanted = SentenceTransformer(str(source), device="cpu").encode([LONG])
    np.testing.assert_allclose(export(source).embed([LONG]), wanted, atol=1e-5)


def test_a_classifier_with_no_positions_agrees_with_its_pipeline(tmp_path):
    source = tmp_path / "model"
    tiny.model("deberta-v2", num_hidden_layers=1).save_pretrained(source)
    tiny.tokenizer(False, model_max_length=200).save_pretrained(source)
    (found,) = export(source, without="pruning").predict([LONG])
    (wanted,) = transformers.pipeline("text-classification", str(source))(LONG)
    assert (found.truncated, found.label) == (False, wanted["label"])
    assert found.score == pytest.approx(wanted["score"], abs=1e-5)


def test_a_model_that_was_saved_not_to_cut_is_cut_at_its_positions(tmp_path):
    source, oracle = tiny_sentences.embedder(tmp_path, config={"num_hidden_layers": 1})
    oracle[0].processing_kwargs = {"text": {"truncation": False}}
    oracle.save(str(source), create_model_card=False)
    short, long = export(source).predict([tiny.WORDS[0], LONG])
    assert (long.tokens, long.truncated) == (tiny.MAX_LENGTH + 2, True)
    np.testing.assert_allclose(short.embedding, oracle.encode(tiny.WORDS[0]), atol=1e-5)
