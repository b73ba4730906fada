"""What the student and the gate learn, and how an export spends its time."""

import random
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from offramp import OfframpError, api
from offramp.export.encoder import effort, model
from offramp.export.encoder.backbone import write_backbone
from offramp.export.encoder.heads.examples import spans_of
from offramp.export.encoder.heads.parallel import side_by_side
from offramp.export.encoder.heads.teacher import Teacher
from offramp.export.encoder.student import training
from offramp.export.encoder.student.lessons import Lessons
from offramp.export.encoder.student.strangeness import write_strangeness
from offramp.graphs.encoder.student import student_graph
from offramp.runtime.backends.cpu import CpuEngine
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.bundle.schema import NO_TERMS
from offramp.runtime.encoder.packed import pack
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.tokenizer import Tokens
from offramp.runtime.tasks import Item
from tests import tiny, tiny_generators, tiny_pruned, tiny_students


@pytest.mark.parametrize("pairs", [False, True])
def test_the_graph_computes_what_was_trained(tmp_path, monkeypatch, pairs):
    backbone, lessons, rng = (
        write_backbone(tiny.model(), tmp_path, 1),
        Lessons(None, 1),
        random.Random(0),
    )
    lengths = [1, 2, 3, 5, 9, 30] * 10
    rows = [Tokens(rng.choices(range(30), k=n), rng.choices([0, 1], k=n)) for n in lengths]
    for number, row in enumerate(rows):
        lessons.add(row, torch.randn(len(row.ids), 32), torch.randn(3).numpy(), number > 40)
    made, real = [], training.StudentNetwork
    monkeypatch.setattr(training, "StudentNetwork", lambda *x: made.append(real(*x)) or made[0])
    info = SimpleNamespace(task="classification", activation="softmax", pairs=pairs)
    spec = training.train_student(
        backbone, SimpleNamespace(info=info, terms=NO_TERMS), lessons, None, 1
    )
    (tmp_path / "student.onnx").write_bytes(student_graph(spec, "classification", "meta"))
    found = CpuEngine(tmp_path / "student.onnx", 1).run(pack(rows))["logits"]
    np.testing.assert_allclose(found, made[0](lessons, range(60))[2].detach(), atol=5e-3)
    assert (spec.types is not None) == pairs


def test_no_weight_belongs_to_one_token():
    teacher = Teacher("classification", "softmax", None, torch.randn(9, 3))
    few, many = (training.StudentNetwork(torch.randn(n, 32), 1, 32, teacher) for n in (50, 5000))
    assert [x.shape for x in few.parameters()] == [x.shape for x in many.parameters()]


def test_a_token_of_few_inputs_leaves_no_trace_in_the_gate(tmp_path):
    backbone, rng = write_backbone(tiny.model(), tmp_path, 1), random.Random(0)
    task, secret = SimpleNamespace(distinct_rows=lambda item: item.rows), 29
    texts = [rng.sample(range(20), 6) for _ in range(60)]

    def table(holding, copies=1, groups=(None,) * 200):
        own = [ids + [secret] * (n < holding) for n, ids in enumerate(texts)]
        items = [Item([Tokens(ids, [])]) for ids in own + own[:1] * copies]
        return (tmp_path / write_strangeness(backbone, task, items, groups)).read_bytes()

    assert table(0) == table(9) == table(1, copies=50) != table(10)
    one_user = ["a"] * 20 + [None] * 200
    assert table(0, groups=one_user) == table(20, groups=one_user)


def test_spans_are_whole_words_of_one_text():
    texts = [Text(each) for each in tiny.texts(20, longest=30)]
    for span in islice(spans_of(texts, random.Random(0)), 200):
        assert any(f" {span.text.strip()} " in f" {each.text} " for each in texts)


def test_jobs_run_side_by_side_in_order_and_errors_come_through():
    began = []
    assert side_by_side([lambda n=n: n for n in range(5)], 2, lambda: began.append(1)) == [
        *range(5)
    ]
    with pytest.raises(ZeroDivisionError):
        side_by_side([lambda: 1 / 0], 1, lambda: began.append(2))
    assert began == [1, 2]


def test_the_timing_of_threads_changes_no_weight(tmp_path):
    source, rows = tiny.checkpoint(tmp_path / "model"), tiny.texts(120)

    def weights(name):
        with tiny_students.training_students():
            api.export(source, tmp_path / name, rows, tolerance=0.2, threads=3)
        files = open_bundle(tmp_path / name).manifest.files
        return [files[f"weights.{part}.0.bin"] for part in ("heads", "student")]

    assert weights("one") == weights("other")


def test_minutes_buy_rows_and_pruning(tmp_path, monkeypatch):
    source, rows, seen = tiny.checkpoint(tmp_path / "model"), tiny.texts(400), []

    def stop(*arguments, real=model.plan_effort):
        seen.append(real(*arguments))
        raise OfframpError("planned")

    monkeypatch.setattr(model, "plan_effort", stop)
    monkeypatch.setattr(effort, "_seconds_a_token", lambda *_: 1e-3)
    least_gain = effort.LEAST_GAIN  # which tiny models otherwise waive
    for minutes in (0.5, None, 12):
        with (
            tiny_students.training_students(),
            tiny_pruned.pruning_tiny_models(),
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(effort, "LEAST_GAIN", least_gain)
            with pytest.raises(OfframpError, match="planned"):
                api.export(source, tmp_path / "bundle", rows, tolerance=0.15, minutes=minutes)
    short, usual, long = seen
    assert short.least_gain > usual.least_gain > long.least_gain == 1
    assert short.examples.real < usual.examples.real
    assert short.student_tokens < usual.student_tokens
    assert not usual.spare
    assert long.spare.tokens() > 0


def test_spare_minutes_train_a_second_student_in_place_of_the_first(tmp_path, capsys):
    source = tiny.checkpoint(tmp_path / "model", sample=tiny_students.texts(100), places=False)
    with tiny_students.training_students(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(effort, "MOST_MORE_TOKENS", 5_000)
        rows = tiny_students.texts(300)
        found = api.export(source, tmp_path / "bundle", rows, tolerance=0.3, margin=1, minutes=60)
    assert capsys.readouterr().err.count("Training the student") == 2
    assert found.student_share > 0.3


def test_fit_rows_that_only_the_student_saw_are_in_the_ledger(tmp_path, monkeypatch):
    source, rows = tiny.checkpoint(tmp_path / "model"), tiny.texts(200)
    limits = effort.TokenLimits(300, 300)
    monkeypatch.setattr(model, "plan_effort", lambda *_: effort.Effort(limits, 1, 1, 5_000))
    assert api.export(source, tmp_path / "bundle", rows, tolerance=0.2).rows.fit == 100


@pytest.mark.parametrize("minutes", [0, -1, float("nan"), "3"])
def test_minutes_must_be_a_positive_number(tmp_path, minutes):
    with pytest.raises(OfframpError, match="--minutes must be a number above 0"):
        api.export("any", tmp_path / "bundle", tiny.texts(200), minutes=minutes)


def test_a_generator_has_no_minutes(tmp_path):
    source = tiny_generators.checkpoint(tmp_path / "model", "t5")
    with pytest.raises(OfframpError, match="--minutes is for encoders"):
        api.export(source, tmp_path / "bundle", tiny.texts(200), tolerance=0.3, minutes=3)


def test_it_does_not_prune_where_the_student_leaves_little_to_gain(tmp_path, capsys):
    source = tiny.checkpoint(tmp_path / "model", sample=tiny_students.texts(100), places=False)
    with (
        tiny_students.training_students(),
        tiny_pruned.pruning_tiny_models(),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(effort, "LEAST_GAIN", 1.15)
        api.export(source, tmp_path / "bundle", tiny_students.texts(1400), tolerance=0.3, margin=1)
    assert "Not pruning, which would make it about" in capsys.readouterr().err
    assert not open_bundle(tmp_path / "bundle").info.pruned
