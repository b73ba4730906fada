"""Certifies thresholds on bundles that were exported for labels, and measures a slim copy."""

import shutil
import subprocess
import sys
from statistics import median

import figures
import numpy as np
from encoders.works import Work

import offramp
from offramp import api
from offramp.calibrate.kinds import plan_of
from offramp.runtime.bundle.files import open_bundle

# The comments are mild, so theirs are low: about 5% and 3% of the fit rows pass.
THRESHOLDS = {"sst2": {"NEGATIVE": 0.99}, "moderation": {"toxic": 0.1, "insult": 0.01}}
LOADS = 5
TIMED_LOAD = """
import sys, time
from offramp import load
start = time.perf_counter()
load(sys.argv[1], threads=int(sys.argv[2]))
print(time.perf_counter() - start)
"""


def thresholds(work: Work) -> None:
    """On the test rows, beside the same rule applied to the bundle that promises labels."""
    limits, bundle = THRESHOLDS[work.name], work.folder / "thresholds"
    if not bundle.exists():
        flags = [x for label, least in limits.items() for x in ("--threshold", f"{label}={least}")]
        work.recalibrate(bundle, *flags)
    texts = [row.input.text for row in work.test]

    def decided(root: object, full: bool = False) -> tuple[np.ndarray, list[int]]:
        with offramp.load(root, full=full, threads=work.threads) as model:
            results = model.predict(texts)
        above = [[x.scores[label] > least for label, least in limits.items()] for x in results]
        return np.array(above), [each.exit_layer for each in results]

    original, lines = decided(bundle, full=True)[0], []
    for name, root in (("labels", work.bundle()), ("thresholds", bundle)):
        (served, depths), opened = decided(root), open_bundle(root)
        policy, certificate = opened.target("cpu")
        kept = ", ".join(
            f"{a} of {b}" for a, b in zip((served & original).sum(0), original.sum(0), strict=True)
        )
        speed = certificate.speed
        judged = (served != original).any(1).mean(), kept, np.mean(depths)
        lines.append(
            [name, str(plan_of(opened, policy)), *judged, speed.reference_ms / speed.served_ms]
        )
    columns = {"serves": "{}", "decisions that differ": "{:.1%}", "kept above": "{}"}
    columns |= {"layers": "{:.2f}", "over fp32": "{:.2f}x"}
    figures.table(f"{work.task.title}, thresholds, {len(texts)} rows", columns, lines)


def slim(work: Work) -> None:
    whole, copy = work.bundle(), work.folder / "slim"
    shutil.rmtree(copy, ignore_errors=True)
    api.slim(whole, copy)
    seconds: dict[object, list[float]] = {whole: [], copy: []}
    for root in [whole, copy] * LOADS:
        line = [sys.executable, "-c", TIMED_LOAD, root, str(work.threads)]
        seconds[root].append(float(subprocess.check_output(line)))
    texts = [row.input.text for row in work.test]
    answers = {root: offramp.load(root, threads=work.threads).predict(texts) for root in seconds}
    lines = [
        [
            name,
            open_bundle(root).size / 1e6,
            median(seconds[root]),
            (sum(a == b for a, b in zip(answers[root], answers[whole], strict=True)), len(texts)),
        ]
        for name, root in (("whole", whole), ("slim", copy))
    ]
    columns = {"MB": "{:.0f}", "seconds to load": "{:.2f}", "same results": "{} of {}"}
    figures.table(f"{work.task.title}, slim", columns, lines)
