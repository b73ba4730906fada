"""An encoder's trials. One pass with every head is recorded, and stands in for any set of exits."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np

from offramp.calibrate import timing
from offramp.calibrate.certificate.words import promise, query_notes
from offramp.calibrate.encoder import costs, runs
from offramp.calibrate.encoder.conditions.classes import (
    by_class,
    class_losses,
    classes_of,
    require_rows,
)
from offramp.calibrate.encoder.conditions.criteria import LossTable, Originals
from offramp.calibrate.encoder.conditions.guards import HeadScores
from offramp.calibrate.encoder.conditions.selection import Conditions, conditions_for
from offramp.calibrate.encoder.endings import Endings
from offramp.calibrate.encoder.float_levels import with_float_levels
from offramp.calibrate.encoder.judge import Judge, answers_of, differs
from offramp.calibrate.encoder.recording import (
    Costs,
    Heads,
    Recording,
    at_depth,
    owners_of,
    recording_of,
)
from offramp.calibrate.encoder.retuning import retuned
from offramp.calibrate.encoder.student import StudentRecording
from offramp.calibrate.encoder.workbench import BATCH_SIZE, EncoderWorkbench
from offramp.calibrate.guarantee.sample import Sample
from offramp.calibrate.plan import ORIGINAL, Estimate, Plan, Setting
from offramp.calibrate.settings import Settings
from offramp.calibrate.trials import NO_HEADS, Run, Served, Trials
from offramp.data.labels import gold_scores
from offramp.data.rows import Row
from offramp.data.splits import Splits
from offramp.progress import Bar
from offramp.runtime.backends.engine import Array
from offramp.runtime.backends.table import BF16
from offramp.runtime.bundle.certificate import NEAR_MISSES, OWN, Certificate
from offramp.runtime.bundle.files import Bundle
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.encoder.curves import confidences
from offramp.runtime.encoder.exit_loop import Chain
from offramp.runtime.encoder.tracker import Outcome
from offramp.runtime.errors import OfframpError

SPEED_TOKENS = 3_000


class TierSetting(Setting):
    """A setting that adds a tier to the cascade. It says what a recording cannot show.

    An input meets the tiers from the highest `order` down, as far as they lie before the chain.
    """

    @abstractmethod
    def mend(self, table: Array, trials: "EncoderTrials", plan: Plan) -> None:
        """Writes the losses of the inputs that it answers into [inputs, 1 + conditions]."""

    @abstractmethod
    def added_ms(self, trials: "EncoderTrials", plan: Plan, reaching: Array) -> float:
        """Gives the time that it adds to an average row, if only those inputs get so far."""

    def taken(self, trials: "EncoderTrials") -> tuple[Array, int]:
        """Marks the inputs that it keeps from the chain, and gives the depth of their answers."""
        return np.zeros(len(trials.items), bool), 0

    def charge(self, trials: "EncoderTrials", plan: Plan) -> float:
        """Gives the factor on the plan's time that stands for its other costs."""
        return 1.0


class EncoderTrials(Trials):
    least_gain = 1.01
    nothing_tried = "no exit or precision was faster than the full model here"
    has_heads = True
    conditions, scales = Conditions(), np.ones(0)  # see `require`

    def __init__(
        self,
        bench: EncoderWorkbench,
        rows: Sequence[Row],
        name: str,
        tune: "EncoderTrials | None" = None,
    ) -> None:
        """Where these are the calibration rows, `tune` has those that curves are fitted on."""
        # On a GPU a result moves with its batch bucket, and with how layers are merged. There the
        # recording only guides the search, and each plan is tested on its own engines.
        replays = not bench.backend.row_buckets or bench.settings.method != "ltt"
        super().__init__(bench.settings, bench.encode(rows), replays)
        self.bench, self._info, self._rows, self._name = bench, bench.bundle.info, rows, name
        self._tune = tune
        self.has_heads = bool(bench.depths)
        self._recordings: dict[Plan, Recording] = {}
        self._head_scores: dict[Plan, HeadScores] = {}
        self._hardest: dict[Plan, float] = {}
        self._endings: dict[Plan, Endings] = {}
        self._finer: dict[tuple[str, int], Outcome] = {}  # by precision and position
        self._runs: dict[Plan, Run] = {}
        self.strangeness = cache(partial(bench.strangeness_of, self.items))  # by the usual mean

    @classmethod
    def of_splits(
        cls, bundle: Bundle, settings: Settings, splits: Splits
    ) -> tuple[Self, Self, Splits]:
        """Gives the trials on the tune rows and on the calibration rows, and those splits."""
        if settings.prunes and {"fp16", BF16} & {*settings.precisions}:
            bundle = with_float_levels(bundle)
        splits = retuned(bench := EncoderWorkbench(bundle, settings), splits)
        tune = cls(bench, splits.tune, "the tune rows")
        return tune, cls(bench, splits.calibration_rows, "the calibration rows", tune), splits

    def contenders(self, passed: Sequence[Plan], tune: Self) -> tuple[list[Plan], Trials]:
        """Any plan that passed may be served, so the rows that are most like traffic may choose."""
        self.costs = tune.costs
        if "student_ms" in vars(tune):
            self.student_ms = tune.student_ms
        return (sorted(passed, key=lambda x: -self.cost(x)) if self.replays else list(passed)), self

    @cached_property
    def judge(self) -> Judge:
        return self.bench.original(self.items, f"The original on {self._name}")

    @cached_property
    def originals(self) -> Originals:
        return Originals(self.bench.task, self.judge)

    @cached_property
    def _table(self) -> LossTable:
        return LossTable(self.originals, self.conditions.criteria)

    @cached_property
    def owners(self) -> Array:
        return owners_of(self.items)

    @cached_property
    def student(self) -> StudentRecording:
        """What the student makes of these inputs. The tune rows fit its curves and ceilings."""
        tune = self._tune.student if self._tune else None
        return StudentRecording(self.bench, self.originals, self._table, self.conditions, tune)

    @cached_property
    def student_ms(self) -> float:
        return costs.student_ms(self.bench, self.items)

    def require(self, conditions: Conditions, scales: Array) -> None:
        """Sets the further conditions and their weights in the search, before any plan is tried."""
        assert not self._recordings
        self.conditions, self.scales = conditions, scales
        self._limits = conditions.limits(self.settings.label_level)

    @cached_property
    def costs(self) -> dict[Plan, Costs]:
        """The costs of each plan with no exits. A lever that proposes another adds its own."""
        return {Plan(p): x for p, x in costs.measure_costs(self.bench, self.items).items()}

    def add_costs(self, plan: Plan, rival: Plan) -> None:
        """Adds the costs of a plan that is the rival with less work in its layers."""
        found = costs.lighter_costs(self.bench, self.items, plan, rival, self.costs[rival])
        self.costs[plan] = found

    def recording(self, plan: Plan) -> Recording:
        """Gives the recording of all plans that differ from this in thresholds and rerun alone."""
        if (key := plan.with_any_exits) not in self._recordings:
            if self._tune and (self.bench.has_curves or plan.guard):
                self._tune.recording(key)
            base = plan.without_exits
            self._recordings[key] = self._recorded(base) if key == base else self._ruled(base, key)
        return self._recordings[key]

    def _recorded(self, base: Plan) -> Recording:
        task, chain = self.bench.task, self.bench.every_head(base)
        heads = self._traced(base, chain)
        found = recording_of(heads, self._table, chain.runner)
        if guardable := self.conditions.guardable:
            self._head_scores[base] = HeadScores(task, self.items, heads, self.originals, guardable)
        if self.has_heads and base == Plan(base.precision) != ORIGINAL:  # which the judge has
            last = enumerate(at_depth(heads, self.items, len(heads)))
            self._finer |= {(base.precision, index): outcome for index, outcome in last}
        if len(found.inconsistent):  # a rerun then reads only the last, and the rest may be large
            heads = [heads[-1]] * len(heads)
        self._endings[base] = Endings(self.recording, heads, self._table, self._unpruned)
        return found

    def _ruled(self, base: Plan, plan: Plan) -> Recording:
        plain = self.recording(base)
        if not plan.guard:
            return plain.under(False, plan.leaders)
        scores, ceilings = self._head_scores[base], self.bench.ceilings
        if not self._tune:
            ceilings[base, plan.guard] = scores.ceilings(plan.guard)
        return plain.under(scores.held(plan.guard, ceilings[base, plan.guard]), plan.leaders)

    def _traced(self, base: Plan, chain: Chain) -> Heads:
        """Runs every head. Where a task has none, no row is sure before the last layer."""
        rows, exits = [row for item in self.items for row in item.rows], self.has_heads
        with Bar(
            f"{'Every head' if exits else 'Running'} on {self._name}: {base}", len(rows)
        ) as shown:
            heads = chain.trace(rows, BATCH_SIZE, shown.update)
        for depth, curves in self.bench.curves(base, heads, self.judge).items():
            heads[depth - 1]["confidence"] *= confidences(curves, heads[depth - 1]["logits"])
        unsure = heads[-1] | {"confidence": np.full(len(rows), np.nan)}
        return [unsure] * (self._info.num_layers - len(heads)) + heads

    def endings(self, plan: Plan) -> Endings:
        self.recording(plan)
        return self._endings[plan.without_exits]

    def unpruned_losses(self, precision: str, positions: Sequence[int]) -> Array:
        """Gives those inputs' losses [inputs, 1 + conditions] under the whole model."""
        found = zip(positions, self._unpruned(precision, positions), strict=True)
        return np.array([self._table.row(index, outcome) for index, outcome in found])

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
        """Works out a row's mean time from the costs and the recording."""
        ms, reaching = 0.0, np.ones(len(self.items), bool)
        for tier in reversed(_tiers_of(plan)):
            ms += tier.added_ms(self, plan, reaching)
            reaching = reaching & ~tier.taken(self)[0]
        chain = self.costs[plan.without_exits]
        return ms + chain.mean_ms(self.recording(plan), plan.thresholds, reaching[self.owners])

    def cost(self, plan: Plan) -> float:
        """Gives what plans are chosen by: the time, with a charge for further tiers."""
        return self.mean_ms(plan) * math.prod(x.charge(self, plan) for x in _tiers_of(plan))

    def depths(self, plan: Plan) -> Array:
        """Gives the exit layer of every row, by the recordings."""
        found = self.recording(plan).depths(plan.thresholds)
        for tier in _tiers_of(plan):
            taken, depth = tier.taken(self)
            found[taken[self.owners]] = depth
        return found

    def estimate(self, plan: Plan) -> Estimate:
        """Gives the plan's loss, and its time as a share of the finest precision's."""
        finest = self.costs[Plan(self.settings.precisions[0])].through_ms[-1]
        return Estimate(plan, self.loss(plan), float(self.cost(plan) / finest))

    def loss(self, plan: Plan) -> float:
        """Gives the loss of the condition that is hardest to pass, on the overall one's scale.

        It is infinite, so that the plan is dropped, if too many near misses leave early.
        """
        return max(super().loss(plan), self._hardest.get(plan, 0))

    def _estimate_losses(self, plan: Plan) -> Array:
        table = self._replayed(plan)
        if self.conditions.criteria:
            means = self._condition_losses(plan, table)
            self._hardest[plan] = min(float((means * self.scales).max()), 1)
            if (plan.leaves_early or plan.narrowed) and (means > self._limits).any():
                self._hardest[plan] = math.inf
        return table[:, 0]

    def _condition_losses(self, plan: Plan, table: Array) -> Array:
        """A few dozen near misses tell plans apart coarsely, so a guard's curves count as much."""
        means = self._table.means(table)
        if plan.guard:
            depths, heads = self.depths(plan), self._head_scores[plan.without_exits]
            for number, each in enumerate(self.conditions.criteria):
                if each.test == NEAR_MISSES:
                    expected = heads.expected_loss(each.labels, depths)
                    if not depths.all():
                        expected += self.student.expected_loss(each.labels, depths == 0)
                    means[number] = (means[number] + expected) / 2
        return means

    def _replayed(self, plan: Plan) -> Array:
        """Gives the losses as [inputs, 1 + conditions]."""
        table = self.recording(plan).table(plan.thresholds)
        for tier in _tiers_of(plan):
            tier.mend(table, self, plan)
        return self._counted(plan, table)

    def _counted(self, plan: Plan, table: Array) -> Array:
        return self._table.narrowed(table) if plan.narrowed else table

    def clock(self, plans: Sequence[Plan], step: str) -> dict[Plan, float]:
        """Times `predict` itself, from text to result."""
        bench, size = self.bench, self.settings.batch_size
        each = {x: partial(bench.pipeline(bench.policy(x)).predict, batch_size=size) for x in plans}
        rows = self._rows[: costs.timed_count(bench, self.items, SPEED_TOKENS)]
        return timing.interleaved(each, [row.input for row in rows], size, step)

    def losses(self, plan: Plan) -> Iterator[Array]:
        yield self._replayed(plan) if self.replays else self.run(plan).table

    def run(self, plan: Plan) -> Run:
        if plan not in self._runs:
            run = runs.alone_and_batched if self.replays else runs.in_buckets
            found = run(
                self.bench, plan, self.items, lambda x: self._counted(plan, self._table.of(x))
            )
            if self.replays and plan != ORIGINAL:
                runs.require_as_recorded(plan, found, self.depths(plan), self._replayed(plan)[:, 0])
            self._runs[plan] = found
        return self._runs[plan]

    def sample(self, splits: Splits) -> Sample:
        sample, needed = super().sample(splits), self.settings.needed(splits.grouped)
        if len(sample) < needed:
            raise OfframpError(
                f"too few rows: the original is right on {len(sample):,} calibration rows, and "
                f"--conditional at this tolerance needs at least {needed:,}"
            )
        sample = replace(sample, further=self._chosen(sample).further)
        if not self.settings.per_class:
            return sample
        require_rows(parts := self._by_class(sample), needed)
        # Under thresholds, the classes need not cover all rows, nor each row only once.
        return replace(sample, parts=(*parts.values(), *[sample] * bool(self.settings.thresholds)))

    def _chosen(self, sample: Sample) -> Conditions:
        """Fixes the further conditions, for these trials and for the tune rows'."""
        tune, ranks = self._tune or self, self.bench.loss.name == "order"
        found = conditions_for(tune.originals, self.originals, sample, self.settings, ranks)
        for each in {tune, self}:
            each.require(found, found.scales(self.settings, len(sample)))
        return found

    def _eligible(self) -> Array:
        if not self.settings.conditional:
            return super()._eligible()
        task, name = self.bench.task, self._info.task
        gold = gold_scores(self._rows, name, task.labels)
        return ~differs(name, answers_of(task, self.judge.results), gold)

    def _by_class(self, sample: Sample) -> dict[str, Sample]:
        """Splits the sample by the label that the original gives, where the task has one."""
        return by_class(sample, task := self.bench.task, classes_of(task, self.judge.results))

    def certificate(
        self, served: Served, sample: Sample, splits: Splits, **shared: Any
    ) -> Certificate:
        settings, notes, (_, policy, run, _) = self.settings, shared.pop("notes"), served
        wanted = self.bench.task.exits and "exits" not in settings.without
        if served.plan != ORIGINAL and not served.plan.leaves_early and wanted:
            why = "no exit both saved time and passed the test" if self.has_heads else NO_HEADS
            notes = (f"{why}, so every row runs all layers", *notes)
        classes = self._by_class(sample) if settings.per_class else {}
        conditions = self.conditions.recorded(run.table)
        own = self.bench.loss.name.startswith(OWN) and self._info.task != "regression"
        return Certificate(
            promise=promise(settings, self.bench.loss, splits, self.bench.task, conditions),
            loss=self.bench.loss.name,
            margin=None if own else self.bench.margin,
            label_tolerance=settings.label_level if self.originals.labels else None,
            conditions=conditions,
            min_cosine=settings.min_cosine,
            **settings.terms.terms,
            settings={"max_length": self._info.tokenization.max_length}
            | ({"top_k": settings.top_k} if settings.top_k else {}),
            notes=notes + (query_notes(splits) if self._info.kind is Kind.QUERIES else ()),
            rerun_share=run.reruns / len(self.items) if policy.rerun else None,
            student_share=float((run.depths == 0).mean()) if policy.student else None,
            unfamiliar_share=run.unfamiliar / len(self.items) if policy.gate else None,
            by_class=tuple(class_losses(classes, run.losses)),
            **shared,
        )


def _tiers_of(plan: Plan) -> list[TierSetting]:
    return [each for each in plan.settings if isinstance(each, TierSetting)]
