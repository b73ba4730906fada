"""What the export can foresee of a calibration, from the fit rows that no head learned from."""

from itertools import pairwise

from offramp.calibrate.encoder.judge import Judge, count_within
from offramp.calibrate.encoder.recording import recording_of, starts_of
from offramp.calibrate.levers.exits import thresholds_of
from offramp.export.backbone import Backbone, head_name, layer_name
from offramp.export.examples import Examples
from offramp.graphs.spec import EncoderSpec
from offramp.graphs.stages import last_stage
from offramp.runtime.batches import PackedRunner
from offramp.runtime.engine import Array
from offramp.runtime.loop import Chain
from offramp.runtime.losses import Loss
from offramp.runtime.schema import Policy, Stage
from offramp.runtime.tasks import Task
from offramp.runtime.tracker import Outcome, outcomes

MOST_TOKENS, FEWEST_INPUTS = 12_000, 100  # whichever is more
BATCH_SIZE = 32


class HeldBack:
    def __init__(self, backbone: Backbone, examples: Examples, task: Task, loss: Loss) -> None:
        self._backbone, self._task, self._loss = backbone, task, loss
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
        self._rows = [row for item in self.items for row in item.rows]

    def depths(self, budget: float) -> Array:
        """Where the rows leave the unpruned model, if its exits may add this much loss."""
        layers = range(1, len(self._backbone.spec.layers) + 1)
        graphs = [(x, n) for n in layers for x in (layer_name(n, "int8"), head_name(n))]
        chain = self._chain(graphs, {})
        heads = chain.trace(self._rows, BATCH_SIZE)
        found = recording_of(heads, self._judge, self._task, chain.runner, self._loss.graded)
        exits, limit = dict[int, float](), found.losses({}).mean() + budget
        for threshold in thresholds_of(found):
            if found.losses(bolder := dict.fromkeys(layers[:-1], threshold)).mean() > limit:
                break
            exits = bolder
        return found.depths(exits)

    def loss(self, spec: EncoderSpec) -> float:
        """With no exits."""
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
