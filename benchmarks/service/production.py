"""The SST-2 bundle as a service: soak, server, drift and crashes. See docs/benchmarks.md."""

import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

import figures
import numpy as np
from encoders.works import Work
from harness import run, script
from service import crashes, serving

import offramp
from offramp.data.rows import read_rows
from offramp.runtime.audit.monitor import Monitor

REQUESTS, KILLS, FULL_DISKS = 100_000, 20, 5
LOOSE = 0.05  # the tolerance of the soak and the drift
SIMULATED_RUNS, SIMULATED_AUDITS = 1000, 20_000


def soak(work: Work, _: Path) -> None:
    script("service.soak", work.bundle(LOOSE), work.test_file, REQUESTS, work.threads)


def serve(work: Work, _: Path) -> None:
    serving.report(work.bundle(), [row.input.text for row in work.test], work.threads)


def drift(work: Work, data: Path) -> None:
    """Every request is audited, so that a stream's few hundred rows are enough."""
    questions = dict.fromkeys(row.input.text for row in read_rows(data / "wikiqa.jsonl.gz", {}))
    streams = {"SST-2": [row.input.text for row in work.test], "WikiQA's questions": [*questions]}
    bundle, tolerance = work.bundle(LOOSE), work.task.tolerances[0]
    rows = []
    for title, texts in streams.items():
        audit = offramp.Audit(1, on_alarm="log")  # so that the whole stream is audited
        with offramp.load(bundle, threads=work.threads, audit=audit) as model:
            alarm = "none"
            for text in random.Random(0).sample(texts, len(texts)):
                model.submit(text).result()
                while model.audit.pending:
                    time.sleep(0.001)
                if model.audit.alarmed and alarm == "none":
                    alarm = model.audit.audits
            rows.append([title, model.audit.audits, model.audit.mean_loss, alarm])
    columns = {"Audits": "{}", "Disagreement": "{:.1%}", "Alarm at audit": "{}"}
    figures.table("Audited stream", columns, rows)
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(SIMULATED_RUNS):
        monitor, losses = Monitor(tolerance), (rng.random(SIMULATED_AUDITS) < tolerance).tolist()
        alarms += any(monitor.update(loss) or monitor.alarmed for loss in losses)
    print(
        f"\nAt a loss of exactly {tolerance:g}, {alarms} of {SIMULATED_RUNS:,} simulated runs of "
        f"{SIMULATED_AUDITS:,} audits raise the alarm."
    )


def crash(work: Work, _: Path) -> None:
    """On a tiny random BERT, since fifty runs with a real one would take hours."""
    import transformers

    source, bundle = work.folder / "tiny", work.folder / "tiny-bundle"
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(num_hidden_layers=3, initializer_range=0.2, **sizes)
    transformers.set_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(source)
    transformers.AutoTokenizer.from_pretrained(work.model()).save_pretrained(source)
    options = ["--data", work.write("few", work.test[:90]), "--tolerance", 0.1, "--threads", 1]
    run(sys.executable, "-m", "offramp", "export", source, bundle, *options)
    for command in (["export", source, crashes.HERE], ["calibrate", crashes.HERE]):
        command += options
        print(f"\n{command[0]}, killed: {dict(crashes.killed(bundle, command, KILLS))}")
        print(f"{command[0]}, disk full: {crashes.disk_full(bundle, command, FULL_DISKS)}")


SECTIONS: dict[str, Callable[[Work, Path], None]] = {
    "soak": soak,
    "serve": serve,
    "drift": drift,
    "crashes": crash,
}
