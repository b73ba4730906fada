import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.random import default_rng

from offramp.data.ledger import Ledger
from offramp.data.rows import Row, read_rows
from offramp.data.splits import split
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import Text


def rows(numbers, group_size=None):
    return [
        Row(Text(f"row {n}"), "", group=group_size and str(n // group_size), id=i)
        for i, n in enumerate(numbers)
    ]


def parts(splits):
    return splits.fit, splits.tune, splits.calibration_rows


@settings(max_examples=25)
@given(st.integers(400, 900), st.sampled_from([None, 2, 5]))
def test_splits_share_no_row_or_group_and_lose_none(count, group_size):
    found = parts(split(rows(range(count), group_size), None, needed=10))
    assert sorted(row.id for part in found for row in part) == list(range(count))
    groups = [{row.group for row in part} - {None} for part in found]
    assert sum(map(len, groups)) == len(set.union(*groups))


def test_a_sorted_file_is_shuffled_and_always_alike():
    found = split(rows(range(1000)), None, needed=10)
    assert found == split(rows(range(1000)), None, needed=10)
    for part in parts(found):
        assert sum(row.id < 500 for row in part) / len(part) == pytest.approx(0.5, abs=0.12)


def test_rows_in_both_files_only_calibrate():
    found = split(rows(range(300)), rows(range(250, 400)), needed=10)
    assert (found.set_aside, len(found.calibration)) == (50, 150)
    assert not {r.key for r in found.fit + found.tune} & {r.key for r in found.calibration_rows}


def test_a_group_in_both_files_only_calibrates():
    assert split(rows(range(502), 5), rows(range(502, 600), 5), needed=10).set_aside == 2


def test_repeats_are_draws_and_only_the_fitted_copies_are_set_aside():
    data = rows([0] * 300 + list(range(1, 701)))
    first = split(data, None, needed=10)
    assert first.repeated_share == pytest.approx(0.3, abs=0.07)
    again = split(data, None, needed=10, ledger=Ledger().with_fit(first.fit))
    assert again.set_aside == len(first.fit)
    left = sorted(row.key for row in again.tune + again.calibration_rows)
    assert left == sorted(row.key for row in first.tune + first.calibration_rows)


def test_in_another_file_fitted_inputs_all_go_or_all_stay():
    """Dropping only some copies of a frequent input would test another distribution."""
    ledger = Ledger().with_fit(split(rows([0] * 300 + list(range(1, 701))), None, needed=10).fit)
    later = rows([0] * 300 + list(range(1000, 1700)))
    narrowed = split(later, None, needed=10, ledger=ledger)
    assert (narrowed.set_aside, narrowed.unseen_only) == (300, True)
    whole = split(later, None, needed=10, ledger=ledger, fresh=True)
    assert (whole.set_aside, whole.unseen_only) == (0, False)


@pytest.mark.parametrize("options", [{}, {"distinct": True}, {"fresh": True}], ids=str)
def test_no_copy_of_an_input_that_was_fitted_as_distinct_calibrates(options):
    data = rows(list(range(600)) * 3)
    fit = split(data, None, needed=10, distinct=True).fit
    again = split(data, None, needed=10, ledger=Ledger().with_fit(fit), **options)
    assert not {row.key for row in fit} & {row.key for row in again.calibration_rows}
    assert not again.unseen_only
    assert again.distinct  # the rest lacks every copy of some inputs, so it is no sample of traffic


def test_new_rows_of_a_fitted_group_are_set_aside():
    fit = split(rows(range(0, 1000, 2), 2), None, needed=10).fit
    again = split(rows(range(1, 1000, 2), 2), None, needed=10, ledger=Ledger().with_fit(fit))
    assert again.set_aside == len(fit)
    assert not {row.group for row in fit} & {row.group for row in again.calibration_rows}


def test_298_rows_cannot_certify_one_percent():
    with pytest.raises(OfframpError, match=r"--calibration-data has 298.*at least 299"):
        split(rows(range(100)), rows(range(100, 398)), needed=299)


@pytest.mark.parametrize("needed", [10, 29, 149, 299])
def test_the_count_that_the_message_asks_for_is_enough(needed):
    with pytest.raises(OfframpError) as refusal:
        split(rows(range(5)), None, needed=needed)
    asked = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    assert len(split(rows(range(asked)), None, needed=needed).calibration) >= needed


def spaced(count, copies):
    texts = [f"text{' ' * n} {number}" for number in range(count) for n in range(copies)]
    return list(read_rows(texts, {}))


def test_copies_with_other_white_space_are_repeats():
    data = spaced(300, 5)
    assert split(data, None, needed=10, distinct=False).repeated_share > 0.4
    first = split(data, None, needed=10, distinct=True)
    dealt = [row.words for row in first.fit + first.tune + first.calibration_rows]
    assert len(dealt) == len(set(dealt)) == 300
    ledger = first.recorded(Ledger(), len(first.fit))
    again = split(data[::-1], None, needed=10, distinct=True, ledger=ledger)
    assert len(again.tune + again.calibration_rows) == 300 - len(first.fit)
    assert {row.words for row in first.fit}.isdisjoint(x.words for x in again.calibration_rows)


@pytest.mark.parametrize(
    "data",
    [
        rows(n // 20 for n in range(1200)),
        rows([*range(300)] * 2),
        rows([*range(300)] * 2 + [*range(300, 330)]),
        [replace(row, group=str(row.id // 3)) for row in rows([*range(600)] * 2)],
        rows([*range(60)] * 20 + [*range(60, 81)]),
        rows([*range(60)] * 20 + [*range(60, 260)]),
        spaced(60, 20),
    ],
    ids=[
        "twenty times",
        "doubled",
        "nearly all",
        "as groups",
        "a few single",
        "more single",
        "spaced",
    ],
)
def test_copies_are_not_taken_for_traffic_unasked(data):
    with pytest.raises(OfframpError, match=r"--data looks like copies.*--distinct.*--no-distinct"):
        split(data, None, needed=10, distinct=None)
    others = rows(range(1000, 1300))
    with pytest.raises(OfframpError, match="--calibration-data looks like copies"):
        split(others, data, needed=10, distinct=None)
    assert len(split(data, others, needed=10, distinct=None).calibration) == 300
    assert len(split(data, None, needed=10, distinct=False).shuffled) == len(data)
    assert split(others, data, needed=10, distinct=True).repeated_share == 0


@pytest.mark.parametrize("exponent", [1.2, 1.5, 2])
def test_traffic_with_a_long_tail_needs_no_flag(exponent):
    found = split(rows(default_rng(0).zipf(exponent, 3000)), None, needed=10, distinct=None)
    assert (found.distinct, found.repeated_share > 0.4) == (False, True)
