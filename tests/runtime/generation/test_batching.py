import asyncio
import time

import pytest

import offramp
from offramp import DeadlineError, OfframpError, OfframpWarning
from offramp.runtime.generation.batch import DecodingBatch
from tests import tiny
from tests.runtime.bundle.test_files import edit_certificate

TEXTS = tiny.texts(60, seed=8)


@pytest.fixture
def model(translator):
    return offramp.load(translator.bundle, threads=1, max_batch=8)


@pytest.fixture(scope="module")
def expected(translator):
    return offramp.load(translator.bundle).generate(TEXTS, 1)


@pytest.fixture(scope="module")
def long(expected):
    return [t for t, r in zip(TEXTS, expected, strict=True) if len(r.token_ids) > 6]


async def read(model, text, **options):
    stream = model.astream(text, **options)
    return [piece async for piece in stream], stream.result


def test_queued_and_streamed_texts_are_the_librarys(model, expected):
    async def main():
        return await asyncio.gather(model.agenerate(TEXTS), *(read(model, t) for t in TEXTS))

    whole, *streams = asyncio.run(main())
    assert whole == expected == [result for _, result in streams]
    assert [pieces for pieces, _ in streams] == [list(model.stream(text)) for text in TEXTS]


def test_a_decoder_only_model_and_several_lengths(plain):
    model = offramp.load(plain("gpt2").bundle)
    with pytest.warns(OfframpWarning, match="covers max_new_tokens"):
        futures = {(t, n): model.submit(t, max_new_tokens=n) for t in TEXTS[:9] for n in (2, 5, 5)}
    with pytest.warns(OfframpWarning):
        wanted = [model.generate([text], max_new_tokens=n)[0] for text, n in futures]
    assert [future.result() for future in futures.values()] == wanted


def test_a_short_text_overtakes_a_long_one_that_started_earlier(model, gate, long):
    slow = model.submit(long[0])
    gate.reached()
    with pytest.warns(OfframpWarning):
        quick = model.submit(long[1], max_new_tokens=1)
    for _ in range(3):
        gate.step()
    assert (quick.done(), slow.done()) == (True, False)


def test_a_cancelled_or_late_text_gives_up_its_slot(model, gate, long):
    model.submit(long[0])
    gate.reached()
    cancelled = model.submit(long[1])
    late = model.submit(long[2], timeout=1)
    kept = model.submit(long[3])
    gate.step()
    gate.step()
    assert gate.sizes == [1, 4, 4]
    cancelled.cancel()
    time.sleep(1)
    gate.open()
    assert kept.result() == model.generate([long[3]])[0]
    assert isinstance(late.exception(), DeadlineError)
    assert max(gate.sizes[3:]) == 2


def test_leaving_a_stream_early_stops_its_decoding(model, gate, long):
    async def main():
        stream = model.astream(long[0])
        await asyncio.to_thread(lambda: [gate.reached(), gate.step(), gate.step()])
        async for _ in stream:
            break
        await asyncio.sleep(0.01)
        gate.open()

    asyncio.run(main())
    model.close()
    assert len(gate.sizes) == 3


def test_after_a_failed_batch_no_stream_repeats_a_piece(model, monkeypatch, long):
    real, failures = DecodingBatch.step, []

    def faulty(self):
        lengths = [len(each.decoded.tokens) for each in self.sequences.values()]
        if len(lengths) > 1 and 3 in lengths:
            failures.append(lengths)
            raise MemoryError
        return real(self)

    async def main():
        return await asyncio.gather(*(read(model, text) for text in long[:6]))

    monkeypatch.setattr(DecodingBatch, "step", faulty)
    assert ["".join(pieces) for pieces, _ in asyncio.run(main())] == [
        model.generate([text])[0].text for text in long[:6]
    ]
    assert failures


def test_an_input_with_no_room_fails_alone(plain):
    model = offramp.load(plain("gpt2").bundle, full=True)
    room = model._info.positions - 5
    bad, good = (model.submit(text, max_new_tokens=room) for text in ("kan " * 9, "kan"))
    assert good.result().token_ids
    with pytest.raises(OfframpError, match="leaves room"):
        bad.result()


def test_the_queue_keeps_to_the_batch_size_that_is_certified(copy, gate):
    edit_certificate(copy, lambda certificate: certificate["settings"].update(batch_size=1))
    gate.open()
    asyncio.run(offramp.load(copy).agenerate(TEXTS[:6]))
    assert set(gate.sizes) == {1}
