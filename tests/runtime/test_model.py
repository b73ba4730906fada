import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offramp
from offramp import OfframpError
from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.runtime.backends.cpu import CpuEngine
from offramp.runtime.backends.hardware import usable_cpus
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.encoder.exit_loop import leaves
from offramp.runtime.encoder.packed import LEAST_TOKENS, PADDED, PackedBatch, batches
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.inputs.tokenizer import Tokens
from tests import tiny

TEXTS = tiny.texts(200, seed=3, longest=50)
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, affinity or /proc")


@pytest.fixture(scope="module")
def model(classifier):
    with offramp.load(classifier.bundle, threads=2) as loaded:
        yield loaded


def outcomes(results):
    return [(r.label, r.exit_layer, r.truncated) for r in results]


def with_exits_at(bundle, texts, quantile):
    """Gives a pipeline with every exit, whatever calibration chose on this machine."""
    bench = EncoderWorkbench(open_bundle(bundle), Settings(threads=2))
    rows = [bench.task.tokenizer.encode(text) for text in texts]
    heads = bench.every_head(Plan("int8")).trace(rows, 16)[:-1]
    exits = {n: float(np.quantile(x["confidence"], quantile)) for n, x in enumerate(heads, 1)}
    return bench.pipeline(bench.policy(Plan("int8").with_exits(exits)))


def test_a_row_does_not_depend_on_its_neighbours(bundle):
    predictor = with_exits_at(bundle, map(Text, TEXTS), 0.6)

    def predict(texts, batch_size=32):
        return predictor.predict(list(map(Text, texts)), batch_size)

    alone = [predict([text])[0] for text in TEXTS]
    assert len({r.exit_layer for r in alone}) >= 3
    order = random.Random(0).sample(range(len(TEXTS)), len(TEXTS))
    for batch_size in (1, 7, 32, 1000):
        assert outcomes(predict(TEXTS, batch_size)) == outcomes(alone)
        shuffled = predict([TEXTS[i] for i in order], batch_size)
        assert outcomes(shuffled) == outcomes(alone[i] for i in order)
        assert [r.score for r in shuffled] == pytest.approx(
            [alone[i].score for i in order], abs=1e-5
        )


def test_later_layers_never_see_a_row_that_left(model, monkeypatch):
    run, seen = CpuEngine.run, Counter()

    def counting(self, inputs):
        seen[self] += len(inputs["lengths"])
        return run(self, inputs)

    monkeypatch.setattr(CpuEngine, "run", counting)
    depths = [r.exit_layer for r in model.predict(TEXTS[:80], batch_size=80)]
    stages = [*model.certificate.exits, tiny.LAYERS]
    assert [*seen.values()] == [sum(depth >= stage for depth in depths) for stage in stages]
    seen.clear()
    model.predict([TEXTS[depths.index(stages[0])]])
    assert [*seen.values()] == [1]


def test_the_exit_rule_is_strict_and_exact():
    confidence = np.array([0.5, 0.75, np.nan, 0.1], np.float32)
    assert leaves(confidence, 0.5).tolist() == [False, True, False, False]
    assert leaves(confidence, 0.1)[3]  # float32's 0.1 is the larger


def test_truncation_is_reported(model):
    fits, too_long = model.predict(["kan " * 38, "kan " * 39])
    assert list(fits.to_dict()) == ["label", "score", "exit_layer"]
    assert too_long.to_dict() == pytest.approx(fits.to_dict() | {"truncated": True})


def test_long_rows_come_in_smaller_batches():
    rows = [Tokens([0] * n, [0] * n) for n in [5000] + [500] * 20 + [3] * 40]
    found = [(positions, state["lengths"]) for positions, state in batches(rows, 32)]
    assert sorted(np.concatenate([positions for positions, _ in found])) == list(range(len(rows)))
    assert all(len(x) == 1 or len(x) * max(x) <= LEAST_TOKENS for _, x in found)
    assert max(len(x) for _, x in found) == 32


def test_forms_of_input(model, regressor):
    assert model.predict([]) == []
    assert model.predict("kan lon") == model.predict(iter(["kan lon"]))
    assert model.predict(np.array(["kan lon"])) == model.predict({"text": "kan lon"})
    pairs = offramp.load(regressor.bundle)
    (result,) = pairs.predict([("kan", "lon")])
    assert [result] == pairs.predict([{"text": "kan", "text_pair": "lon"}])
    assert list(result.to_dict()) == ["score", "exit_layer"]
    with pytest.raises(OfframpError, match="input 0 has no text_pair"):
        pairs.predict(("kan", "lon"))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["a", None], "input 1: expected a string, got NoneType"),
        ([[-1, 5]], "input 0: expected a string, got int"),
        ([[]], "input 0: expected a string, got list"),
        (["a", "b\ud800"], "input 1 has a lone surrogate"),
        ([("a", "b")], "takes single texts"),
        ([{"txt": "a"}], "no 'text' key"),
        (["a" * 1_000_001], "the limit is 1,000,000"),
        (7, "expected a list"),
    ],
)
def test_bad_input_is_named(model, inputs, message):
    with pytest.raises(OfframpError, match=message):
        model.predict(inputs)


def test_bad_arguments(model, classifier):
    with pytest.raises(OfframpError, match="batch_size"):
        model.predict(["a"], batch_size=0)
    for name, value in {"threads": 0, "backend": "tpu", "on_mismatch": "ignore"}.items():
        with pytest.raises(OfframpError, match=name):
            offramp.load(classifier.bundle, **{name: value})


def test_a_closed_model_says_so(classifier):
    with offramp.load(classifier.bundle, full=True) as model:
        assert model.certificate is None
        assert model.predict(["kan"])[0].exit_layer == tiny.LAYERS
    model.close()
    with pytest.raises(OfframpError, match="closed"):
        model.predict(["kan"])


def test_threads_get_the_serial_answers(model):
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda text: model.predict([text])[0], TEXTS * 4))
    assert found == [model.predict([text])[0] for text in TEXTS] * 4


def test_the_hosts_own_sessions_still_work(classifier, python):
    script = """
import os, sys, pathlib
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
import offramp
offramp.load(sys.argv[1]).predict(["kan"])
import onnxruntime
session = onnxruntime.InferenceSession(next(pathlib.Path(sys.argv[1]).glob("*/head_01.onnx")))
print(len(session.get_outputs()), os.environ["ORT_DISABLE_TELEMETRY"])
"""
    assert python(script, classifier.bundle) == "2 1"


def test_idle_engines_do_not_spin(classifier, python):
    script = """
import sys, time, offramp
model = offramp.load(sys.argv[1], threads=2)
time.sleep(0.5)
model.predict(["kan lon min " * 12] * 100, batch_size=100)
start = time.process_time()
time.sleep(0.3)
print(time.process_time() - start)
"""
    assert float(python(script, classifier.bundle)) < 0.01


@linux
def test_a_forked_child_gets_an_error_and_can_load_its_own(classifier, python):
    script = """
import os, sys, offramp
model = offramp.load(sys.argv[1], threads=2)
before = model.predict(["kan"])
if os.fork() == 0:
    try:
        model.predict(["kan"])
    except offramp.OfframpError as error:
        model.close()
        print(error, offramp.load(sys.argv[1], threads=2).predict(["kan"]) == before)
    sys.exit()
assert os.wait()[1] == 0 and model.predict(["kan"]) == before
"""
    assert python(script, classifier.bundle).endswith("load it in each worker True")


@linux
def test_memory_levels_off_on_mixed_lengths(classifier, python):
    script = """
import random, sys, offramp
model, rng = offramp.load(sys.argv[1]), random.Random(0)
for _ in range(2):
    for _ in range(300):
        model.predict(["kan " * rng.randint(1, 40) for _ in range(rng.randint(1, 32))])
    print(open("/proc/self/statm").read().split()[1])
"""
    warm, later = map(int, python(script, classifier.bundle).split())
    assert later < 1.05 * warm


@linux
def test_threads_follow_affinity(python):
    script = """
import os
from offramp.runtime.backends.hardware import usable_cpus
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(usable_cpus())
"""
    assert python(script) == "1"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "350000 100000\n"}, 3),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_threads_follow_the_containers_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert usable_cpus(tmp_path) == expected


def test_survivors_of_several_batches_go_on_together(bundle, monkeypatch):
    texts, sizes = list(map(Text, tiny.texts(200, seed=11))), {}
    model = with_exits_at(bundle, texts, 0.4)
    alone, run = model.predict(texts, 1), PackedBatch.run

    def counted(batch, graph):
        outputs = run(batch, graph)
        sizes.setdefault(graph, []).append(len(outputs["logits"]))
        return outputs

    monkeypatch.setattr(PackedBatch, "run", counted)
    pooled = model.predict(texts, 8)
    assert [(r.label, r.exit_layer) for r in pooled] == [(r.label, r.exit_layer) for r in alone]
    first, *_, last = sizes.values()
    assert len(last) < len(first) / 2
    assert all(4 < size <= 8 for stage in sizes.values() for size in stage[:-1])


@settings(max_examples=15)
@given(st.lists(st.integers(1, 38), min_size=1, max_size=120), st.integers(1, 200))
def test_no_batch_outgrows_its_limits_by_pooling(classifier, lengths, batch_size):
    model, run = offramp.load(classifier.bundle, threads=1), CpuEngine.run
    texts = [" ".join(tiny.texts(40, seed)).split()[:n] for seed, n in enumerate(lengths)]
    texts = list(map(" ".join, texts))

    def bounded(engine, inputs):
        sizes = inputs["lengths"]
        assert len(sizes) <= min(batch_size, PADDED * LEAST_TOKENS // sizes.max())
        assert sizes.sum() <= LEAST_TOKENS
        return run(engine, inputs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuEngine, "run", bounded)
        pooled = model.predict(texts, batch_size)
    alone = model.predict(texts, 1)
    assert [r.score for r in pooled] == pytest.approx([r.score for r in alone], abs=1e-5)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/a.slice/b.service",
            {"a.slice/cpu.max": "300 100", "a.slice/b.service/cpu.max": "max 100"},
        ),
        ("0::/a/b", {"cpu.max": "900 100", "a/b/cpu.max": "300 100", "c/cpu.max": "100 100"}),
        (
            "4:cpu,cpuacct:/a\n0::/",
            {"cpu/a/cpu.cfs_quota_us": "300", "cpu/a/cpu.cfs_period_us": "100"},
        ),
    ],
)
def test_threads_follow_the_tightest_quota_above_the_process(
    tmp_path, monkeypatch, membership, files
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    for name, content in (files | {"self": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert usable_cpus(tmp_path, tmp_path / "self") == 3
