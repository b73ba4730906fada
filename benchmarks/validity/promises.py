"""Counts broken promises on simulated traffic with repeats, for every way to split a file.

    python -m validity.promises TRIALS [TRAFFIC]...

The reading, the splits, the ledger and the test are offramp's own. Only the model is simulated: an
input has a difficulty from 0 to 1, and a candidate is wrong on those below its level. So the true
loss of what passes is known, over just the inputs that the certificate names.
"""

import sys
from collections import Counter
from functools import cache
from itertools import count

import figures
import numpy as np

from offramp import OfframpError
from offramp.calibrate.guarantee.pvalues import fixed_sequence
from offramp.calibrate.guarantee.sample import make_sample
from offramp.calibrate.job import make_splits
from offramp.calibrate.settings import Settings
from offramp.data.ledger import Ledger
from offramp.data.rows import read_rows
from offramp.runtime.bundle.schema import Kind

TOLERANCE, CONFIDENCE = 0.1, 0.95
LEVELS = np.geomspace(0.005, 1, 100)
FREQUENT = 30
SHARES = (shares := 1 / np.arange(3, FREQUENT + 3)) / shares.sum()
# A bias towards frequent inputs breaks the promise in the first, and one against them in the other.
WORLDS = ("frequent inputs are easy, and so is what was fitted", "frequent inputs are hard")
NUMBERS = count()


class Traffic:
    """`repeats` of the rows are frequent inputs, and every other is new. A text is `NAME LEVEL`."""

    def __init__(self, units, repeats, kind=None, most_in_group=0):
        self.units, self.repeats, self.kind, self.most = units, repeats, kind, most_in_group

    def draw(self, rng, units):
        """For each row its unit, which frequent input it is or else -1, and its difficulty."""
        sizes = rng.integers(1, max(self.most, 1) + 1, units)
        owners = np.repeat(np.arange(units), sizes)
        frequent = rng.choice(FREQUENT, len(owners), p=SHARES)
        frequent[rng.random(len(owners)) >= self.repeats] = -1
        return owners, frequent, (rng.random(units) / sizes**2)[owners]  # large groups are harder

    def file(self, rng, scale=1):
        rows, name = [], next(NUMBERS)
        for unit, frequent, level in zip(*self.draw(rng, self.units * scale), strict=True):
            text = f"new{next(NUMBERS)} {level}" if frequent < 0 else f"frequent {frequent}"
            row = {"text": text} | ({"group": f"{name}.{unit}"} if self.most else {})
            rows += [row | {"text_pair": x} for x in "ab"] if self.kind else [row]
        return self.read(rows)

    def read(self, rows):
        return list(read_rows(rows, {}, self.kind))

    @cache  # noqa: B019
    def population(self):
        return self.draw(np.random.default_rng(0), 30_000)


class Job:
    """One export, and the calibrations that follow it."""

    def __init__(self, traffic, data, given=None, **options):
        self.traffic, self.ledger = traffic, None
        self.first = self.splits(data, given, **options)
        self.ledger = self.first[1].recorded(Ledger(), len(self.first[1].fit))
        self.fitted = {row.input.text for row in self.first[1].fit}

    def splits(self, data, given=None, **options):
        said = {"distinct": False} if self.traffic.repeats == 1 else {}  # or it looks like copies
        settings = Settings(tolerance=TOLERANCE, confidence=CONFIDENCE, **said | options)
        return settings, make_splits(data, given, settings, self.ledger)

    def broken(self, settings, splits):
        """In each world, whether the last candidate to pass has a true loss above the tolerance."""
        texts = [row.input.text for row in splits.calibration_rows]
        sizes = [len(unit) for unit in splits.calibration]
        sample = make_sample(sizes, np.ones(len(texts), bool), splits.grouped, settings)
        for world in range(len(WORLDS)):
            found = np.array([self.difficulty(text, world) for text in texts])
            p_values = (sample.p_value(1.0 * (found < x), settings, settings.delta) for x in LEVELS)
            passed = fixed_sequence(p_values, settings.delta)
            yield bool(passed) and self.loss(LEVELS[passed - 1], world, splits) > TOLERANCE

    def difficulty(self, text, world):
        name, number = text.split()
        if name == "frequent":
            return 1.0 if world == 0 else (int(number) * 7 % FREQUENT + 0.5) / FREQUENT / 3
        return 1.0 if world == 0 and text in self.fitted else float(number)

    def loss(self, level, world, splits):
        owners, frequent, levels = self.traffic.population()
        texts = [f"frequent {number}" for number in range(FREQUENT)]
        known = np.array([self.difficulty(text, world) for text in texts])
        wrong = np.where(frequent < 0, levels, known[frequent]) < level
        weights = np.ones(FREQUENT + 1)  # the last is for new inputs
        if splits.distinct:  # once in a file, however often it is drawn
            weights[:-1] = 1 / np.maximum(SHARES * self.traffic.repeats * self.traffic.units, 1)
        if splits.unseen_only:
            pairs = [{"text": text, "text_pair": x} for text in texts for x in "ab"]
            rows = self.traffic.read(pairs if self.traffic.kind else texts)
            weights[:-1] *= [not spent for spent in map(self.ledger.is_spent(), rows)]
        counted = np.bincount(owners, weights[frequent])
        losses = np.bincount(owners, weights[frequent] * wrong)
        if splits.grouped:
            return (losses[counted > 0] / counted[counted > 0]).mean()
        return losses.sum() / counted.sum()


def routes(name, traffic, rng):
    """Each route's name, its job, and a function that gives its settings and splits."""
    own, other = traffic.file(rng), traffic.file(rng)
    job = Job(traffic, own)
    yield "export", job, lambda: job.first
    yield "calibrate, own file", job, lambda: job.splits(own)
    yield "calibrate, new file", job, lambda: job.splits(other)
    yield "calibrate, new file, --fresh", job, lambda: job.splits(other, fresh=True)
    if name == "only frequent inputs":
        return
    yield "calibrate, own file that has grown", job, lambda: job.splits(own + other)
    if not traffic.most:
        once_each = Job(traffic, list({row.key: row for row in own}.values()))
        yield "export without repeats, calibrate with", once_each, lambda: once_each.splits(own)
    yield "calibrate, own file as --calibration-data", job, lambda: job.splits(other, own)
    apart = Job(traffic, large := own + traffic.file(rng), other)
    yield "export --calibration-data", apart, lambda: apart.first
    yield "then calibrate, own file", apart, lambda: apart.splits(large)
    if name == "rows":
        yield "then calibrate, most of its own file", apart, lambda: apart.splits(large[40:])
        yield "calibrate --distinct, own file", job, lambda: job.splits(own, distinct=True)
        once = Job(traffic, own, distinct=True)
        yield "export --distinct", once, lambda: once.first
        yield "then calibrate --distinct", once, lambda: once.splits(own, distinct=True)
        yield "then calibrate without it", once, lambda: once.splits(own)


TRAFFIC = {
    "rows": Traffic(500, 0.6),
    "queries": Traffic(400, 0.6, Kind.QUERIES),
    "groups": Traffic(300, 0.3, most_in_group=4),
    "only frequent inputs": Traffic(600, 1),
}


def simulate(name, trials):
    """By route: the broken promises in the worse world, and how often it refused the rows."""
    rng, broken, refused = np.random.default_rng(1), {}, Counter()
    for _ in range(trials):
        for route, job, split in routes(name, TRAFFIC[name], rng):
            counts = broken.setdefault(route, np.zeros(len(WORLDS), int))
            try:
                counts += list(job.broken(*split()))
            except OfframpError:
                refused[route] += 1
    return {route: (int(counts.max()), refused[route]) for route, counts in broken.items()}


def main(trials=1000, names=TRAFFIC):
    rows = (
        (f"{name}: {route}", *counts)
        for name in names
        for route, counts in simulate(name, trials).items()
    )
    figures.table("Traffic and route", {f"Broken of {trials:,}": "{}", "Refused": "{}"}, rows)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or TRAFFIC)
