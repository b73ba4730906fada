import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offramp
from offramp import DeadlineError, OfframpError, OverloadError
from offramp.runtime.backends.cpu import CpuEngine
from offramp.runtime.batching.encoder import PATIENCE
from tests import tiny

TEXTS = tiny.texts(300, seed=5)


@pytest.fixture(scope="module")
def expected(classifier):
    return dict(zip(TEXTS, offramp.load(classifier.bundle).predict(TEXTS, 1), strict=True))


@pytest.fixture(scope="module")
def easy(expected):
    first = min(r.exit_layer for r in expected.values())
    return [text for text, r in expected.items() if r.exit_layer == first]


@pytest.fixture(scope="module")
def hard(expected):
    return [text for text, r in expected.items() if r.exit_layer == tiny.LAYERS]


@pytest.fixture
def model(classifier):
    return offramp.load(classifier.bundle, threads=1, max_queue=16)


def same(found, wanted):
    return [r.to_dict() for r in found] == [pytest.approx(r.to_dict(), abs=1e-5) for r in wanted]


def hold(model, gate, text):
    """Leaves the batcher before its first engine, with one request."""
    future = model.submit(text)
    gate.reached()
    return future


@settings(max_examples=15)
@given(st.lists(st.sampled_from(TEXTS), min_size=1, max_size=200), st.integers(1, 40), st.randoms())
def test_any_mix_of_callers_and_cancellations_gets_the_serial_answers(
    classifier, expected, texts, max_batch, rng
):
    with offramp.load(classifier.bundle, threads=1, max_batch=max_batch) as model:
        with ThreadPoolExecutor(4) as pool:
            futures = list(pool.map(model.submit, texts))
        rng.choice(futures).cancel()
        assert not wait(futures, 20).not_done
    kept = [
        (f.result(), expected[t]) for f, t in zip(futures, texts, strict=True) if not f.cancelled()
    ]
    assert len(kept) >= len(texts) - 1
    assert same([found for found, _ in kept], [wanted for _, wanted in kept])


def test_waiting_requests_share_a_batch_and_an_easy_one_returns_first(model, gate, easy, hard):
    hold(model, gate, easy[0])
    slow, quick = model.submit(hard[0]), model.submit(easy[1])
    gate.step()
    gate.step()
    assert (gate.sizes, quick.done(), slow.done()) == ([1, 2, 1], True, False)


def test_survivors_of_different_requests_pool(model, gate, hard):
    futures = [hold(model, gate, hard[0]), *map(model.submit, hard[1:3])]
    gate.open()
    wait(futures, 20)
    assert gate.sizes == [1, 2] + [3] * len(model.certificate.exits)


def test_a_flood_of_easy_requests_cannot_starve_a_survivor(model, gate, easy, hard):
    slow = hold(model, gate, hard[0])
    for _ in range((PATIENCE + 2) * len(model.certificate.exits) + 1):
        model.submit(easy[0]), model.submit(easy[1])
        gate.step()
    assert slow.done()


def test_a_full_queue_refuses_whole_calls_and_recovers(model, gate, expected):
    futures = [hold(model, gate, TEXTS[0]), *map(model.submit, TEXTS[1:15])]
    with pytest.raises(OverloadError, match="14 of at most 16"):
        asyncio.run(model.apredict(TEXTS[:3]))
    futures += map(model.submit, TEXTS[15:17])
    with pytest.raises(OverloadError):
        model.submit("kan")
    gate.open()
    assert same([f.result() for f in futures], map(expected.get, TEXTS[:17]))
    assert model.submit("kan").result().label


def test_a_call_that_could_never_fit_is_no_overload_and_is_not_read_to_its_end(model):
    with pytest.raises(OfframpError, match="more than 16 inputs") as caught:
        asyncio.run(model.apredict(iter(lambda: "kan", None)))
    assert not isinstance(caught.value, OverloadError)


def test_late_and_cancelled_requests_run_no_layer(model, gate, easy):
    hold(model, gate, easy[0])
    late, cancelled, kept = model.submit("kan", timeout=0.01), *map(model.submit, easy[1:3])
    assert cancelled.cancel()
    time.sleep(0.02)
    gate.open()
    assert kept.result().label
    assert isinstance(late.exception(), DeadlineError)
    assert gate.sizes == [1, 1]


def test_a_row_that_is_cancelled_on_its_way_runs_no_further_stage(model, gate, hard):
    future = hold(model, gate, hard[0])
    assert future.cancel()
    gate.open()
    assert wait([future], 20).done
    model.close()
    assert gate.sizes == [1]


@pytest.mark.parametrize("fault", ["raises", "not finite"])
def test_one_bad_request_fails_alone(model, gate, monkeypatch, easy, expected, fault):
    run = CpuEngine.run

    def faulty(engine, inputs):
        outputs, cursed = run(engine, inputs), inputs["lengths"] == 32
        if cursed.any() and fault == "raises":
            raise MemoryError
        return outputs | {"logits": np.where(cursed[:, None], np.nan, outputs["logits"])}

    monkeypatch.setattr(CpuEngine, "run", faulty)
    hold(model, gate, easy[0])
    bad, *good = map(model.submit, ["kan " * 30, *TEXTS[:10]])
    with pytest.raises(OfframpError, match="lone surrogate"):
        model.submit("\ud800")
    gate.open()
    assert same([f.result() for f in good], map(expected.get, TEXTS[:10]))
    assert isinstance(bad.exception(), MemoryError if fault == "raises" else OfframpError)


def test_the_event_loop_runs_while_the_model_works_and_a_task_cancels_its_rows(model, gate, hard):
    async def main():
        kept = asyncio.create_task(model.apredict(hard[:1]))
        await asyncio.to_thread(gate.reached)
        dropped = asyncio.create_task(model.apredict(hard[1:5]))
        await asyncio.sleep(0.01)
        dropped.cancel()
        await asyncio.wait([dropped])
        gate.open()
        return await kept

    assert asyncio.run(main())[0].exit_layer == tiny.LAYERS
    assert set(gate.sizes) == {1}


def test_close_answers_what_is_queued(model):
    futures = list(map(model.submit, TEXTS[:16]))
    model.close()
    assert all(f.done() and f.result().label for f in futures)
    with pytest.raises(OfframpError, match="closed"):
        model.submit("kan")


def test_a_callback_may_queue_another_request_or_close(model, gate, until):
    later = []

    def callback(_):
        later.append(model.submit("lon"))
        model.close()
        later.append(None)

    hold(model, gate, "kan").add_done_callback(callback)
    gate.open()
    until(lambda: len(later) == 2)
    assert later[0].result(20).label


def test_a_model_that_is_dropped_leaves_no_thread(classifier, until):
    before = set(threading.enumerate())
    assert offramp.load(classifier.bundle, audit=offramp.Audit(1)).submit("kan").result().label
    until(lambda: set(threading.enumerate()) <= before)


def test_bad_arguments(model, classifier):
    for timeout in (0, float("nan"), "1"):
        with pytest.raises(OfframpError, match="timeout"):
            model.submit("kan", timeout=timeout)
    with pytest.raises(OfframpError, match="call `predict`"):
        model.submit("kan", max_new_tokens=3)
    for name in ("max_batch", "max_queue", "audit"):
        with pytest.raises(OfframpError, match=name):
            offramp.load(classifier.bundle, **{name: 0})
