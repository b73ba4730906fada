import random
import tempfile
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from offramp.export.encoder.backbone import write_backbone
from offramp.export.encoder.heads.confidence import Meta, fit_temperature, meta_features, train_meta
from offramp.export.encoder.heads.examples import splices
from offramp.export.encoder.heads.predictor import Predictor, train_predictor
from offramp.export.encoder.heads.states import StateFile
from offramp.export.encoder.heads.teacher import Teacher
from offramp.export.encoder.heads.training import store_head
from offramp.graphs.encoder.stages import head_graph
from offramp.graphs.weights import WeightStore
from offramp.runtime.backends.cpu import CpuEngine
from offramp.runtime.encoder.packed import pack
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.tokenizer import Tokens
from tests import tiny


@pytest.mark.parametrize(
    ("task", "labels", "measure"),
    [
        ("classification", 2, "meta"),
        ("classification", 5, "meta"),
        ("classification", 5, "softmax"),
        ("multi-label", 3, "meta"),
        ("multi-label", 3, "softmax"),
        ("regression", 1, "meta"),
        ("image-classification", 5, "meta"),
    ],
)
@torch.no_grad()
def test_the_graph_computes_what_was_trained(tmp_path, monkeypatch, task, labels, measure):
    if labels != 2:  # so that it has convolutions
        monkeypatch.setattr("offramp.export.encoder.heads.predictor.NARROWEST", 0)
    spec = write_backbone(tiny.model(num_labels=labels), tmp_path, threads=1).spec
    lengths = torch.tensor([2, 9, 4])
    hidden = 3 * torch.randn(15, 32) + 1
    teacher = Teacher(task, "none", 0.1, 2 * torch.randn(50, labels) + 1)
    own = (torch.randn(labels, 32) / 6, torch.randn(labels)) if "image" in task else None
    predictor = Predictor(hidden, teacher, own).eval()
    predictor.trust.copy_(torch.tensor([-0.05, 0.07]))
    state, logits = predictor(hidden, lengths)
    features = meta_features(state, logits, teacher)
    meta = Meta(torch.randn(20, features.shape[1]), teacher)
    meta.down.normal_()
    head = store_head(predictor, meta, 1.7, WeightStore(tmp_path, "head"))
    (tmp_path / "head.onnx").write_bytes(head_graph(spec, head, task, measure))

    found = CpuEngine(tmp_path / "head.onnx", 1).run(
        {"hidden": hidden.numpy(), "lengths": lengths.numpy()}
    )
    if measure == "meta":
        confidence = meta(features).sigmoid()
    elif task == "classification":
        confidence = (logits / 1.7).softmax(1).amax(1)
    else:
        confidence = (logits / 1.7).abs().sigmoid().amin(1)
    np.testing.assert_allclose(found["logits"], logits, atol=1e-5)
    np.testing.assert_allclose(found["confidence"], confidence, atol=1e-5)


@torch.no_grad()
def test_a_tokens_head_reads_its_neighbours_and_no_other_row(tmp_path):
    task, lengths, hidden = "token-classification", torch.tensor([1, 9, 2, 4]), torch.randn(16, 32)
    model = tiny.model(auto=transformers.AutoModelForTokenClassification)
    spec = write_backbone(model, tmp_path, threads=1).spec
    predictor = Predictor(hidden, Teacher(task, "softmax", None, torch.randn(16, 3), np.arange(2)))
    head = store_head(predictor.eval(), None, 1.0, WeightStore(tmp_path, "head"))
    (tmp_path / "head.onnx").write_bytes(head_graph(spec, head, task, "softmax"))
    engine = CpuEngine(tmp_path / "head.onnx", 1)

    def logits():
        return engine.run({"hidden": hidden.numpy(), "lengths": lengths.numpy()})["token_logits"]

    before = logits()
    np.testing.assert_allclose(before, predictor(hidden, lengths)[1], atol=1e-5)
    hidden[[4, 9, 12]] += 1  # inside a row, at its end, and at the start of another
    assert np.flatnonzero((logits() != before).any(1)).tolist() == [3, 4, 5, 8, 9, 12, 13]


def test_an_image_head_names_classes_that_it_has_no_picture_of():
    torch.manual_seed(0)
    classes, rows = 400, np.arange(400)
    weight = torch.nn.functional.normalize(torch.randn(classes, 32))
    # The first token says nothing, and the others hint at the class.
    hidden = torch.randn(classes, 9, 32) / 8 + weight[:, None] * (torch.arange(9) > 0)[:, None]
    states = SimpleNamespace(
        lengths=np.full(classes, 9), causal=False, read=lambda at: hidden[at].flatten(0, 1)
    )
    teacher = Teacher("image-classification", "softmax", None, 20 * weight @ weight.T)
    own = weight, torch.zeros(classes)
    head = train_predictor(states, rows[:200], rows[200:250], teacher, own)
    found = head.on_all(states, rows[250:])[1].argmax(1)
    assert (found.numpy() == rows[250:]).mean() > 0.98
    assert head.mix()[1] > 5 * head.mix()[0]


def test_a_reranker_is_taught_the_order_within_each_query():
    wanted, queries = torch.randn(7, 1), np.array([0, 0, 0, 1, 1, 2, 3])
    teacher = Teacher.of("reranking", "sigmoid", None, wanted.numpy(), queries)
    rows = teacher.shuffled(np.arange(7), np.random.default_rng(0))
    assert sorted(rows) == list(range(7))
    assert np.count_nonzero(np.diff(queries[rows])) == 3

    def error(*shifts):
        found = (wanted + torch.tensor(shifts)[:, None])[rows]
        return float(
            (teacher.choices(found, rows) - teacher.choices(wanted[rows], rows)).abs().max()
        )

    assert error(1, 1, 1, -1, -1, 0, 0) == pytest.approx(0.1, abs=1e-5)
    assert error(1, -1, 0, 0, 0, 0, 0) == pytest.approx(1)
    assert error(0, 0, 0, 0, 0, 0, 1) == pytest.approx(1)  # a lone candidate has only its score


def test_temperature_scaling_finds_the_true_temperature():
    torch.manual_seed(0)
    logits = 6 * torch.randn(5000, 3)
    answers = torch.eye(3)[torch.multinomial((logits / 2.5).softmax(1), 1)[:, 0]]
    teacher = Teacher("classification", "softmax", None, logits)
    assert fit_temperature(logits, answers, teacher) == pytest.approx(2.5, rel=0.1)


def test_the_meta_classifier_learns_what_the_gap_cannot_show():
    torch.manual_seed(0)
    state, logits = torch.randn(3000, 8), torch.randn(3000, 2)
    teacher = Teacher("classification", "softmax", None, logits)
    features, consistent = meta_features(state, logits, teacher), state[:, 0] > -0.5
    meta = train_meta(features[:2000], consistent[:2000], teacher)
    assert ((meta(features[2000:]) > 0) == consistent[2000:]).float().mean() > 0.9


def test_states_on_disk_follow_the_layers(tmp_path):
    backbone = write_backbone(tiny.model(), tmp_path, threads=1)
    rows = [Tokens(list(range(n)), [0] * n) for n in range(2, 30)]
    wanted = np.array([20, 3, 11])
    state = pack([rows[i] for i in wanted])
    with tempfile.TemporaryFile() as file:
        states = StateFile(file, rows, 32)
        logits = states.record(backbone.stages("fp32"))
        np.testing.assert_allclose(logits, backbone.whole("fp32").run(rows, 4).logits, atol=1e-5)
        for depth in (1, 2, 3):
            state |= backbone.layer(depth, "fp32").run(state)
            np.testing.assert_allclose(states.read(depth, wanted), state["hidden"], atol=0.01)


def test_splices_keep_words_whole_and_pairs_paired():
    pairs = [Text(*pair) for pair in tiny.pairs(20)]
    made = list(islice(splices(pairs, random.Random(0)), 200))
    assert {word for row in made for text in row for word in text.split()} == set(tiny.WORDS)
    assert len(set(made) - set(pairs)) > 180
    unspaced = islice(splices([Text("一二三四"), Text("五六七八")], random.Random(0)), 100)
    assert len(set(unspaced)) > 20
