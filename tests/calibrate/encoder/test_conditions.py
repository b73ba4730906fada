"""How each label is tested, and seeded simulations of each condition through the real `certify`.

A simulated plan is just past one condition's tolerance, and well within all others.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from offramp.calibrate.encoder.conditions.criteria import LossTable, Originals
from offramp.calibrate.encoder.conditions.selection import conditions_for
from offramp.calibrate.encoder.judge import Judge
from offramp.calibrate.guarantee.certify import certify, passed_plans
from offramp.calibrate.guarantee.sample import make_sample
from offramp.calibrate.paths import Path
from offramp.calibrate.plan import Estimate, Plan
from offramp.calibrate.settings import Settings
from offramp.runtime.bundle.files import open_bundle
from offramp.runtime.encoder.tracker import Outcome
from offramp.runtime.inputs.tokenizer import Tokens
from offramp.runtime.tasks import TASKS, Item
from tests import FORMATS

BUNDLE = open_bundle(FORMATS / "1/bundle")
LAYERS = BUNDLE.info.num_layers
TRIALS, LIMIT = 1000, 86  # correct code passes a bad plan more often on one seed in a million
POOL = 10_000


def originals_of(task_name, logits, settings):
    """`logits` are [inputs, rows, outputs]."""
    labels = tuple(map(str, range(logits.shape[2])))
    activation = "softmax" if task_name == "classification" else "sigmoid"
    update = {"task": task_name, "labels": labels, "activation": activation}
    info = BUNDLE.info.model_copy(update=update)
    task = TASKS[task_name](info, BUNDLE.path(info.tokenization.file))
    items = [Item([Tokens([0], [0])] * logits.shape[1], top_k=1)] * len(logits)
    loss = settings.loss(task_name, settings.margin)
    return Originals(task, Judge(task, loss, items, outcomes_of(logits)))


def outcomes_of(logits, early=None):
    depths = np.where(np.zeros(len(logits), bool) if early is None else early, 1, LAYERS).tolist()
    return [Outcome(x, [n] * len(x)) for x, n in zip(logits.tolist(), depths, strict=True)]


class Drawn:
    """Some rows of a pool, as `conditions_for` reads them."""

    def __init__(self, pool, rows):
        self.labels, self._pool, self._rows = pool.labels, pool, rows

    def given(self, labels):
        return self._pool.given(labels)[self._rows]

    def members(self, criterion):
        return self._pool.members(criterion)[self._rows]


def passed(task, original, served, rows=1000, early=None, without_further=False, **options):
    """In how many trials the plan that gives those logits is certified, and its conditions."""
    settings = Settings(**options).for_task(task)
    pool, rng = originals_of(task, original, settings), np.random.default_rng(0)
    tune = originals_of(task, original[:2000], settings)
    table = cache(lambda criteria: LossTable(pool, criteria).of(outcomes_of(served, early)))
    whole = make_sample([1] * rows, np.ones(rows, bool), False, settings)
    paths, count = [Path([Estimate(Plan("int8"), 0, 0.5)], settings.delta)], 0
    for _ in range(TRIALS):
        drawn = rng.integers(len(original), size=rows)
        ranks = task == "reranking" and not without_further
        found = conditions_for(tune, Drawn(pool, drawn), whole, settings, ranks)
        losses, sample = table(found.criteria)[drawn], replace(whole, further=found.further)
        count += bool(passed_plans(certify(paths, lambda _, x=losses: [x], sample, settings)))
    return count, [each.test for each in found.criteria]


def some(chosen, share):
    """That share of the chosen rows, spread evenly."""
    found, positions = np.zeros(len(chosen), bool), np.flatnonzero(chosen)
    found[positions[np.diff(np.ceil(np.arange(len(positions) + 1) * share)) > 0]] = True
    return found


def flags(share):
    """The logits of a model whose second label is given to that share of inputs."""
    scores = np.random.default_rng(1).normal(size=POOL)
    logits = np.stack([np.full(POOL, 3.0), scores - np.quantile(scores, 1 - share)], 1)
    return logits[:, None] / [1, 10]


def test_a_label_that_is_lost_too_often_is_certified_only_without_its_condition():
    served = (original := flags(0.12)).copy()
    served[some(original[:, 0, 1] > 0, 0.101), 0, 1] = -0.01
    count, tests = passed("multi-label", original, served, tolerance=0.03)
    assert (count <= LIMIT, tests) == (True, ["own rows"] * 2)
    assert passed("multi-label", original, served, tolerance=0.03, label_tolerance=1)[0] > 900


def test_a_plan_that_keeps_the_label_passes():
    served = (original := flags(0.12)).copy()
    served[some(original[:, 0, 1] > 0, 0.02), 0, 1] = -0.01
    assert passed("multi-label", original, served, tolerance=0.03)[0] > 900


def test_near_misses_that_leave_too_often_are_certified_only_without_their_condition():
    original = flags(0.002)
    by_score = np.argsort(original[:, 0, 1])
    early = np.empty(POOL, bool)
    early[by_score] = some(np.ones(POOL, bool), 0.102)  # wherever the cut falls
    count, tests = passed("multi-label", original, original, early=early)
    assert (count <= LIMIT, tests[:2]) == (True, ["own rows", "near misses"])
    assert passed("multi-label", original, original, early=early, label_tolerance=1)[0] == TRIALS


def test_a_rare_label_that_is_lost_with_no_exit_taken_is_not_certified():
    """Its few rows are a small share of its near misses, whose test alone would pass."""
    served = (original := flags(0.003)).copy()
    served[original[:, 0, 1] > 0, 0, 1] = -0.01
    assert passed("multi-label", original, served, 3000)[0] <= LIMIT


def test_scores_that_move_too_often_are_certified_only_without_the_margin():
    original = np.tile([[[4.0, 0.0]], [[0.0, 4.0]]], (POOL // 2, 1, 1))
    served = np.where(some(np.ones(POOL, bool), 0.051)[:, None, None], original / 10, original)
    assert passed("classification", original, served, 500, tolerance=0.05)[0] <= LIMIT
    assert passed("classification", original, served, 500, tolerance=0.05, margin=1)[0] == TRIALS


@pytest.fixture(scope="module")
def rankings():
    return np.tile(np.linspace(0.5, 0, 6)[:, None], (2000, 1, 1))


def test_a_first_place_that_changes_too_often_is_certified_only_without_its_condition(rankings):
    served, changed = rankings.copy(), some(np.ones(len(rankings), bool), 0.051)
    served[changed] = rankings[changed][:, [1, 0, 2, 3, 4, 5]]
    count, tests = passed("reranking", rankings, served, 500, tolerance=0.05)
    assert (count <= LIMIT, tests) == (True, ["first place"])
    assert passed("reranking", rankings, served, 500, None, True, tolerance=0.05)[0] > 900


def test_a_changed_order_is_certified_only_if_the_promise_is_narrowed(rankings):
    served = rankings[:, [0, 5, 4, 3, 2, 1]]
    assert passed("reranking", rankings, served, 200, tolerance=0.1)[0] <= LIMIT
    assert passed("reranking", rankings, served, 200, tolerance=0.1, top_k=1)[0] == TRIALS


def chosen(shares, rows, group=1, tune_shares=None, **options):
    """The conditions for a classifier whose labels have these shares."""
    rng, settings = np.random.default_rng(0), Settings(**options).for_task("classification")
    logits = np.log(shares) + rng.gumbel(size=(rows + 400, 1, len(shares)))
    logits[:400] += np.log(tune_shares or shares) - np.log(shares)
    tune, test = (originals_of("classification", x, settings) for x in np.split(logits, [400]))
    sample = make_sample([group] * (rows // group), np.ones(rows, bool), group > 1, settings)
    found = conditions_for(tune, test, sample, settings, False)
    assert {x for each in found.criteria for x in each.labels} == set(test.labels)
    pairs = zip(found.criteria, found.further, strict=True)
    first = {}  # a test of near misses comes before that of the label's few rows
    for criterion, further in pairs:
        first.setdefault(
            criterion.labels, (criterion.test, len(criterion.labels), further.tolerance)
        )
    return list(first.values())


def test_each_label_rests_on_the_best_test_that_its_rows_allow():
    own, near = ("own rows", 1, 0.1), ("near misses", 1, 0.1)
    assert chosen([0.6, 0.39, 0.01, 1e-9], 1500) == [own, own, near, near]
    assert chosen([0.6, 0.39, 0.01], 3000, group=2) == [own, own, near]
    assert chosen([0.5, 0.5], 1000, tolerance=0.2) == [("own rows", 1, 0.2)] * 2
    assert chosen([0.5, 0.5], 1000, label_tolerance=0.03) == [("own rows", 1, 0.03)] * 2


def test_a_small_sample_widens_a_common_labels_bound_and_holds_none_of_its_rows():
    found = chosen([0.5, 0.5], 60, tolerance=0.1)
    assert all(test == "own rows" and 0.1 < tolerance < 0.35 for test, _, tolerance in found)


def test_hundreds_of_labels_are_pooled():
    assert chosen([1 / 300] * 300, 600) == [("own rows", 300, 0.1)]
    assert chosen([0.99, *[5e-5] * 200], 600)[-1][:2] == ("near misses", 200)


def test_among_many_labels_the_rarest_keep_their_near_misses():
    *_, rarest, pool = chosen([*[0.05] * 20, 0.002], 1000)
    assert (rarest[:2], pool[0], pool[1] > 15) == (("near misses", 1), "own rows", True)
    found = chosen([0.7, 0.08, 0.06, 0.05, *[0.004] * 20], 700)
    assert [each[1] for each in found if each[0] == "near misses"] == [20]


def test_a_balanced_file_to_tune_on_still_gives_a_rare_label_its_near_misses():
    test, _, tolerance = chosen([0.997, 0.003], 1000, tune_shares=[0.5, 0.5])[1]
    assert (test, tolerance < 1) == ("near misses", True)
