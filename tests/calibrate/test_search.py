from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from validity.resampling import Recorded, one_path, served

from offramp.calibrate import search
from offramp.calibrate.encoder.cats import conformal_plans
from offramp.calibrate.encoder.levers.exits import paying_exits
from offramp.calibrate.encoder.recording import Costs, Recording
from offramp.calibrate.guarantee.sample import make_sample
from offramp.calibrate.paths import frontier, shortened
from offramp.calibrate.plan import ORIGINAL, Estimate, Plan
from offramp.calibrate.settings import Settings
from offramp.runtime.encoder.exit_loop import ALWAYS
from offramp.runtime.errors import OfframpError
from tests.plans import plan_with

INT8 = Plan("int8")
LAYERS = np.arange(1.0, 5)


def recording(seed, rows=300, last_wrong=0.0):
    rng = np.random.default_rng(seed)
    confidence = rng.beta(4, 1, (rows, 3))
    wrong = rng.random((rows, 4)) < np.c_[1 - confidence, np.full(rows, last_wrong)]
    return Recording(confidence.astype(np.float32), wrong)


def test_time_counts_every_head_that_a_row_passes():
    found = Recording(np.array([[0.9, 0, 0], [0, 0.9, 0.9], [0, 0, 0]]), np.zeros((3, 4), bool))
    exits = {1: 0.5, 3: 0.5}
    assert found.depths(exits).tolist() == [1, 3, 4]
    assert Costs(LAYERS, 0.1).mean_ms(found, exits) == pytest.approx((1.1 + 3.2 + 4.2) / 3)


def test_a_head_that_costs_more_than_it_saves_is_dropped():
    confidence = np.zeros((100, 3))
    confidence[:2, 0] = confidence[:60, 1] = 1  # the first head would free 2 rows of 100
    found = Recording(confidence, np.zeros((100, 4), bool))
    assert paying_exits(found, Costs(LAYERS, 0.1), lambda d: dict.fromkeys(d, 0.5)) == {2: 0.5}
    assert paying_exits(found, Costs(LAYERS, 2.0), lambda d: dict.fromkeys(d, 0.5)) == {}


@pytest.mark.parametrize(("wrong", "live"), [(9, {1: 0.5}), (11, {})])
def test_a_head_that_mostly_guesses_is_never_live(wrong, live):
    confidence, inconsistent = np.zeros((200, 3)), np.zeros((200, 4), bool)
    confidence[:20, 0] = inconsistent[:wrong, 0] = 1
    found = Recording(confidence, inconsistent)
    assert paying_exits(found, Costs(LAYERS, 0.01), lambda d: dict.fromkeys(d, 0.5)) == live


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.floats(1.1, 4), st.floats(0.01, 0.5))
def test_each_path_starts_safe_and_only_gets_faster(seed, ratio, exit_ms):
    recordings = {ORIGINAL: recording(seed), INT8: recording(seed, last_wrong=0.03)}
    costs = {ORIGINAL: Costs(ratio * LAYERS, exit_ms), INT8: Costs(LAYERS, exit_ms)}
    tune = Recorded(recordings, costs, asked := Settings(tolerance=0.05))
    paths = search.paths(*tune.proposed(700))
    assert sum(path.level for path in paths) == asked.delta
    for steps, _ in paths:
        (base,) = {step.plan.without_exits for step in steps}
        assert all(a > b for a, b in pairwise([1, *(step.time for step in steps)]))
        assert base in (ORIGINAL, steps[0].plan)


def test_a_static_cut_is_served_where_no_confidence_can_beat_it():
    found = recording(0, 2000)
    found.inconsistent[:] = np.random.default_rng(1).random((2000, 4)) < [0.3, 0.01, 0.01, 0]
    found.confidence[:] = np.nan  # no head is ever sure
    found.confidence[:, 1] = np.random.default_rng(2).random(2000)
    costs = {ORIGINAL: Costs(3 * LAYERS, 0.05), INT8: Costs(LAYERS, 0.05)}
    rows = Recorded({ORIGINAL: found, INT8: found}, costs, Settings(tolerance=0.05))
    plans, _ = rows.proposed(2000)
    cut = rows.estimate(INT8.with_exits({2: ALWAYS}))
    assert cut in plans
    chosen = served(rows, search.paths(*rows.proposed(2000)), np.random.default_rng(0), 2000)
    assert chosen == cut.plan


def pool(asked, int8_wrong):
    fp32, int8 = recording(0, 5000), recording(0, 5000, int8_wrong)
    int8.inconsistent[:] |= int8.inconsistent[:, -1:]
    costs = {ORIGINAL: Costs(3 * LAYERS, 0.05), INT8: Costs(LAYERS, 0.05)}
    return Recorded({ORIGINAL: fp32, INT8: int8}, costs, asked)


def test_a_lossy_int8_does_not_block_fp32_exits():
    lossy, rng = pool(asked := Settings(tolerance=0.05), 0.3), np.random.default_rng(0)
    (path,) = search.paths(*lossy.drawn(rng, 1000).proposed(2000))
    assert path.level == asked.delta
    chosen = served(lossy, [path], rng, 2000)
    assert (chosen.precision, bool(chosen.exits)) == ("fp32", True)


def test_a_chance_failure_in_fp32_does_not_block_int8():
    harmless, rng = pool(Settings(tolerance=0.01), 0.002), np.random.default_rng(0)
    ends = {one_path: [], search.paths: []}
    for _ in range(6):
        proposed = harmless.drawn(rng, 300).proposed(700)
        for make, found in ends.items():
            paths = make(*proposed)
            found += [served(harmless, paths, rng, 700).precision for _ in range(20)]
    assert ends[search.paths].count("fp32") < ends[one_path].count("fp32") / 2


def test_the_fewest_rows_that_can_pass_get_the_whole_of_delta():
    exact, asked = pool(Settings(tolerance=0.01), 0), Settings(tolerance=0.01)
    (path,) = search.paths(
        *exact.drawn(np.random.default_rng(0), 130).proposed(asked.needed(False))
    )
    assert (path.steps[0].plan, path.level) == (INT8, asked.delta)


def test_a_path_of_costly_tests_runs_from_the_last_safe_plan_to_the_last_hopeful_one():
    screened, exiting = plan_with(screen=True), [INT8.with_exits({1: x}) for x in range(5)]
    found = [(ORIGINAL, 0, 1), (screened, 0.005, 0.7), (INT8, 0.01, 0.6)]
    found += zip(exiting, (0.02, 0.05, 0.07, 0.11, 0.06), (0.5, 0.495, 0.3, 0.1, 0.4), strict=True)
    steps = shortened(frontier([Estimate(*each) for each in found], 1.03, 1), 0.1, 0.08)
    assert [step.plan for step in steps] == [INT8, exiting[0], exiting[4], exiting[2]]


def test_a_last_layer_that_differs_stops_the_conformal_methods():
    both, costs = {ORIGINAL: recording(0, last_wrong=0.5)}, {ORIGINAL: Costs(LAYERS, 0.01)}
    shared, independent = (
        Recorded(both, costs, Settings(tolerance=0.1, method=m)) for m in ("shared", "independent")
    )
    sample = make_sample([1] * 300, np.ones(300, bool), False, shared.settings)
    assert conformal_plans(shared, shared, sample) == []
    with pytest.raises(OfframpError, match="last layer differs"):
        conformal_plans(independent, independent, sample)


def test_a_group_is_one_draw():
    losses, eligible = np.array([1, 0, 0, 0, 1, 1]), np.array([1, 1, 1, 0, 1, 1], bool)
    mean = make_sample([2, 1, 1, 2], eligible, True, Settings())
    assert mean.losses(losses).tolist() == [0.5, 0, 1]
    one_row = make_sample([2, 1, 1, 2], eligible, True, Settings(method="shared"))
    assert one_row.rows.tolist() == [0, 2, 4]
