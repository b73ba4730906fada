"""A generator's saved settings are followed, or refused by name."""

import json

import pytest
import transformers

import offramp
from offramp import OfframpError
from offramp.runtime.generation.schema import Beams
from tests import tiny, tiny_generators
from tests.export.test_users_model import edit, generator


def saved(folder, variant="t5", **settings):
    edit(tiny_generators.checkpoint(folder, variant) / "generation_config.json", **settings)
    return folder


def test_beams_default_to_those_of_the_generation_config_or_of_an_old_config(tmp_path):
    settings = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True}
    assert generator(saved(tmp_path, **settings)).beams == Beams(**settings)
    (tmp_path / "generation_config.json").unlink()
    edit(tmp_path / "config.json", **settings)
    found, greedy = generator(tmp_path), generator(tmp_path, beams=1)
    assert (found.beams, found.ignored) == (Beams(**settings), ())
    assert (greedy.beams, greedy.ignored) == (None, ("num_beams=3",))


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beam_groups": 2, "num_beams": 4, "diversity_penalty": 1.0},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"num_return_sequences": 2, "num_beams": 4},
        {"num_beams": 17},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_another_search_is_refused_unless_beams_replace_it(tmp_path, settings):
    named = "{}={}".format(*next(iter(settings.items())))
    with pytest.raises(OfframpError, match=f"{named}.*--beams"):
        generator(saved(tmp_path, **settings))
    assert named in generator(tmp_path, beams=1).ignored


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stop_strings", ["kan"]),
        ("sequence_bias", [[[7], -2.0]]),
        ("encoder_repetition_penalty", 1.5),
        ("exponential_decay_length_penalty", [3, 1.5]),
        ("guidance_scale", 2.0),
        ("max_time", 1.0),
    ],
)
def test_a_setting_that_would_be_dropped_is_refused(tmp_path, name, value):
    with pytest.raises(OfframpError, match=f"has {name}="):
        generator(saved(tmp_path, **{name: value}), beams=1)


def test_a_limit_that_counts_the_prompt_is_refused_where_it_could_end_a_text(tmp_path):
    with pytest.raises(OfframpError, match=r"max_length=50.*--max-new-tokens"):
        generator(saved(tmp_path, "llama", max_length=50))
    assert generator(tmp_path, max_new_tokens=9).max_new_tokens == 9
    assert generator(saved(tmp_path, "llama", max_length=160)).max_new_tokens == 80


def test_settings_that_a_family_never_reads_change_nothing(tmp_path):
    edit(saved(tmp_path) / "config.json", max_position_embeddings=20, add_cross_attention=True)
    found = generator(tmp_path)
    assert (found.positions, found.tokenization.max_length) == (None, 100)


def test_sines_are_no_limit_on_the_input(exported):
    made = exported("m2m_100", checkpoint={"max_position_embeddings": 30})
    built, tokenizer = tiny_generators.load(made.checkpoint)
    (found,) = offramp.load(made.bundle, full=True).generate([text := " ".join(tiny.WORDS * 3)])
    assert not found.truncated
    assert (
        tiny_generators.count_ties(built, [tokenizer(text).input_ids], [found.token_ids], 12) == 0
    )


def translator(folder, source, target, start=None):
    letters = {x: i for i, x in enumerate(["<s>", "<pad>", "</s>", "<unk>", "\u2581", *"abc"])}
    codes = ["eng_Latn", "por_Latn", "<mine>"]
    tokenizer = transformers.NllbTokenizer(letters, [], extra_special_tokens=codes)
    ids = tokenizer.get_vocab()
    saved(folder, "m2m_100", forced_bos_token_id=ids.get(target))
    edit(folder / "generation_config.json", decoder_start_token_id=ids[start or "</s>"])
    tokenizer.save_pretrained(folder)
    edit(folder / "tokenizer_config.json", src_lang=source)
    return folder


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("eng_Latn", None, "names no target language .*forced_bos_token_id"),
        ("eng_Latn", "<unk>", "names no target language"),
        (None, "por_Latn", "names no source language .*src_lang"),
        ("english", "por_Latn", "names no source language"),
        (None, None, "no source language .* and no target language"),
    ],
)
def test_a_translator_must_name_both_languages(tmp_path, source, target, cause):
    with pytest.raises(OfframpError, match=cause):
        generator(translator(tmp_path, source, target))


@pytest.mark.parametrize(
    ("target", "start"), [("por_Latn", None), ("<mine>", None), (None, "por_Latn")]
)
def test_a_translator_that_names_both_is_loaded(tmp_path, target, start):
    found = generator(translator(tmp_path, "eng_Latn", target, start))
    opening = found.start_token if start else found.rules.forced_bos_token_id
    assert found.tokenizer.convert_ids_to_tokens(opening) == (target or start)


def test_language_codes_are_known_in_a_tokenizer_of_no_special_class(tmp_path):
    source = translator(tmp_path, "eng_Latn", None)
    settings = json.loads((file := source / "tokenizer_config.json").read_text())
    del settings["src_lang"]
    file.write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    with pytest.raises(OfframpError, match="no target language"):
        generator(source)
