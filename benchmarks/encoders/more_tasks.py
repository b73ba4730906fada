"""The further tasks, and what is measured beside their races."""

import subprocess
import sys

from encoders import race
from encoders.works import Work
from harness import HERE, run

from offramp.data.rows import Row
from offramp.runtime.inputs import Text

NAMES = ("wikiqa", "conll", "squad", "long_imdb", "images", "mnli", "toxic")
ODD = "🙂 In 東京, Zoë Müller ran a café. "


def compare(work: Work, rounds: int | None) -> None:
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
