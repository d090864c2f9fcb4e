"""A batch holds the reports of one window, and so at most one contribution from each device."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.common import MONTHLY
from support.dap import (
    EVENTS,
    HELPER_KEY,
    HELPER_TOKEN,
    HelperResponseError,
    ScriptedLeader,
    make_dap_collection,
)

from aggregator.helper.web import create_helper
from client_sdk.collection.trust_model import dap_report

BATCH_A, BATCH_B = b"a" * 32, b"b" * 32


@pytest.fixture
def monthly_leader(db):
    leader = ScriptedLeader(
        create_helper(HELPER_KEY, db, HELPER_TOKEN), make_dap_collection(**MONTHLY)
    )
    leader.provision_task()
    return leader


def test_job_accepts_one_of_a_devices_24_reports(monthly_leader):
    reports = [monthly_leader.make_reports(1, period=period)[0] for period in range(24)]
    assert monthly_leader.run_job(BATCH_A, reports) == ["accepted"] + ["report_dropped"] * 23
    assert monthly_leader.run_job(BATCH_B, reports[5:7]) == ["accepted", "report_dropped"]


def test_batch_keeps_period_across_jobs_and_restarts(monthly_leader, db):
    monthly_leader.run_job(BATCH_A, monthly_leader.make_reports(1, period=3))
    monthly_leader.helper = create_helper(HELPER_KEY, db, HELPER_TOKEN)
    for period, expected in [(0, "report_dropped"), (4, "report_dropped"), (3, "accepted")]:
        assert monthly_leader.run_job(BATCH_A, monthly_leader.make_reports(1, period=period)) == [
            expected
        ]


def test_forged_timestamp_neither_enters_nor_pins_batch(monthly_leader):
    [honest] = monthly_leader.make_reports(1, period=0)
    target = monthly_leader.make_prepare_init(*monthly_leader.make_reports(1, period=1))
    forged = target._replace(header=target.header._replace(time=honest.header.time))
    reports = [forged, *monthly_leader.make_reports(1, period=2)]
    assert monthly_leader.run_job(BATCH_A, reports) == ["hpke_decrypt_error", "accepted"]


@pytest.mark.parametrize("timestamp", [0, 1 << 32, (1 << 64) - 1])
def test_timestamp_outside_schedule_is_dropped(monthly_leader, timestamp):
    report = dap_report.shard_and_encrypt(monthly_leader.task, [0] * 4, timestamp)
    assert monthly_leader.run_job(BATCH_A, [report]) == ["report_dropped"]


def test_concurrent_jobs_pin_one_period(monthly_leader):
    jobs = [monthly_leader.make_reports(10, period=period) for period in range(4)]
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(lambda reports: monthly_leader.run_job(BATCH_A, reports), jobs))
    assert sorted(outcomes) == [["accepted"] * 10] + [["report_dropped"] * 10] * 3


def test_period_task_accepts_only_its_period(tmp_path):
    collection = make_dap_collection(helper_options={"task_per_period": True}, **MONTHLY)
    leader = ScriptedLeader(
        create_helper(HELPER_KEY, tmp_path / "helper.db", HELPER_TOKEN), collection
    )
    with pytest.raises(HelperResponseError, match=r"invalidMessage: .* template"):
        leader.provision_task()
    leader = ScriptedLeader(leader.helper, collection, task=collection.task.get_period_task(2))
    assert leader.provision_task() == 201
    reports = leader.make_reports(1, period=1) + leader.make_reports(1, period=2)
    assert leader.run_job(BATCH_A, reports) == ["report_dropped", "accepted"]


def test_event_batch_accepts_the_periods_of_one_window(db):
    collection = make_dap_collection(**EVENTS)
    leader = ScriptedLeader(create_helper(HELPER_KEY, db, HELPER_TOKEN), collection)
    leader.provision_task()
    reports = [leader.make_reports(1, period=period)[0] for period in (13, 25, 12, 26, 20, 51)]
    assert leader.run_job(BATCH_A, reports[:3]) == ["accepted", "accepted", "report_dropped"]
    assert leader.run_job(BATCH_A, reports[3:]) == ["report_dropped", "accepted", "report_dropped"]
