"""Chooses the pruned copies that a bundle keeps, fits them, and gives each its own exit heads."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import special

from offramp import store
from offramp.calibrate.encoder.conditions.selection import enough_draws
from offramp.calibrate.encoder.levers.rerun import headroom
from offramp.calibrate.settings import Settings
from offramp.data.splits import Splits
from offramp.data.units import SEED
from offramp.export.encoder.backbone import Backbone
from offramp.export.encoder.heads.examples import Examples
from offramp.export.encoder.heads.predictor import Predictor
from offramp.export.encoder.heads.states import StateFile
from offramp.export.encoder.heads.teacher import Teacher
from offramp.export.encoder.heads.training import train_heads
from offramp.export.encoder.pruning import sample, widths
from offramp.export.encoder.pruning.gradients import Observed, Place, observe
from offramp.export.encoder.pruning.held_back import HeldBack
from offramp.export.encoder.pruning.refit import LAST_MAPS, refit
from offramp.export.encoder.pruning.scores import removal_errors
from offramp.export.encoder.pruning.twin import Twin
from offramp.graphs.flops import weights_in
from offramp.graphs.spec import EncoderSpec, ExitHead, ExitHeads, StudentSpec
from offramp.progress import Bar, say
from offramp.runtime.backends.engine import Array
from offramp.runtime.bundle.schema import Level
from offramp.runtime.tasks import Task

LEVELS = (65, 40)  # percent of the work that is kept
# Rough figures for the estimate of its gain, which agree with where the benchmarks' levels paid.
PRUNED_TIME, MEMORY_CHARGE = 0.45, 1.07  # of an unpruned layer's time; for holding both models
OWN_SHARE = 0.25  # of the allowed loss, that a level spends after its reruns
RERUNS = 0.003  # the share of inputs that are rerun, times the allowed loss
FEWEST_ESTIMATED = 100  # inputs. On fewer, one loss more or less would decide, so it prunes.
FIXED_LAYERS = 0.3  # about what tokenizing, the student and Python take
ROOMY = 0.6  # of the limit: a level with more loss has no narrower one after it
SMALLEST_LAYER = 500_000  # weights. Below that, a layer's calls cost more than its products.
CLOSEST = 0.99  # a cosine that no level keeps: docs/method.md has the figures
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
    if (settings.min_cosine or 0) >= CLOSEST or not _has_twin(spec):
        return 0.0
    if sum(4 * layer.mlp.down.inputs**2 for layer in spec.layers) > MOST_BYTES:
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


def _has_twin(spec: EncoderSpec) -> bool:
    """The twin has no causal mask, no cross-attention and no groups of heads."""
    return not any(x.attention.causal or x.attention.num_kv_heads for x in spec.layers)


@dataclass(frozen=True)
class Pruner:
    backbone: Backbone
    task: Task
    examples: Examples
    teacher: Teacher
    predictors: Mapping[int, Predictor]
    settings: Settings

    @cached_property
    def _held_back(self) -> HeldBack:
        loss = self.settings.loss(self.teacher.task, self.settings.margin or self.task.info.margin)
        return HeldBack(self.backbone, self.examples, self.task, loss)

    def may_serve(self, draws: int) -> bool:
        """It may not if a test on so many `draws` is likely to rest a label on its near misses."""
        settings = self.settings
        if settings.label_level and self._held_back.items:
            test = settings.condition_test(False), settings.delta
            if self._held_back.has_rare_label(enough_draws(settings.label_level, *test) / draws):
                say("Not pruning, since the near misses of a rare label must run the whole model")
                return False
        return True

    def pays(self, allowed: float, student: StudentSpec | None, least_gain: float) -> bool:
        """Estimates whether a pruned copy would add enough speed, beside the student and exits.

        The copy saves a part of the layers that rows run. Its reruns cost the same however few
        those are, and more the less loss is `allowed`.
        """
        if not (self.predictors and least_gain) or len(self._held_back.items) < FEWEST_ESTIMATED:
            return True
        budgets = allowed, (1 - OWN_SHARE) * allowed
        whole, pruned = (self._held_back.depths(x, student).mean() for x in budgets)
        reruns = min(RERUNS / allowed, 1) * len(self.backbone.spec.layers)
        time = MEMORY_CHARGE * (PRUNED_TIME * pruned + reruns)
        if (gain := (whole + FIXED_LAYERS) / (time + FIXED_LAYERS)) < least_gain:
            say(f"Not pruning, which would make it about {gain:.2f} times as fast")
        return bool(gain >= least_gain)

    def levels(self, allowed: float) -> dict[str, Level]:
        """Fits levels from the widest on, while their losses stay well within `allowed`."""
        backbone, settings, spec = self.backbone, self.settings, self.backbone.spec
        if not (held_back := self._held_back).items:
            return {}
        leaving = np.eye(count := len(spec.layers))[-1]
        if self.predictors:
            depths = held_back.depths(allowed / 2)
            leaving = np.bincount(depths - 1, minlength=count) / len(depths)
        reached = leaving[::-1].cumsum()[::-1].clip(LEAST_REACHED).tolist()
        rows = sample.draw(backbone, self.examples, self.teacher)
        attention = widths.attention_share(backbone, rows, settings.batch_size)
        batches = sample.embedded(backbone, rows)
        observed, errors = self._scored(batches, leaving)
        limit, found = allowed * headroom(settings), {}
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
        self, batches: list[sample.EmbeddedRows], leaving: Array
    ) -> tuple[dict[Place, Observed], dict[Place, torch.Tensor]]:
        spec, twin, errors = self.backbone.spec, Twin(self.backbone.folder), {}
        weights = {depth: share for depth, share in enumerate(leaving.tolist(), 1) if share}
        weights[len(leaving)] = leaving[-1] + LAST_WEIGHT
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(SEED)
            observed = observe(self.backbone, batches, self.teacher, self.predictors, weights)
        with Bar("Ranking heads and neurons", len(observed), "block") as progress:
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
        heads = self._heads(name, spec) if self.predictors else {}
        documents = {
            f"spec.{name}.int8.json": spec,
            f"heads.{name}.json": ExitHeads(heads=heads, measure=self.settings.encoder_measure),
        }
        spec_file, heads_file = (store.put(self.backbone.folder, *x) for x in documents.items())
        return Level(spec=spec_file, heads=heads_file)

    def _heads(self, name: str, spec: EncoderSpec) -> dict[int, ExitHead]:
        """Trains a level's heads from the original's, on part of the examples."""
        backbone, given, teacher = self.backbone, self.examples, self.teacher
        tokens = given.states.lengths[~given.held_back].sum()
        every = math.ceil(tokens / (HEAD_TOKENS * sample.sample_tokens(backbone.spec)))
        chosen = np.flatnonzero(given.held_back | (given.owners % every == 0))
        rows, logits, owners = [given.rows[i] for i in chosen], given.logits[chosen], given.owners
        with tempfile.TemporaryFile(dir=backbone.folder) as file:
            states = StateFile(file, rows, spec.hidden_size)
            with Bar(f"Running {name}", len(rows)) as progress:
                states.record(backbone.stages_of(spec), progress.update)
            teacher = Teacher.of(
                teacher.task, teacher.activation, teacher.margin, logits, owners[chosen]
            )
            stem = f"weights.{name}.heads"
            held_back = given.held_back[chosen]
            return train_heads(backbone, states, held_back, teacher, stem, self.predictors).heads
