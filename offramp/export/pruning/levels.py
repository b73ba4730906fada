"""Chooses the pruned copies that a bundle keeps, fits them, and gives each its own exit heads."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special

from offramp import store
from offramp.calibrate.levers import rerun
from offramp.calibrate.settings import Settings
from offramp.data.splits import Splits
from offramp.data.units import SEED
from offramp.export.backbone import Backbone
from offramp.export.examples import Examples
from offramp.export.heads import train_heads
from offramp.export.predictor import Predictor
from offramp.export.pruning import sample, widths
from offramp.export.pruning.gradients import Observed, Place, observe
from offramp.export.pruning.held_back import HeldBack
from offramp.export.pruning.refit import LAST_MAPS, refit
from offramp.export.pruning.scores import removal_errors
from offramp.export.pruning.twin import Twin
from offramp.export.states import StateFile
from offramp.export.teacher import Teacher
from offramp.graphs.flops import weights_in
from offramp.graphs.spec import EncoderSpec, ExitHead, ExitHeads
from offramp.progress import bar, say
from offramp.runtime.engine import Array
from offramp.runtime.schema import Level
from offramp.runtime.tasks import Task

LEVELS = (65, 40)  # percent of the work that is kept
ROOMY = 0.6  # of the limit: a level with more loss has no narrower one after it
SMALLEST_LAYER = 500_000  # weights. Below that, a layer's calls cost more than its products.
CLOSEST = 0.99  # a cosine that no level keeps: docs/benchmarks.md has the figures
MOST_BYTES = 2 << 30  # of the neurons' covariances, which are in memory together
FEWEST_LOSSES = 4  # that a test must allow. With fewer, any lossy plan is likely to fail.
FEWEST_TUNE_ROWS = 50
FEWEST_HELD_BACK = 20  # inputs, for their loss to rule a level out
LEAST_REACHED = 0.03  # of the rows are taken to run each layer, whatever the sample shows
LAST_WEIGHT = 0.5  # added to the last answer's, which the rows that are hardest get
HEAD_TOKENS = 4  # times the sample's, on which a copy's heads go on learning


def allowance(spec: EncoderSpec, splits: Splits, settings: Settings) -> float:
    """The mean loss that this export's test can pass, or 0 where pruning could not pay."""
    if not settings.prunes or len(spec.layers) < 2 or weights_in(spec.layers[0]) < SMALLEST_LAYER:
        return 0.0
    if (settings.min_cosine or 0) >= CLOSEST:
        return 0.0
    if sum(4 * layer.mlp.down.weight.shape[0] ** 2 for layer in spec.layers) > MOST_BYTES:
        say("Not pruning, since scoring so many neurons would take too much memory")
        return 0.0
    a_picture = spec.embedding.patches and spec.embedding.positions
    if a_picture and sample.sample_tokens(spec) < spec.num_outputs * a_picture.shape[0]:
        say("Not pruning, since its sample would hold fewer pictures than there are classes")
        return 0.0
    draws = len(splits.calibration)
    passing = special.bdtr(np.arange(draws), draws, settings.tolerance) <= float(settings.delta)
    if (losses := int(passing.sum()) - 1) < FEWEST_LOSSES or len(splits.tune) < FEWEST_TUNE_ROWS:
        say("Not pruning, since so few rows could not certify it at this tolerance")
        return 0.0
    return losses / draws


@dataclass(frozen=True)
class Pruner:
    backbone: Backbone
    task: Task
    examples: Examples
    teacher: Teacher
    predictors: Mapping[int, Predictor]
    settings: Settings

    def levels(self, allowed: float) -> dict[str, Level]:
        """From the widest on, while their losses leave room. `allowed` is the `allowance`."""
        backbone, settings, spec = self.backbone, self.settings, self.backbone.spec
        loss = settings.loss(self.teacher.task, settings.margin or self.task.info.margin)
        if not (held_back := HeldBack(backbone, self.examples, self.task, loss)).items:
            return {}
        leaving = np.eye(count := len(spec.layers))[-1]
        if "exits" not in settings.without:
            depths = held_back.depths(allowed / 2)
            leaving = np.bincount(depths - 1, minlength=count) / len(depths)
        reached = leaving[::-1].cumsum()[::-1].clip(LEAST_REACHED).tolist()
        rows = sample.draw(backbone, self.examples, self.teacher)
        attention = widths.attention_share(backbone, rows, settings.batch_size)
        batches = sample.embedded(backbone, rows)
        observed, errors = self._scored(batches, leaving)
        limit, found = allowed * rerun.reach(self.task, settings), {}
        for percent in LEVELS:
            name = f"pruned-{percent}"
            kept = widths.allot(spec, errors, attention, reached, percent / 100)
            pruned = refit(backbone, batches, observed, kept, name)
            own = held_back.loss(pruned) if len(held_back.items) >= FEWEST_HELD_BACK else 0.0
            if own > limit:
                say(f"Leaving out {name}: its loss of {own:.3f} is too far above the tolerance")
                for path in backbone.folder.glob(f"weights.{name}.*"):
                    path.unlink()
                break
            if own:
                say(f"By itself, {name} has a loss of {own:.3f} on the rows that were kept back")
            found[name] = self._stored(name, pruned)
            if own > ROOMY * limit:
                break
        return found

    def _scored(
        self, batches: list[sample.Batch], leaving: Array
    ) -> tuple[dict[Place, Observed], dict[Place, torch.Tensor]]:
        spec, twin, errors = self.backbone.spec, Twin(self.backbone.folder), {}
        weights = {depth: share for depth, share in enumerate(leaving.tolist(), 1) if share}
        weights[len(leaving)] = leaving[-1] + LAST_WEIGHT
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(SEED)
            observed = observe(self.backbone, batches, self.teacher, self.predictors, weights)
        with bar("Ranking heads and neurons", len(observed), "block") as progress:
            for (depth, block), seen in observed.items():
                layer = spec.layers[depth - 1]
                last = getattr(getattr(layer, block), LAST_MAPS[block][0])
                size = layer.attention.head_size if block == "attention" else 1
                errors[depth, block] = removal_errors(
                    seen.covariance(), seen.gradients, twin.tensor(last.weight), size
                )
                seen.units = torch.zeros(0)  # the refit has no use for the largest part
                progress.update()
        return observed, errors

    def _stored(self, name: str, spec: EncoderSpec) -> Level:
        heads = self._heads(name, spec) if self.task.exits else {}
        documents = {
            f"spec.{name}.int8.json": spec,
            f"heads.{name}.json": ExitHeads(heads=heads, measure=self.settings.encoder_measure),
        }
        spec_file, heads_file = (store.put(self.backbone.folder, *x) for x in documents.items())
        return Level(spec=spec_file, heads=heads_file)

    def _heads(self, name: str, spec: EncoderSpec) -> dict[int, ExitHead]:
        """They start as the original's, and learn this level's states on part of the examples."""
        backbone, given, teacher = self.backbone, self.examples, self.teacher
        tokens = given.states.lengths[~given.held_back].sum()
        every = math.ceil(tokens / (HEAD_TOKENS * sample.sample_tokens(backbone.spec)))
        chosen = np.flatnonzero(given.held_back | (given.owners % every == 0))
        rows, logits, owners = [given.rows[i] for i in chosen], given.logits[chosen], given.owners
        with tempfile.TemporaryFile(dir=backbone.folder) as file:
            states = StateFile(file, rows, spec.hidden_size)
            with bar(f"Running {name}", len(rows)) as progress:
                states.record(backbone.stages_of(spec), progress.update)
            teacher = Teacher.of(
                teacher.task, teacher.activation, teacher.margin, logits, owners[chosen]
            )
            stem = f"weights.{name}.heads"
            held_back = given.held_back[chosen]
            return train_heads(backbone, states, held_back, teacher, stem, self.predictors).heads
