"""Batching under a wrong server clock, and after downtime."""

from datetime import date

import pytest
from support.common import AUTH_HEADERS, MONTHLY, FakeClock
from support.dap import make_dap_collection
from support.leader import JANUARY_TIMESTAMP, make_uploads

from aggregator.storage.scheduler_clock import SchedulerClock
from client_sdk.collection.schedule import get_utc_date

DAY = 86_400
EVENTS = {"period": "week", "starts": "2027-01-04", "ends": "2027-03-28", "max_events": 2}


def poll_daily(aggregator, clock, first_day, day_count):
    """Poll twice, an hour apart, on each of `day_count` days."""
    clock.set(first_day)
    for _ in range(day_count):
        for seconds in 3600, DAY - 3600:
            assert aggregator.leader.run_round()
            clock.now += seconds


def list_batch_days(aggregator):
    return [batch.day for batch in aggregator.list_batches()]


@pytest.fixture
def collection(helper):
    return make_dap_collection(1, helper.url, **MONTHLY)


def upload_reports(aggregator, collection, count):
    aggregator.upload(make_uploads(collection, count, timestamp=JANUARY_TIMESTAMP))


@pytest.mark.slow
@pytest.mark.parametrize("wrong_day", ["2027-03-05", "2028-02-01", "2026-02-01", "1970-01-01"])
def test_wrong_clock_strands_no_report(make_leader, collection, clock, wrong_day):
    aggregator = make_leader(collection, clock=clock)
    upload_reports(aggregator, collection, 110)
    poll_daily(aggregator, clock, wrong_day, 10)
    poll_daily(aggregator, clock, "2027-02-11", 1)
    upload_reports(aggregator, collection, 40)
    poll_daily(aggregator, clock, "2027-02-12", 21)
    assert aggregator.get_progress() == (150, 0, 0, 0)
    assert list_batch_days(aggregator) == ["2027-03-04"]


def test_devices_can_retry_after_downtime_across_settlement(make_leader, collection, db, clock):
    clock.set("2027-02-28")
    aggregator = make_leader(collection, db=db, clock=clock)
    upload_reports(aggregator, collection, 110)
    poll_daily(aggregator, clock, "2027-03-10", 3)
    upload_reports(aggregator, collection, 40)
    poll_daily(aggregator, clock, "2027-03-13", 2)
    assert aggregator.get_progress() == (150, 0, 0, 0)


@pytest.mark.parametrize(
    ("jump_days", "confirmation_days"), [(1, 0), (5, 5), (-5, 5), (365, 31), (-365, 31)]
)
def test_jump_is_confirmed_by_uptime(jump_days, confirmation_days):
    clock, is_trusted = SchedulerClock(1000 * DAY, 1000 * DAY), []
    for day in range(40):
        clock = clock.advance_to(now := (1000 + jump_days + day) * DAY)
        is_trusted.append(clock.trusted_time == now)
    assert is_trusted == [day >= confirmation_days for day in range(40)]


def test_server_that_runs_weekly_lags_by_one_week(make_leader, collection, clock):
    clock.set("2027-02-02")
    aggregator = make_leader(collection, clock=clock)
    upload_reports(aggregator, collection, 150)
    for day in "02-09", "02-16", "02-23", "03-02", "03-09", "03-16":
        assert not aggregator.list_batches()
        clock.set(f"2027-{day}")
        assert aggregator.leader.run_round()
    assert aggregator.get_progress() == (150, 0, 0, 0)


@pytest.mark.parametrize("restart_day", ["2027-02-10", "2027-02-25", "2027-03-10", "2027-04-20"])
def test_dashboard_gives_closing_date_after_downtime(make_leader, collection, clock, restart_day):
    clock.set("2027-02-02")
    aggregator = make_leader(collection, clock=clock)
    upload_reports(aggregator, collection, 100)
    clock.set(restart_day)
    assert aggregator.leader.run_round()
    overview, health = (
        aggregator.client.get(f"/collections/app{path}", headers=AUTH_HEADERS).text
        for path in ("", "/health")
    )
    while not aggregator.list_batches():
        clock.now += DAY
        assert aggregator.leader.run_round()
    assert f"due on {get_utc_date(clock.now)}" in overview
    assert f"for {(date.fromisoformat(restart_day) - date(2027, 2, 2)).days} days" in health


@pytest.mark.parametrize("is_forced", [False, True])
def test_downtime_does_not_delay_later_events(make_leader, helper, clock, is_forced):
    collection = make_dap_collection(1, helper.url, **EVENTS)
    clock.set("2027-01-12")
    aggregator = make_leader(collection, clock=clock)
    aggregator.upload(make_uploads(collection, 1, timestamp=collection.schedule.get_timestamp(0)))
    poll_daily(aggregator, clock, "2027-02-11", 0 if is_forced else 1)
    aggregator.upload(make_uploads(collection, 150, timestamp=collection.schedule.get_timestamp(4)))
    if is_forced:
        aggregator.collect()
    else:
        poll_daily(aggregator, clock, "2027-02-12", 4)
    assert [batch.period for batch in aggregator.list_batches()] == ["2027-W06"]


@pytest.mark.parametrize("wrong_day", ["2027-03-03", "2027-02-10", "2000-01-01"])
def test_setback_changes_no_batch(make_leader, collection, clock, wrong_day):
    aggregator = make_leader(collection, clock=clock)
    upload_reports(aggregator, collection, 100)
    aggregator.run_until(clock, "2027-03-04")
    poll_daily(aggregator, clock, wrong_day, 3)
    clock.set("2027-03-07")
    upload_reports(aggregator, collection, 100)
    poll_daily(aggregator, clock, "2027-03-07", 2)
    assert list_batch_days(aggregator) == ["2027-03-04"]


@pytest.mark.parametrize("wrong_day", ["1970-01-01", "2028-02-01"])
def test_wrong_clock_before_first_report_has_no_effect(make_leader, collection, wrong_day):
    aggregator = make_leader(collection, clock=(clock := FakeClock(wrong_day)))
    poll_daily(aggregator, clock, "2027-03-02", 1)
    upload_reports(aggregator, collection, 100)
    poll_daily(aggregator, clock, "2027-03-03", 2)
    assert list_batch_days(aggregator) == ["2027-03-04"]


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "count"), [(MONTHLY, 110), ({}, 300)], ids=["month", "once"])
def test_batching_resumes_after_trusted_clock_is_corrected(
    make_leader, helper, clock, settings, count
):
    collection = make_dap_collection(1, helper.url, **settings)
    aggregator = make_leader(collection, clock=clock)
    upload_reports(aggregator, collection, 100)
    aggregator.run_until(clock, "2027-03-04")
    clock.set("2027-02-02")
    upload_reports(aggregator, collection, count)
    poll_daily(aggregator, clock, "2027-02-02", 32)
    assert aggregator.get_progress() == (100 + count, 0, 0, 0)


@pytest.mark.parametrize("wrong_day", ["2027-02-20", "2027-04-20"])
def test_replica_with_wrong_clock_changes_nothing(make_leader, collection, db, clock, wrong_day):
    clock.set("2027-03-01")
    wrong_clock = FakeClock(wrong_day)
    replicas = [make_leader(collection, db=db, clock=c) for c in (clock, wrong_clock)]
    upload_reports(replicas[0], collection, 100)
    for _ in range(3):
        clock.now += DAY
        wrong_clock.now += DAY
        assert all(replica.leader.run_round() for replica in reversed(replicas))
    assert list_batch_days(replicas[0]) == ["2027-03-04"]


def test_events_that_arrived_under_future_clock_are_aggregated(make_leader, helper, db, clock):
    collection = make_dap_collection(1, helper.url, **EVENTS)
    aggregator = make_leader(collection, db=db, clock=clock)
    clock.set("2028-02-01")
    aggregator.upload(make_uploads(collection, 100, timestamp=collection.schedule.get_timestamp(3)))
    poll_daily(aggregator, clock, "2027-02-02", 1)
    assert sum(period.counted for period in aggregator.list_periods()) == 100
