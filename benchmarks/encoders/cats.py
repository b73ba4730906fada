"""The comparison of the CATs paper, in fp32 with every exit live. See docs/benchmarks.md."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import figures
import numpy as np
from encoders.recorded import inconsistent, recorded
from encoders.works import Work

from offramp.calibrate.encoder.recording import Recording
from offramp.calibrate.guarantee import conformal
from offramp.calibrate.guarantee.pvalues import exact, fixed_sequence, p_value
from offramp.calibrate.plan import Exits
from offramp.data.labels import gold_scores
from offramp.graphs.spec import ExitHeads
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.tasks import scores_of

TOLERANCES, DELTA, SPLITS = (0.05, 0.1), exact(0.05), 100
TUNE, CALIBRATION = 0.1, 0.6  # of the held-out rows; the rest are judged
THRESHOLDS = 100

Table = dict[tuple[float, str, str], np.ndarray]


def compare(works: Sequence[Work]) -> None:
    tables = [_table(work) for work in works]
    for tolerance in TOLERANCES:
        columns = {"Rule": "{}"} | {work.task.title: "{:.1f} / {:.1f} / {:.1f}" for work in works}
        keys = (key for key in tables[0] if key[0] == tolerance)
        rows = (
            [*key[1:], *(t[key].tolist() if key in t else None for t in tables)] for key in keys
        )
        figures.table(f"At {tolerance:.0%}", columns, rows)


def _table(work: Work) -> Table:
    """Consistency, accuracy and layers, as means over random splits."""
    bundle, (logits, meta) = open_bundle(work.bundle()), recorded(work, "fp32")
    info, count = bundle.info, len(work.heldout)
    differs = inconsistent(info, logits, logits[-1]).T
    recordings = {"meta": Recording(meta, differs)}
    if info.task != "regression":
        heads = bundle.read(info.heads, ExitHeads).heads.values()
        scaled = logits[:-1] / np.array([head.temperature for head in heads])[:, None, None]
        softmax = scores_of(scaled, "softmax").max(-1).T
        recordings = {"softmax": Recording(softmax, differs), **recordings}
    scores = scores_of(logits, info.activation)
    gold = gold_scores(work.heldout, info.task, info.labels)

    def judged(recording: Recording, exits: Exits, rows: np.ndarray) -> list[float]:
        depths = recording.select(rows).depths(exits)
        found, wanted = scores[depths - 1, rows], gold[rows]
        if info.task == "regression":
            quality = np.corrcoef(found[:, 0], wanted[:, 0])[0, 1]
        else:
            quality = np.mean(found.argmax(1) == wanted.argmax(1))
        return [100 * (1 - differs[rows, depths - 1].mean()), 100 * quality, depths.mean()]

    results, rng = defaultdict(list), np.random.default_rng(0)
    ends = [round(count * share) for share in (TUNE, TUNE + CALIBRATION)]
    for _, tolerance in ((split, t) for split in range(SPLITS) for t in TOLERANCES):
        tune, tested, test = np.split(rng.permutation(count), ends)
        rules = [("original", "", recordings["meta"], {})]
        rules += [
            ("static", rule, recordings["meta"], exits)
            for rule, exits in _static(recordings["meta"].select(tested), tolerance)
        ]
        for name, each in recordings.items():
            chosen = _adaptive(each.select(tune), each.select(tested), tolerance)
            rules += [(name, rule, each, exits) for rule, exits in chosen]
        for name, rule, recording, exits in rules:
            results[tolerance, name, rule].append(judged(recording, exits, test))
    return {key: np.mean(values, 0) for key, values in results.items()}


def _static(tested: Recording, tolerance: float) -> Iterator[tuple[str, Exits]]:
    cuts = [{depth: -1.0} for depth in range(tested.confidence.shape[1], 0, -1)]
    yield "naive", [{}, *(cut for cut in cuts if tested.losses(cut).mean() <= tolerance)][-1]
    yield "Learn-then-Test", _last_to_pass(cuts, tested, tolerance)


def _adaptive(tune: Recording, tested: Recording, tolerance: float) -> Iterator[tuple[str, Exits]]:
    depths = range(1, tested.confidence.shape[1] + 1)
    yield "naive", dict.fromkeys(depths, 1 - tolerance)
    for method in (conformal.independent, conformal.shared):
        found = method(tested.confidence, tested.inconsistent[:, :-1], exact(tolerance))
        yield method.__name__, dict(zip(depths, found, strict=True))
    thresholds = np.quantile(tune.confidence, np.linspace(1, 0, THRESHOLDS))
    path = [dict.fromkeys(depths, threshold) for threshold in thresholds]
    yield "Learn-then-Test", _last_to_pass(path, tested, tolerance)


def _last_to_pass(path: Sequence[Exits], tested: Recording, tolerance: float) -> Exits:
    p_values = (p_value("binomial", tested.losses(x), exact(tolerance), DELTA) for x in path)
    return [{}, *path][fixed_sequence(p_values, DELTA)]
