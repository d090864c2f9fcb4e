"""Which batches close and when, with the real helper."""

import os

import pytest
from support.common import AUTH_HEADERS, MONTHLY
from support.dap import make_dap_collection
from support.leader import JANUARY_TIMESTAMP, NO_NOISE, make_uploads

from aggregator.estimation import batching
from client_sdk import Collection

SYSTEMS = {"os": ["linux", "mac", "windows"]}
ONE_MONTH = MONTHLY | {"ends": "2027-01-31"} | NO_NOISE


def set_helper_options(collection, **options):
    table = collection.to_dict()
    return Collection.from_dict(table | {"helper": table["helper"] | options})


def make_undecryptable_reports(collection, count, segments=None):
    [(path, body)] = make_uploads(collection, 1, timestamp=JANUARY_TIMESTAMP, segments=segments)
    return [(path, os.urandom(16) + body[16:]) for _ in range(count)]


def test_small_period_has_one_batch_with_every_on_time_report(make_leader, helper, db, clock):
    collection = make_dap_collection(1, helper.url, **MONTHLY)
    aggregator = make_leader(collection, db=db, clock=clock)
    for day, upload_count, expected in [
        ("2027-02-08", 110, (0, 110, 0, 0)),
        ("2027-03-03", 40, (0, 150, 0, 0)),
        ("2027-03-04", 0, (150, 0, 0, 0)),
        ("2027-03-05", 101, (150, 0, 101, 0)),
    ]:
        aggregator.upload(make_uploads(collection, upload_count, timestamp=JANUARY_TIMESTAMP))
        aggregator.run_until(clock, day)
        assert aggregator.get_progress() == expected
    assert [batch.day for batch in aggregator.list_batches()] == ["2027-03-04"]


@pytest.mark.slow
def test_early_batch_holds_back_reports_for_final_batch(
    make_leader, helper, db, clock, monkeypatch
):
    """It fails with probability under 1e-6: the reserve is binomial, with mean 175."""
    monkeypatch.setattr(batching, "MIN_EARLY_SIZE", 1000)
    collection = make_dap_collection(1, helper.url, **ONE_MONTH)
    aggregator = make_leader(collection, db=db, clock=clock)
    aggregator.upload(make_uploads(collection, 1400, timestamp=JANUARY_TIMESTAMP))
    aggregator.run_until(clock, "2027-02-08")
    assert 1000 <= aggregator.get_progress()[0] <= 1300
    aggregator.upload(make_uploads(collection, 5, timestamp=JANUARY_TIMESTAMP))
    aggregator.run_until(clock, "2027-03-04")
    assert aggregator.get_progress() == (1405, 0, 0, 0) and len(aggregator.list_batches()) == 2


@pytest.mark.slow
def test_invalid_uploads_close_no_extra_batch(make_leader, helper, clock):
    collection = make_dap_collection(1, helper.url, **ONE_MONTH)
    aggregator = make_leader(collection, clock=clock)
    for day, batch_count in ("2027-02-08", 0), ("2027-03-04", 1), ("2027-03-06", 1):
        aggregator.upload(make_uploads(collection, 120, timestamp=JANUARY_TIMESTAMP))
        aggregator.upload(make_undecryptable_reports(collection, 1800))
        aggregator.run_until(clock, day)
        assert len(aggregator.list_batches()) == batch_count
    assert aggregator.get_progress()[0] == 240


def test_rejected_uploads_do_not_count_as_devices(make_leader, helper, db):
    collection = make_dap_collection(1, helper.url, **ONE_MONTH, segments=SYSTEMS)
    aggregator = make_leader(collection, db=db)
    aggregator.upload(
        make_uploads(collection, 100, timestamp=JANUARY_TIMESTAMP, segments={"os": "linux"})
    )
    aggregator.upload(make_undecryptable_reports(collection, 300, {"os": "mac"}))
    assert aggregator.collect()["rejected"] == 300
    response = aggregator.client.get(
        "/v1/collections/app/estimates?attributes=os", headers=AUTH_HEADERS
    )
    proportions = {row["value"]: row["estimate"] for row in response.json["estimates"]}
    assert (proportions["linux"], proportions["mac"]) == (1, 0)


@pytest.mark.parametrize(
    ("valid_counts", "invalid_counts", "expected_sizes"),
    [
        ((410, 60, 30), (0, 0, 0), {"linux": 400, "pooled": 100}),
        ((300, 120, 110), (0, 0, 0), {"linux": 300, "mac": 120, "windows": 110}),
        ((130, 120, 0), (0, 0, 0), {"pooled": 250}),
        ((100, 99, 0), (0, 1, 0), {"pooled": 199}),
        ((300, 95, 0), (0, 9, 0), {"linux": 295, "pooled": 100}),
        ((120, 5, 0), (0, 300, 0), {"pooled": 125}),
        ((150, 40, 0), (0, 100, 0), {"pooled": 190}),
        ((130, 60, 0), (400, 100, 0), {"pooled": 190}),
        ((40, 30, 30), (0, 0, 0), {"pooled": 100}),
    ],
)
def test_split_aggregates_every_valid_report(
    make_leader, helper, valid_counts, invalid_counts, expected_sizes
):
    collection = make_dap_collection(1, helper.url, **ONE_MONTH, segments=SYSTEMS)
    aggregator = make_leader(set_helper_options(collection, split=["os"]))
    for system, valid, invalid in zip(SYSTEMS["os"], valid_counts, invalid_counts, strict=True):
        vector, segments = [int(system != "linux")], {"os": system}
        aggregator.upload(make_uploads(collection, valid, vector, JANUARY_TIMESTAMP, segments))
        aggregator.upload(make_undecryptable_reports(collection, invalid, segments))
    aggregator.collect()
    batches = aggregator.list_batches()
    assert {b.segments["os"]: sum(b.report_counts.values()) for b in batches} == expected_sizes
    assert sum(batch.aggregate_result[0] for batch in batches) == sum(valid_counts[1:])


def test_split_can_be_removed_between_batches(make_leader, helper, db):
    collection = make_dap_collection(1, helper.url, segments=SYSTEMS)
    for served in set_helper_options(collection, split=["os"]), collection:
        aggregator = make_leader(served, db=db)
        aggregator.upload(make_uploads(collection, 100, segments={"os": "linux"}))
        aggregator.collect()
    segments = [batch.segments for batch in aggregator.list_batches()]
    assert sorted(segments, key=len) == [{}, {"os": "linux"}]


def test_stalled_batch_expires_after_retention_period_but_not_clock_jump(
    make_leader, helper, db, clock
):
    collection = make_dap_collection(1, helper.url, **MONTHLY)
    aggregator = make_leader(collection, db=db, clock=clock)
    aggregator.upload(
        make_uploads(collection, 98, timestamp=JANUARY_TIMESTAMP)
        + make_uploads(collection, 2, [2], JANUARY_TIMESTAMP)
    )
    aggregator.collect()
    aggregator.upload(make_uploads(collection, 1, timestamp=JANUARY_TIMESTAMP))
    aggregator.run_until(clock, "2027-03-10")
    clock.set("2028-02-01")
    for _ in range(5):
        assert aggregator.leader.run_round()
        clock.now += 86_400
    assert aggregator.get_progress() == (0, 99, 0, 2)
    aggregator.skip_retention_period(clock)
    assert aggregator.get_progress() == (0, 0, 99, 2) and aggregator.count_queued_reports() == 0


@pytest.mark.parametrize("settings", [MONTHLY, {}], ids=["late", "once"])
def test_uploads_outside_any_due_batch_are_validated(make_leader, helper, db, clock, settings):
    collection = make_dap_collection(1, helper.url, **settings)
    aggregator = make_leader(collection, db=db, clock=clock)
    clock.set("2027-03-04")
    aggregator.upload(make_uploads(collection, 130, timestamp=JANUARY_TIMESTAMP))
    aggregator.run_until(clock, "2027-03-04")
    aggregator.upload(make_uploads(collection, 5, timestamp=JANUARY_TIMESTAMP))
    aggregator.upload(make_undecryptable_reports(collection, 20))
    aggregator.run_until(clock, "2027-04-05")
    assert aggregator.get_progress() == ((130, 0, 5, 20) if settings else (130, 5, 0, 20))
    assert (aggregator.count_devices(), aggregator.count_queued_reports()) == (135, 0)
    aggregator.upload(make_uploads(collection, 385, timestamp=JANUARY_TIMESTAMP))
    aggregator.run_until(clock, "2027-04-06")
    assert aggregator.get_progress() == (520, 0, 0, 20)


def test_count_batchable_excludes_stragglers_of_separate_tasks(make_leader, helper, db):
    old, new = (make_dap_collection(count, helper.url, **MONTHLY) for count in (1, 2))
    aggregator, revisions = make_leader(old, new, db=db), {old.revision: old, new.revision: new}
    aggregator.upload(
        make_uploads(old, 60, timestamp=JANUARY_TIMESTAMP)
        + make_uploads(new, 60, timestamp=JANUARY_TIMESTAMP)
    )
    with aggregator.open_batch_table() as table:
        assert table.count_batchable("app", revisions) == {"2027-01": 0}
    aggregator.upload(make_uploads(new, 40, timestamp=JANUARY_TIMESTAMP))
    with aggregator.open_batch_table() as table:
        assert table.count_batchable("app", revisions) == {"2027-01": 100}


def test_task_per_period_aggregates_each_period_under_its_own_task(make_leader, helper):
    collection = set_helper_options(
        make_dap_collection(1, helper.url, **MONTHLY), task_per_period=True
    )
    aggregator, february = make_leader(collection), JANUARY_TIMESTAMP + 31 * 86_400
    january_reports = make_uploads(collection, 100, timestamp=JANUARY_TIMESTAMP)
    [(_, february_body), *_] = february_reports = make_uploads(collection, 101, timestamp=february)
    assert aggregator.put(january_reports[0][0], february_body) == "reportRejected"
    aggregator.upload(january_reports + february_reports)
    counts = {row["period"]: row["counted"] for row in aggregator.collect()["periods"]}
    assert counts == {"2027-01": 100, "2027-02": 101}


@pytest.mark.slow
@pytest.mark.parametrize("task_per_period", [False, True])
def test_event_batches_go_by_arrival_within_window(make_leader, helper, db, clock, task_per_period):
    options = {"task_per_period": task_per_period}
    settings = {"period": "week", "starts": "2027-01-04", "ends": "2027-01-31", "max_events": 2}
    collection = make_dap_collection(1, helper.url, helper_options=options, **settings)
    aggregator = make_leader(collection, db=db, clock=clock)
    for day, counts_by_period in [
        ("2027-01-11", {0: 60}),  # Too few: they wait for the next period's end.
        ("2027-01-18", {0: 30, 1: 20}),
        ("2027-01-24", {1: 5}),
        ("2027-01-25", {1: 100, 2: 101}),  # They arrive before the poll, but in the new period.
        ("2027-02-01", {3: 102}),
        ("2027-02-08", {}),
    ]:
        clock.set(day)
        for period, count in counts_by_period.items():
            timestamp = collection.schedule.get_timestamp(period)
            aggregator.upload(make_uploads(collection, count, timestamp=timestamp))
        aggregator.run_until(clock, day)
    batches = [
        (batch.period, {cell.period: count for cell, count in batch.report_counts.items()})
        for batch in aggregator.list_batches()
    ]
    assert batches == [
        ("2027-W03", {"2027-W01": 90, "2027-W02": 25}),
        ("2027-W04", {"2027-W02": 100}),
        ("2027-W04", {"2027-W03": 101}),
        ("2027-W05", {"2027-W04": 102}),
    ]
