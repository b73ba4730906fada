"""A large request holds up no small one, and nothing that a caller does can stall the model."""

import asyncio
import threading
import time
from concurrent.futures import wait

import pytest

import offramp
from offramp import Audit, DeadlineError, OfframpError
from offramp.runtime.audit import auditor as audit
from offramp.runtime.backends.cpu import CpuEngine
from offramp.runtime.batching import batcher
from offramp.runtime.batching.dispatcher import Dispatcher
from offramp.runtime.errors import TooLargeError
from offramp.runtime.tasks.labels import Classify
from tests import FORMATS, tiny, tiny_tasks

LONG = "kan lon " * 1_000
QUERY = "kan", [LONG] * 128


class Hold:
    """Stops the threads with that name whenever they call a method."""

    def __init__(self, monkeypatch, owner, method, thread):
        self.reached, self.release, self.calls = threading.Event(), threading.Event(), 0
        real = getattr(owner, method)

        def held(*arguments):
            if threading.current_thread().name == thread:
                self.calls += 1
                self.reached.set()
                assert self.release.wait(20)
            return real(*arguments)

        monkeypatch.setattr(owner, method, held)


def test_a_deadline_is_kept_while_an_engine_runs(classifier, gate):
    model = offramp.load(classifier.bundle)
    running = model.submit("kan", timeout=0.3)
    gate.reached()
    for future in (running, model.submit("lon", timeout=0.01)):
        assert isinstance(future.exception(20), DeadlineError)


def test_an_input_counts_once_while_it_is_handed_over(classifier, gate, monkeypatch):
    model = offramp.load(classifier.bundle, max_queue=2)
    model.submit("kan")
    gate.reached()
    put, handed_over = Dispatcher.put, threading.Event()

    def slowly(*arguments):
        put(*arguments)
        handed_over.set()
        time.sleep(0.1)

    monkeypatch.setattr(Dispatcher, "put", slowly)
    futures = [model.submit(LONG)]
    assert handed_over.wait(20)
    futures.append(model.submit("lon"))
    gate.open()
    assert all(future.result(20).label for future in futures)


def test_a_small_request_passes_one_that_is_being_prepared(classifier, monkeypatch):
    model = offramp.load(classifier.bundle)
    hold = Hold(monkeypatch, Classify, "encode", "offramp-preparer")
    late, patient = model.submit(LONG, timeout=0.3), model.submit(LONG)
    assert hold.reached.wait(20)
    assert model.submit("kan").result(20).label
    assert isinstance(late.exception(20), DeadlineError)
    hold.release.set()
    assert patient.result(20) == model.predict([LONG])[0]


def test_a_small_request_passes_a_large_one_which_stops_once_it_is_given_up(monkeypatch):
    model = offramp.load(FORMATS / "3-ranking" / "bundle")
    hold = Hold(monkeypatch, CpuEngine, "run", "offramp-batcher-large")
    large = model.submit(QUERY)
    assert hold.reached.wait(20)
    assert model.submit(("kan", ["lon"])).result(20).order == (0,)
    assert large.cancel()
    hold.release.set()
    assert model.submit(QUERY).result(20) == model.predict([QUERY])[0]
    after_both = hold.calls
    model.submit(QUERY).result(20)
    assert after_both - 1 == hold.calls - after_both > 5


def test_a_call_of_many_prompts_is_a_large_one(translator, monkeypatch):
    monkeypatch.setattr(batcher, "SMALL_TOKENS", 100)
    hold = Hold(monkeypatch, CpuEngine, "run", "offramp-batcher-large")
    model, texts = offramp.load(translator.bundle), tiny.texts(20)

    async def main():
        many = asyncio.create_task(model.agenerate(texts))
        assert await asyncio.to_thread(hold.reached.wait, 20)
        one = await model.agenerate(texts[:1])
        hold.release.set()
        return one, await many

    assert asyncio.run(main()) == (model.generate(texts[:1]), model.generate(texts))


def test_a_context_with_too_many_windows_is_refused_before_they_are_built(monkeypatch):
    monkeypatch.setattr("offramp.runtime.inputs.windows.MAX_TOKENS", 1_000)
    with pytest.raises(TooLargeError, match="windows of"):
        offramp.load(FORMATS / "3-answers" / "bundle").predict([("kan", LONG)])


@pytest.mark.parametrize("action", ["close", "swap"])
def test_a_callback_may_close_or_swap_under_an_audit(classifier, gate, action):
    model, done = offramp.load(classifier.bundle, audit=Audit(1)), threading.Event()
    first = model.submit("kan")
    gate.reached()
    later = [model.submit(text) for text in tiny.texts(5)]
    act = model.close if action == "close" else lambda: model.swap(classifier.bundle)
    first.add_done_callback(lambda _: (act(), done.set()))
    gate.open()
    assert done.wait(20)
    assert not wait(later, 20).not_done


def test_a_stream_that_failed_fails_again(translator, gate):
    async def main():
        stream = offramp.load(translator.bundle).astream("kan", timeout=0.01)
        for _ in range(2):
            with pytest.raises(DeadlineError):
                await asyncio.wait_for(anext(aiter(stream)), 20)

    asyncio.run(main())


def test_a_worker_thread_goes_on_after_the_main_one_has_returned(classifier, python):
    script = """
import sys, threading
def work():
    threading.main_thread().join()
    import offramp
    with offramp.load(sys.argv[1], audit=offramp.Audit(1)) as model:
        model.swap(sys.argv[1])
        print(len({model.submit("kan " * n).result(20).label for n in (50, 5000)}))
threading.Thread(target=work).start()
"""
    assert python(script, classifier.bundle) == "1"


def test_a_refused_swap_leaves_a_standing_alarm(classifier, regressor, drifted, tmp_path, until):
    settings = Audit(1, state=tmp_path / "audit.json")
    with offramp.load(classifier.bundle, audit=settings) as model:
        model.predict(drifted[0])
        until(lambda: not model.audit.pending)
        with pytest.raises(OfframpError, match="is for regression"):
            model.swap(regressor.bundle)
    assert offramp.load(classifier.bundle, audit=settings).audit.alarmed


def test_the_audit_sees_an_image_as_it_was_in_the_call(tmp_path, monkeypatch, until):
    hold = Hold(monkeypatch, audit.Auditor, "_once_answered", "offramp-audit")
    pictures, found = tiny_tasks.pictures(30), []
    for overwrite in (True, False):
        model = offramp.load(FORMATS / "4-images" / "bundle", audit=Audit(1))
        for picture in pictures:
            (frame := picture.copy()).save(
                file := tmp_path / f"{id(picture) * (not overwrite)}.png"
            )
            model.predict([frame, file]), model.submit(frame).result()
            if overwrite:
                frame.paste(0, (0, 0, *frame.size))
        hold.release.set()
        until(lambda model=model: not model.audit.pending)
        found.append((model.audit.audits, model.audit.mean_loss))
    assert found[0] == found[1]
    assert found[0][0] == 90


def test_requests_that_the_certificate_does_not_cover_count_as_skipped(until):
    model = offramp.load(FORMATS / "3-ranking" / "bundle", audit=Audit(1))
    model.rank("kan", ["lon", "min"], top_k=2)
    model.rank("kan", ["lon", "min"], top_k=7)
    until(lambda: not model.audit.pending)
    assert (model.audit.audits, model.audit.skipped) == (1, 1)
