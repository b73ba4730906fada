"""Builds any configuration of a bundle as real engines, and records what they compute."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from offramp import store
from offramp.calibrate.losses import inconsistent
from offramp.calibrate.search import Candidate, Recording
from offramp.calibrate.settings import Settings
from offramp.graphs.spec import EncoderSpec, ExitHeads
from offramp.graphs.stages import exit_stage, last_stage
from offramp.progress import bar
from offramp.runtime.batches import batches
from offramp.runtime.bundle import Bundle
from offramp.runtime.engine import BACKENDS, Array
from offramp.runtime.loop import NEVER, Chain
from offramp.runtime.model import thread_count
from offramp.runtime.predictor import Predictor
from offramp.runtime.schema import Policy, Stage
from offramp.runtime.tokenizer import Tokens

BATCH_SIZE = 16


class Workbench:
    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self.bundle, self.settings = bundle, settings
        self.threads = thread_count(settings.threads)
        self.margin = settings.margin or bundle.info.margin
        self._heads = bundle.read(bundle.info.heads, ExitHeads).heads
        self._specs = {
            p: bundle.read(name, EncoderSpec) for p, name in bundle.manifest.specs.items()
        }

    def policy(self, candidate: Candidate) -> Policy:
        """Write a candidate's graphs. Layers with no live exit between them share one."""
        info, measure = self.bundle.info, self.settings.encoder_measure
        spec = self._specs[candidate.precision]
        stages = []
        for done, depth in pairwise([0, *candidate.exits, info.num_layers]):
            if depth in candidate.exits:
                graph = exit_stage(spec, done, depth, self._heads[depth], info.task, measure)
            else:
                graph = last_stage(spec, done)
            name = f"stage_{done + 1:02}-{depth:02}.{candidate.precision}.*.onnx"
            file = store.put(self.bundle.folder, name, graph)
            stages.append(Stage(graph=file, depth=depth, threshold=candidate.exits.get(depth)))
        used = measure if candidate.exits else None
        return Policy(precision=candidate.precision, measure=used, stages=tuple(stages))

    def load(self, policy: Policy) -> Chain:
        return Chain(self.bundle.folder, policy, BACKENDS[self.settings.backend], self.threads)

    def predictor(self, policy: Policy) -> Predictor:
        return Predictor(self.bundle, policy, BACKENDS[self.settings.backend], self.threads)

    def every_head(self, precision: str) -> Chain:
        return self.load(self.policy(Candidate(precision, dict.fromkeys(self._heads, NEVER))))

    def record(self, rows: Sequence[Tokens], step: str) -> tuple[dict[str, Recording], Array]:
        """A recording for each precision on offer, and the original's logits."""
        info, precisions = self.bundle.info, self.settings.precisions
        # With no exit taken, the fp32 chain is the reference: the same nodes on the same weights.
        chains = {p: self.every_head(p) for p in dict.fromkeys(["fp32", *precisions])}
        shape = (len(rows), info.num_layers)
        confidence = {p: np.zeros(shape, np.float32) for p in chains}
        differs = {p: np.zeros(shape, bool) for p in chains}
        original = np.zeros((len(rows), len(info.labels)), np.float32)
        with bar(step, len(rows)) as progress:
            for positions, state in batches(rows, BATCH_SIZE):
                for precision, chain in chains.items():
                    logits = []
                    for column, outputs in enumerate(chain.trace(state)):
                        confidence[precision][positions, column] = outputs.get("confidence", 0)
                        logits.append(outputs["logits"])
                    if precision == "fp32":
                        original[positions] = logits[-1]
                    found = inconsistent(info, np.stack(logits), original[positions], self.margin)
                    differs[precision][positions] = found.T
                progress.update(len(positions))
        return {p: Recording(confidence[p][:, :-1], differs[p]) for p in precisions}, original
