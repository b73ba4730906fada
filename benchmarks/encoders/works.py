"""The encoder tasks, and the files that the benchmarks build for them, each once."""

import json
import random
import re
import shutil
import sys
import tarfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

from encoders import abuse
from harness import HERE, offramp, run

from offramp.data.rows import Row, read_rows
from offramp.runtime.bundle.files import read_manifest
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.inputs.parsing import Picture, Query, Text

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L12-v2"
NLI, VIT = "cross-encoder/nli-deberta-v3-small", "google/vit-base-patch16-224"
TOPICS, HYPOTHESIS = (
    ("world politics", "sports", "business", "technology"),
    "This news is about {}.",
)
ZERO_SHOT = ("--hypothesis", HYPOTHESIS, *(x for label in TOPICS for x in ("--label", label)))
JUDGE, VERDICTS = "HuggingFaceTB/SmolLM2-360M-Instruct", (" Negative", " Positive")
# The examples are model-written. Asked in its chat template with none, the model is at chance.
QUESTION = (
    "Review: a moving , beautifully acted film .\nSentiment: Positive\n\n"
    "Review: tedious and overlong .\nSentiment: Negative\n\n"
    "Review: it never finds a reason to exist .\nSentiment: Negative\n\n"
    "Review: smart , funny and full of life .\nSentiment: Positive\n\n"
    "Review: {}\nSentiment:"
)
CHOICE = ("--no-chat-template", "--prompt", QUESTION, *(f"--label={each}" for each in VERDICTS))
MILD = {"wmt_en_fr.heldout": 1500, "sst2.heldout": 2000, "wmt_en_de.heldout": 1400}
EMBEDDERS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "e5": "intfloat/e5-small-v2",
}


def _rows(path: Path) -> Iterable[Row]:
    return read_rows(path, {})


def _one_for_each_group(path: Path) -> Iterable[Row]:
    """So that test rows are independent."""
    return {row.group: row for row in _rows(path)}.values()


def _shuffled_queries(path: Path) -> Iterable[Row]:
    """In a file of shuffled pairs, the queries with the most candidates tend to turn up first."""
    queries = list(read_rows(path, {}, Kind.QUERIES))
    return random.Random(0).sample(queries, len(queries))


def _sentences_as_documents(data: Path) -> list[Row]:
    """Queries like WikiQA's: a question, and the sentences of the paragraph that it is about."""
    texts = {row.input.text: row.input.text_pair for row in _rows(data / "squad.jsonl.gz")}
    return [
        Row(Query(question, tuple(re.split(r"(?<=[a-z)]\.) +", context))), "")
        for question, context in texts.items()
    ][:3000]


def _mild_traffic(path: Path) -> list[Row]:
    """Readers' comments, sentences of reviews and of news, and a few abusive comments."""
    texts = abuse.comments(100, 0)
    for name, count in MILD.items():
        texts += [row.input.text for row in _rows(path.with_name(f"{name}.jsonl.gz"))][:count]
    return [Row(Text(text), "") for text in random.Random(0).sample(texts, len(texts))]


def _fields(given: Any) -> list[dict[str, Any]]:
    if isinstance(given, Picture):
        return [{"image": str(given.source)}]
    others = getattr(given, "documents", given[1:])
    return [{"text": given.text, "text_pair": each} for each in others]


@dataclass(frozen=True)
class Task:
    title: str
    model: str
    tolerances: tuple[float, ...]
    # For a task with one file: where its fit rows start, and its held-out rows start and end.
    cuts: tuple[int, int, int] | None = None
    calibrated: int = 1700  # the first of the held-out rows; with 0, the export splits one file
    finetuning: tuple[int, float] | None = None  # on the first rows, at this learning rate
    flags: tuple[Any, ...] = ()
    kind: str = "text-classification"  # as Optimum names it
    raced: int = 384  # test rows
    rounds: int = 3
    turn: int = 32  # rows that a system answers at batch 1, before the next takes over
    sizes: tuple[int, int] = (1, 32)  # of the raced batches
    heavy: bool = False  # only int8 peers run, and offramp only on ONNX Runtime
    cut: bool = False  # a static cut is raced too
    alone: bool = False  # and so is the student with no exits after it
    file: str | None = None  # its stem, if not the task's name
    grouped: bool = False  # the fit and calibration rows bring the rest of their groups
    read: Callable[[Path], Iterable[Row]] = _rows
    fit: Callable[[Path], list[Row]] | None = None  # from the data folder, in place of its own


TASKS = {
    "sst2": Task("SST-2", SST2, (0.02, 0.05), alone=True),
    "ag_news": Task("AG News", MINILM, (0.05,), (3000, 4000, 7000), finetuning=(3000, 1e-4)),
    "stsb": Task(
        "STS-B",
        "cross-encoder/stsb-roberta-base",
        (0.05,),
        flags=("--margin", 0.1),
        cut=True,
    ),
    "imdb": Task("IMDB", SST2, (0.05,), (0, 200, 1200), 100, flags=("--max-length", 128)),
    "long_imdb": Task("IMDB", SST2, (0.05,), (0, 450, 1150), 500, raced=32, turn=8, file="imdb"),
    "mnli": Task("MNLI", NLI, (0.02,), (0, 1500, 3400), 1300, raced=128),
    "toxic": Task(
        "Comments",
        "unitary/toxic-bert",
        (0.02,),
        (0, 4000, 5000),
        0,
        raced=256,
        read=_mild_traffic,
    ),
    "zero_shot": Task(
        "AG News, zero-shot",
        "cross-encoder/nli-MiniLM2-L6-H768",
        (0.05,),
        (0, 1100, 2100),
        700,
        flags=ZERO_SHOT,
        raced=64,
        turn=8,
        file="ag_news",
    ),
    "bart": Task(
        "AG News, zero-shot with BART",
        "facebook/bart-large-mnli",
        (0.1,),
        (0, 1600, 2028),
        300,
        flags=ZERO_SHOT,
        raced=128,
        rounds=1,
        turn=8,
        sizes=(1, 16),
        heavy=True,
        file="ag_news",
    ),
    "judge": Task(
        "SST-2, judged", JUDGE, (0.05,), calibrated=900, flags=CHOICE, raced=128, file="sst2"
    ),
    "images": Task(
        "ImageNet", VIT, (0.1,), (0, 280, 581), 150, kind="image-classification", raced=32, turn=8
    ),
    "wikiqa": Task(
        "WikiQA",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        (0.05,),
        (0, 0, 633),
        400,
        flags=("--task", "reranking"),
        raced=128,
        rounds=7,
        turn=8,
        read=_shuffled_queries,
        fit=_sentences_as_documents,
    ),
    "conll": Task(
        "CoNLL-2003",
        "dslim/bert-base-NER",
        (0.05,),
        (0, 1300, 3071),
        1200,
        kind="token-classification",
        raced=256,
        rounds=7,
    ),
    "squad": Task(
        "SQuAD",
        "distilbert/distilbert-base-cased-distilled-squad",
        (0.05,),
        (0, 900, 1847),
        600,
        kind="question-answering",
        raced=64,
        rounds=7,
        turn=8,
        grouped=True,
        read=_one_for_each_group,
    ),
} | {
    name: Task(
        model,
        model,
        (0.02,),
        (0, 250, 900),
        350,
        kind="feature-extraction",
        raced=64,
        file="ag_news",
    )
    for name, model in EMBEDDERS.items()
}
# With exits as its main lever, for `decisions.thresholds`.
TASKS["moderation"] = replace(TASKS["toxic"], flags=("--without", "pruning"))
TASKS["long_texts"] = replace(
    TASKS["toxic"],
    tolerances=(0.05,),
    cuts=(0, 1200, 1700),
    flags=("--long", "windows", "--max-length", 64, "--minutes", 2),
)
UNPRUNED = "_unpruned"  # the same for `defaults.compare`
TASKS |= {
    name + UNPRUNED: replace(task, flags=(*task.flags, "--without", "pruning"))
    for name, task in TASKS.items()
}


class Work:
    def __init__(self, name: str, data: Path, root: Path, threads: int) -> None:
        self.task, self.root, self.folder, self.threads = TASKS[name], root, root / name, threads
        self.name = name = name.removesuffix(UNPRUNED)
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.task.cuts is None:
            self._first = data / f"{self.task.file or name}.train.jsonl.gz"
            fit = list(read_rows(self._first, {}))
            self.heldout = list(read_rows(data / f"{self.task.file or name}.heldout.jsonl.gz", {}))
        else:
            self._first = data / f"{self.task.file or name}.jsonl.gz"
            if self.task.kind == "image-classification":
                self._first = self._unpacked(data / "imagenet_sample.tar")
            rows = list(self.task.read(self._first))
            fit, self.heldout = (rows[start:end] for start, end in pairwise(self.task.cuts))
        if self.task.fit:
            fit = self.task.fit(data)
        self.test = self.heldout[self.task.calibrated :]
        calibrated = self.heldout[: self.task.calibrated]
        if self.task.grouped:
            groups = ({row.group for row in part} for part in (fit, calibrated))
            fit, calibrated = ([x for x in _rows(self._first) if x.group in own] for own in groups)
        self.fit_file, self.test_file = self.write("fit", fit), self.write("test", self.test)
        self._data = ["--data", self.fit_file]
        if calibrated:
            self._data += ["--calibration-data", self.write("calibration", calibrated)]

    def _unpacked(self, archive: Path) -> Path:
        """A file that names the pictures in the archive's order, which is shuffled."""
        with tarfile.open(archive) as opened:
            opened.extractall(self.folder / "pictures", filter="data")
            paths = [self.folder / "pictures" / name for name in opened.getnames()]
        return self.write("all", [Row(Picture(path), "") for path in paths])

    def write(self, name: str, rows: list[Row]) -> Path:
        path = self.folder / f"{name}.jsonl"
        lines = (
            fields | ({"group": row.group} if self.task.grouped else {})
            for row in rows
            for fields in _fields(row.input)
        )
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        return path

    def model(self) -> str:
        if self.task.finetuning is None:
            return self.task.model
        folder, (rows, rate) = self.folder / "checkpoint", self.task.finetuning
        if not (folder / "model.safetensors").exists():
            options = ["--data", self._first, "--rows", rows, "--learning-rate", rate]
            run(sys.executable, HERE / "encoders/finetune.py", self.task.model, folder, *options)
        return str(folder)

    def in_minutes(self, minutes: int) -> Path:
        """Another export at the first tolerance, which works for so long."""
        if not (bundle := self.folder / f"minutes-{minutes}").exists():
            options = ["--tolerance", self.task.tolerances[0], "--threads", self.threads]
            offramp("export", self.model(), bundle, *self._data, *options, "--minutes", minutes)
        return bundle

    def without_exits(self, tolerance: float) -> Path:
        """The student alone before the whole model, certified in the same way."""
        if not (bundle := self.folder / f"student-{tolerance}").exists():
            self.recalibrate(bundle, "--tolerance", tolerance, "--without", "exits")
        return bundle

    def bundle(self, tolerance: float | None = None) -> Path:
        """One export, and a recalibrated copy for each further tolerance."""
        first = self.task.tolerances[0]
        bundle = self.folder / f"offramp-{tolerance or first}"
        options = [*self._data, "--tolerance", tolerance or first, "--threads", self.threads]
        if not bundle.exists() and tolerance in (None, first):
            offramp("export", self.model(), bundle, *options, *self.task.flags)
        elif not bundle.exists():
            self.recalibrate(bundle, "--tolerance", tolerance)
        return bundle

    def recalibrate(self, bundle: Path, *flags: Any) -> None:
        """Makes `bundle` from a copy of the first one."""
        shutil.rmtree(copy := self.folder / "unfinished", ignore_errors=True)
        shutil.copytree(self.bundle(), copy)
        offramp("calibrate", copy, *self._data, "--threads", self.threads, *flags)
        copy.rename(bundle)

    def calibrated(self, tolerance: float, backend: str) -> Path:
        bundle = self.bundle(tolerance)
        if backend not in read_manifest(bundle).targets:
            options = ["--tolerance", tolerance, "--threads", self.threads, "--backend", backend]
            offramp("calibrate", bundle, *self._data, *options)
        return bundle

    def peers(self) -> tuple[Path, Path]:
        """The Python of their environment, and the folder of their models."""
        environment, folder = self.root / "peers", self.folder / "peers"
        python, ready = environment / "bin" / "python", environment / "ready"
        if not ready.exists():
            same = [f"{name}=={version(name).split('+')[0]}" for name in ("torch", "onnxruntime")]
            run(sys.executable, "-m", "venv", environment)
            run(python, "-m", "pip", "install", "-q", *same, "-r", HERE / "peers/requirements.txt")
            # Without it, OpenVINO and NNCF send nothing.
            run(python, "-m", "pip", "uninstall", "-qy", "openvino-telemetry")
            ready.touch()
        if not (folder / "ready").exists():
            run(
                python,
                HERE / "peers/export.py",
                self.model(),
                folder,
                self.fit_file,
                self.task.kind,
            )
            (folder / "ready").touch()
        return python, folder
