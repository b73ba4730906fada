"""Where transformers' pipelines are wrong for their users, and offramp differs from them."""

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from offramp import OfframpError
from offramp.runtime.bundle.schema import ModelInfo, Tokenization
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.tasks import TASKS
from tests import tiny_tasks
from tests.runtime.tasks.test_oracles import saved

PIECES = [
    "<s>",
    "?",
    "\u2581",
    *(f"\u2581{x}" for x in ["to", "new", "port", "city", "lis", "porto"]),
    "bon",
]


@pytest.fixture
def task_with(tmp_path):
    """A task whose tokenizer counts a space to the next token, as SentencePiece does."""
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], 1))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.post_processor = processors.BertProcessing(("<s>", 0), ("<s>", 0))
    backend.save(str(file := tmp_path / "tokenizer.json"))
    plain = {"truncation_side": "right", "token_types": False, "split_special_tokens": False}
    settings = Tokenization(file=file.name, max_length=40, **plain)

    def make(name, labels=()):
        info = ModelInfo.model_construct(labels=labels, tokenization=settings, aggregation="simple")
        return TASKS[name](info, file)

    return make


@pytest.mark.parametrize(
    ("tags", "wanted"),
    [
        ("O B I E S S S", ["new port city", "lisbon", "porto"]),
        ("O B I L U U U", ["new port city", "lisbon", "porto"]),
        ("O B E S B E O", ["new port", "city", "lisbon"]),
        ("O S B I E E I", ["new", "port city lisbon", "porto"]),
        ("O B I I B I B", ["new port city", "lisbon", "porto"]),
    ],
)
def test_entities_end_where_their_tags_say_and_start_after_the_space(task_with, tags, wanted):
    marks = ["O", *sorted({"B", *tags.split()} - {"O"})]
    task = task_with("token-classification", ("O", *(f"{mark}-LOC" for mark in marks[1:])))
    item = task.encode(Text(text := "to new port city lisbon porto"))
    logits = np.eye(len(marks))[[0, *map(marks.index, tags.split()), 0]]
    found = task.result(item, [logits], [1]).entities
    assert [text[x.start : x.end] for x in found] == wanted
    assert {x.entity_group for x in found} == {"LOC"}


def test_an_answer_starts_after_the_space(task_with):
    task = task_with("question-answering")
    item = task.encode(Text("to", "new port city"))
    logits = np.zeros((len(item.rows[0].ids), 2))
    logits[4, 0] = logits[5, 1] = 9
    found = task.result(item, [logits], [1])
    assert (found.answer, found.start, found.end) == ("port city", 4, 13)


def test_pictures_of_more_than_8_bits_are_scaled_and_not_clipped(full, tmp_path):
    name = "image-classification"
    predict = full(tiny_tasks.checkpoint(tmp_path, name, "vit"), name)
    grey = np.asarray(tiny_tasks.pictures(1)[0].convert("L"))
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    forms = [
        deep,
        deep.convert("I"),
        grey.astype(np.int32),
        grey / np.float32(255),
        grey * np.float32(1),
    ]
    images = [x if isinstance(x, Image.Image) else Image.fromarray(x) for x in forms]
    files = [saved(deep, "PNG"), saved(images[3], "TIFF")]
    wanted, *found = predict([Image.fromarray(grey), *images, *files])
    assert [r.score for r in found] == pytest.approx([wanted.score] * 7, abs=1e-6)
    for value in (-900, 1e6, np.nan):
        with pytest.raises(OfframpError, match="its values run from"):
            predict([Image.fromarray(np.full((4, 4), value, np.float32))])
