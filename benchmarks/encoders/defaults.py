"""Measures what the default promise costs, against one that is about the answer alone."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import figures
from encoders.works import UNPRUNED, Work

import offramp
from offramp import api
from offramp.calibrate.timing import interleaved

NAMES = "sst2", "wikiqa" + UNPRUNED
TIMED = 128  # held-out inputs


def waived(work: Work) -> Path:
    """A copy whose promise leaves out the scores, the labels and all places but the first."""
    if not (bundle := work.folder / "waived").exists():
        first_place = ("--top-k", 1) if work.name == "wikiqa" else ()
        work.recalibrate(bundle, "--margin", 1, "--label-tolerance", 1, *first_place)
    return bundle


def compare(works: Sequence[Work]) -> None:
    lines = []
    for work in works:
        roots = {"default": work.bundle(), "waived": waived(work)}
        load = partial(offramp.load, threads=work.threads)
        runs = {name: partial(load(root).predict, batch_size=1) for name, root in roots.items()}
        runs["fp32"] = partial(load(work.bundle(), full=True).predict, batch_size=1)
        if work.name == "wikiqa":  # or the original would answer in its place
            runs["waived"] = partial(runs["waived"], top_k=1)
        ms = interleaved(runs, [row.input for row in work.test[:TIMED]], 1, work.task.title)
        found = [api.evaluate(x, work.test_file, threads=work.threads) for x in roots.values()]
        lines.append(
            [
                work.task.title,
                found[0].tolerance,
                tuple(ms["fp32"] / ms[name] for name in roots),
                (*(each.mean_depth for each in found), found[0].num_layers),
                (*(each.disagreement for each in found), found[0].rows),
            ]
        )
    columns = {"tolerance": "{:.0%}", "over fp32": "{:.2f}, {:.2f}"}
    columns |= {"layers": "{:.2f}, {:.2f} of {}", "mean loss": "{:.3f}, {:.3f} on {:,}"}
    figures.table("The default promise, and the answer alone", columns, lines)
