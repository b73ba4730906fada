import json

import numpy as np
import pytest

import offramp
from offramp import OfframpError
from offramp.calibrate import search
from offramp.calibrate.generation import timing
from offramp.calibrate.generation.workbench import GeneratorWorkbench
from offramp.calibrate.job import calibrate
from offramp.calibrate.paths import Path
from offramp.calibrate.plan import ORIGINAL, Estimate
from offramp.data.labels import references_of
from offramp.data.rows import parse_columns, read_rows
from offramp.evaluate.job import evaluate
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.generation.decoding_loop import Decoder
from tests import tiny
from tests.plans import plan_with

FRESH = tiny.texts(400, seed=7)
SAFE = plan_with(screen=True)
RECKLESS = ORIGINAL.with_exits({1: -1.0}, "classifier")


@pytest.fixture
def fresh(tmp_path):
    return tiny.write_jsonl(tmp_path / "fresh.jsonl", FRESH)


def again(bundle, data, **options):
    return calibrate(bundle, data, None, {}, threads=1, **{"without": "drafts"} | options)


def test_the_promise_holds_on_new_rows_and_exits_are_taken(translator, fresh):
    certificate = offramp.load(translator.bundle).certificate
    assert (certificate.certified, certificate.test, certificate.loss) == (
        True,
        "betting",
        "rouge-l",
    )
    assert certificate.p_value <= 0.05
    assert certificate.settings["max_new_tokens"] == 12
    assert "at most 0.2 away" in certificate.promise
    assert certificate.gains.exits > 1.15
    product = np.prod([gain for _, gain in certificate.gains])
    assert product == pytest.approx(certificate.speed.reference_ms / certificate.speed.served_ms)

    found = evaluate(translator.bundle, fresh, {})
    assert 0.02 < found.distance < 0.2
    assert found.interval[0] < found.loss < found.interval[1]
    assert found.mean_depth == pytest.approx(certificate.mean_depth, abs=0.3)
    assert found.flops_per_token.served < found.flops_per_token.original


@pytest.mark.parametrize(
    ("options", "served"),
    [
        ({"measure": "softmax", "decay": "2"}, {"measure": "softmax", "decay": 2}),
        ({"measure": "classifier", "decay": "none"}, {"measure": "classifier", "decay": None}),
        ({"measure": "saturation"}, {"measure": "saturation"}),
        ({"without": ["screen", "drafts"]}, {"precision": "fp32", "screen": False}),
    ],
)
def test_options_fix_their_part_of_the_policy(options, served, copy, tmp_path):
    # Enough rows that the tune loss is a fair guide to what passes.
    data = tiny.write_jsonl(tmp_path / "many.jsonl", tiny.texts(1400, seed=7))
    assert again(copy, data, tolerance=0.35, precision="fp32", **options).exits
    assert open_bundle(copy).target("cpu")[0].model_dump(include=set(served)) == served


@pytest.mark.parametrize(
    ("options", "test"),
    [({"bound": "hoeffding"}, "hoeffding"), ({"distance": "exact"}, "binomial")],
)
def test_the_kind_of_loss_or_the_user_picks_the_test(options, test, copy, fresh):
    assert again(copy, fresh, **options).test == test


def fix_path(monkeypatch, *plans):
    steps = [Estimate(plan, 0, 1 / n) for n, plan in enumerate(plans, 2)]
    monkeypatch.setattr(search, "estimates", lambda *_: steps)
    monkeypatch.setattr(search, "paths", lambda _, power: [Path(steps, power.tune.settings.delta)])


def test_testing_stops_at_the_first_failure(copy, fresh, monkeypatch):
    later = plan_with("int8", screen=True)
    fix_path(monkeypatch, SAFE, RECKLESS, later)
    certificate = again(copy, fresh)
    assert (certificate.certified, certificate.precision, certificate.exits) == (True, "fp32", ())

    fix_path(monkeypatch, RECKLESS, SAFE)
    certificate = again(copy, fresh)
    assert "Nothing was certified" in certificate.promise
    assert open_bundle(copy).target("cpu")[0] == open_bundle(copy).reference
    assert offramp.load(copy).generate(FRESH[:5]) == offramp.load(copy, full=True).generate(
        FRESH[:5]
    )


def test_decoding_stops_once_a_betting_test_has_passed(copy, monkeypatch):
    decoded, run = [], Decoder.run

    def counted(decoder, rows, *arguments, **options):
        decoded.append(len(rows))
        return run(decoder, rows, *arguments, **options)

    monkeypatch.setattr(Decoder, "run", counted)
    fix_path(monkeypatch, SAFE)
    certificate = calibrate(copy, FRESH[:20], tiny.texts(2000, seed=9), {}, threads=1)
    assert (certificate.certified, certificate.rows.tested) == (True, 200)
    assert certificate.paths[0].draws == certificate.rows.calibration == 2000
    assert sum(decoded) < 600


def test_exits_that_do_not_pay_are_turned_off_and_it_says_so(copy, fresh, monkeypatch):
    monkeypatch.setattr(timing.Stopwatch, "costs", lambda *_: timing.TokenCosts(4, 1, 3, 1))
    certificate = again(copy, fresh)
    assert (certificate.certified, certificate.exits, certificate.gains.exits) == (True, (), 1)
    assert "exits are off, since none saves time" in certificate.notes[0]


def test_levers_can_be_left_unused(copy, fresh):
    certificate = again(copy, fresh, without=["exits", "screen"], tolerance=0.5)
    assert (certificate.precision, certificate.exits) == ("int8", ())
    assert not open_bundle(copy).target("cpu")[0].screen
    assert not any("exits" in note for note in certificate.notes)


def test_a_row_that_changes_with_its_batch_counts_its_worse_loss(copy, fresh, monkeypatch):
    decode = GeneratorWorkbench.decode

    def unsteady(bench, plan, rows, step, batch_size=32):
        swapped = batch_size == 1 and plan != ORIGINAL
        return decode(bench, RECKLESS if swapped else plan, rows, step, batch_size)

    fix_path(monkeypatch, SAFE)
    monkeypatch.setattr(GeneratorWorkbench, "decode", unsteady)
    assert not again(copy, fresh).certified
    lenient = again(copy, fresh, tolerance=0.95)
    assert lenient.observed_loss > 0.2
    assert any("change with its batch" in note for note in lenient.notes)
    assert offramp.load(copy).certificate.settings["batch_size"] == 1


def test_risk_consistency_with_several_references_and_groups(translator, copy, tmp_path):
    originals = [r.text for r in offramp.load(translator.bundle, full=True).generate(FRESH)]
    references = [[" ".join(text.split()[::2]) or "kan", "w1"] for text in originals]
    groups = [index // 2 for index in range(len(FRESH))]
    data = tiny.write_jsonl(tmp_path / "r.jsonl", FRESH, references=references, group=groups)
    certificate = again(copy, data, consistency="risk", distance="f1", tolerance=0.1)
    assert (certificate.certified, certificate.consistency) == (True, "risk")
    assert "further from the references" in certificate.promise
    assert certificate.rows.tested == certificate.rows.calibration / 2
    found = evaluate(copy, data, {})
    assert 0 < found.loss < found.distance
    assert found.quality["f1"].served < found.quality["f1"].original
    # The tolerance means nothing without them, so they stay.
    assert (again(copy, data).loss, again(copy, data).consistency) == ("f1", "risk")


def test_a_users_function_is_used_and_never_run_from_the_bundle(copy, fresh, tmp_path):
    (tmp_path / "mine.py").write_text("def first(a, b):\n    return float(a[:3] != b[:3])\n")
    name = f"{tmp_path}/mine.py:first"
    certificate = again(copy, fresh, distance=name)
    assert (certificate.certified, certificate.loss) == (True, "custom:first")
    assert str(tmp_path) not in certificate.model_dump_json()
    for command in (lambda: evaluate(copy, fresh, {}), lambda: again(copy, fresh)):
        with pytest.raises(OfframpError, match="function first; pass it again"):
            command()
    served, original = (offramp.load(copy, full=full).generate(FRESH, 32) for full in (False, True))
    expected = np.mean([a.text[:3] != b.text[:3] for a, b in zip(served, original, strict=True)])
    assert evaluate(copy, fresh, {}, distance=name).distance == pytest.approx(expected)


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"question": "Who?", "context": "She did.", "references": ["She", "Her, yes"]}),
        'Title\n\nQuestion;Context;References\nWho?;She did.;"[""She"", ""Her, yes""]"',
        "question,context,references\nWho?,She did.,\"['She', 'Her, yes']\"",
        "question,context,references\nWho?,She did.,\"['She'\n 'Her, yes']\"",
    ],
)
def test_questions_and_references_as_users_save_them(content, tmp_path):
    path = tmp_path / ("rows.jsonl" if content.startswith("{") else "rows.csv")
    path.write_text(content + "\n")
    (row,) = read_rows(path, {})
    assert (row.input, references_of(row)) == (("Who?", "She did."), ("She", "Her, yes"))


def test_a_question_from_another_column_keeps_its_context(tmp_path):
    (tmp_path / "rows.csv").write_text("Q,context\nWho?,She did.\n")
    (row,) = read_rows(tmp_path / "rows.csv", parse_columns(["question=Q"]))
    assert row.input == ("Who?", "She did.")


def test_one_reference_may_look_like_a_list(tmp_path):
    path = tiny.write_jsonl(tmp_path / "r.jsonl", "abcd", references=["[sic] so", "[1]", 7, {}])
    *rows, bad = read_rows(path, {})
    assert [references_of(row) for row in rows] == [("[sic] so",), ("[1]",), ("7",)]
    with pytest.raises(OfframpError, match="line 4: references"):
        references_of(bad)
