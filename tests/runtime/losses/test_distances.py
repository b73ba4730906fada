import string

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score import rouge_scorer
from torchmetrics.functional.text import squad

from offramp import OfframpError
from offramp.calibrate.generation.losses import TextJudge
from offramp.calibrate.generation.quality import quality
from offramp.calibrate.guarantee.pvalues import mean_interval
from offramp.runtime.losses.distances import DISTANCES, distance_named

WORDS = ["The", "a", "cat", "cats", "sat", "on_it", "42", "don't", "U.S.", "-", "An,", "$5", " "]
ascii_text = st.one_of(
    st.lists(st.sampled_from(WORDS), max_size=10).map(" ".join),
    st.text(string.ascii_letters[:3] + string.punctuation + " \n1", max_size=12),
)
ROUGE = rouge_scorer.RougeScorer(["rougeL"])


def squad_f1(a, b):
    target = {"id": "0", "answers": {"text": [b], "answer_start": [0]}}
    return float(squad({"id": "0", "prediction_text": a}, target)["f1"]) / 100


STANDARD = {
    "rouge-l": lambda a, b: ROUGE.score(b, a)["rougeL"].fmeasure,
    "f1": squad_f1,
    "chrf": lambda a, b: sacrebleu.sentence_chrf(a, [b]).score / 100,
}


@pytest.mark.parametrize("name", STANDARD)
@given(ascii_text, ascii_text)
def test_they_agree_with_the_standard_packages_on_ascii(name, a, b):
    assert DISTANCES[name](a, b) == pytest.approx(
        0 if a == b else 1 - STANDARD[name](a, b), abs=1e-6
    )


@pytest.mark.parametrize("name", DISTANCES)
@given(st.text(), st.text())
def test_any_two_texts_are_from_0_to_1_apart(name, a, b):
    assert 0 <= DISTANCES[name](a, b) <= 1
    assert DISTANCES[name](a, a) == 0


@pytest.mark.parametrize("name", ["rouge-l", "f1"])
@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("schön", "schon", 1),
        ("Größe über", "GRÖßE u\u0308ber", 0),
        ("кошка спит", "кошка ест", 0.5),
        ("我爱北京。", "我爱南京", 0.25),
        ("東京タワーへ", "東京タワーに", 1 / 6),
        ("iPhone手机", "iphone 手表", 1 / 3),
        ("กินข้าว", "กินข้าม", 0.2),
        ("नमस्ते दुनिया", "नमस्ते भारत", 0.5),
    ],
)
def test_words_and_characters_of_other_scripts(name, a, b, expected):
    assert DISTANCES[name](a, b) == pytest.approx(expected)


def test_the_two_losses():
    served, originals = ["x y", "x y", "p q", None, ""], ["x z", "x z", "x z", "x", ""]
    assert TextJudge(DISTANCES["f1"], originals).losses(served).tolist() == [0.5, 0.5, 1, 1, 0]
    references = [["x y"], ["p", "x z"], ["x w"], ["x"], ["x"]]
    risk = TextJudge(DISTANCES["f1"], originals, references)
    assert risk.losses(served).tolist() == [0, 0.5, 0.5, 1, 0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1.5", "returned 1.5"),
        ("float('nan')", "returned nan"),
        ("None", "None"),
        ("1 / 0", "Zero"),
    ],
)
def test_a_users_function_must_give_a_loss(body, message, tmp_path):
    (tmp_path / "mine.py").write_text(f"def far(a, b):\n    return {body}\n")
    with pytest.raises(OfframpError, match=message):
        distance_named(f"{tmp_path}/mine.py:far")("a", "b")


@pytest.mark.parametrize("name", ["bleu", "absent.py:far", "json:absent"])
def test_an_unknown_distance_is_named(name):
    with pytest.raises(OfframpError, match=name):
        distance_named(name)


def test_bleu_takes_any_number_of_references():
    texts = ["the cat sat on the mat today", "a dog ran in the park"]
    references = [["the cat sat on a mat today", "a cat sat on the mat"], ["a dog ran in a park"]]
    streams = [[references[0][0], references[1][0]], [references[0][1], None]]
    assert quality(texts, references)["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(texts, streams).score
    )
    assert 40 < quality(["我今天想去北京看朋友"], [["我今天想去南京看朋友"]])["bleu"] < 100


def test_the_interval_covers_the_mean_and_is_narrow():
    rng = np.random.default_rng(0)
    intervals = np.array([mean_interval(rng.beta(0.14, 1.86, 500), 0.95) for _ in range(200)])
    assert np.count_nonzero((intervals[:, 0] > 0.07) | (intervals[:, 1] < 0.07)) <= 20
    assert np.diff(intervals).mean() < 0.05
    assert mean_interval(np.zeros(300), 0.95)[0] == 0
