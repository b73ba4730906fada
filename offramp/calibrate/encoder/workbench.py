"""Builds any plan for an encoder as real engines, and runs them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from offramp import store
from offramp.calibrate.encoder.backbones import Backbones
from offramp.calibrate.encoder.curves import CurveFitter
from offramp.calibrate.encoder.judge import Judge, count_rows, logits_of
from offramp.calibrate.encoder.recording import Heads
from offramp.calibrate.gpu_graphs import parts
from offramp.calibrate.plan import ORIGINAL, Plan
from offramp.calibrate.settings import Settings
from offramp.data.rows import Row
from offramp.graphs.lowerings import encoder_graphs
from offramp.progress import bar
from offramp.runtime.backends import BACKENDS, CPU
from offramp.runtime.bundle import Bundle
from offramp.runtime.encoder_pipeline import EncoderPipeline, task_of
from offramp.runtime.loop import ALWAYS, NEVER, Chain
from offramp.runtime.pipelines import thread_count
from offramp.runtime.schema import UNPRUNED, Curves, Policy, Rerun, Stage
from offramp.runtime.tasks import Item
from offramp.runtime.tasks.labels import Classify
from offramp.runtime.tracker import Outcome, outcomes

BATCH_SIZE = 16


class Workbench:
    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self.bundle, self.settings = bundle, settings
        self.backend, self.threads = BACKENDS[settings.backend], thread_count(settings.threads)
        reference = bundle.reference_for(settings.backend, self.backend.lowering)
        self.reference = reference.model_copy(update=settings.terms.terms)
        self.margin = settings.margin or bundle.info.margin
        self.task = task = task_of(bundle, settings.top_k, settings.terms)
        self.loss = settings.loss(bundle.info.task, self.margin)
        self.backbones = Backbones(bundle)
        self._depths = range(1, bundle.info.num_layers if task.exits else 1)
        self._fitter: CurveFitter | None = None
        if isinstance(task, Classify) and (settings.thresholds or settings.margin):
            self._fitter = CurveFitter(task, settings.margin)
        self._curves: dict[Plan, dict[int, Curves]] = {}  # by plan with no exits, and by depth

    @property
    def has_curves(self) -> bool:
        return self._fitter is not None

    def curves(self, base: Plan, heads: Heads, judge: Judge) -> dict[int, Curves]:
        """By depth. The first rows to ask for a backbone's fit them, and must be the tune rows."""
        if self._fitter and base not in self._curves:
            own = self.backbones.heads(base.with_exits(dict.fromkeys(self._depths, NEVER)))
            original = logits_of(judge.original)
            self._curves[base] = {
                depth: self._fitter.fitted(head.temperature, heads[depth - 1]["logits"], original)
                for depth, head in own.items()
            }
        return self._curves.get(base, {})

    def policy(self, plan: Plan, layered: bool = False) -> Policy:
        """Write a plan's graphs. Unless `layered`, layers between live exits share one."""
        if plan == ORIGINAL and not layered:
            return self.reference
        with self.bundle.using_specs():
            return self._written(plan, layered)

    def _written(self, plan: Plan, layered: bool) -> Policy:
        info, measure, exits = self.bundle.info, self.settings.encoder_measure, plan.thresholds
        spec, heads, rerun = self.backbones.spec(plan), self.backbones.heads(plan), None
        graphs, stages = encoder_graphs(self.backend.lowering, plan.precision), []
        cuts = range(1, info.num_layers) if layered else exits
        for done, depth in pairwise([0, *cuts, info.num_layers]):
            curves = None
            if depth in exits:
                own = None if exits[depth] == ALWAYS else measure
                if own and self._fitter:
                    fitted = self._curves.get(plan.without_exits, {}).get(depth)
                    own, curves = None, fitted or self._fitter.unfitted(heads[depth].temperature)
                graph = graphs.exit_stage(spec, done, depth, heads[depth], info.task, own)
            elif depth < info.num_layers:
                graph = graphs.layer_graph(spec, depth)
            else:
                graph = graphs.last_stage(spec, done)
            name = f"stage_{done + 1:02}-{depth:02}.{plan.precision}.*.onnx"
            file = store.put(self.bundle.folder, name, graph)
            stages.append(Stage(graph=file, depth=depth, threshold=exits.get(depth), curves=curves))
        if plan.rerun:
            precision, gap = plan.rerun
            (whole,) = self.policy(Plan(precision)).graphs
            rerun = Rerun(gap=gap, precision=precision, graph=whole)
        used = measure if exits and not self._fitter else None
        return Policy(
            **self.settings.terms.terms,
            precision=plan.precision,
            measure=used,
            stages=tuple(stages),
            top_k=self.settings.top_k,
            options=dict(plan.options),
            weights=plan.weights,
            merged=plan.merged,
            rerun=rerun,
            most_rows=self.reference.most_rows,
            gather=None if self.backend.on_host or not exits else self._gather(plan),
        )

    def _gather(self, plan: Plan) -> str:
        graph = encoder_graphs(self.backend.lowering, plan.precision).gather_graph
        name = f"gather.{plan.precision}.*.onnx"
        return store.put(self.bundle.folder, name, graph(self.backbones.spec(plan)))

    def load(self, policy: Policy) -> Chain:
        return self.backend.chain(self.bundle, policy, self.threads)

    def pipeline(self, policy: Policy) -> EncoderPipeline:
        return EncoderPipeline(self.bundle, policy, self.backend, self.threads)

    def every_head(self, base: Plan) -> Chain:
        """All heads run, and no row leaves by them."""
        if self.backend.on_host or base.weights != UNPRUNED or not self.task.exits:
            return self.load(self.policy(base.with_exits(dict.fromkeys(self._depths, NEVER))))
        # The graphs that `offramp build` makes TensorRT plans of.
        precision, measure = base.precision, self.settings.encoder_measure
        stages = tuple(
            Stage(
                graph=store.put(self.bundle.folder, name, graph),
                depth=depth,
                threshold=NEVER if name.startswith("head") and depth in self._depths else None,
            )
            for name, depth, graph in parts(self.bundle, self.backend.lowering, precision, measure)
        )
        top = self.reference.most_rows
        return self.load(Policy(precision=precision, measure=measure, stages=stages, most_rows=top))

    def encode(self, rows: Sequence[Row]) -> list[Item]:
        return [self.task.encode_for_test(row.input, row.where) for row in rows]

    def run(
        self, chain: Chain, items: Sequence[Item], batch_size: int, *more: Any
    ) -> list[Outcome]:
        return outcomes(chain, self.task, items, batch_size, *more)

    def original(self, items: Sequence[Item], step: str) -> Judge:
        """Always from the CPU's reference, which is the one that export checked."""
        chain = CPU.chain(self.bundle, self.bundle.reference, self.threads)
        with bar(step, count_rows(items)) as progress:
            return Judge(
                self.task, self.loss, items, self.run(chain, items, BATCH_SIZE, progress.update)
            )
