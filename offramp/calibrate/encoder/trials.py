"""An encoder's trials. One pass with every head is recorded, and stands in for any set of exits."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from offramp.calibrate import timing
from offramp.calibrate.encoder import costs
from offramp.calibrate.encoder.classes import (
    by_class,
    class_losses,
    classes_of,
    far_above,
    require_rows,
)
from offramp.calibrate.encoder.judge import Judge, answers_of, count_rows, depths_of
from offramp.calibrate.encoder.recording import Costs, Heads, Recording, at_depth, recording_of
from offramp.calibrate.encoder.reruns import Reruns
from offramp.calibrate.encoder.workbench import BATCH_SIZE, Workbench
from offramp.calibrate.levers import rerun
from offramp.calibrate.losses import differs
from offramp.calibrate.plan import ORIGINAL, Estimate, Plan
from offramp.calibrate.promise import promise, query_notes
from offramp.calibrate.sample import Sample
from offramp.calibrate.trials import Run, Served, Trials
from offramp.data.labels import gold_scores
from offramp.data.rows import Row
from offramp.data.splits import Splits
from offramp.progress import bar
from offramp.runtime.batches import MAX_BATCH_TOKENS, PackedRunner
from offramp.runtime.certificate import Certificate
from offramp.runtime.curves import confidences
from offramp.runtime.engine import Array
from offramp.runtime.errors import OfframpError
from offramp.runtime.loading import MAX_BATCH
from offramp.runtime.loop import Chain
from offramp.runtime.tracker import Outcome

SPEED_TOKENS = 3_000
RUN_ALONE = 64  # of the served plan's rows, to show that batching changes nothing
SAME_LOSS = 1e-3  # a user's loss may read the scores
ROUNDING_SHARE = 0.002  # of rows may sit so near a threshold that rounding moves them


class EncoderTrials(Trials):
    least_gain = 1.01
    reach = 1.0  # by how much a rerun may divide a loss

    def __init__(
        self, bench: Workbench, rows: Sequence[Row], name: str, tune: "EncoderTrials | None" = None
    ) -> None:
        """Where these are the calibration rows, `tune` has those that curves are fitted on."""
        # On a GPU a result moves with its batch bucket, and with how layers are merged. There the
        # recording only guides the search, and each plan is tested on its own engines.
        replays = not bench.backend.row_buckets or bench.settings.method != "ltt"
        super().__init__(bench.settings, bench.encode(rows), replays)
        self.bench, self._info, self._rows, self._name = bench, bench.bundle.info, rows, name
        self._tune = tune
        self.reach = rerun.reach(bench.task, bench.settings)
        self._recordings: dict[Plan, Recording] = {}
        self._reruns: dict[Plan, Reruns] = {}
        self._finer: dict[tuple[str, int], Outcome] = {}  # by precision and position
        self._runs: dict[Plan, Run] = {}

    @cached_property
    def judge(self) -> Judge:
        return self.bench.original(self.items, f"The original on {self._name}")

    @cached_property
    def costs(self) -> dict[Plan, Costs]:
        """By plan with no exits. A lever that proposes another such plan adds its costs."""
        return {Plan(p): x for p, x in costs.measure_costs(self.bench, self.items).items()}

    def add_costs(self, plan: Plan, rival: Plan) -> None:
        """For a plan that is the rival with less work in its layers."""
        found = costs.lighter_costs(self.bench, self.items, plan, rival, self.costs[rival])
        self.costs[plan] = found

    def recording(self, plan: Plan) -> Recording:
        if (base := plan.without_exits) not in self._recordings:
            if self._tune and self.bench.has_curves:
                self._tune.recording(base)
            judge, chain = self.judge, self.bench.every_head(base)
            heads = self._traced(base, chain)
            task, graded = self.bench.task, self.bench.loss.graded
            found = self._recordings[base] = recording_of(heads, judge, task, chain.runner, graded)
            if self.reach > 1 and base == Plan(base.precision) != ORIGINAL:  # which the judge has
                last = enumerate(at_depth(heads, self.items, len(heads)))
                self._finer |= {(base.precision, index): outcome for index, outcome in last}
            if not task.row_groups:  # a rerun then reads only the last, and the rest may be large
                heads = [heads[-1]] * len(heads)
            self._reruns[base] = Reruns(found, heads, judge, task, self._unpruned)
        return self._recordings[base]

    def _traced(self, base: Plan, chain: Chain) -> Heads:
        """One for each layer. Where a task has no heads, nothing is ever sure before the last."""
        rows, exits = [row for item in self.items for row in item.rows], self.bench.task.exits
        with bar(
            f"{'Every head' if exits else 'Running'} on {self._name}: {base}", len(rows)
        ) as shown:
            heads = chain.trace(rows, BATCH_SIZE, shown.update)
        for depth, curves in self.bench.curves(base, heads, self.judge).items():
            heads[depth - 1]["confidence"] = confidences(curves, heads[depth - 1]["logits"])
        unsure = heads[-1] | {"confidence": np.full(len(rows), np.nan)}
        return [unsure] * (self._info.num_layers - len(heads)) + heads

    def reruns(self, plan: Plan) -> Reruns:
        self.recording(plan)
        return self._reruns[plan.without_exits]

    def _unpruned(self, precision: str, positions: Sequence[int]) -> list[Outcome]:
        """The outcomes of the whole model. Only these inputs are run, if none was yet."""
        if precision == "fp32":
            return [self.judge.original[index] for index in positions]
        if new := [index for index in positions if (precision, index) not in self._finer]:
            chain = self.bench.load(self.bench.policy(Plan(precision)))
            found = self.bench.run(chain, [self.items[index] for index in new], BATCH_SIZE)
            self._finer |= {(precision, i): x for i, x in zip(new, found, strict=True)}
        return [self._finer[precision, index] for index in positions]

    def mean_ms(self, plan: Plan) -> float:
        """Worked out from the costs."""
        ms = self.costs[plan.without_exits].mean_ms(self.recording(plan), plan.thresholds)
        if plan.rerun:
            ms += self.reruns(plan).share(plan) * self.costs[Plan(plan.rerun[0])].through_ms[-1]
        return ms

    def estimate(self, plan: Plan) -> Estimate:
        """Its time is a share of the finest precision's."""
        finest = self.costs[Plan(self.settings.precisions[0])].through_ms[-1]
        return Estimate(plan, self.loss(plan), float(self.mean_ms(plan) / finest))

    def _estimate_losses(self, plan: Plan) -> Array:
        if plan.rerun:
            return self.reruns(plan).losses(plan)
        return self.recording(plan).losses(plan.thresholds).astype(float)

    def clock(self, plans: Sequence[Plan], step: str) -> dict[Plan, float]:
        """It times `predict` itself, from text to result."""
        bench, size = self.bench, self.settings.batch_size
        runs = {x: partial(bench.pipeline(bench.policy(x)).predict, batch_size=size) for x in plans}
        rows = self._rows[: costs.timed_count(bench, self.items, SPEED_TOKENS)]
        return timing.interleaved(runs, [row.input for row in rows], size, step)

    def losses(self, plan: Plan) -> Iterator[Array]:
        yield self._estimate_losses(plan) if self.replays else self.run(plan).losses

    def run(self, plan: Plan) -> Run:
        if plan not in self._runs:
            self._runs[plan] = self._confirmed(plan) if self.replays else self._in_buckets(plan)
        return self._runs[plan]

    def _confirmed(self, plan: Plan) -> Run:
        """Some rows run alone and the rest in batches, and all must do what the recording said."""
        bench, items, judge = self.bench, self.items, self.judge
        chain = bench.load(bench.policy(plan))
        if isinstance(chain.runner, PackedRunner):  # as with the most threads, so long rows batch
            chain.runner.most_tokens = MAX_BATCH_TOKENS
        parts = (items[:RUN_ALONE], 1), (items[RUN_ALONE:], BATCH_SIZE)
        with bar("Confirming on the served graphs", count_rows(items)) as progress:
            found = [x for part, n in parts for x in bench.run(chain, part, n, progress.update)]
        run = Run(judge.losses(found), depths_of(found), reruns=sum(x.rerun for x in found))
        if plan != ORIGINAL:
            depths = self.recording(plan).depths(plan.thresholds)
            pairs = (run.depths, depths), (run.losses, self._estimate_losses(plan))
            moved = max(int((~np.isclose(a, b, atol=SAME_LOSS)).sum()) for a, b in pairs)
            if moved > max(1, ROUNDING_SHARE * len(run.depths)):
                raise OfframpError(
                    f"{moved} of {len(run.depths)} rows change with their batch in "
                    f"{plan.precision} on this machine, so no certificate would hold"
                )
        return run

    def _in_buckets(self, plan: Plan) -> Run:
        """A row counts its worst loss over the buckets, and in batches that shrink and join."""
        bench, judge, buckets = self.bench, self.judge, self.bench.backend.row_buckets
        batchings = [*((size, size) for size in buckets), (MAX_BATCH, 1), (buckets[-1], 1)]
        chain, worst = bench.load(bench.policy(plan)), np.zeros(len(self.items))
        with bar("Testing in every batch bucket", len(batchings) * count_rows(self.items)) as shown:
            for size, least_rows in batchings:
                found = bench.run(chain, self.items, size, shown.update, least_rows)
                worst = np.maximum(worst, judge.losses(found))
        return Run(worst, depths_of(found))

    def sample(self, splits: Splits) -> Sample:
        sample, needed = super().sample(splits), self.settings.needed(splits.grouped)
        if len(sample) < needed:
            raise OfframpError(
                f"too few rows: the original is right on {len(sample):,} calibration rows, and "
                f"--conditional at this tolerance needs at least {needed:,}"
            )
        if not self.settings.per_class:
            return sample
        require_rows(parts := self._by_class(sample), needed)
        # Under thresholds, the classes need not cover all rows, nor each row only once.
        return replace(sample, parts=(*parts.values(), *[sample] * bool(self.settings.thresholds)))

    def _eligible(self) -> Array:
        if not self.settings.conditional:
            return super()._eligible()
        task, name = self.bench.task, self._info.task
        gold = gold_scores(self._rows, name, task.labels)
        return ~differs(name, answers_of(task, self.judge.results), gold)

    def _by_class(self, sample: Sample) -> dict[str, Sample]:
        """By the label that the original gives, where the task has one."""
        return by_class(sample, task := self.bench.task, classes_of(task, self.judge.results))

    def certificate(
        self, served: Served, sample: Sample, splits: Splits, **shared: Any
    ) -> Certificate:
        settings, notes = self.settings, shared.pop("notes")
        if served.plan != ORIGINAL and not served.plan.exits and "exits" not in settings.without:
            off = "no exit both saved time and passed the test, so every row runs all layers"
            notes = (off, *notes)
        classes = class_losses(self._by_class(sample), served.run.losses)
        return Certificate(
            promise=promise(settings, self.bench.loss, splits, self.bench.task),
            loss=self.bench.loss.name,
            margin=self.bench.margin,
            min_cosine=settings.min_cosine,
            **settings.terms.terms,
            settings={"max_length": self._info.tokenization.max_length}
            | ({"top_k": settings.top_k} if settings.top_k else {}),
            notes=notes
            + query_notes(splits, settings.top_k)
            + far_above(classes, settings.tolerance),
            rerun_share=served.run.reruns / len(self.items) if served.plan.rerun else None,
            by_class=tuple(classes) if settings.per_class else (),
            **shared,
        )
