"""Compares an encoder's results with its original's."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from offramp.calibrate.encoder.backbones import Backbones
from offramp.calibrate.encoder.conditions.classes import by_class, class_losses, classes_of
from offramp.calibrate.encoder.judge import Judge, answers_of, depths_of, differs
from offramp.calibrate.guarantee.sample import Sample
from offramp.calibrate.kinds import plan_of
from offramp.calibrate.plan import ORIGINAL
from offramp.data.labels import gold_scores
from offramp.data.rows import Row
from offramp.evaluate.check import Judged
from offramp.evaluate.comparison import Comparison, Evaluation, Lines
from offramp.evaluate.quality import Closeness, Quality, of_labels, of_rankings, of_vectors
from offramp.graphs.flops import encoder_flops, readout_flops, served_encoder_flops
from offramp.graphs.spec import StudentSpec
from offramp.runtime.bundle.certificate import Certificate, ClassLoss
from offramp.runtime.bundle.files import Bundle
from offramp.runtime.bundle.schema import Document, Kind, Policy
from offramp.runtime.encoder.cascade import last_rows, outcomes
from offramp.runtime.encoder.pipeline import task_of
from offramp.runtime.losses.conditions import kept, watched
from offramp.runtime.losses.custom import Given
from offramp.runtime.losses.table import certified_loss
from offramp.runtime.tasks import Task

LISTED = 30  # labels in the report, the worst kept first
METRICS = {"mrr": "MRR", "ndcg@10": "nDCG@10"}


class LabelCount(Document):
    label: str
    given: int  # inputs to which the original gives it
    kept: int  # of those
    gained: int  # other inputs to which the bundle gives it


class EncoderEvaluation(Evaluation):
    loss: str  # its name
    graded: bool  # False: it is 0 or 1
    disagreements: int  # rows with any loss
    disagreement: float  # the mean loss
    reruns: int  # inputs that ended in doubt, and were run again
    unfamiliar: int  # inputs that the gate sent to the finest tier
    flops_saved: float
    quality: Quality | None
    ranking: tuple[Quality, ...]  # a reranker's MRR and nDCG, where its documents have labels
    vectors: Closeness | None
    by_class: tuple[ClassLoss, ...]  # by the original's label
    labels: tuple[LabelCount, ...]  # those that either gives

    def lines(self) -> Lines:
        interval, standing = self.standing(".2%", f"{self.tolerance * 100:g}%")
        unit = "queries" if self.loss in ("order", "top_k") else "rows"
        counted = f"{self.disagreements:,} of {self.rows:,} {unit}{' have any' * self.graded}"
        name = "Mean loss" if self.graded else "Disagreement"
        found = [
            (name, f"{self.disagreement:.2%} ({counted}; {interval}), {standing}"),
            ("Mean depth", f"{self.mean_depth:.2f} of {self.num_layers} layers"),
            *[("Rerun", f"{self.reruns:,} of {self.rows:,} {unit}")] * bool(self.reruns),
            *[("Unfamiliar", f"{self.unfamiliar:,} of {self.rows:,} {unit}")]
            * bool(self.unfamiliar),
            ("FLOPs saved", f"{self.flops_saved:.1%}"),
        ]
        for each in sorted(self.labels, key=lambda x: x.kept / max(x.given, 1))[:LISTED]:
            counts = f"kept on {each.kept:,} of {each.given:,} rows, gained on {each.gained:,}"
            found.append(("Label", f"{each.label}: {counts}"))
        if near := self.vectors:
            found.append(
                ("Cosine", f"{near.mean_cosine:.4f} on average, {near.least_cosine:.4f} at least")
            )
            if (overlap := near.neighbour_overlap) is not None:
                found.append(
                    ("Neighbours", f"{overlap:.1%} of the original's ten nearest are found")
                )
        for quality in filter(None, (self.quality, *self.ranking)):
            style = ".2%" if quality.metric == "accuracy" else ".4f"
            scores = quality.served, quality.original
            served, original = ("undefined" if x is None else format(x, style) for x in scores)
            text = f"{served} served, {original} original, on {quality.rows:,} labelled {unit}"
            found.append((METRICS.get(quality.metric, quality.metric.capitalize()), text))
        return found


class EncoderComparison(Comparison):
    def __init__(
        self, bundle: Bundle, policy: Policy, certificate: Certificate, rows: list[Row], loss: Given
    ) -> None:
        super().__init__()
        self._bundle, self._backbones, self._plan = (
            bundle,
            Backbones(bundle),
            plan_of(bundle, policy),
        )
        self._certificate, self._loss = (
            certificate,
            certified_loss(bundle.info.task, certificate, loss),
        )
        self.loss_name, self.graded = self._loss.name, self._loss.graded
        self._task = task = task_of(bundle, policy.top_k, policy)
        self._gold = gold_scores(rows, bundle.info.task, task.labels) if task.labelled else None
        if certificate.conditional and all(row.label is None for row in rows):
            self.lacking = "labels"
        self._judged: list[Judged] = []
        self._served: list[Any] = []  # this and the next: what `quality.py` reads of each result
        self._original: list[Any] = []
        self._given, self._lost, self._gained = (Counter[str]() for _ in range(3))  # by label
        self._policy, self._reruns, self._unfamiliar = policy, 0, 0
        name = policy.student and bundle.info.student
        self._student = bundle.read(name, StudentSpec) if name else None
        # The lengths of all rows, of those that the student read, and of the finest tier's.
        self._lengths, self._studied, self._finest = list[int](), list[int](), list[int]()
        self._chained: list[int] = []  # each row's depth in the chain with exits

    def add(self, served: Any, original: Any, rows: Sequence[Row], batch_size: int) -> None:
        task = self._task
        items = [task.encode_for_test(row.input, row.where) for row in rows]
        ours, theirs = (outcomes(x.chain, task, items, batch_size) for x in (served, original))
        judge = Judge(task, self._loss, items, theirs)
        results = [judge.result(index, outcome) for index, outcome in enumerate(ours)]
        for row, classes, *pair in zip(
            rows, classes_of(task, judge.results), results, judge.results, strict=True
        ):
            further, labels = watched(self._certificate, task, *pair), kept(task, *pair)
            self._judged.append(Judged(row, loss := self._loss(*pair), classes, further))
            self._gained.update(gained := kept(task, *pair[::-1]).given - labels.given)
            if loss or labels.lost or gained:
                ours_shown, theirs_shown = (each and each.to_dict() for each in pair)
                self.differing.append((row, ours_shown, theirs_shown))
            self._given.update(labels.given)
            self._lost.update(labels.lost)
        self._served += _for_quality(task, results)
        self._original += _for_quality(task, judge.results)
        self.depths += depths_of(ours).tolist()
        for item, outcome in zip(items, ours, strict=True):
            apart = outcome.unfamiliar and bool(self._policy.gate and self._policy.gate.graph)
            finest = last_rows(outcome, task.info.num_layers) if outcome.rerun or apart else []
            self._lengths += [len(row.ids) for row in item.rows]
            self._chained += [0 if apart else depth for depth in outcome.depths]
            self._finest += [len(item.rows[row].ids) for row in finest]
            self._studied += [
                len(x.ids) for x in task.distinct_rows(item) if not outcome.unfamiliar
            ]
            self._unfamiliar += outcome.unfamiliar
            self._reruns += outcome.rerun
            self.truncated += item.truncated

    def losses(self) -> tuple[list[float], list[Judged]]:
        judged, gold = self._judged, self._gold
        if gold is not None and self._certificate.conditional:
            wrong = differs(self._bundle.info.task, np.array(self._original), gold)
            judged = [judged[i] for i in np.flatnonzero(~np.isnan(gold[:, 0]) & ~wrong)]
        return [each.loss for each in self._judged], judged

    def evaluation(self, **shared: Any) -> EncoderEvaluation:
        info, task, backbones = self._bundle.info, self._task, self._backbones
        rows, losses, classes, _ = zip(*self._judged, strict=True)
        both, every = (self._served, self._original), np.arange(len(rows))
        lengths, depths, again = map(np.array, (self._lengths, self._chained, self._finest))
        with self._bundle.using_specs():
            whole, own = backbones.spec(ORIGINAL), backbones.spec(self._plan)
            flops = served_encoder_flops(own, backbones.heads(self._plan), lengths, depths)
            flops += served_encoder_flops(whole, {}, again, np.full(len(again), info.num_layers))
            flops += readout_flops(self._student, np.array(self._studied)) if self._student else 0
            saved = 1 - flops / encoder_flops(whole, lengths)
        parts = by_class(Sample(every, every, False), task, classes)
        return EncoderEvaluation(
            **shared,
            loss=self.loss_name,
            graded=self.graded,
            disagreements=int(np.count_nonzero(losses)),
            disagreement=float(np.mean(losses)),
            reruns=self._reruns,
            unfamiliar=self._unfamiliar,
            flops_saved=saved,
            quality=None if self._gold is None else of_labels(info.task, *both, self._gold),
            ranking=of_rankings(rows, *both) if info.kind is Kind.QUERIES else (),
            vectors=of_vectors(*map(np.array, both)) if info.vectors else None,
            by_class=tuple(class_losses(parts, np.array(losses))),
            labels=tuple(
                LabelCount(
                    label=label,
                    given=given,
                    kept=given - self._lost[label],
                    gained=self._gained[label],
                )
                for label in task.promised
                if (given := self._given[label]) or self._gained[label]
            ),
        )


def _for_quality(task: Task, results: list[Any]) -> list[Any]:
    if task.info.vectors:
        zeros = [0.0] * task.info.num_outputs
        return [np.array(each.embedding if each else zeros, np.float32) for each in results]
    if task.labelled:
        return list(answers_of(task, results))
    return results if task.kind is Kind.QUERIES else []
