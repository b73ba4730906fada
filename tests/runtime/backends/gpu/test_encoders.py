"""An encoder on each backend with padded graphs, against the CPU backend and transformers."""

import gc
from concurrent.futures import ThreadPoolExecutor
from threading import Semaphore
from types import SimpleNamespace

import numpy as np
import pytest

import offramp
import offramp.api
from offramp.calibrate.encoder.levers import precision
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.generation.levers.precision import propose as for_generator
from offramp.calibrate.job import calibrate
from offramp.calibrate.plan import ORIGINAL, Estimate, Plan
from offramp.calibrate.settings import Settings
from offramp.data.rows import read_rows
from offramp.evaluate.job import evaluate
from offramp.runtime.backends.gpu.encoder import PaddedBatch
from offramp.runtime.backends.gpu.workspace import Workspace
from offramp.runtime.backends.table import BACKENDS
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.encoder.exit_loop import NEVER, ExitLoop
from offramp.runtime.inputs.parsing import Text
from tests import tiny, tiny_students
from tests.runtime.backends.gpu.conftest import on_one_host
from tests.runtime.backends.gpu.host import backend as host_backend
from tests.runtime.backends.gpu.host import host

TEXTS = tiny.texts(150, seed=9, longest=45)  # two length buckets, and some are cut


@pytest.fixture(scope="module")
def benches(backend, classifier, copied):
    bundle = open_bundle(copied(classifier.bundle))
    return [
        EncoderWorkbench(bundle, Settings(backend=name, threads=1)) for name in (backend, "cpu")
    ]


@pytest.fixture(scope="module")
def rows(benches):
    return [benches[0].task.tokenizer.encode(Text(text)) for text in TEXTS]


@pytest.fixture(scope="module")
def exits(benches, rows):
    return exits_that_keep(100, benches, rows)


def exits_that_keep(count, benches, rows):
    """Each keeps about so many of the rows, and lies in the widest gap between two of them."""
    thresholds = {}
    for depth, head in enumerate(benches[1].every_head(Plan("fp32")).trace(rows, 32)[:-1], 1):
        near = np.sort(head["confidence"])[count - 20 : count + 20]
        at = np.diff(near).argmax()
        thresholds[depth] = float(near[at : at + 2].mean())
    return thresholds


@pytest.mark.parametrize("task", ["classifier", "regressor", "multi_label"])
def test_the_full_model_matches_transformers(backend, task, request):
    export = request.getfixturevalue(task)
    inputs = tiny.pairs(40, 9, 25) if task == "regressor" else TEXTS[:40]
    found = offramp.load(export.bundle, backend=backend, full=True).predict(inputs)
    expected = tiny.pipeline(export.checkpoint, inputs)
    assert [r.score for r in found] == pytest.approx([r["score"] for r in expected], abs=1e-4)


@pytest.mark.parametrize("batch_size", [1, 3, 32, 100])
def test_rows_leave_as_on_the_cpu_while_the_batch_shrinks(benches, rows, exits, batch_size):
    ours, theirs = (
        b.load(b.policy(Plan("fp32").with_exits(exits))).run(rows, batch_size) for b in benches
    )
    assert ours.depths.tolist() == theirs.depths.tolist()
    assert set(ours.depths) == {1, 2, 3, 4}
    np.testing.assert_allclose(ours.logits, theirs.logits, atol=2e-3)


def test_fp16_stays_near_fp32_in_any_bucket(benches, rows, exits):
    bench, cpu = benches
    chain = bench.load(bench.policy(Plan("fp16").with_exits(exits)))
    exact = cpu.load(cpu.policy(Plan("fp32").with_exits(exits))).run(rows, 32)
    for size in bench.backend.row_buckets[::2]:
        found = chain.run(rows, size, least_rows=size)
        assert (same := found.depths == exact.depths).mean() > 0.85
        assert 0 < np.median(np.abs(found.logits - exact.logits)[same]) < 0.05


@pytest.fixture
def joins(monkeypatch):
    """Whether each attempt to join two batches succeeded."""
    found, join = [], PaddedBatch.join
    monkeypatch.setattr(PaddedBatch, "join", lambda *pair: found.append(join(*pair)) or found[-1])
    return found


@pytest.mark.parametrize("batch_size", [4, 16, 256])
def test_survivors_join_and_answer_as_single_rows_do(benches, rows, joins, batch_size):
    exits = exits_that_keep(50, benches, rows)
    chain = benches[0].load(benches[0].policy(Plan("fp32").with_exits(exits)))
    copies = 6 if batch_size > len(rows) else 1
    alone, together = chain.run(rows, 1), chain.run(rows * copies, batch_size)
    assert True in joins
    assert together.depths.tolist() == alone.depths.tolist() * copies
    np.testing.assert_allclose(together.logits, np.tile(alone.logits, (copies, 1)), atol=1e-4)


def test_survivors_of_two_length_buckets_take_turns_with_the_buffers(benches, rows, exits, joins):
    chain = benches[0].load(benches[0].policy(Plan("fp32").with_exits(exits)))
    alone, found = chain.run(rows, 1), {}
    loop = ExitLoop(chain, 8, lambda at, *answer: found.update({at: answer}))
    for start in range(0, len(rows), 7):  # as the queue does
        loop.start(range(len(rows))[start : start + 7], rows[start : start + 7])
    loop.finish()
    assert {True, False} == set(joins)
    assert [found[at][1] for at in range(len(rows))] == alone.depths.tolist()
    np.testing.assert_allclose([found[at][0] for at in range(len(rows))], alone.logits, atol=1e-4)


@on_one_host
def test_buffers_grow_for_a_long_input_and_lose_no_waiting_row(benches, rows, exits, monkeypatch):
    monkeypatch.setattr("offramp.runtime.backends.gpu.shapes.USUAL_LENGTH", 32)
    bench, reaches, close = benches[0], [], Workspace.close
    monkeypatch.setattr(Workspace, "close", lambda x: reaches.append(x.longest) or close(x))
    chain = bench.load(bench.policy(Plan("fp32").with_exits(exits)))
    together, alone = chain.run(rows, 16), chain.run(rows, 1)
    assert reaches == [32]
    np.testing.assert_allclose(together.logits, alone.logits, atol=1e-4)


@on_one_host
def test_the_next_batch_is_prepared_while_one_runs(benches, rows, monkeypatch):
    bench, made, run = benches[0], Semaphore(0), PaddedBatch.run
    chain, overlaps = bench.load(bench.policy(Plan("fp32"))), []
    batch = chain.runner.batch
    monkeypatch.setattr(chain.runner, "batch", lambda *given: (batch(*given), made.release())[0])

    def after_the_next_is_made(*given):
        overlaps.extend(made.acquire(timeout=30) for _ in range(0 if overlaps else 2))
        return run(*given)

    monkeypatch.setattr(PaddedBatch, "run", after_the_next_is_made)
    chain.run(rows, 8)
    assert overlaps == [True, True]


@on_one_host
def test_an_answers_callback_may_run_the_model(benches, rows, exits):
    chain = benches[0].load(benches[0].policy(Plan("fp32").with_exits(exits)))
    alone, found, inner = chain.run(rows[:40], 1), {}, []

    def answer(at, logits, depth):
        found[at] = logits
        inner.append(chain.run(rows[:3], 3).logits)

    loop = ExitLoop(chain, 8, answer)
    loop.start(range(40), rows[:40])
    loop.finish()
    np.testing.assert_allclose([found[at] for at in range(40)], alone.logits, atol=1e-4)
    np.testing.assert_allclose(inner, [alone.logits[:3]] * 40, atol=1e-4)


def test_no_shape_is_new_after_the_warm_up(benches, rows, exits, binds):
    chain = benches[0].load(benches[0].policy(Plan("fp32").with_exits(exits)))
    chain.runner.warm_up(12)
    assert (count := len(binds))
    for size in (1, 5, 12):
        chain.run(rows, size)
    assert len(binds) == count


@on_one_host
def test_a_warm_model_stays_warm_after_a_swap(backend, classifier, binds):
    model = offramp.load(classifier.bundle, backend=backend, full=True, max_batch=16)
    model.warm_up()
    model.swap(classifier.bundle)
    binds.clear()
    model.predict(TEXTS, 16)
    assert not binds


def test_int8_on_tensorrts_graphs_is_near_the_original_and_ignores_the_batch(benches, rows):
    bench, cpu = benches
    if "int8" not in bench.backend.precisions:
        with pytest.raises(offramp.OfframpError, match="int8"):
            Settings(backend=bench.settings.backend, precision="int8")
        return
    chain, exact = bench.load(bench.policy(Plan("int8"))), cpu.load(cpu.reference).run(rows, 32)
    alone, together = chain.run(rows, 1).logits, chain.run(rows, 32).logits
    assert 0 < np.median(np.abs(together - exact.logits)) < 0.1 * exact.logits.std()
    assert np.median(np.abs(together - alone)) < 1e-3


@pytest.mark.parametrize(("loss", "tried"), [(0.0, False), (0.9, True)])
def test_bf16_is_tried_only_where_fp16_fails(loss, tried, monkeypatch):
    monkeypatch.setitem(BACKENDS, "newer", stand_in := host_backend("fused"))
    monkeypatch.setattr(stand_in.device(), "has_bf16", True)

    def loss_of(plan):
        return loss * (plan.precision == "fp16")

    tune = SimpleNamespace(
        settings=Settings(backend="newer"),
        add_costs=lambda *plans: None,
        estimate=lambda plan: Estimate(plan, loss_of(plan), 0.5),
        bench=SimpleNamespace(specs={"fp32": SimpleNamespace(encoder=None)}),
        time=lambda plan, rival: 0.5,
        loss=loss_of,
        least_gain=1.03,
    )
    for propose in (precision.propose, for_generator):
        found = [each.plan.precision for each in propose([Estimate(ORIGINAL, 0, 1)], tune, None)]
        assert found == ["fp32", "fp16", *["bf16"] * tried]
    monkeypatch.setattr(stand_in.device(), "has_bf16", False)
    with pytest.raises(offramp.OfframpError, match="no bf16 on this GPU"):
        Settings(backend="newer", precision="bf16").for_task("classification")


def test_layers_and_heads_chain_one_by_one(benches, rows):
    ours, theirs = (bench.every_head(Plan("fp32")).trace(rows, 16) for bench in benches)
    assert len(benches[0].every_head(Plan("fp32")).stages) == 2 * tiny.LAYERS
    for found, expected in zip(ours, theirs, strict=True):
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], atol=2e-3)


def test_threads_get_their_own_answers(benches, rows, exits):
    chain = benches[0].load(benches[0].policy(Plan("fp32").with_exits(exits)))
    parts = [rows[i::6] for i in range(6)]
    serial = [chain.run(part, 8).logits.tobytes() for part in parts]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda p: chain.run(p, 8).logits.tobytes(), parts * 3)) == serial * 3


def test_memory_is_steady_and_given_back(benches, rows, exits):
    bench, device = benches[0], benches[0].backend.device()
    chain = bench.load(bench.policy(Plan("fp16").with_exits(exits)))

    def free_after_serving():
        for size in (1, 5, 32):
            chain.run(rows, size)
        gc.collect()
        return device.free_bytes()

    warm = free_after_serving()
    assert [free_after_serving() for _ in range(3)] == [warm] * 3
    chain = None
    assert device.free_bytes() > warm


def test_only_confidences_and_answers_come_back(benches, rows):
    bench = benches[0]
    if bench.backend.device is not host:
        pytest.skip("copies are counted on the host")
    chain = bench.load(bench.policy(Plan("fp32").with_exits({1: NEVER, 3: NEVER})))
    before = host().traffic.copy()
    chain.run([row for row in rows if len(row.ids) <= 32][:32], 32)
    used = host().traffic - before
    assert (used["uploads"], used["downloads"], used["allocations"]) == (3, 3, 0)
    assert used["bytes_up"] + used["bytes_down"] < 32 * 32 * 32 * 4 / 8  # an eighth of one state


@on_one_host
def test_each_backend_has_its_own_certificate(backend, classifier, bundle, tmp_path):
    with pytest.raises(offramp.OfframpError, match=f"calibrate .* --backend {backend}"):
        offramp.load(bundle, backend=backend)
    on_cpu = offramp.load(bundle).certificate
    calibrate(bundle, classifier.data, None, {}, backend=backend, tolerance=0.2)
    assert offramp.load(bundle).certificate == on_cpu
    found = offramp.load(bundle, backend=backend).certificate
    assert (found.certified, found.backend) == (True, backend)
    assert found.precision in BACKENDS[backend].precisions[1:]
    assert found.exits

    fresh = tiny.write_jsonl(tmp_path / "fresh.jsonl", tiny.texts(500, seed=4))
    assert 0 < evaluate(bundle, fresh, {}, backend).disagreement <= 0.2
    calibrate(bundle, classifier.data, None, {}, tolerance=0.3, threads=1)
    assert offramp.load(bundle, backend=backend).certificate == found
    opened = open_bundle(bundle)
    assert {path.name for path in opened.folder.iterdir()} == set(opened.manifest.files)


@on_one_host
def test_a_conformal_method_certifies_there_too(backend, classifier, bundle):
    found = calibrate(bundle, classifier.data, None, {}, backend=backend, method="shared")
    assert (found.certified, found.precision) == (True, "fp32")
    results = offramp.load(bundle, backend=backend).predict(TEXTS)
    assert min(result.exit_layer for result in results) < tiny.LAYERS


@pytest.mark.parametrize("bucket", [1, 4, 32, 96, 256])
@on_one_host
def test_a_row_counts_its_worst_loss_over_the_buckets(benches, bucket, monkeypatch):
    run = PaddedBatch.run

    def wrong_in_one_bucket(batch, graph):
        sign = -1 if batch._sizes["rows"] == bucket else 1
        return {"logits": sign * run(batch, graph)["logits"]}

    def losses():
        (found,) = EncoderTrials(benches[0], list(read_rows(TEXTS[:20], {})), "").losses(ORIGINAL)
        return found

    assert not losses().any()
    monkeypatch.setattr(PaddedBatch, "run", wrong_in_one_bucket)
    assert losses().all()


def test_a_build_that_computes_something_else_is_refused(backend, classifier, monkeypatch):
    run = PaddedBatch.run
    monkeypatch.setattr(PaddedBatch, "run", lambda *a: {"logits": run(*a)["logits"] + 0.1})
    with pytest.raises(offramp.OfframpError, match="cannot be trusted"):
        offramp.load(classifier.bundle, backend=backend, full=True)


def test_a_pruned_level_is_certified_and_served(backend, pruned, copied):
    bundle = copied(pruned("classification").bundle)
    found = offramp.api.calibrate(
        bundle,
        tiny.texts(150, 8),
        backend=backend,
        without="exits",
        tolerance=0.3,
        precision="fp16",
    )
    policy, _ = open_bundle(bundle).target(backend)
    assert (policy.precision, policy.weights[:6], policy.rerun) == ("fp16", "pruned", None)
    assert f"weights.{policy.weights}.fp32.0.bin" in found.artifacts
    assert offramp.api.evaluate(bundle, tiny.texts(150, 9), backend=backend).disagreement < 0.3
    assert offramp.load(bundle).certificate.backend == "cpu"


@on_one_host
def test_the_device_sees_only_the_rows_that_the_student_passes_on(
    backend, with_student, copied, monkeypatch
):
    shared, sent, real = with_student("classification"), [], PaddedBatch.__init__
    bundle = copied(shared.bundle)
    certificate = calibrate(bundle, shared.data, None, {}, backend=backend, precision="fp32")
    model = offramp.load(bundle, backend=backend)
    monkeypatch.setattr(PaddedBatch, "__init__", lambda *x: sent.extend(x[2]) or real(*x))
    found = model.predict([*tiny_students.texts(80, 3), " ".join(tiny_students.STRANGE)])
    assert certificate.student_share > 0
    assert 0 < len(sent) == sum(each.exit_layer > 0 for each in found) < len(found)
    assert found[-1].unfamiliar
    assert found[-1].exit_layer == tiny.LAYERS
