"""An encoder's calibration: record, choose, confirm on the real chain, and write."""

from dataclasses import replace

import numpy as np

from offramp import store
from offramp.calibrate import bucketed, timing
from offramp.calibrate.classes import class_losses, far_above, require_rows
from offramp.calibrate.confirm import confirm
from offramp.calibrate.judge import logits_of
from offramp.calibrate.losses import differs
from offramp.calibrate.methods import FAILED, NONE_FASTER, Sample, certified, make_sample
from offramp.calibrate.promise import no_promise, notes, promise, query_notes
from offramp.calibrate.record import circumstances, row_counts
from offramp.calibrate.search import REFERENCE
from offramp.calibrate.target import artifacts, write_target
from offramp.calibrate.workbench import Workbench
from offramp.data.labels import by_name, gold_scores, names_of
from offramp.data.ledger import Ledger
from offramp.data.splits import Splits
from offramp.runtime import canaries
from offramp.runtime.backends import CPU
from offramp.runtime.certificate import Certificate
from offramp.runtime.errors import OfframpError
from offramp.runtime.tasks import ONE_LABEL, scores_of


def certify_encoder(bench: Workbench, splits: Splits) -> Certificate:
    bundle, settings, info = bench.bundle, bench.settings, bench.bundle.info
    rows = splits.calibration_rows
    gold = gold_scores(rows, info.task, info.labels) if settings.conditional else None
    tune_items, items = bench.encode(splits.tune), bench.encode(rows)

    tune, _ = bench.record(tune_items, "Running the tune rows")
    costs = timing.measure_costs(bench, tune_items)
    replays = bench.backend is CPU or settings.method != "ltt"
    if replays:
        recorded, judge = bench.record(items, "Running the calibration rows")
    else:
        judge = bench.original(items)
    bench.release()
    eligible = np.ones(len(rows), bool)
    if gold is not None:
        scores = scores_of(logits_of(judge.original), info.activation)
        eligible = ~differs(info.task, by_name(scores, info.labels), gold)
    sample = make_sample([len(u) for u in splits.calibration], eligible, splits.grouped, settings)
    if len(sample) < (needed := settings.needed(splits.grouped)):
        raise OfframpError(
            f"too few rows: the original is right on {len(sample):,} calibration rows, and "
            f"--conditional at this tolerance needs at least {needed:,}"
        )

    labels, parts = names_of(info.labels) if info.task in ONE_LABEL else (), tuple[Sample, ...]()
    if labels:
        chosen = by_name(logits_of(judge.original), info.labels).argmax(1)
        parts = sample.by_class(chosen, len(labels))
    if settings.per_class:
        require_rows(parts, labels, needed)
        sample = replace(sample, parts=parts)

    if replays:
        passed, reason = certified(tune, recorded, costs, sample, settings)
        served = confirm(bench, passed, recorded, judge, sample)
    else:
        path = bucketed.timed_path(bench, tune, costs, tune_items)
        served = bucketed.last_to_pass(bench, path, judge, sample)
        reason = FAILED if path else NONE_FASTER
    is_certified = served.candidate != REFERENCE
    tested = is_certified and settings.method == "ltt"
    ledger = bundle.read(bundle.manifest.ledger, Ledger)
    counts = row_counts(ledger, splits, len(sample), items)
    classes = class_losses(parts, labels, served.losses)
    policy_file = store.put(bundle.folder, f"policy.{settings.backend}.*.json", served.policy)
    certificate = Certificate(
        promise=promise(settings, bench.loss, splits) if is_certified else no_promise(reason),
        certified=is_certified,
        loss=bench.loss.name,
        margin=bench.margin,
        test=settings.test(splits.grouped) if tested else None,
        p_value=sample.p_value(served.losses, settings) if tested else None,
        observed_loss=float(sample.losses(served.losses).mean()),
        mean_depth=float(served.depths.mean()),
        precision=served.policy.precision,
        exits=tuple(served.candidate.exits),
        rows=counts,
        speed=timing.measure_speed(
            bench, served.policy, [r.input for r in splits.tune], tune_items
        ),
        settings={"max_length": info.tokenization.max_length}
        | ({"top_k": settings.top_k} if settings.top_k else {}),
        artifacts=artifacts(bundle, policy_file, served.policy.graphs),
        canaries=canaries.record(bench.predictor(served.policy), info.pairs, settings.backend),
        notes=notes(counts, served.candidate, splits, info.tokenization.max_length)
        + query_notes(splits, settings.top_k)
        + far_above(classes, settings.tolerance),
        by_class=tuple(classes) if settings.per_class else (),
        **circumstances(settings, splits),
    )
    write_target(bundle, policy_file, certificate, ledger.with_calibration(rows))
    return certificate
