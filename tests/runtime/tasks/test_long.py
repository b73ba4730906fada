"""`--long`: a text past the limit is read in windows whose results are joined, or is refused."""

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import offramp
from offramp import OfframpError, api
from offramp.runtime.bundle.schema import Terms
from offramp.runtime.errors import TooLargeError
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.windows import overlap, windowed
from tests import tiny, tiny_decoders, tiny_sentences, tiny_students, tiny_tasks

LONG = " ".join(tiny.texts(14, 3))
SHORT = "kan lora mist"


def windows(text, beside=0, specials=2, limit=tiny.MAX_LENGTH):
    """Each word is one token."""
    words, room = text.split(), limit - specials - beside
    starts = range(0, len(words) - room // 2, room - room // 2)
    return [" ".join(words[at : at + room]) for at in starts]


def by_label(source, inputs):
    found = tiny.pipeline(source, inputs, top_k=None)
    return np.array([[x["score"] for x in sorted(own, key=lambda x: x["label"])] for own in found])


@settings(max_examples=200)
@given(st.integers(1, 900), st.integers(0, 5), st.integers(2, 400))
def test_every_passage_within_the_overlap_is_whole_in_some_window(count, lead, room):
    ids = list(range(lead + count))
    found = windowed(ids, lead, lead + room, 1, "")
    assert all(x[:lead] == ids[:lead] and len(x) <= lead + room for x in found)
    spans = [(x[lead], x[-1]) for x in found]
    for start in ids[lead:]:
        assert any(a <= start and min(start + overlap(room), ids[-1]) <= b for a, b in spans)
    assert sum(map(len, found)) <= 2 * (count + room) + lead * len(found)


@pytest.mark.parametrize(
    ("task", "config", "join"),
    [
        ("classification", {}, np.mean),
        ("multi-label", {"problem_type": "multi_label_classification"}, np.max),
        ("regression", {"num_labels": 1}, np.mean),
        ("regression", {"num_labels": 1, "problem_type": "regression"}, np.mean),
    ],
)
def test_scores_are_joined(full, tmp_path, task, config, join):
    source = tiny.checkpoint(tmp_path, num_hidden_layers=1, **config)
    pairs = [(LONG, SHORT), (SHORT, LONG)]
    found = full(source, task, long="windows")([LONG, SHORT])
    found += full(source, task, long="windows", pairs=True)(pairs)
    parts = windows(LONG, 3, 3)
    rows = windows(LONG), [SHORT], [(x, SHORT) for x in parts], [(SHORT, x) for x in parts]
    for ours, own in zip(found, rows, strict=True):
        scores = [x for _, x in sorted(getattr(ours, "scores", {"": ours.score}).items())]
        assert scores == pytest.approx(join(by_label(source, own), 0), abs=1e-4)
        assert not ours.truncated
    assert full(source, task, long="windows", pairs=True)([(LONG, LONG)])[0].truncated


def test_a_document_ranks_by_its_best_window(full, tmp_path):
    source = tiny_tasks.checkpoint(tmp_path, "reranking", num_hidden_layers=1)
    text = LONG.replace("voble", "kan").replace("vost", "kan")
    (found,) = full(source, "reranking", long="windows")([(SHORT, ["ten", text, ""])])
    (each,) = full(source, "reranking")([(SHORT, ["ten", *windows(text, 3, 3), ""])])
    wanted = [each.scores[0], max(each.scores[1:-1]), each.scores[-1]]
    assert found.scores == pytest.approx(wanted, abs=1e-5)
    assert list(found.order) == np.argsort(wanted)[::-1].tolist()
    assert found.truncated_documents == (False,) * 3


def test_zero_shot_averages_its_windows(full, tmp_path):
    source, labels = tiny_sentences.nli(tmp_path), ["kan", "lora mist"]
    terms = Terms(labels=labels, hypothesis="ten {}")
    (found,) = full(source, "zero-shot", terms=terms, long="windows")([LONG])
    choose = transformers.pipeline("zero-shot-classification", str(source))
    each = choose(windows(LONG, 3, 3), labels, hypothesis_template="ten {}")
    wanted = np.mean([x["scores"][x["labels"].index("kan")] for x in each])
    assert found.scores["kan"] == pytest.approx(wanted, abs=1e-5)
    assert found.score == found.scores[found.label] >= 0.5


def test_a_vector_is_the_mean_of_windows_that_each_have_the_prompt(full, tmp_path):
    source, theirs = tiny_sentences.embedder(tmp_path, prompts={"query": "kan lon "})
    (found,) = full(source, "embedding", long="windows")([{"text": LONG, "prompt_name": "query"}])
    mean = theirs.encode(windows(LONG, 2, limit=30), prompt_name="query").mean(0)
    np.testing.assert_allclose(found.embedding, mean / np.linalg.norm(mean), atol=1e-5)


def test_each_window_of_a_choice_has_the_whole_prompt(full, tmp_path):
    source = tiny_decoders.checkpoint(tmp_path, "llama", "ForCausalLM", tiny_decoders.CHAT)
    asked = {"prompt": tiny_decoders.PROMPT, "labels": tiny_decoders.LABELS}
    predict, tokenizer = full(source, "choice", long="windows", **asked), tiny_decoders.tokenizer()
    rows = [tokenizer.decode(x.ids) for x in predict.reader.encode(Text(LONG)).rows]
    assert len(rows) > 2
    assert all(
        x.startswith(' "') and x.endswith('" Say it.<|im_end|>\n<|im_start|>assistant\n')
        for x in rows
    )
    parts = [x.split('"')[1] for x in rows]
    assert LONG.startswith(parts[0])
    assert LONG.endswith(parts[-1])
    wanted = tiny_decoders.judged(source, parts).mean(0)
    assert list(predict([LONG])[0].scores.values()) == pytest.approx(wanted, abs=1e-5)


def test_the_joined_result_is_certified_with_a_student_and_exits(tmp_path, monkeypatch):
    def documents(count, seed):
        parts = tiny_students.texts(8 * count, seed)
        return [" ".join(parts[8 * n : 8 * n + 1 + n % 8]) for n in range(count)]

    config = {"problem_type": "multi_label_classification", "num_hidden_layers": 3}
    source = tiny.checkpoint(tmp_path / "model", "bert", tiny_students.texts(100), False, **config)
    bundle, options = tmp_path / "bundle", {"tolerance": 0.3, "margin": 1, "long": "windows"}
    with tiny_students.training_students():
        certificate = api.export(
            source, bundle, documents(600, 0), thresholds={"red": 0.7}, **options
        )
    assert "join the windows" in certificate.promise
    assert certificate.rows.truncated_share == 0
    model, asked = offramp.load(bundle), documents(160, 2)
    found = model.predict(asked)
    assert any(
        x.exit_layer == 0 and len(text.split()) > 40 for x, text in zip(found, asked, strict=True)
    )
    alone = [model.submit(text).result() for text in asked]
    assert [(x.labels, x.exit_layer) for x in alone] == [(x.labels, x.exit_layer) for x in found]
    assert api.evaluate(bundle, asked).disagreement < 0.3
    monkeypatch.setattr("offramp.runtime.inputs.windows.MAX_TOKENS", 100)
    with pytest.raises(TooLargeError, match="windows of 40 tokens"):
        model.predict([LONG])


def test_error_refuses_a_long_text_in_the_rows_and_in_a_call(tmp_path):
    source = tiny.checkpoint(tmp_path / "model", num_hidden_layers=1)
    options = {"tolerance": 0.3, "long": "error", "max_length": 20}  # a canary is longer
    with pytest.raises(OfframpError, match="row 90 is past the limit of 20 tokens"):
        api.export(source, tmp_path / "bundle", [*tiny.texts(90), LONG], **options)
    api.export(source, tmp_path / "bundle", tiny.texts(90), **options)
    for full in (False, True):
        with pytest.raises(TooLargeError, match="input 1 is past the limit"):
            offramp.load(tmp_path / "bundle", full=full).predict([SHORT, LONG])


def test_it_is_refused_where_it_means_nothing(tmp_path):
    tagger = tiny_tasks.checkpoint(tmp_path / "tagger", "token-classification")
    writer = tiny_decoders.checkpoint(tmp_path / "writer", "llama", "ForCausalLM")
    for source, long, cause in (
        (tagger, "truncate", "always reads a long text in windows"),
        (writer, "windows", "not for a model that generates text"),
        (writer, "split", "truncate, windows, error"),
    ):
        with pytest.raises(OfframpError, match=cause):
            api.export(source, tmp_path / "bundle", tiny.texts(90), tolerance=0.3, long=long)
