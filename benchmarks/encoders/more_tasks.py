"""The further tasks, and what is measured beside their races."""

import subprocess
import sys

import figures
from encoders import race
from encoders.works import HYPOTHESIS, TOPICS, Work
from harness import HERE, run

import offramp
from offramp.data.rows import Row
from offramp.runtime.inputs.parsing import Text

NAMES = ("wikiqa", "conll", "squad", "long_imdb", "images", "mnli", "toxic", "zero_shot", "bart")
ODD = "🙂 In 東京, Zoë Müller ran a café. "


def as_the_pipeline(work: Work) -> None:
    import transformers

    texts = [row.input.text for row in work.test[: 8 if work.task.heavy else 32]]
    choose = transformers.pipeline("zero-shot-classification", work.model())
    theirs = choose(texts, list(TOPICS), hypothesis_template=HYPOTHESIS)
    pairs = list(zip(offramp.load(work.bundle(), full=True).predict(texts), theirs, strict=True))
    same = sum(a.label == b["labels"][0] for a, b in pairs)
    apart = max(
        abs(a.scores[x] - y)
        for a, b in pairs
        for x, y in zip(b["labels"], b["scores"], strict=True)
    )
    columns = {"same label": "{} of {}", "scores differ by": "{:.0e}"}
    figures.table(
        "Zero-shot against the pipeline", columns, [["--full", (same, len(texts)), apart]]
    )


def compare(work: Work, rounds: int | None) -> None:
    race.compare(work, rounds)
    if work.name in ("zero_shot", "bart"):
        as_the_pipeline(work)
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
