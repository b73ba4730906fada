"""What the export can foresee of a calibration, from the fit rows that no head learned from."""

from functools import cached_property
from itertools import pairwise

import numpy as np

from offramp import store
from offramp.calibrate.encoder.conditions.criteria import LossTable, Originals
from offramp.calibrate.encoder.conditions.selection import MOST_HELD, NEAR_SHARES, RARE
from offramp.calibrate.encoder.judge import Judge, count_within
from offramp.calibrate.encoder.levers.exits import thresholds_of
from offramp.calibrate.encoder.recording import (
    Recording,
    by_input,
    owners_of,
    recording_of,
    starts_of,
)
from offramp.export.encoder.backbone import Backbone, head_name, layer_name
from offramp.export.encoder.heads.examples import Examples
from offramp.graphs.encoder.stages import last_stage
from offramp.graphs.encoder.student import student_graph
from offramp.graphs.spec import EncoderSpec, StudentSpec
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Policy, Stage, StudentExit
from offramp.runtime.encoder.cascade import outcomes
from offramp.runtime.encoder.exit_loop import Chain
from offramp.runtime.encoder.packed import PackedRunner
from offramp.runtime.encoder.student import Student
from offramp.runtime.encoder.tracker import Outcome
from offramp.runtime.losses.table import Loss
from offramp.runtime.tasks import Task

MOST_TOKENS, FEWEST_INPUTS = 12_000, 100  # whichever is more
BATCH_SIZE = 32


class HeldBack:
    def __init__(self, backbone: Backbone, examples: Examples, task: Task, loss: Loss) -> None:
        self._backbone, self._task = backbone, task
        found = [
            (item, Outcome(examples.logits[a:b].tolist(), [len(backbone.spec.layers)] * (b - a)))
            for item, (a, b) in zip(
                examples.items, pairwise(starts_of(examples.items)), strict=True
            )
            if b > a and examples.held_back[a]
        ]
        found = found[: max(count_within([x for x, _ in found], MOST_TOKENS), FEWEST_INPUTS)]
        self.items = [item for item, _ in found]
        self._judge = Judge(task, loss, self.items, [outcome for _, outcome in found])
        self._originals = Originals(task, self._judge)
        self._rows = [row for item in self.items for row in item.rows]

    def depths(self, budget: float, student: StudentSpec | None = None) -> Array:
        """Says where rows leave the unpruned model, if its exits may add this much loss.

        A student is taken for an exit before the first layer, with the same threshold.
        """
        found, layers = self._recording, range(1, len(self._backbone.spec.layers))
        sure, wrong = self._studied(student) if student else np.zeros((2, len(self.items)))
        exits, answered = dict[int, float](), np.zeros(len(self.items), bool)
        limit = found.losses({}).mean() + budget
        for threshold in thresholds_of(np.r_[found.confidence.ravel(), sure[sure > 0]]):
            bolder, more = dict.fromkeys(layers, threshold), sure > max(threshold, 0)
            if np.where(more, wrong, found.losses(bolder)).mean() > limit:
                break
            exits, answered = bolder, more
        return np.where(answered[owners_of(self.items)], 0, found.depths(exits))

    def has_rare_label(self, least_share: float) -> bool:
        """Whether a label is so rare that it is likely to rest on its near misses."""
        labels = self._originals.labels
        rare = sum(self._originals.given((x,)).mean() < min(least_share, RARE) for x in labels)
        return 0 < rare <= MOST_HELD / NEAR_SHARES[0]

    @cached_property
    def _recording(self) -> Recording:
        layers = range(1, len(self._backbone.spec.layers) + 1)
        graphs = [(x, n) for n in layers for x in (layer_name(n, "int8"), head_name(n))]
        chain = self._chain(graphs, {})
        heads = chain.trace(self._rows, BATCH_SIZE)
        return recording_of(heads, LossTable(self._originals), chain.runner)

    def _studied(self, spec: StudentSpec) -> tuple[Array, Array]:
        """Gives the student's confidence and its loss, for each input."""
        graph = student_graph(spec, self._task.info.task, "meta")
        path = (folder := self._backbone.folder) / store.put(folder, "passing.onnx", graph)
        student = Student(folder, StudentExit(graph=path.name, threshold=0))
        logits, sure = student.run(self._task, self.items)
        path.unlink()
        least = np.minimum.reduceat(sure, starts_of(self.items)[:-1])
        return least, self._judge.losses(by_input(logits, self.items, 0))

    def loss(self, spec: EncoderSpec) -> float:
        """Gives a spec's mean loss with no exits."""
        chain = self._chain([("whole", len(spec.layers))], {"whole": last_stage(spec, 0)})
        found = outcomes(chain, self._task, self.items, BATCH_SIZE)
        return float(self._judge.losses(found).mean())

    def _chain(self, graphs: list[tuple[str, int]], unstored: dict[str, bytes]) -> Chain:
        backbone = self._backbone
        stages = tuple(Stage(graph=name, depth=depth, threshold=None) for name, depth in graphs)
        policy = Policy(precision="int8", measure=None, stages=stages)
        runner = PackedRunner(
            backbone.folder,
            policy,
            backbone.threads,
            lambda path, _: backbone.engine(unstored.get(path.name) or path.read_bytes()),
        )
        return Chain(policy, runner)
