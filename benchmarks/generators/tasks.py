"""The generation tasks: their exports, and the scripts that measure them."""

from dataclasses import dataclass
from gzip import open as open_gzip
from pathlib import Path
from typing import Any

from harness import offramp, script

Rows = tuple[str, int, int | None]  # a file's name, and a slice of its rows


@dataclass(frozen=True)
class Task:
    model: str
    flags: tuple[Any, ...]
    data: Rows
    test: Rows
    calibration: Rows | None = None
    scripts: tuple[tuple[Any, ...], ...] = ()


TASKS = {
    "en-de": Task(
        "google-t5/t5-small",
        ("--tolerance", 0.05, "--prefix", "translate English to German: "),
        ("wmt_en_de.train", 0, 3000),
        ("wmt_en_de.heldout", 0, 500),
        scripts=(("race",), ("gains", "--rows", 24), ("same_tokens", "--rows", 128)),
    ),
    "beams": Task(
        "google-t5/t5-small",
        ("--tolerance", 0.05, "--beams", 4, "--prefix", "translate English to German: "),
        ("wmt_en_de.train", 0, 1200),
        ("wmt_en_de.heldout", 0, 200),
        scripts=(("race", "--race", 1, 32, 4, "--race", 16, 64, 64), ("same_tokens", "--rows", 64)),
    ),
    "en-fr": Task(
        "google-t5/t5-small",
        (
            *("--tolerance", 0.1, "--consistency", "risk", "--measure", "softmax", "--finetune"),
            *("--prefix", "translate English to French: "),
        ),
        ("wmt_en_fr.train", 0, None),
        ("wmt_en_fr.heldout", 828, None),
        ("wmt_en_fr.heldout", 128, 828),
        scripts=(("gains", "--rows", 96), ("measures",)),
    ),
    "summaries": Task(
        "google-t5/t5-small",
        ("--tolerance", 0.1, "--prefix", "summarize: ", "--max-new-tokens", 128),
        ("cnn_dm", 0, 300),
        ("cnn_dm", 900, None),
        ("cnn_dm", 300, 900),
        scripts=(("race", "--race", 1, 32, 4), ("gains", "--rows", 24)),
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
LONG_TEXTS = ("en-de", "continuations", "en-fr")


def measure(data: Path, work: Path, threads: int) -> None:
    for name, task in TASKS.items():
        (folder := work / name).mkdir(parents=True, exist_ok=True)
        bundle, test = folder / name, _cut(data, task.test, folder / "test.jsonl")
        if not bundle.exists():
            files = ["--data", _cut(data, task.data, folder / "data.jsonl")]
            if task.calibration:
                calibration = _cut(data, task.calibration, folder / "calibration.jsonl")
                files += ["--calibration-data", calibration]
            offramp("export", task.model, bundle, *files, *task.flags, "--threads", threads)
        offramp("inspect", bundle)
        offramp("evaluate", bundle, "--data", test, "--threads", threads)
        for module, *options in task.scripts:
            options += ["--threads", threads] * (module != "same_tokens")
            options += ["--work", folder] * (module == "race")
            script(f"generators.{module}", bundle, "--heldout", test, *options)
    script(
        "generators.long_text", *(work / name / name for name in LONG_TEXTS), "--threads", threads
    )


def _cut(data: Path, rows: Rows, target: Path) -> Path:
    name, start, stop = rows
    with open_gzip(data / f"{name}.jsonl.gz") as file:
        target.write_bytes(b"".join(file.readlines()[start:stop]))
    return target
