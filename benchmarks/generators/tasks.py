"""The generation tasks: their exports, and the scripts that measure them."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from gzip import open as open_gzip
from pathlib import Path
from typing import Any

from harness import offramp, script

Fields = dict[str, Any]
Rows = tuple[str, int, int | None]  # a file's name, and a slice of its rows


@dataclass(frozen=True)
class Task:
    model: str
    flags: tuple[Any, ...]
    data: Rows
    test: Rows
    calibration: Rows | None = None
    scripts: tuple[tuple[Any, ...], ...] = ()
    rival: tuple[Any, ...] = ()  # flags with which a copy is calibrated again, to race as well
    reading: tuple[Any, ...] = ()  # flags of both the export and a fine-tuning before it
    lessons: Callable[[Path], list[Fields]] | None = None  # the rows of that fine-tuning


TASKS = {
    "en-de": Task(
        "google-t5/t5-small",
        ("--tolerance", 0.05, "--prefix", "translate English to German: "),
        ("wmt_en_de.train", 0, 3000),
        ("wmt_en_de.heldout", 0, 500),
        scripts=(("race",), ("gains", "--rows", 24), ("same_tokens", "--rows", 128)),
        rival=("--batch-size", 16),
    ),
    "beams": Task(
        "google-t5/t5-small",
        ("--tolerance", 0.05, "--beams", 4, "--prefix", "translate English to German: "),
        ("wmt_en_de.train", 0, 1200),
        ("wmt_en_de.heldout", 0, 200),
        scripts=(("race", "--race", 1, 32, 4, "--race", 16, 64, 64), ("same_tokens", "--rows", 64)),
    ),
    "summaries": Task(
        "google-t5/t5-small",
        ("--tolerance", 0.1, "--prefix", "summarize: ", "--max-new-tokens", 128),
        ("cnn_dm", 0, 300),
        ("cnn_dm", 900, None),
        ("cnn_dm", 300, 900),
        scripts=(("race", "--race", 1, 32, 4), ("gains", "--rows", 24), ("same_tokens",)),
    ),
    "bart": Task(  # for its search alone, so the certificate is as cheap as can be
        "facebook/bart-large-cnn",
        (
            *("--tolerance", 0.5, "--beams", 4, "--max-length", 256, "--precision", "fp32"),
            *("--without", "exits", "--without", "drafts", "--without", "screen"),
        ),
        ("cnn_dm", 0, 80),
        ("cnn_dm", 900, 916),
        scripts=(("same_tokens", "--batch-size", 8),),
    ),
    "calm-en-de": Task(
        "google-t5/t5-small",
        ("--tolerance", 0.25),
        ("wmt_en_de.train", 9000, 10200),
        ("wmt_en_de.train", 10800, None),
        ("wmt_en_de.train", 10200, 10800),
        scripts=(("measures",), ("checks",)),
        reading=("--prefix", "translate English to German: ", "--max-new-tokens", 128),
        lessons=lambda data: _some_references(_read(data, ("wmt_en_de.train", 0, 9000)), 2000),
    ),
    "calm-summaries": Task(
        "google-t5/t5-small",
        ("--consistency", "risk", "--tolerance", 0.05),
        ("cnn_dm", 400, 600),
        ("cnn_dm", 880, None),
        ("cnn_dm", 600, 880),
        scripts=(("measures",),),
        reading=("--prefix", "summarize: ", "--max-new-tokens", 128),
        lessons=lambda data: _with_tails(_read(data, ("cnn_dm", 0, 400)), 4),
    ),
    "answers": Task(
        "google/flan-t5-small",
        ("--tolerance", 0.05, "--distance", "f1"),
        ("squad", 0, 1500),
        ("squad", 3500, None),
        scripts=(("same_tokens", "--rows", 64),),
    ),
    "continuations": Task(
        "distilbert/distilgpt2",
        ("--tolerance", 0.1, "--max-length", 32, "--max-new-tokens", 16),
        ("ag_news", 0, 2000),
        ("ag_news", 2000, 2500),
        scripts=(("same_tokens", "--rows", 64),),
    ),
    "rewrites": Task(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ("--tolerance", 0.2, "--max-new-tokens", 64, "--prefix", "Rewrite this paragraph:\n\n"),
        ("ag_news", 0, 600),
        ("ag_news", 2000, 2100),
        scripts=(("race", "--race", 1, 16, 2), ("same_tokens", "--rows", 32)),
    ),
}
LONG_TEXTS = ("en-de", "continuations")


def measure(data: Path, work: Path, threads: int) -> None:
    for name in TASKS:
        export(name, data, work / name, threads)
        judge(name, data, work / name, threads)
    script(
        "generators.long_text", *(work / name / name for name in LONG_TEXTS), "--threads", threads
    )


def finetuned(name: str, data: Path, folder: Path, threads: int) -> Path:
    task, checkpoint = TASKS[name], folder / "checkpoint"
    folder.mkdir(parents=True, exist_ok=True)
    if task.lessons and not checkpoint.exists():
        options = ["--data", _write(task.lessons(data), folder / "lessons.jsonl"), *task.reading]
        offramp("finetune", task.model, checkpoint, *options, "--threads", threads)
    return checkpoint


def export(name: str, data: Path, folder: Path, threads: int) -> None:
    task, bundle, rival = TASKS[name], folder / name, folder / f"{name}-rival"
    folder.mkdir(parents=True, exist_ok=True)
    options = ["--threads", threads]
    options += ["--data", _cut(data, task.data, folder / "data.jsonl")]
    if task.calibration:
        options += [
            "--calibration-data",
            _cut(data, task.calibration, folder / "calibration.jsonl"),
        ]
    if not bundle.exists():
        model = finetuned(name, data, folder, threads) if task.lessons else task.model
        offramp("export", model, bundle, *options, *task.reading, *task.flags)
    if task.rival and not rival.exists():
        offramp("calibrate", shutil.copytree(bundle, rival), *options, *task.rival)


def judge(name: str, data: Path, folder: Path, threads: int) -> None:
    task, bundle = TASKS[name], folder / name
    test = _cut(data, task.test, folder / "test.jsonl")
    offramp("inspect", bundle)
    offramp("evaluate", bundle, "--data", test, "--threads", threads)
    for module, *options in task.scripts:
        options += ["--threads", threads] * (module != "same_tokens")
        if module == "race":
            options += ["--work", folder, *folder.glob("*-rival")]
        script(f"generators.{module}", bundle, "--heldout", test, *options)


def _cut(data: Path, rows: Rows, target: Path) -> Path:
    return _write(_read(data, rows), target)


def _read(data: Path, rows: Rows) -> list[Fields]:
    name, start, stop = rows
    with open_gzip(data / f"{name}.jsonl.gz", "rt", encoding="utf-8") as file:
        return list(map(json.loads, file.readlines()[start:stop]))


def _write(rows: list[Fields], target: Path) -> Path:
    target.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return target


def _some_references(rows: list[Fields], count: int) -> list[Fields]:
    return rows[:count] + [{"text": row["text"]} for row in rows[count:]]


def _with_tails(rows: list[Fields], count: int) -> list[Fields]:
    """Adds what follows some of each text's sentences, in that text's group."""
    found = []
    for group, row in enumerate(rows):
        sentences = row["text"].split(". ")
        starts = sorted({len(sentences) * n // (count + 2) for n in range(1, count + 1)} - {0})
        tails = [{"text": ". ".join(sentences[at:])} for at in starts]
        found += [each | {"group": group} for each in (row, *tails)]
    return found
