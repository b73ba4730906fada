"""What `calibrate` tests must be a sample of the inputs that its promise names."""

import random
import shutil
import warnings
from dataclasses import replace

import pytest
from validity import promises

import offramp
from offramp import OfframpError, api
from offramp.calibrate.certificate.words import query_notes
from offramp.data import leftover, splits
from offramp.data.ledger import Ledger
from offramp.data.rows import read_rows
from offramp.data.splits import split
from offramp.runtime.bundle.schema import Kind
from tests import tiny
from tests.runtime.bundle.test_files import edit_certificate

TRIALS, LIMIT = 24, 8  # a route that keeps its promise exceeds this on about one seed in a million


@pytest.mark.parametrize("traffic", promises.TRAFFIC)
def test_every_route_keeps_its_promise_on_traffic_with_repeats(traffic):
    found = promises.simulate(traffic, TRIALS)
    assert {route: n for route, (n, _) in found.items() if n > LIMIT} == {}
    refused = {route for route, (_, n) in found.items() if n}
    assert refused == ({"calibrate, new file"} if traffic == "only frequent inputs" else set())


def test_the_simulation_sees_a_rest_that_is_dealt_in_the_same_order(monkeypatch):
    def unshuffled(units, ledger, **_):
        return leftover.Leftover(leftover._less_the_spent_copies(units, ledger, False))

    monkeypatch.setattr(splits, "leftover", unshuffled)
    rng, traffic, broken = promises.np.random.default_rng(0), promises.TRAFFIC["rows"], 0
    for _ in range(TRIALS):
        job = promises.Job(traffic, own := traffic.file(rng))
        broken += any(job.broken(*job.splits(own)))
    assert broken > LIMIT


def traffic(count, seed, repeats=0.6, group_size=None):
    rng = random.Random(seed)
    texts = (
        f"stock {rng.randrange(20)}" if rng.random() < repeats else f"new {seed} {n}"
        for n in range(count)
    )
    groups = (group_size and f"{seed} {n // group_size}" for n in range(count))
    return list(
        read_rows([{"text": a, "group": b} for a, b in zip(texts, groups, strict=True)], {})
    )


def exported(data, given=None, recorded=True, **options):
    first = split(data, given, needed=10, **options)
    return first.recorded(Ledger(), len(first.fit)) if recorded else Ledger().with_fit(first.fit)


def share_of_new(found):
    rows = found.calibration_rows
    return sum(row.input.text.startswith("new") for row in rows) / len(rows)


@pytest.mark.parametrize("recorded", [True, False], ids=["format 5", "older"])
@pytest.mark.parametrize("order", [1, -1])
def test_the_exports_own_file_tests_as_many_rare_inputs_as_it_has(recorded, order):
    data = traffic(3000, 0)
    again = split(data[::order], None, needed=10, ledger=exported(data, None, recorded))
    assert (share_of_new(again), again.unseen_only) == (pytest.approx(0.4, abs=0.05), False)


def test_so_it_does_after_an_export_with_another_file_to_calibrate_on():
    data, given = traffic(6000, 0), traffic(1000, 1)
    again = split(data, None, needed=10, ledger=exported(data, given))
    assert (share_of_new(again), again.unseen_only) == (pytest.approx(0.4, abs=0.05), False)
    assert not split(data, given, needed=10, ledger=exported(data, given)).unseen_only

    older = exported(data, given, recorded=False)
    with pytest.raises(OfframpError, match="no fair sample; calibrate on that other file"):
        split(data, None, needed=10, ledger=older)
    assert len(split(data, given, needed=10, ledger=older).calibration) == 1000


@pytest.mark.parametrize("recorded", [True, False], ids=["format 5", "older"])
def test_groups_that_share_a_stock_phrase_stay_whole(recorded):
    data = traffic(4000, 0, 0.2, 4)
    again = split(data, None, needed=10, ledger=exported(data, None, recorded))
    assert (len(again.calibration), {len(unit) for unit in again.calibration}) == (350, {4})

    later = split(traffic(4000, 1, 0.2, 4), None, needed=10, ledger=exported(data))
    assert (share_of_new(later), later.unseen_only) == (1, True)
    assert len(later.calibration) > 690  # only their stock phrases went


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("part", ["without repeats", "only rare", "first half"])
def test_a_file_of_which_the_export_read_a_part_narrows_the_promise(part, fresh):
    data = traffic(2000, 0)
    read = {
        "without repeats": list({row.key: row for row in data}.values()),
        "only rare": [row for row in data if row.input.text.startswith("new")],
        "first half": data[:1000],
    }[part]
    found = split(data, None, needed=10, ledger=exported(read), fresh=fresh)
    assert (found.unseen_only, found.distinct) == (True, part != "first half")


@pytest.mark.parametrize("recorded", [True, False], ids=["format 5", "older"])
def test_so_does_a_file_in_which_fitted_groups_came_back(recorded):
    data, later = traffic(1000, 0, 0, 4), traffic(1000, 1, 0, 4)
    later[:100] = [replace(a, group=b.group) for a, b in zip(later[:100], data, strict=False)]
    assert split(data + later, None, needed=10, ledger=exported(data, None, recorded)).unseen_only


def test_a_rerankers_user_stays_in_one_split_across_two_files():
    def asked(times):
        rows = [
            {"query": f"{user} {times} {n}", "documents": ["x", "y"], "group": user}
            for user in range(100 * times)
            for n in range(3 - times)
        ]
        return list(read_rows(rows, {}, Kind.QUERIES))

    assert split(asked(2), asked(1), needed=10).set_aside == 100


def test_the_certificate_says_where_requests_may_be_other_than_they_look():
    unnamed = split(requests(*((str(n), "xy") for n in range(99))), None, needed=10)
    assert ["nothing names" in x for x in query_notes(unnamed)] == [True]
    lone = split(requests(*((str(n), "x") for n in range(99))), None, needed=10)
    assert "34 of 34 calibration queries have no more than one" in query_notes(lone)[0]
    listed = [{"query": str(n), "documents": ["x", "y"]} for n in range(99)]
    assert not query_notes(split(list(read_rows(listed, {}, Kind.QUERIES)), None, needed=10))


def test_groups_that_the_export_scattered_are_refused():
    data = traffic(1000, 0, 0, 4)
    ledger = exported([replace(row, group=None) for row in data])
    with pytest.raises(OfframpError, match="export again with these groups"):
        split(data, None, needed=10, ledger=ledger)


def test_a_new_sample_that_holds_every_fitted_row_by_chance_is_not_taken_for_the_exports():
    ledger, later = exported(data := traffic(400, 0, 1)), traffic(2000, 1, 1)
    assert split(data[::-1], None, needed=10, ledger=ledger).set_aside == 200
    assert split(later, None, needed=10, ledger=ledger, fresh=True).set_aside == 0
    with pytest.raises(OfframpError, match="pass --fresh"):
        split(later, None, needed=10, ledger=ledger)


def requests(*asked):
    rows = [(query, each) for query, documents in asked for each in documents]
    return list(read_rows(rows, {}, Kind.QUERIES))


def test_a_query_that_recurs_is_a_draw_each_time():
    found = requests(("a", "xy"), ("b", "xzz"), ("a", "xy"), ("a", "yx"))
    assert [(row.input.text, "".join(row.input.documents), row.merged) for row in found] == [
        *[("a", "xy", False)] * 3,
        ("b", "xzz", False),
    ]
    listed = [{"query": "a", "documents": list(each)} for each in ("xy", "xyz", "xy")]
    assert [len(row.input.documents) for row in read_rows(listed, {}, Kind.QUERIES)] == [2, 3, 2]


@pytest.mark.parametrize("again", ["xyw", "vw"])
def test_requests_that_cannot_be_told_apart_narrow_the_promise(again):
    others = [(str(n), "xy") for n in range(150)]
    found = requests(("a", "xyz"), *others, ("a", again), *others[:20])
    assert sorted(found[0].input.documents) == sorted({*"xyz", *again})
    dealt = split(found, None, needed=10)
    assert (dealt.distinct, len(dealt.shuffled)) == (True, 151)
    assert "each query counts once" in dealt.why_distinct


def test_an_older_ledger_still_knows_a_recurring_query():
    found = requests(*[("a", "xy")] * 9, *((str(n), "xy") for n in range(99)))
    ledger = Ledger().with_fit(
        [replace(found[0], input=found[0].input._replace(documents=("x", "y") * 9))]
    )
    assert split(found, None, needed=10, ledger=ledger).set_aside == 9


def test_a_certificate_from_the_unfair_calibrate_is_not_served(classifier, tmp_path):
    rng, frequent = random.Random(0), tiny.texts(5, seed=40)
    rows = [rng.choice(frequent) if rng.random() < 0.6 else x for x in tiny.texts(200, seed=41)]
    api.export(classifier.checkpoint, bundle := tmp_path / "a", rows, tolerance=0.3, threads=1)
    api.calibrate(again := shutil.copytree(bundle, tmp_path / "b"), rows, threads=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        offramp.load(bundle), offramp.load(again)

    edit_certificate(again, lambda old: (old.pop("asked"), old["rows"].pop("redealt")))
    with pytest.raises(OfframpError, match=r"did not test a fair sample.*`offramp calibrate"):
        offramp.load(again)
    assert api.calibrate(again, rows, threads=1) == offramp.load(again).certificate
