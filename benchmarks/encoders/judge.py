"""A chat model as a classifier: its race, its accuracy, and how well each layer's head agrees."""

import sys
from contextlib import ExitStack

import figures
import numpy as np
from encoders.works import VERDICTS, Work
from generators.race import converted
from harness import race, start

from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.plan import Plan
from offramp.calibrate.settings import Settings
from offramp.runtime.bundle.files import open_bundle

BATCH_SIZES, BATCHED_TURN = (1, 16), 64


def compare(work: Work, rounds: int | None) -> None:
    bundle, rows = work.bundle(), work.test[: work.task.raced]
    bench = EncoderWorkbench(open_bundle(bundle), Settings(threads=work.threads))
    items = bench.encode(rows)
    original = [each.label for each in bench.original(items, "The original").results]
    gold = [str(row.label).title() for row in rows]
    print(f"The original is right on {np.equal(original, gold).mean():.1%} of {len(rows)} rows")
    heads = bench.every_head(Plan("int8")).trace([item.rows[0] for item in items], 16)
    agreeing = (
        np.equal(np.take(bench.task.labels, x["logits"].argmax(1)), original).mean() for x in heads
    )
    figures.table(
        f"{work.task.title}, by layer",
        {"agrees": "{:.0%}"},
        [[str(n), x] for n, x in enumerate(agreeing, 1)],
    )

    folder, gguf = converted(work.model(), work.root, True)
    peers = {
        "CTranslate2 int8": ["ctranslate2-judge", bundle, folder, *VERDICTS],
        "llama.cpp Q8_0": ["llama.cpp-judge", bundle, gguf, *VERDICTS],
    }
    texts, lines = [row.input.text for row in rows], []
    with ExitStack() as stack:
        systems = (peers | {"offramp": ["offramp", bundle, "cpu"]}).items()
        workers = {
            n: stack.enter_context(start(work.threads, sys.executable, *x)) for n, x in systems
        }
        for size in BATCH_SIZES:
            entrants = {name: (worker, size) for name, worker in workers.items()}
            turn = work.task.turn if size == 1 else BATCHED_TURN
            ms, results = race(entrants, texts, rounds or work.task.rounds, turn)
            for name, found in results.items():
                differs = np.not_equal([each["label"] for each in found], original).mean()
                gain = min(ms[peer] for peer in peers) / ms[name]
                lines.append([f"{name}, batch {size}", ms[name], gain, differs])
    columns = {"ms a row": "{:.1f}", "vs the fastest peer": "{:.2f}x", "differs": "{:.1%}"}
    figures.table(f"{work.task.title}, {len(rows)} rows", columns, lines)
