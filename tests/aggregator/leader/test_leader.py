"""Aggregation from upload to aggregate result, with the real helper."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.common import MONTHLY
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection
from support.leader import JANUARY_TIMESTAMP, NO_NOISE, ManualLeader, make_uploads
from support.servers import wait_until

from aggregator.attribute_types import check_names
from aggregator.dap import keys
from aggregator.errors import InputError
from aggregator.leader import aggregation_driver
from client_sdk import Collection
from client_sdk.errors import CollectionError


def set_split(collection, *names):
    table = collection.to_dict()
    return Collection.from_dict(table | {"helper": table["helper"] | {"split": [*names]}})


def test_collect_aggregates_uploads(make_leader, helper, db):
    collection = make_dap_collection(3, helper.url, **NO_NOISE)
    aggregator = make_leader(collection, db=db)
    aggregator.upload(
        make_uploads(collection, 520, [1, 0, 1]) + make_uploads(collection, 30, [0, 0, 1])
    )
    assert aggregator.get_progress() == (0, 550, 0, 0)
    counts = {"counted": 550, "waiting": 0, "late": 0, "rejected": 0, "batches": 1}
    assert aggregator.collect() == counts | {"periods": [{"period": "once"} | counts]}
    [batch] = aggregator.list_batches()
    assert (batch.aggregate_result, list(batch.report_counts.values())) == ([520, 0, 550], [550])


def test_poll_interval_persists_across_restarts(make_leader, helper, clock):
    collection = make_dap_collection(1, helper.url)
    make_leader(collection, clock=clock).upload(make_uploads(collection, 100))
    for seconds, expected_count in (3599, 0), (1, 100):
        clock.now += seconds
        aggregator = make_leader(collection, clock=clock)
        assert aggregator.leader.run_round() and aggregator.get_progress()[0] == expected_count


def test_leader_thread_starts_at_first_request(make_leader, make_app, helper, clock):
    collection = make_dap_collection(1, helper.url)
    first = make_leader(collection, clock=clock)
    first.upload(make_uploads(collection, 100))
    clock.now += 3600
    app = make_app(collection, clock=clock, keys=LEADER_KEY, helper_token=HELPER_TOKEN)
    app.test_client().get("/healthz")
    wait_until(lambda: first.get_progress()[0] == 100)


def test_batch_short_after_rejections_takes_later_reports(make_leader, helper, db, clock):
    collection = make_dap_collection(2, helper.url, **NO_NOISE)
    aggregator = make_leader(collection, db=db, clock=clock)
    [(path, first), (_, second)] = make_uploads(collection, 2)
    undecryptable = [
        (path, first[:-1] + bytes([first[-1] ^ 1])),
        (path, os.urandom(16) + second[16:]),
    ]
    aggregator.upload(
        make_uploads(collection, 97) + make_uploads(collection, 2, [2, 0]) + undecryptable
    )
    assert aggregator.collect()["batches"] == 0 and aggregator.get_progress() == (0, 97, 0, 4)

    aggregator.upload(make_uploads(collection, 2))  # Too few to fill the batch.
    assert aggregator.leader.run_round() and aggregator.count_queued_reports() == 2
    aggregator.upload(make_uploads(collection, 1))
    assert aggregator.leader.run_round() and aggregator.get_progress() == (100, 0, 0, 4)
    assert [batch.aggregate_result for batch in aggregator.list_batches()] == [[100, 0]]
    metrics = aggregator.get_metrics()
    for outcome, count in ("counted", 100), ("vdaf_prep_error", 2), ("hpke_decrypt_error", 1):
        assert f'outcome="{outcome}"}} {count}.0' in metrics


def test_split_segment_cannot_list_pooled():
    collection = make_dap_collection(1, segments={"os": ["pooled"]})
    check_names(collection)
    with pytest.raises(CollectionError, match="pooled"):
        check_names(set_split(collection, "os"))


def make_release(url, commands, versions, **settings):
    attributes = {"commands": {"description": "Commands used", "any_of": commands}}
    return make_dap_collection(
        attributes, url, **NO_NOISE, segments={"version": versions}, **settings
    )


def test_appending_releases_share_batch_and_reordering_is_refused(make_leader, helper):
    one_month = MONTHLY | {"ends": "2027-01-31"}
    releases = [
        make_release(helper.url, [*"abc"[:n]], [*"123"[:n]], **one_month) for n in (1, 2, 3)
    ]
    for collection in releases:  # Each is served alone, in release order.
        aggregator = make_leader(collection)
        aggregator.upload(make_uploads(collection, 40, timestamp=JANUARY_TIMESTAMP))
    aggregator.collect()
    [batch] = aggregator.list_batches()
    assert {cell.revision: n for cell, n in batch.report_counts.items()} == {
        release.revision: 40 for release in releases
    }
    with pytest.raises(InputError, match="commands"):
        make_leader(make_release(helper.url, [*"bac"], [*"123"], **one_month))


def test_quarter_with_two_noise_kinds_has_one_batch_for_each(make_leader, helper, clock):
    """The noise is so small that the false-failure rate is under 1e-6."""
    attributes = {"commands": {"any_of": ["add", "find", "sync"], "max_labels": 1}}
    settings = {"period": "quarter", "starts": "2027-01-01", "ends": "2027-06-30", "budget": 1000}
    releases = [
        make_dap_collection(attributes, helper.url, helper_options={"noise": noise}, **settings)
        for noise in ("laplace", "gaussian")
    ]
    clock.set("2027-04-30")
    aggregator = make_leader(*releases, clock=clock)
    clipped_vector = [1, *[0] * (releases[0].task.length - 2), 1]
    for count, collection in enumerate(releases, 100):
        aggregator.upload(make_uploads(collection, count, clipped_vector, JANUARY_TIMESTAMP))
    for day, batch_count in ("2027-05-01", 0), ("2027-05-02", 2):
        aggregator.run_until(clock, day)
        assert len(aggregator.list_batches()) == batch_count
    batches = {batch.task_id: batch for batch in aggregator.list_batches()}
    for count, collection in enumerate(releases, 100):
        batch = batches[collection.task.id]
        assert batch.period == "2027-Q1"
        assert batch.aggregate_result == pytest.approx([count * n for n in clipped_vector], abs=4)


def test_key_rotation_needs_old_key_for_old_releases(make_leader, helper):
    key = keys.generate_key()
    old, new = (
        make_dap_collection(1, helper.url),
        make_dap_collection(1, helper.url, key=key.public),
    )
    make_leader(old).upload(make_uploads(old, 100))
    aggregator = make_leader(new, keys=key)
    aggregator.upload(make_uploads(new, 100))
    assert aggregator.put(*make_uploads(old, 1)[0]) == "outdatedConfig"
    assert old.key in aggregator.collect()["error"] and aggregator.get_progress() == (
        100,
        100,
        0,
        0,
    )
    assert make_leader(new, keys=[key, LEADER_KEY]).collect()["counted"] == 200


def test_stragglers_under_retired_key_expire_and_block_nothing(make_leader, helper, clock):
    key = keys.generate_key()
    old, new = (make_dap_collection(1, helper.url, key=k.public) for k in (LEADER_KEY, key))
    make_leader(old, clock=clock).upload(make_uploads(old, 5))
    aggregator = make_leader(new, keys=key, clock=clock)
    aggregator.run_until(clock, "2027-03-05")
    assert aggregator.get_progress() == (0, 5, 0, 0)
    assert aggregator.get_helper_status() == (clock(), "")
    assert aggregator.skip_retention_period(clock)
    assert (aggregator.get_progress(), aggregator.count_devices()) == ((0, 0, 5, 0), 0)


def test_concurrent_replicas_aggregate_each_report_once(make_leader, helper, db, monkeypatch):
    monkeypatch.setattr(aggregation_driver, "MAX_JOB_REPORTS", 20)
    collection = make_dap_collection(1, helper.url, **NO_NOISE)
    replicas = [make_leader(collection, db=db) for _ in range(3)]
    replicas[0].upload(make_uploads(collection, 200))
    with ThreadPoolExecutor() as pool:
        assert {response["counted"] for response in pool.map(ManualLeader.collect, replicas)} == {
            200
        }
    assert [batch.aggregate_result for batch in replicas[0].list_batches()] == [[200]]


def test_delete_reports_by_day_removes_only_waiting_reports(make_leader, helper, db, clock):
    collection = make_dap_collection(1, helper.url)
    aggregator = make_leader(collection, db=db, clock=clock)
    store = aggregator.store
    aggregator.upload(make_uploads(collection, 100))
    aggregator.collect()
    aggregator.upload(make_uploads(collection, 7))
    clock.set("2027-02-02")
    aggregator.upload(make_uploads(collection, 5))
    assert store.delete_reports("app", "2027-02-01") == 7
    assert aggregator.get_progress() == (100, 5, 0, 0)
    with store.begin_transaction() as tx:
        assert sum(tx.get_report_counts("app").values()) == 105

    store.delete_reports("app")
    assert aggregator.list_periods() == aggregator.list_batches() == []
    assert aggregator.count_queued_reports() == 0
    aggregator.upload(make_uploads(collection, 100))
    assert aggregator.collect()["counted"] == 100
