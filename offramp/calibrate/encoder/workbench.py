"""Builds any plan for an encoder as real engines, and runs them."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from offramp import store
from offramp.calibrate.encoder.backbones import Backbones
from offramp.calibrate.encoder.conditions.guards import Ceilings
from offramp.calibrate.encoder.curves import CurveFitter
from offramp.calibrate.encoder.judge import Judge, count_rows, logits_of
from offramp.calibrate.encoder.recording import Heads
from offramp.calibrate.gpu_graphs import parts
from offramp.calibrate.plan import ORIGINAL, Guard, Plan
from offramp.calibrate.settings import Settings
from offramp.data.rows import Row
from offramp.graphs.encoder.student import student_graph
from offramp.graphs.lowerings import encoder_graphs
from offramp.graphs.spec import StudentSpec
from offramp.progress import Bar
from offramp.runtime.backends.engine import Array
from offramp.runtime.backends.hardware import thread_count
from offramp.runtime.backends.table import BACKENDS, CPU
from offramp.runtime.bundle.external import weight_bytes
from offramp.runtime.bundle.files import Bundle
from offramp.runtime.bundle.schema import Curves, Kind, Policy, Stage, StudentExit
from offramp.runtime.encoder.cascade import outcomes
from offramp.runtime.encoder.exit_loop import ALWAYS, NEVER, Chain
from offramp.runtime.encoder.gate import read_table, strangeness
from offramp.runtime.encoder.pipeline import EncoderPipeline, task_of
from offramp.runtime.encoder.student import Student
from offramp.runtime.encoder.tracker import Outcome
from offramp.runtime.losses.table import MARGIN
from offramp.runtime.tasks import Item
from offramp.runtime.tasks.labels import Classify

BATCH_SIZE = 16


class EncoderWorkbench:
    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self.bundle, self.settings = bundle, settings
        self.backend, self.threads = BACKENDS[settings.backend], thread_count(settings.threads)
        reference = bundle.reference_for(settings.backend, self.backend.lowering)
        self.reference = reference.model_copy(update=settings.terms.terms)
        self.margin = settings.margin or bundle.info.margin
        self._top_k = (
            1 if bundle.info.kind is Kind.QUERIES else None
        )  # a rerun is about first place
        self.task = task = task_of(bundle, self._top_k, settings.terms)
        self.loss = settings.loss(bundle.info.task, self.margin)
        self.backbones = Backbones(bundle)
        self.depths = self.backbones.depths
        self._fitter: CurveFitter | None = None
        strict = settings.margin if (settings.margin or MARGIN) < MARGIN else None
        if isinstance(task, Classify) and (settings.thresholds or strict):
            self._fitter = CurveFitter(task, strict)
        self._curves: dict[Plan, dict[int, Curves]] = {}  # by plan with no exits, and by depth
        self._bytes: dict[Plan, int] = {}
        self.ceilings: dict[tuple[Plan, Guard], Ceilings] = {}  # the tune rows' trials fill it
        self.student_ceilings: dict[Guard, dict[str, float]] = {}  # and this
        self._student_curves: Curves | None = None
        self._items: dict[int, tuple[Row, Item]] = {}  # by the row's id, which the row keeps valid
        self._originals: dict[int, Outcome] = {}  # by the id of one of those items
        name = bundle.info.student
        spec = bundle.read(name, StudentSpec) if name else None
        terms = (settings.labels, settings.hypothesis)
        self.student = (
            spec if spec and (spec.terms.labels, spec.terms.hypothesis) == terms else None
        )

    @property
    def has_curves(self) -> bool:
        return self._fitter is not None

    def curves(self, base: Plan, heads: Heads, judge: Judge) -> dict[int, Curves]:
        """Gives curves by depth. The first rows to ask fit them, and must be the tune rows."""
        if self._fitter and base not in self._curves:
            own = self.backbones.heads(base.with_exits(dict.fromkeys(self.depths, NEVER)))
            original = logits_of(judge.original)
            self._curves[base] = {
                depth: self._fitter.fitted(head.temperature, heads[depth - 1]["logits"], original)
                for depth, head in own.items()
            }
        return self._curves.get(base, {})

    def student_curves(self, logits: Array, judge: Judge) -> Curves | None:
        """Fits the student's curves on the tune rows, where the promise needs some."""
        if self._fitter and self.student:
            original = logits_of(judge.original)
            self._student_curves = self._fitter.fitted(self.student.temperature, logits, original)
        return self._student_curves

    def student_exit(self, threshold: float, guard: Guard | None = None) -> StudentExit:
        """Writes the student's graph."""
        assert self.student is not None
        with self.bundle.using_specs():
            graph = student_graph(
                self.student, self.bundle.info.task, self.settings.encoder_measure
            )
        return StudentExit(
            graph=store.put(self.bundle.folder, "student.*.onnx", graph),
            threshold=threshold,
            curves=self._student_curves,
            ceilings=self.student_ceilings[guard] if guard else {},
        )

    def open_student(self) -> Student:
        """Loads the student without its curves."""
        return Student(
            self.bundle.folder, self.student_exit(NEVER).model_copy(update={"curves": None})
        )

    @cached_property
    def strangeness(self) -> Sequence[float] | None:
        """The gate's table, if the bundle has one."""
        name = self.bundle.info.strangeness
        return read_table(self.bundle.path(name)) if name else None

    def mean_strangeness(self, items: Sequence[Item]) -> float:
        """Gives the mean over those inputs' tokens."""
        table, rows = (
            self.strangeness or (),
            (x for each in items for x in self.task.distinct_rows(each)),
        )
        found = [table[token] for row in rows for token in row.ids if token < len(table)]
        return sum(found) / max(len(found), 1)

    def strangeness_of(self, items: Sequence[Item], mean: float) -> Array:
        table = self.strangeness or ()
        return np.array([strangeness(table, mean, self.task.distinct_rows(x)) for x in items])

    def policy(self, plan: Plan, layered: bool = False) -> Policy:
        """Write a plan's graphs. Unless `layered`, layers between live exits share one."""
        if plan == ORIGINAL and not layered:
            return self.reference
        with self.bundle.using_specs():
            return self._written(plan, layered)

    def _written(self, plan: Plan, layered: bool) -> Policy:
        info, measure, exits = self.bundle.info, self.settings.encoder_measure, plan.thresholds
        spec, heads = self.backbones.spec(plan), self.backbones.heads(plan)
        graphs, stages = encoder_graphs(self.backend.lowering, plan.precision), []
        cuts = range(1, info.num_layers) if layered else exits
        for done, depth in pairwise([0, *cuts, info.num_layers]):
            curves = None
            if depth in exits:
                own = None if exits[depth] == ALWAYS else measure
                if own and self._fitter:
                    fitted = self._curves.get(plan.without_exits, {}).get(depth)
                    curves = fitted or self._fitter.unfitted(heads[depth].temperature)
                graph = graphs.exit_stage(spec, done, depth, heads[depth], info.task, own)
            elif depth < info.num_layers:
                graph = graphs.layer_graph(spec, depth)
            else:
                graph = graphs.last_stage(spec, done)
            name = f"stage_{done + 1:02}-{depth:02}.{plan.precision}.*.onnx"
            file = store.put(self.bundle.folder, name, graph)
            stage = Stage(graph=file, depth=depth, threshold=exits.get(depth), curves=curves)
            stages.append(self._ruled(stage, plan) if depth in exits else stage)
        policy = Policy(
            **self.settings.terms.terms,
            precision=plan.precision,
            measure=measure if exits else None,
            stages=tuple(stages),
            top_k=self._top_k,
            most_rows=self.reference.most_rows,
            gather=None if self.backend.on_host or not exits else self._gather(plan),
        )
        return plan.stored_in(policy, self)

    def _ruled(self, stage: Stage, plan: Plan) -> Stage:
        ceilings = self.ceilings[plan.without_exits, plan.guard][stage.depth] if plan.guard else {}
        return stage.model_copy(update={"ceilings": ceilings, "leaders": plan.leaders})

    def _gather(self, plan: Plan) -> str:
        graph = encoder_graphs(self.backend.lowering, plan.precision).gather_graph
        name = f"gather.{plan.precision}.*.onnx"
        return store.put(self.bundle.folder, name, graph(self.backbones.spec(plan)))

    def weight_bytes(self, base: Plan) -> int:
        """What a plan with no exits holds in memory."""
        if base not in self._bytes:
            graphs = (self.bundle.folder / name for name in self.policy(base).graphs)
            self._bytes[base] = weight_bytes(path.read_bytes() for path in graphs)
        return self._bytes[base]

    def load(self, policy: Policy) -> Chain:
        return self.backend.chain(self.bundle, policy, self.threads)

    def pipeline(self, policy: Policy) -> EncoderPipeline:
        return EncoderPipeline(self.bundle, policy, self.backend, self.threads)

    def every_head(self, base: Plan) -> Chain:
        """Loads a chain in which all heads run, and no row leaves by them."""
        if self.backend.on_host or base.settings or not self.depths:
            policy = self.policy(base.with_exits(dict.fromkeys(self.depths, NEVER)))
            stages = tuple(x.model_copy(update={"curves": None}) for x in policy.stages)
            return self.load(policy.model_copy(update={"stages": stages}))
        # The graphs that `offramp build` makes TensorRT plans of.
        precision, measure = base.precision, self.settings.encoder_measure
        stages = tuple(
            Stage(
                graph=store.put(self.bundle.folder, name, graph),
                depth=depth,
                threshold=NEVER if name.startswith("head") and depth in self.depths else None,
            )
            for name, depth, graph in parts(self.bundle, self.backend.lowering, precision, measure)
        )
        top = self.reference.most_rows
        return self.load(Policy(precision=precision, measure=measure, stages=stages, most_rows=top))

    def encode(self, rows: Sequence[Row]) -> list[Item]:
        for row in rows:
            if id(row) not in self._items:
                self._items[id(row)] = row, self.task.encode_for_test(row.input, row.where)
        return [self._items[id(row)][1] for row in rows]

    def run(
        self, chain: Chain, items: Sequence[Item], batch_size: int, *more: Any
    ) -> list[Outcome]:
        return outcomes(chain, self.task, items, batch_size, *more)

    def original(self, items: Sequence[Item], step: str) -> Judge:
        """Runs the CPU's reference on any backend, since that is the one that export checked.

        The items are from `encode`, and each runs only once.
        """
        if new := [item for item in items if id(item) not in self._originals]:
            chain = CPU.chain(self.bundle, self.bundle.reference, self.threads)
            with Bar(step, count_rows(new)) as progress:
                found = self.run(chain, new, BATCH_SIZE, progress.update)
            self._originals |= zip(map(id, new), found, strict=True)
        return Judge(self.task, self.loss, items, [self._originals[id(item)] for item in items])
