"""Reranking, entities, answers and images: their rows, and what is measured beside the races."""

import subprocess
import sys
import tarfile
from pathlib import Path

from encoders import race
from encoders.works import Work
from harness import HERE, offramp, run

from offramp.data.rows import Row
from offramp.runtime.inputs import Text

NAMES = ("wikiqa", "conll", "squad")
VIT, EXPORTED_PICTURES = "google/vit-base-patch16-224", 430
ODD = "🙂 In 東京, Zoë Müller ran a café. "


def compare(work: Work, rounds: int | None) -> None:
    offramp("evaluate", work.bundle(), "--data", work.test_file, "--threads", work.threads)
    race.compare(work, rounds)
    if work.name == "squad":  # every other context gets odd characters and further windows
        texts = [row.input for row in work.test[:40]]
        longer = (Text(x.text, ODD * 25 * (n % 2) + x.text_pair) for n, x in enumerate(texts))
        rows = work.write("odd", [Row(x, "", group=str(n)) for n, x in enumerate(longer)])
        answers = work.folder / "full.jsonl"
        line = [sys.executable, "-m", "offramp", "run", work.bundle(), "--full", "--data", rows]
        answers.write_bytes(subprocess.check_output(line))
        run(
            work.peers()[0],
            HERE / "peers/same_answers.py",
            work.model(),
            rows,
            answers,
            figures=True,
        )


def images(data: Path, work: Path, threads: int) -> None:
    folder = work / "images"
    if not (bundle := folder / "offramp-0.1").exists():
        with tarfile.open(data / "imagenet_sample.tar") as archive:
            for number, member in enumerate(archive):  # they come shuffled
                part = "export" if number < EXPORTED_PICTURES else "test"
                archive.extract(member, folder / part, filter="data")
        offramp(
            "export",
            VIT,
            bundle,
            "--data",
            folder / "export",
            "--tolerance",
            0.1,
            "--threads",
            threads,
        )
    offramp("inspect", bundle)
    offramp("evaluate", bundle, "--data", folder / "test", "--threads", threads)
