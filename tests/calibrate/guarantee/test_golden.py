import json
from pathlib import Path

import numpy as np
import pytest

from offramp.calibrate.encoder.recording import Recording
from offramp.calibrate.guarantee import conformal, pvalues
from offramp.calibrate.guarantee.pvalues import exact
from offramp.runtime.audit.monitor import Monitor
from offramp.runtime.generation.passes import decayed

CASES = json.loads(Path(__file__).with_name("golden.json").read_text())["cases"]


def cases(*kinds):
    chosen = [
        pytest.param(c["input"], c["expected"], id=c["id"]) for c in CASES if c["kind"] in kinds
    ]
    assert chosen
    return pytest.mark.parametrize(("given", "expected"), chosen)


def expand(blocks):
    return np.concatenate([pattern * repeats for pattern, repeats in blocks])


@cases("p_value")
def test_p_value(given, expected):
    losses = expand(given["losses"])
    delta = 1 - exact(given["confidence"])
    p = pvalues.p_value(given["method"], losses, exact(given["tolerance"]), delta)
    assert len(losses) == expected["n"]
    assert p == pytest.approx(expected["p"], rel=1e-9)
    assert pvalues.passes(p, delta) == expected["passes"]


@cases("per_class")
def test_per_class(given, expected):
    losses = [np.arange(rows) < lost for lost, rows in given["classes"]]
    delta = 1 - exact(given["confidence"])
    p = pvalues.per_class_p_value("binomial", losses, exact(given["tolerance"]), delta)
    assert p == pytest.approx(expected["p"], rel=1e-9)
    assert pvalues.passes(p, delta) == expected["passes"]


@cases("decay")
def test_decay(given, expected):
    found = [decayed(*point) for point in given["points"]]
    assert found == pytest.approx(expected["thresholds"], rel=1e-9)


@cases("monitor")
def test_monitor(given, expected):
    monitor, wealth, alarms = Monitor(given["tolerance"], given["alpha"]), {}, []
    for audit, loss in enumerate(expand(given["losses"]), 1):
        monitor.update(loss)
        wealth[audit] = monitor.wealth
        alarms += [audit] * bool(monitor.alarmed)
    assert [wealth[audit] for audit in given["at"]] == pytest.approx(expected["wealth"], rel=1e-9)
    assert min(alarms, default=None) == expected["alarm_at"]


@cases("conformal_rank")
def test_rank(given, expected):
    assert [conformal.rank(exact(a), m) for a, m in given["pairs"]] == expected["ranks"]


def check_thresholds(thresholds, given, expected):
    assert thresholds.tolist() == [float(value) for value in expected["thresholds"]]
    probe = np.array(given["probe"], float)
    last = len(thresholds) + 1
    depths = Recording(probe, np.zeros((len(probe), last), bool)).depths(
        dict(enumerate(thresholds, 1))
    )
    assert [None if depth == last else depth - 1 for depth in depths] == expected["probe_exit"]


def arguments(given):
    scores, inconsistent = np.array(given["scores"], float), np.array(given["inconsistent"], bool)
    return scores, inconsistent, exact(given["tolerance"])


@cases("shared")
def test_shared(given, expected):
    last = np.array(given["last_layer_differs"], bool) if "last_layer_differs" in given else None
    check_thresholds(conformal.shared(*arguments(given), last), given, expected)


@cases("independent")
def test_independent(given, expected):
    check_thresholds(conformal.independent(*arguments(given)), given, expected)


@cases("fixed_sequence")
def test_fixed_sequence(given, expected):
    passed = pvalues.fixed_sequence(given["p_values"], 1 - exact(given["confidence"]))
    assert passed == expected["passed"]


@cases("min_n")
def test_fewest_rows(given, expected):
    delta = 1 - exact(given["confidence"])
    for test, counts in expected.items():
        assert [pvalues.fewest_rows(test, exact(t), delta) for t in given["tolerances"]] == counts


@pytest.mark.parametrize("loss", [-0.1, 1.5, np.nan])
def test_a_loss_out_of_range_is_an_error(loss):
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        pvalues.p_value("betting", np.array([0, loss]), exact(0.1), exact(0.05))


def test_binomial_refuses_graded_losses():
    with pytest.raises(ValueError, match="0 or 1"):
        pvalues.p_value("binomial", np.array([0.5]), exact(0.1), exact(0.05))


@pytest.mark.parametrize("losses", [0, 7, 50])
def test_interval_is_scipys_exact_one(losses):
    from scipy.stats import binomtest

    expected = binomtest(losses, 50).proportion_ci(0.95)
    assert pvalues.binomial_interval(losses, 50, 0.95) == pytest.approx(tuple(expected), abs=1e-9)
