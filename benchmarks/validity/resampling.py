"""Calibrates many times over, on rows that are drawn from one pool of recorded losses."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

import figures
import numpy as np

from offramp.calibrate import search
from offramp.calibrate.encoder.levers import exits, precision
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.guarantee.certify import certify, passed_plans
from offramp.calibrate.guarantee.sample import make_sample
from offramp.calibrate.paths import Path as TestPath
from offramp.calibrate.paths import frontier
from offramp.calibrate.plan import ORIGINAL, Estimate, Plan
from offramp.calibrate.power import Power
from offramp.calibrate.settings import Settings
from offramp.calibrate.trials import Trials
from offramp.runtime.bundle.files import open_bundle


class Recorded(EncoderTrials):
    """Trials on recordings and costs, both by plan, with no engine behind them."""

    def __init__(self, recordings, costs, settings):
        Trials.__init__(self, settings, range(len(recordings[ORIGINAL].confidence)), replays=True)
        self._recordings, self.costs, self._hardest = recordings, costs, {}
        self.owners = np.arange(len(self.items))
        self.row_losses = cache(self._estimate_losses)

    def drawn(self, rng, count):
        rows = rng.integers(len(self.items), size=count)
        chosen = {plan: each.select(rows) for plan, each in self._recordings.items()}
        return Recorded(chosen, self.costs, self.settings)

    def proposed(self, draws):
        """What the levers that need no engine propose, and the power of a test of that size."""
        power = Power(self, "binomial", draws)
        found = precision.propose([Estimate(ORIGINAL, 0, 1)], self, power)
        return exits.propose(found, self, power), power


def one_path(found, power):
    """The rival of `search.paths`: all precisions in one order, with the whole of δ."""
    return [TestPath(frontier(found, power.tune.least_gain, 1), power.tune.settings.delta)]


def served(pool, paths, rng, draws):
    """The plan that a test on new rows of the pool ends in."""
    rows, settings = rng.integers(len(pool.items), size=draws), pool.settings
    sample = make_sample([1] * draws, np.ones(draws, bool), False, settings)

    def losses(plan):
        return [pool.row_losses(plan)[rows]]

    return [ORIGINAL, *passed_plans(certify(paths, losses, sample, settings))][-1]


def compare(work, tolerance=0.01, tune_rows=300, draws=700, resamples=100):
    """One path against a divided δ, on the same draws from a task's held-out rows."""
    settings = Settings(tolerance, threads=work.threads)
    with tempfile.TemporaryDirectory() as folder:  # trial graphs are written into the bundle
        bundle = open_bundle(shutil.copytree(work.bundle(), Path(folder) / "bundle"))
        trials = EncoderTrials(EncoderWorkbench(bundle, settings), work.heldout, "the pool")
        recordings = {Plan(p): trials.recording(Plan(p)) for p in settings.precisions}
        pool = Recorded(recordings, trials.costs, settings)
    found = {"One path": [], "δ divided": []}
    for seed in range(resamples):
        proposed = pool.drawn(np.random.default_rng(seed), tune_rows).proposed(draws)
        for outcomes, make in zip(found.values(), (one_path, search.paths), strict=True):
            plan = served(pool, make(*proposed), np.random.default_rng([seed, 1]), draws)
            outcomes.append(pool.estimate(plan))
    print(f"int8 alone changes {pool.loss(Plan('int8')):.2%} of {len(pool.items):,} answers.")
    columns = {"End in fp32": "{}", "Of those, with no exit": "{}", "Mean speed-up": "{:.2f}"}
    rows = []
    for name, outcomes in found.items():
        plans, losses, times = zip(*outcomes, strict=True)
        in_fp32, broken = sum(x.precision == "fp32" for x in plans), np.greater(losses, tolerance)
        rows.append([name, in_fp32, plans.count(ORIGINAL), 1 / np.mean(times), broken.sum()])
    figures.table(f"Of {resamples} calibrations", columns | {"Promise broken": "{}"}, rows)
