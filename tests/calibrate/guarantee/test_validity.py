"""Seeded simulations. Correct code fails each limit on about one seed in a million or fewer."""

import numpy as np
import pytest
from validity.resampling import Recorded, served

from offramp.calibrate import search
from offramp.calibrate.encoder.cats import conformal_plans
from offramp.calibrate.encoder.recording import Costs, Recording
from offramp.calibrate.encoder.trials import EncoderTrials
from offramp.calibrate.encoder.workbench import EncoderWorkbench
from offramp.calibrate.guarantee import conformal
from offramp.calibrate.guarantee.certify import certify, passed_plans
from offramp.calibrate.guarantee.pvalues import TESTS, exact, p_value, passes
from offramp.calibrate.guarantee.sample import make_sample
from offramp.calibrate.paths import Path
from offramp.calibrate.plan import ORIGINAL, Estimate, Plan
from offramp.calibrate.settings import Settings
from offramp.data.rows import read_rows
from offramp.runtime.audit.monitor import Monitor
from offramp.runtime.bundle.files import open_bundle
from tests import tiny

EPSILON, DELTA = exact(0.1), exact(0.05)
TRIALS, LIMIT = 4000, 269
ASKED = Settings(tolerance=0.1)
SAMPLE = make_sample([1] * 500, np.ones(500, bool), False, ASKED)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def count_passes(test, samples):
    return sum(passes(p_value(test, losses, EPSILON, DELTA), DELTA) for losses in samples)


def selected(rng, paths, settings=ASKED, sample=SAMPLE):
    """The risks of the plans that pass. Each plan's losses are drawn by themselves."""

    def losses(plan):
        found = rng.random(len(sample.rows)) < plan.exits[0][1]
        return [found[:100], found[:250], found] if settings.bound else [found]

    return [x.exits[0][1] for x in passed_plans(certify(paths, losses, sample, settings))]


def path_of(risks, level=DELTA):
    """A plan's only threshold stands for its risk."""
    plans = (ORIGINAL.with_exits({1: risk}) for risk in risks)
    return Path([Estimate(plan, 0, 1 / time) for time, plan in enumerate(plans, 2)], level)


@pytest.mark.parametrize("test", TESTS)
@pytest.mark.parametrize("n", [30, 200])
def test_p_values_rarely_pass_at_the_tolerance(rng, test, n):
    assert count_passes(test, (rng.random((TRIALS, n)) < 0.1).astype(float)) <= LIMIT


def test_betting_has_power(rng):
    assert count_passes("betting", rng.beta(0.14, 1.86, (TRIALS, 500))) >= 3700


def test_a_path_of_bad_plans_rarely_selects(rng):
    paths = [path_of([0.101] * 20)]
    assert sum(bool(selected(rng, paths)) for _ in range(TRIALS)) <= LIMIT


def test_a_path_reaches_the_last_good_plan(rng):
    paths = [path_of([0.01, 0.03, 0.05, 0.2])]
    assert sum(selected(rng, paths)[-1:] == [0.05] for _ in range(TRIALS)) >= 3900


def test_paths_that_each_hold_a_bad_plan_rarely_select_only_if_delta_is_divided(rng):
    def broken(level, settings):
        paths = [path_of([0.101], level)] * 4
        return sum(bool(selected(rng, paths, settings)) for _ in range(TRIALS))

    assert broken(DELTA / 4, ASKED) <= LIMIT
    assert broken(DELTA, Settings(tolerance=0.1, confidence=0.8)) > LIMIT
    with pytest.raises(AssertionError):
        broken(DELTA, ASKED)


def test_a_test_that_stops_once_it_has_passed_is_valid_and_loses_nothing(rng):
    betting, paths = Settings(tolerance=0.1, bound="betting"), [path_of([0.101])]
    assert sum(bool(selected(rng, paths, betting)) for _ in range(TRIALS)) <= LIMIT
    groups = make_sample([3] * 200, np.ones(600, bool), True, betting)
    for losses in rng.random((50, 600)) < 0.06:
        found = [groups.p_value(losses[:n], betting, DELTA) for n in (0, 100, 301, 600)]
        assert found == sorted(found, reverse=True)
        assert found[-1] == p_value("betting", losses.reshape(-1, 3).mean(1), EPSILON, DELTA)


@pytest.mark.parametrize(
    ("method", "rows", "mean", "within"),
    [(conformal.shared, 24, 0.080, 0.005), (conformal.independent, 74, 0.078, 0.003)],
)
def test_conformal_risk(rng, method, rows, mean, within):
    wrong = np.ones((rows, 3), bool)
    risks = [1 - method(rng.random((rows, 3)), wrong, EPSILON).prod() for _ in range(TRIALS)]
    assert np.mean(risks) == pytest.approx(mean, abs=within)


def alarms(losses):
    monitor = Monitor(0.05)
    return any(monitor.update(loss) or monitor.alarmed for loss in losses.tolist())


def test_the_monitor_rarely_alarms_at_the_tolerance(rng):
    assert sum(map(alarms, rng.random((1000, 2000)) < 0.05)) <= 86


def test_the_monitor_sees_drift_after_a_healthy_period(rng):
    streams = np.c_[np.zeros((1000, 2000)), rng.random((1000, 2000)) < 0.1]
    assert sum(map(alarms, streams)) >= 990


@pytest.fixture(scope="module")
def pool():
    """Four overconfident exits, and an int8 that changes 2% of the last layer's answers."""
    rng = np.random.default_rng(1)
    error = rng.beta(0.7, 1.5, (20_000, 1)) * rng.uniform(0.5, 1, (20_000, 4)) * [1, 0.8, 0.6, 0.4]
    wrong = rng.random(error.shape) < error
    last = {"fp32": np.zeros((20_000, 1), bool), "int8": rng.random((20_000, 1)) < 0.02}
    return {Plan(p): Recording(1 - error / 4, np.hstack([wrong, last[p]])) for p in last}


def recorded(recordings, settings):
    layers = np.arange(1.0, recordings[ORIGINAL].inconsistent.shape[1] + 1)
    costs = {ORIGINAL: Costs(3 * layers, 0.05), Plan("int8"): Costs(layers, 0.05)}
    return Recorded(recordings, costs, settings)


def pool_risks(recordings, rows=400, tunings=10):
    """The whole-pool loss of what is served, on draws from that pool."""
    rng, pool, risks = np.random.default_rng(2), recorded(recordings, ASKED), []
    for _ in range(tunings):
        paths = search.paths(*pool.drawn(rng, rows).proposed(rows))
        risks += [pool.loss(served(pool, paths, rng, rows)) for _ in range(TRIALS // tunings)]
    return np.array(risks)


def test_ltt_keeps_its_promise_end_to_end(pool):
    risks = pool_risks(pool)
    assert (risks > 0.1).sum() <= LIMIT
    assert risks.mean() > 0.06  # and spends most of the budget


@pytest.mark.parametrize("method", ["shared", "independent"])
def test_conformal_keeps_its_promise_end_to_end(pool, method, rng):
    whole = recorded(pool, Settings(tolerance=0.1, method=method))
    sample = make_sample([1] * 400, np.ones(400, bool), False, whole.settings)
    plans = (conformal_plans(*(whole.drawn(rng, 400) for _ in "ab"), sample) for _ in range(300))
    assert 0.002 < np.mean([whole.loss([ORIGINAL, *each][-1]) for each in plans]) <= 0.1


def test_the_naive_threshold_breaks_it_on_the_same_pool(pool):
    assert pool[ORIGINAL].losses(dict.fromkeys([1, 2, 3, 4], 1 - 0.1)).mean() > 0.12


def test_ltt_keeps_its_promise_on_an_exported_models_losses(bundle):
    bench = EncoderWorkbench(open_bundle(bundle), Settings(threads=1))
    trials = EncoderTrials(bench, list(read_rows(tiny.texts(5000, seed=5), {})), "the pool")
    risks = pool_risks({plan: trials.recording(plan) for plan in (ORIGINAL, Plan("int8"))})
    assert (risks > 0.1).sum() <= LIMIT
    assert risks.mean() > 0.04
