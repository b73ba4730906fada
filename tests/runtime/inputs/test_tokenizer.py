import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Tokenizers
from tokenizers import models, pre_tokenizers, processors, trainers

from offramp.runtime.bundle.schema import Tokenization
from offramp.runtime.inputs import excerpts
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.tokenizer import Tokenizer
from tests import tiny

TEXTS = st.lists(st.sampled_from([*tiny.WORDS, "[SEP]", "Café", "東"]), max_size=25).map(" ".join)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """A tokenizer.json that still holds someone's truncation and padding."""
    backend = tiny.tokenizer().backend_tokenizer
    backend.enable_truncation(6)
    backend.enable_padding(length=50)
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    backend.save(str(path))
    return path


def ours(file, max_length, side="right", split=False):
    settings = Tokenization(
        file=file.name,
        max_length=max_length,
        truncation_side=side,
        token_types=True,
        split_special_tokens=split,
    )
    return Tokenizer(file, settings)


@given(
    TEXTS, st.none() | TEXTS, st.integers(5, 30), st.sampled_from(["left", "right"]), st.booleans()
)
def test_ids_and_truncation_are_transformers(file, text, text_pair, max_length, side, split):
    theirs = tiny.tokenizer(truncation_side=side, split_special_tokens=split)
    expected = theirs(text, text_pair, truncation=True, max_length=max_length)
    found = ours(file, max_length, side, split).encode(Text(text, text_pair))
    assert (found.ids, found.types) == (expected["input_ids"], expected["token_type_ids"])
    assert found.truncated == (len(theirs(text, text_pair)["input_ids"]) > max_length)


def test_a_very_long_pair_is_cut(file):
    """The library's own truncation would build 25 million overflowing pieces here."""
    found = ours(file, 40).encode(Text("kan " * 90_000, "lon " * 90_000))
    assert (len(found.ids), sum(found.types)) == (40, 20)


RUNS = st.tuples(
    st.sampled_from(["kan ", "lon, ", "7", "a", " ", "\n", "東", "[SEP]", "\0"]),
    st.integers(1, 700),
)
LONG_TEXTS = st.lists(RUNS, max_size=6).map(lambda runs: "".join(x * n for x, n in runs))


@pytest.fixture(
    scope="module", params=["WordPiece", "byte-level BPE", "BPE with no words", "Unigram"]
)
def trained(request, tmp_path_factory):
    backend, corpus = tiny.tokenizer().backend_tokenizer, ["kan lon, 7777 aaaaaaa 東東\n\n"] * 9
    if request.param == "Unigram":
        backend = Tokenizers(models.Unigram())
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.train_from_iterator(
            corpus,
            trainers.UnigramTrainer(unk_token="?", special_tokens=["?"], show_progress=False),
        )
    elif request.param != "WordPiece":
        backend = Tokenizers(models.BPE())
        if request.param == "byte-level BPE":
            backend.pre_tokenizer = pre_tokenizers.ByteLevel()
            backend.post_processor = processors.RobertaProcessing(("a", 1), ("n", 2))
        backend.train_from_iterator(
            ["kan", "lon,", "7777", "aaaaaaa", "東東 \n"] * 9,
            trainers.BpeTrainer(show_progress=False),
        )
    backend.save(str(path := tmp_path_factory.mktemp("trained") / "tokenizer.json"))
    return path


@given(LONG_TEXTS, st.none() | LONG_TEXTS, st.integers(7, 12), st.sampled_from(["left", "right"]))
def test_an_excerpt_gives_the_tokens_of_the_whole_text(trained, text, text_pair, max_length, side):
    theirs, room = Tokenizers.from_file(str(trained)), max_length
    room -= theirs.num_special_tokens_to_add(bool(text_pair))
    parts = [theirs.encode(x, add_special_tokens=False) for x in (text, text_pair or "")]
    shorter, longer = sorted(parts, key=len)
    for part, count in ((shorter, share := min(len(shorter), room // 2)), (longer, room - share)):
        part.truncate(count, direction=side)
    assume(len(parts[0]) + len(parts[1]))
    # Only their ids, since their overflowing pieces would multiply.
    found = ours(trained, max_length, side).encode(Text(text, text_pair))
    assert contains(found.ids, parts[0].ids) and contains(found.ids, parts[1].ids)  # noqa: PT018
    assert len(found.ids) == max_length - room + len(parts[0]) + len(parts[1])


def contains(ids, part):
    return any(ids[at : at + len(part)] == part for at in range(len(ids) + 1))


@pytest.mark.parametrize("side", ["left", "right"])
def test_text_that_will_be_cut_is_not_tokenized(file, monkeypatch, side):
    read, encoded, tokenizer = [], excerpts.encoded, ours(file, 40, side)
    monkeypatch.setattr(excerpts, "encoded", lambda x, text: read.append(text) or encoded(x, text))
    assert len(list(tokenizer.pairs("kan " * 200_000, ["lon"] * 256, ""))) == 256
    assert sum(map(len, read)) < 2_000
