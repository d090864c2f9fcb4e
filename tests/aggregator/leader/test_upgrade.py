"""Aggregation that a 0.2.0 leader and helper left unfinished continues after the upgrade."""

from pathlib import Path

from support.common import AUTH_HEADERS
from support.dap import HELPER_KEY, HELPER_TOKEN, make_dap_collection
from support.leader import NO_NOISE, load_dump, make_uploads, run_local_helper

from aggregator.helper.web import create_helper

FIXTURE_DIRECTORY = Path(__file__).parent


def test_open_batch_with_job_and_waiting_reports_is_finished(make_leader, db, tmp_path, clock):
    load_dump(db, FIXTURE_DIRECTORY / "schema-2-open-batch.sql")
    load_dump(str(tmp_path / "helper.db"), FIXTURE_DIRECTORY / "schema-2-open-batch-helper.sql")
    with run_local_helper(tmp_path / "helper.db") as helper:
        aggregator = make_leader(make_dap_collection(1, helper.url, **NO_NOISE), db=db, clock=clock)
        assert aggregator.get_progress() == (0, 104, 0, 4)
        response = aggregator.client.get("/v1/collections", headers=AUTH_HEADERS)
        [listed] = response.json["collections"]
        assert listed["reports"] == 104  # The rejected uploads are no longer devices.
        assert aggregator.leader.run_round()
    assert [batch.aggregate_result for batch in aggregator.list_batches()] == [[104]]


def test_short_batch_stays_open_until_its_period_settles(make_leader, db, tmp_path, clock):
    """0.2.0 opened an early batch of January 2020, of which 98 reports were valid."""
    load_dump(db, FIXTURE_DIRECTORY / "schema-2-short-batch.sql")
    load_dump(str(tmp_path / "helper.db"), FIXTURE_DIRECTORY / "schema-2-short-batch-helper.sql")
    schedule = {"period": "month", "starts": "2020-01-01", "ends": "2020-02-29"}
    with run_local_helper(tmp_path / "helper.db") as helper:
        collection = make_dap_collection(1, helper.url, **NO_NOISE, **schedule)
        aggregator = make_leader(collection, db=db, clock=clock)
        for day, expected in ("2020-02-09", (0, 128, 0, 2)), ("2020-03-03", (158, 0, 0, 2)):
            clock.set(day)
            timestamp = collection.schedule.get_timestamp(0)
            aggregator.upload(make_uploads(collection, 30, timestamp=timestamp))
            aggregator.run_until(clock, day)
            assert aggregator.get_progress() == expected


def test_token_rotation_at_upgrade_keeps_verify_key(make_leader, db, tmp_path, clock):
    """Preparing the pending job under a second key would reveal its reports to the helper."""
    load_dump(db, FIXTURE_DIRECTORY / "schema-2-open-batch.sql")
    load_dump(str(tmp_path / "helper.db"), FIXTURE_DIRECTORY / "schema-2-open-batch-helper.sql")
    new_token = "new-" + HELPER_TOKEN
    with run_local_helper(tmp_path / "helper.db") as helper:
        helper.app = create_helper(HELPER_KEY, tmp_path / "helper.db", new_token)
        collection = make_dap_collection(1, helper.url, **NO_NOISE)
        aggregator = make_leader(collection, db=db, clock=clock, helper_token=new_token)
        assert aggregator.leader.run_round()
    # The helper verifies under the key that 0.2.0 stored, so no other key yields a valid report.
    assert [batch.aggregate_result for batch in aggregator.list_batches()] == [[104]]
