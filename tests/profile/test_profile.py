import json
import shutil
from collections import Counter
from itertools import pairwise

import pytest

import offramp
from offramp import api
from offramp.calibrate.guarantee.pvalues import expected_tolerance
from offramp.cli.reports.profile import describe_profile
from offramp.data.keys import open_ledger
from offramp.data.rows import read_rows
from offramp.profile import job
from offramp.profile.schema import Footprint, Percentiles, Profile
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.encoder.packed import PackedBatch
from offramp.runtime.inputs.tokenizer import Tokenizer
from tests import FORMATS, tiny

TEXTS = tiny.texts(48, seed=21)
RIVALS = [f"{p}, {how}" for p in ("fp32", "int8") for how in ("unsplit", "no exit taken")]


@pytest.fixture
def data(tmp_path):
    return tiny.write_jsonl(tmp_path / "rows.jsonl", TEXTS)


@pytest.fixture
def no_footprint(monkeypatch):
    """It starts three interpreters, and the command's test covers it."""
    unknown = Footprint(load_ms=0, loaded_mb=None, peak_mb=None)
    monkeypatch.setattr(job, "footprint", lambda *_: unknown)


def test_the_command_times_every_setting_and_leaves_the_bundle(classifier, data, command, tmp_path):
    before, trace = sorted(classifier.bundle.rglob("*")), tmp_path / "trace.json"
    settings = ["--threads", 1, "--threads", 2, "--batch-size", 1, "--batch-size", 10]
    done = command(
        "profile", classifier.bundle, "--data", data, *settings, "--json", "--trace", trace
    )
    found = Profile.model_validate_json(done.stdout)
    assert sorted(classifier.bundle.rglob("*")) == before

    results = offramp.load(classifier.bundle).predict(TEXTS)
    assert +Counter(found.exits) == Counter(result.exit_layer for result in results)
    assert [(run.threads, run.batch_size) for run in found.runs] == [
        (1, 1),
        (1, 10),
        (2, 1),
        (2, 10),
    ]
    heads = {f"head {depth}" for depth in list(found.exits)[:-1]}
    for run in found.runs:
        assert list(run.systems) == ["served", *RIVALS]
        for timing in run.systems.values():
            assert timing.calls == 3 * (48 // run.batch_size)
            assert all(0 < a <= b for (_, a), (_, b) in pairwise(timing.latency_ms))
        layers = {f"layer {depth}" for depth in (1, 2, 3, 4)}
        assert run.split_ms.keys() == {"tokenization", "Python", *layers, *heads}
    for each in found.footprints.values():
        assert 0 < each.loaded_mb <= each.peak_mb < 200
    assert "int8, no exit taken" in describe_profile(found)

    events = json.loads(trace.read_text())["traceEvents"]
    assert sum(event["ph"] == "M" for event in events) == 4
    spans = [event for event in events if event["ph"] == "X" and event["tid"] == 1]
    assert Counter(span["name"] for span in spans)["call"] == 48
    for span in spans:  # Perfetto drops a slice that overlaps another without lying inside it
        if span["name"] == "call":
            start, end = span["ts"], span["ts"] + span["dur"]
        assert start <= span["ts"] <= span["ts"] + span["dur"] <= end


@pytest.mark.usefixtures("no_footprint")
def test_time_is_put_down_to_the_part_that_took_it(classifier, data, monkeypatch):
    """A clock that only the test moves: 7 ms to tokenize, and 5 for a graph that has a head."""
    now, encode, run = [0.0], Tokenizer.encode, PackedBatch.run

    def spend(ms, result):
        now[0] += ms / 1000
        return result

    def run_slowly(batch, graph):
        first, last = map(int, graph[6:11].split("-")) if "stage" in graph else (1, 4)
        outputs = run(batch, graph)
        return spend(last - first + 1 + 5 * ("confidence" in outputs), outputs)

    for module in ("latency", "spans"):
        monkeypatch.setattr(f"offramp.profile.{module}.perf_counter", lambda: now[0])
    monkeypatch.setattr(Tokenizer, "encode", lambda *a: spend(7, encode(*a)))
    monkeypatch.setattr(PackedBatch, "run", run_slowly)
    found = job.profile(classifier.bundle, data, {}, batch_sizes=[1], repeats=1)
    (only,) = found.runs
    reached = {
        n: sum(x for depth, x in found.exits.items() if depth >= n) / 48 for n in range(1, 5)
    }
    expected = {"tokenization": 7, "Python": 0} | {f"layer {n}": x for n, x in reached.items()}
    expected |= {f"head {depth}": 5 * reached[depth] for depth in list(found.exits)[:-1]}
    assert only.split_ms == pytest.approx(expected, abs=1e-6)
    assert only.systems["served"].rows_per_second == pytest.approx(1000 / sum(expected.values()))
    assert only.systems["fp32, unsplit"].latency_ms.p99 == pytest.approx(11)
    assert found.notes[0].startswith("Exits do not pay at batch 1")
    assert job.notes([only.model_copy(update={"exit_gain": 1.5})], 0)[0].startswith("With as few")


@pytest.mark.usefixtures("no_footprint")
@pytest.mark.parametrize("variant", ["translator", "6-drafts", "6-beams"])
def test_a_generator_has_times_for_its_tokens(variant, translator, data, tmp_path):
    stored = translator.bundle if variant == "translator" else FORMATS / variant / "bundle"
    bundle = shutil.copytree(stored, tmp_path / "bundle")
    found = job.profile(bundle, data, {}, rows=8, repeats=1)
    assert [run.batch_size for run in found.runs] == [1, 8]
    for run in found.runs:
        assert all(timing.first_token_ms and timing.per_token_ms for timing in run.systems.values())
        assert run.split_ms.keys() >= {"tokenization", "layer 1", "layer 2", "vocabulary", "Python"}
    assert "1st token" in describe_profile(found)


def test_rows_that_the_bundle_has_seen_come_last(classifier):
    bundle = open_bundle(classifier.bundle)
    seen = open_ledger(bundle).seen()
    fresh = sum(not seen(row) for row in read_rows(classifier.data, {}))
    sample, unseen = job._sample(bundle, classifier.data, {}, fresh + 10)
    assert sample[:-10] == unseen
    assert 0 < len(unseen) == fresh


def test_mistakes_are_refused_before_the_timing(classifier, data, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "race", None)
    few = tiny.write_jsonl(tmp_path / "few.jsonl", TEXTS[:10])
    for file, options, message in [
        (data, {"batch_sizes": [64]}, "needs as many rows, and has 48"),
        (data, {"report": data}, "also the data"),
        (data, {"trace": classifier.bundle / "manifest.json"}, "also the data, the bundle"),
        (data, {"report": tmp_path / "no" / "page.html"}, "its folder is missing"),
        (data, {"backend": "cuda"}, "not calibrated for the cuda backend"),
        (data, {"distance": "f1"}, "for generation"),
        (few, {"report": tmp_path / "page.html"}, "neither fitted nor calibrated on, and has 10"),
    ]:
        with pytest.raises(offramp.OfframpError, match=message):
            job.profile(classifier.bundle, file, {}, **options)


def test_the_statistics():
    assert dict(Percentiles.of(range(101))) == {"p50": 50, "p90": 90, "p95": 95, "p99": 99}
    assert expected_tolerance(0, 298, 0.95) > 0.01 > expected_tolerance(0, 299, 0.95)


def test_rows_that_drew_a_curve_calibrate_with_a_warning(bundle, tmp_path, no_footprint):
    data = tiny.write_jsonl(tmp_path / "new.jsonl", tiny.texts(120, seed=31))
    job.profile(bundle, data, {}, rows=8, batch_sizes=[8], repeats=1, report=tmp_path / "page.html")
    found = api.calibrate(bundle, data)
    assert 10 < found.rows.profiled <= 32
    assert any("profile --report" in note for note in found.notes)
    assert not api.calibrate(bundle, tiny.texts(120, seed=32)).rows.profiled
