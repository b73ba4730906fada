import gc
import os
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import settings

import offramp
from offramp import api
from offramp.calibrate.encoder import costs as encoder_costs
from offramp.calibrate.encoder.recording import Costs
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.generation.timing import Stopwatch, TokenCosts
from offramp.calibrate.generation.workbench import GeneratorWorkbench
from offramp.calibrate.job import certify_bundle
from offramp.calibrate.settings import Settings
from offramp.export.job import export
from offramp.graphs.flops import layer_flops
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.encoder.packed import PackedBatch
from offramp.runtime.generation.batch import DecodingBatch
from offramp.runtime.tasks import TASKS
from offramp.runtime.tasks.ranking import Rank
from tests import tiny, tiny_generators, tiny_pruned, tiny_students, tiny_tasks

DRAFTED = 0.2  # of a pass: what a drafted token costs
# Files and folders that `pytest -m quick` runs. They reach every layer, and take under two minutes.
QUICK = """
calibrate/guarantee/test_golden.py calibrate/test_levers.py calibrate/test_search.py
data/test_rows.py data/test_splits.py data/test_tables.py evaluate export/encoder/test_heads.py
export/encoder/test_int8.py graphs runtime/batching/test_batching.py runtime/bundle/test_files.py
runtime/encoder/test_cascade.py runtime/encoder/test_gate.py runtime/generation/test_decoding.py
runtime/inputs runtime/losses runtime/targets
runtime/test_model.py serve/test_inference.py serve/test_plain.py ship test_project.py
"""

torch.set_num_threads(1)  # the models are tiny, and workers of `pytest -n` share the cores
os.environ["OMP_NUM_THREADS"] = "1"  # the same for NumPy, in workers and the commands they start
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    paths = [Path(__file__).parent / name for name in QUICK.split()]
    assert all(path.exists() for path in paths)
    for item in items:
        if any(map(item.path.is_relative_to, paths)) and not item.get_closest_marker("hub"):
            item.add_marker("quick")


def pytest_collection_finish():
    """The collector would walk all that torch and transformers have imported, again and again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def one_thread_unless_asked():
    """A second one would spin against the other test worker."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("offramp.runtime.backends.hardware.usable_cpus", lambda: 1)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut would show the difference. Commands that the tests start still wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """The shared bundles' keys lie there, for all workers of `pytest -n`."""
    folder = _shared(tmp_path_factory) / "shared-cache"
    (folder / "keys").mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OFFRAMP_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(autouse=True)
def own_cache(shared_cache, tmp_path_factory, monkeypatch):
    """A report leaves the hashes of its rows there."""
    folder = tmp_path_factory.mktemp("cache")
    (folder / "keys").symlink_to(shared_cache / "keys")
    monkeypatch.setenv("OFFRAMP_CACHE_DIR", str(folder))


@pytest.fixture(scope="session", autouse=True)
def fixed_costs():
    """A tiny model's layers cost less than a call, so by real timing no exit would ever pay.

    Calibrations in this process get the costs of a real-sized model instead. Those that the tests
    start as commands measure for real.
    """

    def costs(bench, rows):
        layers = np.arange(1.0, bench.bundle.info.num_layers + 1)
        return {
            p: Costs(layers * (3 if p == "fp32" else 1), 0.05) for p in ("fp32", "int8", "fp16")
        }

    def clock(trials, plans, step):
        return {x: trials.mean_ms(x) for x in plans}

    def time_ratio(bench, rows, plan, rival):
        lengths = np.array([len(row.ids) for item in rows for row in item.rows])
        own, other = (sum(layer_flops(bench.backbones.spec(x), lengths)) for x in (plan, rival))
        return own / other

    with pytest.MonkeyPatch.context() as patch:
        measured = encoder_costs.measure_costs
        patch.setattr(encoder_costs, "measure_costs", costs)
        patch.setattr(encoder_costs, "student_ms", lambda *_: 0.1)
        patch.setattr(encoder_costs, "time_ratio", time_ratio)
        patch.setattr("offramp.export.encoder.pruning.widths.attention_share", lambda *_: 0.5)
        patch.setattr(EncoderTrials, "clock", clock)
        yield measured


@pytest.fixture(scope="session", autouse=True)
def short_training():
    """Tiny models are soon learned. Only `with_student` trains one, so other rows run layers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("offramp.export.encoder.heads.predictor.TOKENS_SEEN", 200_000)
        patch.setattr("offramp.export.encoder.heads.examples.MOST_SPLICES_A_ROW", 4)
        patch.setattr("offramp.export.encoder.effort.STUDENT_TOKENS", 0)
        yield


@pytest.fixture(scope="session", autouse=True)
def real_sized_times():
    """The same for a generator."""

    def times(watch, candidates, step):
        def time(candidate):
            decoded = watch._load(candidate).run(watch._rows, 32, watch._bench.info.max_new_tokens)
            layers = np.concatenate([row.depths for row in decoded]).mean()
            tokens = sum(len(row.tokens) for row in decoded)
            layers *= 1 + sum(DRAFTED * row.drafted - row.accepted for row in decoded) / tokens
            layers *= candidate.value("beams", watch._bench.info.num_beams)
            layers *= 3 if candidate.precision == "fp32" else 1
            return layers + 2 * (not candidate.value("screen", False))

        return {candidate: time(candidate) for candidate in candidates}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stopwatch, "times", times)
        patch.setattr(Stopwatch, "costs", lambda *_: TokenCosts(4, 1, 0.02, 0.02))
        yield


@dataclass(frozen=True)
class Exported:
    checkpoint: Path
    data: Path
    bundle: Path


def _shared(factory):
    base = factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


def _once(factory, name, make):
    """`make` fills a folder, for all workers of `pytest -n`."""
    folder = _shared(factory) / f"shared-{name}"
    found = Exported(folder / "checkpoint", folder / "data.jsonl", folder / "bundle")
    with FileLock(f"{folder}.lock"):
        if not found.bundle.exists():
            make(folder)
    return found


def _export(factory, family, inputs, config, **options):
    def make(folder):
        source = tiny.checkpoint(folder / "checkpoint", family, inputs[:100], **config)
        data = tiny.write_jsonl(folder / "data.jsonl", inputs)
        export(str(source), folder / "bundle", data, None, {}, threads=1, **options)

    return _once(factory, family, make)


@pytest.fixture(scope="session")
def classifier(tmp_path_factory, fixed_costs):
    """It has no gate, so that every row takes the same way through the batches."""
    return _export(tmp_path_factory, "bert", tiny.texts(1200), {}, tolerance=0.1, without="gate")


@pytest.fixture(scope="session")
def regressor(tmp_path_factory, fixed_costs):
    return _export(tmp_path_factory, "roberta", tiny.pairs(800), {"num_labels": 1}, tolerance=0.2)


@pytest.fixture(scope="session")
def multi_label(tmp_path_factory, fixed_costs):
    config = {"problem_type": "multi_label_classification"}
    with pytest.MonkeyPatch.context() as patch:  # a set of labels takes longer to learn
        patch.setattr("offramp.export.encoder.heads.predictor.TOKENS_SEEN", 400_000)
        patch.setattr("offramp.export.encoder.heads.examples.MOST_SPLICES_A_ROW", 8)
        return _export(
            tmp_path_factory, "distilbert", tiny.texts(800), config, tolerance=0.2, margin=1
        )


def _export_task(factory, task, source_in, rows, **options):
    def make(folder):
        source_in(folder / "source").rename(folder / "checkpoint")
        data = tiny.write_jsonl(folder / "data.jsonl", rows)
        export(str(folder / "checkpoint"), folder / "bundle", data, None, {}, threads=1, **options)

    return _once(factory, task, make)


@pytest.fixture(scope="session")
def embedder(tmp_path_factory, fixed_costs):
    def source_in(folder):
        from tests import tiny_sentences  # sentence-transformers takes seconds to import

        return tiny_sentences.embedder(folder, prompts={"query": "kan lon "})[0]

    return _export_task(tmp_path_factory, "embedding", source_in, tiny.texts(300), tolerance=0.1)


@pytest.fixture(scope="session")
def zero_shot(tmp_path_factory, fixed_costs):
    from tests import tiny_sentences as made

    options = {"labels": made.TOPICS, "hypothesis": made.HYPOTHESIS, "tolerance": 0.2}
    return _export_task(tmp_path_factory, "zero-shot", made.nli, tiny.texts(400), **options)


@pytest.fixture(scope="session")
def bundle_for(tmp_path_factory, fixed_costs):
    """One whose exits pay, for each task beyond plain labels and scores."""

    def make(task, folder):
        family = "vit" if "image" in task else "bert"
        source = tiny_tasks.checkpoint(folder / "checkpoint", task, family, damping=0.1)
        rows = tiny_tasks.rows(task, 240 if TASKS[task].row_groups else 600)
        api.export(source, folder / "bundle", rows, task=task, tolerance=0.25, threads=1)

    return lambda task: _once(tmp_path_factory, task, partial(make, task)).bundle


@pytest.fixture(scope="session")
def pruned(tmp_path_factory, fixed_costs):
    """A bundle with pruned levels for each task, shared."""
    return lambda task: _once(tmp_path_factory, f"pruned-{task}", partial(tiny_pruned.export, task))


@pytest.fixture(scope="session")
def with_student(tmp_path_factory, fixed_costs):
    """A bundle with a student, for each kind in `tiny_students.KINDS`, shared."""
    return lambda kind: _once(
        tmp_path_factory, f"student-{kind}", partial(tiny_students.export, kind)
    )


@pytest.fixture(scope="session")
def exported(tmp_path_factory, real_sized_times):
    """Exports a tiny generator. Its `heads` are "adapters", its "own", or as "estimated"."""

    def make(variant, rows=80, checkpoint=None, folder=None, heads="adapters", **options):
        folder = folder or tmp_path_factory.mktemp(variant)
        source = tiny_generators.checkpoint(folder / "checkpoint", variant, **checkpoint or {})
        data = tiny.write_jsonl(folder / "data.jsonl", tiny.texts(rows))
        options = {"tolerance": 0.3, "max_new_tokens": 12, "threads": 1} | options
        # Their search takes longest. The export itself leaves nothing out, so there are heads.
        without = options.pop("without", ("exits", "drafts"))

        def certify(bundle, splits, settings, ledger):
            return certify_bundle(bundle, splits, replace(settings, without=without), ledger)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("offramp.export.job.certify_bundle", certify)
            if heads != "estimated":
                savings = iter({"adapters": (0.5, 1), "own": (1, 0.5)}[heads])
                patch.setattr("offramp.export.generation.exits._saving", lambda *_: next(savings))
            patch.setattr("offramp.export.generation.int8.MOST_READ", 1)
            patch.setattr("offramp.export.generation.int8.MOST_TOKENS", 1)  # so it takes the fewest
            export(str(source), folder / "bundle", data, None, {}, **options)
        return Exported(source, data, folder / "bundle")

    return make


@pytest.fixture(scope="session")
def plain(exported, tmp_path_factory):
    """One export for each variant, shared."""
    return lambda variant: _once(tmp_path_factory, variant, lambda x: exported(variant, folder=x))


@pytest.fixture(scope="session")
def translator(exported, tmp_path_factory):
    """A T5 whose exits pay."""
    options = {"tolerance": 0.2, "without": ("drafts",)}
    make = partial(exported, "t5-1.1", 1200, {"damping": 0.05}, prefix="kan lora ", **options)
    return _once(tmp_path_factory, "translator", make)


@pytest.fixture
def bundle(classifier, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(classifier.bundle, tmp_path / "bundle")


@pytest.fixture
def copy(translator, tmp_path):
    return shutil.copytree(translator.bundle, tmp_path / "bundle")


@pytest.fixture
def bench_of(tmp_path):
    def make(bundle):
        opened = open_bundle(shutil.copytree(bundle, tmp_path / "bench"))
        return GeneratorWorkbench(opened, Settings(threads=1))

    return make


@pytest.fixture
def careless_exits(monkeypatch):
    """Every other candidate of a query leaves at each exit, so heads' scores fall out of order."""
    monkeypatch.setattr(
        Rank, "leaving", lambda _, __, active, *___: np.arange(len(active)) % 2 == 1
    )


class Gate:
    """Holds the real engines between two runs, so that a test knows where each request is."""

    def __init__(self):
        self.sizes, self._open = [], False
        self._arrivals, self._passes = threading.Semaphore(0), threading.Semaphore(0)

    def enter(self, rows):
        self.sizes.append(rows)
        self._arrivals.release()
        assert self._open or self._passes.acquire(timeout=20)

    def reached(self):
        assert self._arrivals.acquire(timeout=20)

    def step(self):
        """Let one run through, and wait for the next."""
        self._passes.release()
        self.reached()

    def open(self):
        self._open = True
        self._passes.release(100)


@pytest.fixture
def gate(monkeypatch):
    """Of the batcher's thread alone."""
    made = Gate()

    def guard(owner, name, count):
        real = getattr(owner, name)

        def run(self, *arguments):
            if threading.current_thread().name.startswith("offramp-batcher"):
                made.enter(count(self, *arguments))
            return real(self, *arguments)

        monkeypatch.setattr(owner, name, run)

    guard(PackedBatch, "run", lambda batch, _: len(batch._state["lengths"]))
    guard(DecodingBatch, "step", lambda batch: len(batch.sequences))
    yield made
    made.open()


@pytest.fixture(scope="session")
def until():
    def wait(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    return wait


@pytest.fixture(scope="session")
def drifted(classifier):
    """Texts on which the classifier's bundle differs from its original, and others."""
    texts = tiny.texts(1500, seed=21)
    served, original = (offramp.load(classifier.bundle, full=x).predict(texts) for x in (0, 1))
    differs = list(map(tiny.differs, served, original))
    return [[t for t, x in zip(texts, differs, strict=True) if x == side] for side in (True, False)]


@pytest.fixture(scope="session")
def command():
    """Runs `offramp ...` as a user would."""

    def run(*arguments, ok=True):
        line = [sys.executable, "-m", "offramp", *map(str, arguments)]
        done = subprocess.run(line, capture_output=True, text=True, timeout=600)
        assert (done.returncode == 0) == ok, done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def python():
    """Runs a script in a new interpreter, and returns what it printed."""

    def run(script, *arguments):
        line = [sys.executable, "-c", script, *map(str, arguments)]
        done = subprocess.run(line, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
