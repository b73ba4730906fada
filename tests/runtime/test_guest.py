"""Inside someone else's process."""

import json
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import onnxruntime
import pytest
from service import soak

import offramp
from offramp import OfframpError
from offramp.calibrate.job import calibrate
from tests import tiny
from tests.runtime.test_model import linux


@linux
def test_sixteen_threads_get_the_serial_answers_in_flat_memory(classifier):
    line = [sys.executable, soak.__file__, classifier.bundle, classifier.data, "8000", "1"]
    found = json.loads(subprocess.check_output(line))
    assert found["differing"] == 0
    assert found["growth"] < 0.05


def test_swaps_under_load_fail_no_request(classifier, bundle):
    calibrate(bundle, classifier.data, None, {}, tolerance=0.4)
    texts, folders, stop = tiny.texts(40, seed=6), (bundle, classifier.bundle), threading.Event()
    wanted = [[r.exit_layer for r in offramp.load(each).predict(texts)] for each in folders]
    model = offramp.load(classifier.bundle, threads=1, audit=offramp.Audit(0.01))

    def caller(number):
        seen = set()
        while not stop.is_set():
            if number % 2:
                seen.add(wanted.index([r.exit_layer for r in model.predict(texts)]))
                continue
            for future, *depths in zip(list(map(model.submit, texts)), *wanted, strict=True):
                assert future.result().exit_layer in depths
        return seen

    with ThreadPoolExecutor(4) as pool:
        callers = pool.map(caller, range(4))
        try:
            for folder in folders * 3:
                model.swap(folder)
        finally:
            stop.set()
        assert set().union(*callers) == {0, 1}


def test_a_swap_that_fails_changes_nothing(classifier, regressor, bundle):
    model = offramp.load(classifier.bundle)
    before = model.predict(["kan"]), model.certificate
    next(bundle.glob("*/tokenizer.json")).unlink()
    for other, cause in (
        (bundle, "tokenizer.json is missing"),
        (regressor.bundle, "regression of pairs"),
    ):
        with pytest.raises(OfframpError, match=cause):
            model.swap(other)
    assert (model.predict(["kan"]), model.certificate) == before


@linux
def test_close_frees_scratch_memory_weights_and_threads(classifier, python):
    script = """
import os, sys, offramp
def used():
    mapped = sys.argv[1] in open("/proc/self/maps").read()
    pages = int(open("/proc/self/statm").read().split()[1])
    return pages, len(os.listdir("/proc/self/task")), mapped
offramp.load(sys.argv[1], threads=1).close()
before = used()
models = [offramp.load(sys.argv[1], threads=16, audit=offramp.Audit(0.01)) for _ in range(4)]
for model in models:
    model.predict(["kan lon min sun " * 9] * 400, 400), model.submit("kan").result()
busy = used()
for model in models:
    model.close()
after = used()
print((after[0] - before[0]) / (busy[0] - before[0]), after[1:] == before[1:])
"""
    left, same = python(script, classifier.bundle).split()
    assert float(left) < 0.35
    assert same == "True"


def test_logging_signals_and_the_network_are_left_alone(classifier, python):
    script = """
import asyncio, logging, signal, sys, warnings
import numpy, onnxruntime
def state():
    root, ours = logging.getLogger(), logging.getLogger("offramp")
    handlers = root.handlers + ours.handlers
    return root.level, handlers, signal.getsignal(15), warnings.formatwarning
def forbidden(*_):
    raise SystemExit("a setting of the whole process")
for name in dir(onnxruntime):
    if name.startswith("set_"):
        setattr(onnxruntime, name, forbidden)
before, sockets = state(), []
sys.addaudithook(lambda event, _: event.startswith("socket.") and sockets.append(event))
import offramp
with offramp.load(sys.argv[1], audit=offramp.Audit(1)) as model:
    model.predict(["kan"]), model.submit("kan").result(), model.swap(sys.argv[1])
print(state() == before, sockets)
"""
    assert python(script, classifier.bundle) == "True []"


def test_the_hosts_sessions_outlive_a_model_even_on_the_shared_arena(classifier):
    model, options = offramp.load(classifier.bundle), onnxruntime.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    session = onnxruntime.InferenceSession(next(classifier.bundle.glob("*/head_01.onnx")), options)
    inputs = {"hidden": np.ones((3, 32), np.float32), "lengths": np.array([3])}
    before, other = session.run(None, inputs), offramp.load(classifier.bundle)
    wanted = model.predict(["kan"])
    model.close()
    np.testing.assert_equal(session.run(None, inputs), before)
    assert other.predict(["kan"]) == wanted


def test_the_interpreter_exits_cleanly_with_requests_in_flight(classifier, python):
    script = """
import sys, offramp
model = offramp.load(sys.argv[1], audit=offramp.Audit(1))
futures = [model.submit("kan lon") for _ in range(500)]
futures[-1].add_done_callback(lambda f: print(f.result().label))
"""
    assert python(script, classifier.bundle) in tiny.LABELS


@linux
def test_a_fork_while_the_model_is_at_work_never_hangs(classifier, python):
    script = """
import os, signal, sys, offramp
model = offramp.load(sys.argv[1], threads=2, audit=offramp.Audit(1))
for _ in range(10):
    futures = [model.submit("kan lon min") for _ in range(200)]
    if os.fork() == 0:
        signal.alarm(20)
        try:
            model.submit("kan")
        except offramp.OfframpError:
            model.close()
            offramp.load(sys.argv[1], threads=2).submit("kan").result()
            sys.exit()
        sys.exit(1)
    print(os.wait()[1], end="")
    futures[-1].result()
"""
    assert python(script, classifier.bundle) == "0" * 10


APPLICATION = """
import offramp
model = offramp.load("bundle", threads=2)
model.submit("kan").result()
def application(environ, start_response):
    start_response("200 OK", [])
    try:
        return [model.submit("kan").result().label.encode()]
    except offramp.OfframpError as error:
        return [str(error).encode()]
"""


@linux
@pytest.mark.parametrize("flags", [[], ["--preload"]])
def test_under_gunicorn(classifier, tmp_path, flags):
    shutil.copytree(classifier.bundle, tmp_path / "bundle")
    (tmp_path / "host.py").write_text(APPLICATION)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        number, port = listener.fileno(), listener.getsockname()[1]
        line = [sys.executable, "-m", "gunicorn", "-w", "2", "-b", f"fd://{number}", *flags, "host"]
        with subprocess.Popen(line, cwd=tmp_path, pass_fds=[number]) as server:
            try:
                said = httpx.get(f"http://127.0.0.1:{port}", timeout=60).text
            finally:
                server.terminate()
            assert server.wait(20) == 0
    assert "load it in each worker" in said if flags else said in tiny.LABELS


def test_odd_strings_are_answered(classifier, translator):
    odd = ["", " ", "\0", "a\0b", "\ufeff", "\U0010ffff" * 50]
    model, writer = offramp.load(classifier.bundle), offramp.load(translator.bundle)
    assert [model.submit(text).result().label for text in odd] == [
        r.label for r in model.predict(odd)
    ]
    assert [writer.submit(text).result() for text in odd] == writer.generate(odd)
