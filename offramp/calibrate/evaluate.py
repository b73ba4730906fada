"""Compares what a bundle serves with its reference, on a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from offramp.calibrate.check import Check, Judged, monitored
from offramp.calibrate.encoder.backbones import Backbones, plan_of
from offramp.calibrate.encoder.classes import by_class, class_losses, classes_of
from offramp.calibrate.encoder.judge import Judge, answers_of, depths_of
from offramp.calibrate.generation.evaluate import TextEvaluation, evaluate_texts
from offramp.calibrate.losses import differs
from offramp.calibrate.plan import ORIGINAL
from offramp.calibrate.pvalues import binomial_interval, mean_interval
from offramp.calibrate.quality import Closeness, Quality, of_labels, of_rankings, of_vectors
from offramp.calibrate.sample import Sample
from offramp.data.formats import rereadable
from offramp.data.labels import gold_scores
from offramp.data.ledger import Ledger
from offramp.data.rows import Row, Source, read_rows
from offramp.data.units import SEED
from offramp.graphs.flops import original_flops, served_flops
from offramp.progress import bar
from offramp.runtime import canaries
from offramp.runtime.backends import BACKENDS, CPU
from offramp.runtime.bundle import AnyBundle, Bundle, GeneratorBundle, read_manifest, reading
from offramp.runtime.certificate import ClassLoss
from offramp.runtime.encoder_pipeline import EncoderPipeline, task_of
from offramp.runtime.errors import OfframpError, look_up
from offramp.runtime.loop import Chain
from offramp.runtime.losses import Given, Loss, certified_loss
from offramp.runtime.pipelines import require_count, thread_count
from offramp.runtime.schema import Document
from offramp.runtime.targets import as_served
from offramp.runtime.tasks import Task
from offramp.runtime.tracker import last_rows, outcomes

CONFIDENCE = 0.95
CHUNK = 256


class Evaluation(Document):
    rows: int
    loss: str  # its name
    graded: bool  # False: it is 0 or 1
    disagreements: int  # rows with any loss
    disagreement: float  # the mean loss
    interval: tuple[float, float]
    interval_confidence: float
    tolerance: float
    comparable: bool  # False: the tolerance bounds another average than that over these rows
    num_layers: int
    mean_depth: float
    exits: dict[int, int]  # rows by exit layer
    reruns: int  # inputs that ended in doubt, and were run again
    flops_saved: float
    truncated: int
    seen: int  # rows that the bundle was fitted or calibrated on
    quality: Quality | None
    ranking: tuple[Quality, ...]  # a reranker's MRR and nDCG, where its documents have labels
    vectors: Closeness | None
    by_class: tuple[ClassLoss, ...]  # by the original's label
    check: Check | None


def evaluate(
    root: Path,
    data: Source,
    columns: Mapping[str, str],
    backend: str = "cpu",
    threads: int | None = None,
    batch_size: int = 32,
    distance: Given = None,
    check: bool = False,
) -> Evaluation | TextEvaluation:
    look_up(BACKENDS, backend, "backend")
    Bundle(root, read_manifest(root)).require_whole()  # before standard input is waited for
    count = thread_count(threads)
    options = backend, count, require_count("batch_size", batch_size), distance, check
    data = rereadable(data)

    def of(bundle: AnyBundle) -> Evaluation | TextEvaluation:
        rows = list(read_rows(data, columns, bundle.info.kind))
        bundle = as_served(bundle, backend, count)
        if isinstance(bundle, GeneratorBundle):
            return evaluate_texts(bundle, rows, *options)
        return _evaluate_encoder(bundle, rows, *options)

    return reading(root, of)


def _evaluate_encoder(
    bundle: Bundle,
    rows: Sequence[Row],
    backend: str,
    threads: int,
    batch_size: int,
    distance: Given,
    check: bool,
) -> Evaluation:
    """It reads all that it needs of the bundle first, since a writer may replace that meanwhile."""
    info, (policy, certificate) = bundle.info, bundle.target(backend)
    ledger, backbones = bundle.read(bundle.manifest.ledger, Ledger), Backbones(bundle)
    loss = certified_loss(info.task, certificate, distance)
    task = task_of(bundle, policy.top_k, policy)
    gold = gold_scores(rows, info.task, task.labels) if task.labelled else None
    if check and loss.name != certificate.loss:
        raise OfframpError(f"--check tests the promise, whose loss is {certificate.loss}")
    if check and certificate.conditional and all(row.label is None for row in rows):
        raise OfframpError(
            "the rows have no labels, and this bundle's promise needs them for --check"
        )
    pipeline = EncoderPipeline(bundle, policy, BACKENDS[backend], threads)
    canaries.checked(certificate, pipeline, bundle)
    run = _run_both(pipeline, CPU.chain(bundle, bundle.reference, threads), loss, rows, batch_size)

    losses = np.array(run.losses)
    lengths, depths, counted = np.array(run.lengths), np.array(run.depths), np.arange(len(rows))
    classes = class_losses(by_class(Sample(counted, counted, False), task, run.classes), losses)
    quality, vectors, ranks = None, None, info.kind == "queries"
    if info.vectors:
        vectors = of_vectors(np.array(run.served), np.array(run.original))
    if gold is not None:
        original = np.array(run.original)
        quality = of_labels(info.task, np.array(run.served), original, gold)
        if certificate.conditional:
            counted = counted[~np.isnan(gold[:, 0]) & ~differs(info.task, original, gold)]
    judged = [Judged(rows[i], run.losses[i], run.classes[i]) for i in counted.tolist()]
    changed = int(np.count_nonzero(losses))
    with bundle.using_specs():
        plan, spec, again = plan_of(policy), backbones.spec(ORIGINAL), np.array(run.rerun_lengths)
        flops = served_flops(backbones.spec(plan), backbones.heads(plan), lengths, depths)
        flops += served_flops(spec, {}, again, np.full(len(again), info.num_layers))
        saved = 1 - flops / original_flops(spec, lengths)
    return Evaluation(
        rows=len(rows),
        loss=loss.name,
        graded=loss.graded,
        disagreements=changed,
        disagreement=float(losses.mean()),
        interval=mean_interval(np.random.default_rng(SEED).permutation(losses), CONFIDENCE)
        if loss.graded
        else binomial_interval(changed, len(rows), CONFIDENCE),
        interval_confidence=CONFIDENCE,
        tolerance=certificate.tolerance,
        comparable=certificate.bounds_row_mean and loss.name == certificate.loss,
        num_layers=info.num_layers,
        mean_depth=float(depths.mean()),
        exits={depth: int((depths == depth).sum()) for depth in (*plan.depths, info.num_layers)},
        reruns=run.reruns,
        flops_saved=saved,
        truncated=run.truncated,
        seen=ledger.count_seen(rows),
        quality=quality,
        ranking=of_rankings(rows, run.served, run.original) if ranks else (),
        vectors=vectors,
        by_class=tuple(classes),
        check=monitored(certificate, ledger, judged) if check else None,
    )


@dataclass
class _Run:
    losses: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # this and the next are of each row of tokens
    depths: list[int] = field(default_factory=list)
    served: list[Any] = field(default_factory=list)  # what `quality.py` reads of each result
    original: list[Any] = field(default_factory=list)
    classes: list[tuple[str, ...]] = field(default_factory=list)
    rerun_lengths: list[int] = field(default_factory=list)
    reruns: int = 0
    truncated: int = 0


def _run_both(
    pipeline: EncoderPipeline, reference: Chain, loss: Loss, rows: Sequence[Row], batch_size: int
) -> _Run:
    run, task = _Run(), pipeline.task
    with bar("Running both models", len(rows)) as progress:
        for start in range(0, len(rows), CHUNK):
            items = [
                task.encode_for_test(row.input, row.where) for row in rows[start : start + CHUNK]
            ]
            ours, theirs = (
                outcomes(x, task, items, batch_size) for x in (pipeline.chain, reference)
            )
            judge = Judge(task, loss, items, theirs)
            results = [judge.result(index, outcome) for index, outcome in enumerate(ours)]
            run.losses += map(loss, results, judge.results)
            run.served += _kept(task, results)
            run.original += _kept(task, judge.results)
            run.classes += classes_of(task, judge.results)
            run.lengths += [len(row.ids) for item in items for row in item.rows]
            run.depths += depths_of(ours).tolist()
            for item, outcome in zip(items, ours, strict=True):
                again = last_rows(outcome, task.info.num_layers) if outcome.rerun else []
                run.rerun_lengths += [len(item.rows[row].ids) for row in again]
                run.reruns += outcome.rerun
            run.truncated += sum(item.truncated for item in items)
            progress.update(len(items))
    if not run.depths:
        raise OfframpError("no row has a context")
    return run


def _kept(task: Task, results: list[Any]) -> list[Any]:
    if task.info.vectors:
        zeros = [0.0] * task.info.num_outputs
        return [np.array(each.embedding if each else zeros, np.float32) for each in results]
    if task.labelled:
        return list(answers_of(task, results))
    return results if task.kind == "queries" else []
