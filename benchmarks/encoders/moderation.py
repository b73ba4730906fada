"""Exports toxic-bert with default options on mild traffic, and counts the labels that it keeps."""

from collections import Counter
from statistics import fmean

import figures
from encoders import abuse
from encoders.works import Work

import offramp

ABUSIVE = 600  # texts


def measure(work: Work) -> None:
    bundle, threads, traffic = work.bundle(), work.threads, [row.input.text for row in work.test]
    served, original = (offramp.load(bundle, full=x, threads=threads) for x in (False, True))
    labels, lines = list(original.predict("")[0].scores), []
    for name, rows in ("traffic", traffic), ("abusive", abuse.comments(ABUSIVE, 1)):
        ours, theirs = served.predict(rows), original.predict(rows)
        given = Counter(label for each in theirs for label in each.labels)
        both = list(zip(ours, theirs, strict=True))
        kept = Counter(label for a, b in both for label in {*a.labels} & {*b.labels})
        lines.append(
            [
                f"{len(rows):,} {name}",
                fmean(bool(each.labels) for each in theirs),
                fmean(a.labels != b.labels for a, b in both),
                fmean(each.exit_layer for each in ours),
                fmean(each.exit_layer == 0 for each in ours),
                *((kept[label], given[label]) for label in labels),
            ]
        )
    columns = {
        "flagged": "{:.1%}",
        "differ": "{:.1%}",
        "layers": "{:.2f}",
        "by the student": "{:.0%}",
    }
    figures.table("toxic-bert, held out", columns | dict.fromkeys(labels, "{} of {}"), lines)
