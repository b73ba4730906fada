"""Each task's full model against transformers or sentence-transformers."""

import io
from collections import defaultdict

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from offramp import OfframpError
from tests import tiny, tiny_tasks

ODD = ["", " ", "Café kanble, 東京 🙂 lonst [SEP] min", "kanblest xyz " * 30]
hub = pytest.mark.hub


def assert_entities(predict, source, texts, aggregation):
    pipeline = transformers.pipeline("ner", str(source), aggregation_strategy=aggregation)
    for text, ours in zip(texts, predict(texts), strict=True):
        theirs = [x | {"score": pytest.approx(x["score"], abs=1e-4)} for x in pipeline([text])[0]]
        assert ours.to_dict()["entities"] == theirs


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize(
    ("family", "aggregation"),
    [*((x, "simple") for x in tiny.FAMILIES), *(("bert", x) for x in ("first", "max", "average"))],
)
def test_entities(full, tmp_path, family, aggregation):
    source = tiny_tasks.checkpoint(tmp_path, "token-classification", family)
    predict = full(source, "token-classification", aggregation)
    texts = tiny_tasks.inputs("token-classification", 12)
    assert_entities(predict, source, [*texts, *ODD[:3], "kanblest xyz " * 9], aggregation)
    assert any(result.entities for result in predict(texts))


@hub
def test_entities_of_a_real_checkpoint(full):
    text = "🙂 Zoë Müller flew from São Paulo to 東京 for Nestlé, said Wolfgang Puchalski."
    predict = full("dslim/bert-base-NER", "token-classification")
    assert_entities(predict, "dslim/bert-base-NER", [text, *ODD], "simple")
    assert "São Paulo" in [text[x.start : x.end] for x in predict([text])[0].entities]


def slow_answer(tokenizer, model, question, context):
    """transformers 5 has no such pipeline. A benchmark runs that of version 4."""
    limit, totals, places = min(tokenizer.model_max_length, 384), defaultdict(float), {}
    windows = tokenizer(
        question,
        context,
        truncation="only_second",
        max_length=limit,
        stride=min(limit // 2, 128),
        return_overflowing_tokens=True,
    )
    for n, window in enumerate(windows.encodings):
        found = model(**{x: torch.tensor([windows[x][n]]) for x in tokenizer.model_input_names})
        own = [i for i, owner in enumerate(window.sequence_ids) if owner == 1]
        starts, ends = (
            dict(zip([0, *own], x[0, [0, *own]].softmax(0).tolist(), strict=True))
            for x in (found.start_logits, found.end_logits)
        )
        spans = sorted((-starts[a] * ends[b], a, b) for a in own for b in own if 0 <= b - a < 15)
        for score, a, b in spans[:12]:
            start, end = (
                window.word_to_chars(window.token_to_word(x), 1)[i] for i, x in enumerate((a, b))
            )
            totals[context[start:end].lower()] -= score
            places.setdefault(context[start:end].lower(), (start, end))
    best = max(totals, key=totals.get)
    return (*places[best], pytest.approx(totals[best], abs=1e-4))


def assert_answers(predict, source, pairs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(source)
    for (question, context), ours in zip(pairs, predict(pairs), strict=True):
        assert (ours.start, ours.end, ours.score) == slow_answer(
            tokenizer, model, question, context
        )
        assert ours.answer == context[ours.start : ours.end]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_answers(full, tmp_path, family):
    source = tiny_tasks.checkpoint(tmp_path, "question-answering", family)
    pairs = [*tiny_tasks.inputs("question-answering", 10), *(("kan", x) for x in ODD[2:])]
    assert_answers(full(source, "question-answering"), source, pairs)


def test_an_empty_context_and_an_endless_question(full, tmp_path):
    predict = full(tiny_tasks.checkpoint(tmp_path, "question-answering"), "question-answering")
    empty, blank, long = predict([("kan", ""), ("kan", " "), ("kan " * 99, "lon " * 99)])
    assert (empty.answer, empty.score, blank.answer) == ("", 0, "")
    assert (long.truncated, long.answer.startswith("lon")) == (True, True)


@hub
def test_answers_of_a_real_checkpoint(full):
    source = "distilbert/distilbert-base-cased-distilled-squad"
    filler = "It rained in 東京 🙂 all day. " * 70
    pairs = [
        ("Who runs the café?", f"{before}The café is run by Zoë Müller.") for before in ("", filler)
    ]
    predict = full(source, "question-answering")
    assert_answers(predict, source, pairs)
    assert [result.answer for result in predict(pairs)] == ["Zoë Müller"] * 2


def assert_ranking(predict, source, queries):
    from sentence_transformers import CrossEncoder

    oracle = CrossEncoder(str(source))
    for (query, documents), ours in zip(queries, predict(queries), strict=True):
        theirs = oracle.rank(query, documents)
        assert list(ours.order) == [x["corpus_id"] for x in theirs]
        assert [ours.scores[i] for i in ours.order] == pytest.approx(
            [x["score"] for x in theirs], abs=1e-4
        )


@pytest.mark.parametrize("family", ["bert", "modernbert", "deberta-v2"])
def test_rankings(full, tmp_path, family):
    source = tiny_tasks.checkpoint(tmp_path, "reranking", family)
    assert_ranking(
        full(source, "reranking"), source, [*tiny_tasks.inputs("reranking", 6), ("kan", ODD[2:])]
    )


@hub
def test_rankings_of_a_real_checkpoint(full):
    source = "cross-encoder/ms-marco-MiniLM-L6-v2"
    documents = [
        "東京 is the capital of Japan 🙂",
        "São Paulo is in Brazil.",
        "Tokyo. " * 600,
        "Café",
    ]
    assert_ranking(full(source, "reranking"), source, [("What is Japan's capital?", documents)])


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def assert_labels(predict, source, folder):
    base = tiny_tasks.pictures(6)
    (turned := Image.Exif())[0x0112] = 6
    clear = base[2].convert("RGBA")
    clear.putalpha(90)
    files = [
        saved(base[0], "JPEG", exif=turned),
        saved(base[1].convert("L"), "PNG"),
        saved(clear, "PNG"),
        saved(base[3].convert("P"), "GIF"),
        saved(base[4].convert("CMYK"), "JPEG"),
        saved(base[5].resize((1, 3)), "WEBP"),
    ]
    for index, content in enumerate(files):
        (folder / str(index)).write_bytes(content)
    paths = [str(folder / str(index)) for index in range(len(files))]
    theirs = transformers.pipeline("image-classification", str(source))(paths, top_k=1)
    wanted = [(x["label"], pytest.approx(x["score"], abs=1e-4)) for (x,) in theirs]
    for given in (paths, files, [Image.open(io.BytesIO(content)) for content in files]):
        assert [(r.label, r.score) for r in predict(given)] == wanted


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("vit", {}),
        ("vit", {"qkv_bias": False, "hidden_act": "relu", "processor": {"do_normalize": False}}),
        (
            "vit",
            {
                "image_size": [8, 16],
                "processor": {"size": {"height": 8, "width": 16}, "resample": 3},
            },
        ),
        ("deit", {"processor": {"image_mean": [0.4, 0.5, 0.7], "image_std": [0.2, 0.3, 0.4]}}),
        ("deit", {"processor": {"size": {"shortest_edge": 17}}}),
        ("deit", {"taught": True}),
    ],
    ids=str,
)
def test_images(full, tmp_path, family, options):
    source = tiny_tasks.checkpoint(tmp_path / "model", "image-classification", family, **options)
    assert_labels(full(source, "image-classification"), source, tmp_path)


@hub
def test_images_of_a_real_checkpoint(full, tmp_path):
    source = "google/vit-base-patch16-224"
    assert_labels(full(source, "image-classification"), source, tmp_path)


def test_what_is_no_picture_is_named(full, tmp_path):
    predict = full(
        tiny_tasks.checkpoint(tmp_path, "image-classification", "vit"), "image-classification"
    )
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8))
    for given, cause in [
        (b"%!PS-Adobe-3.0 EPSF-3.0", "is not an image in JPEG"),
        (saved(noise, "PNG")[:900], "truncated"),
        (saved(Image.new("1", (9000, 9000)), "PNG"), "the limit is 64,000,000"),
        ("http://127.0.0.1:1/a.png", "No such file"),
        (np.zeros((4, 4)), "got ndarray"),
    ]:
        with pytest.raises(OfframpError, match=cause):
            predict([given])


@pytest.mark.parametrize(
    ("processor", "cause"),
    [({"size": 20}, "does not give the model's"), ({"do_pad": True}, "pads")],
)
def test_a_processor_that_is_not_followed_is_refused(full, tmp_path, processor, cause):
    source = tiny_tasks.checkpoint(tmp_path, "image-classification", "vit", processor=processor)
    with pytest.raises(OfframpError, match=cause):
        full(source, "image-classification")
