"""Alerts from stored data to a real HTTP receiver."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
from support.common import MONTHLY, FakeClock, make_collection, make_report, write_toml
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection, write_key_file
from support.leader import ManualLeader, make_uploads, run_local_helper
from support.servers import post_reports, wait_until
from support.sketches import SITES, make_event_collection, simulate_sketch
from werkzeug import Response

from aggregator.query.count_sources import DapCountSource
from aggregator.storage import periodic_worker
from aggregator.storage.batches import CollectedBatch
from aggregator.storage.cells import Cell
from aggregator.web.service import get_aggregator
from client_sdk.reporting import build_report


@pytest.fixture
def clock():
    return FakeClock("2020-02-01")


@pytest.fixture
def helper(tmp_path):
    with run_local_helper(tmp_path / "helper.db") as local_helper:
        yield local_helper


@pytest.fixture
def make_server(make_app, receiver, clock):
    """Return a factory of apps whose threads are stopped, so that a test runs each round."""

    def create_server(collection, **options):
        secrets = {"keys": LEADER_KEY, "helper_token": HELPER_TOKEN, "webhook_url": receiver.url}
        app = make_app(collection, clock=clock, **secrets, **options)
        alerts = get_aggregator(app).alerts
        alerts.stop()
        return app, alerts

    return create_server


@pytest.fixture
def blocked_collection(make_server, helper, clock, db):
    """A collection whose aggregation has been blocked for a day."""
    helper.app = Response('{"detail": "<!channel> `@everyone`"}', 503)
    collection = make_dap_collection(1, helper.url)
    app, alerts = make_server(collection, db=db)
    assert not ManualLeader(app).leader.run_round()
    clock.now += 86_399
    alerts.run_round()
    clock.now += 1
    return collection


def test_blocked_aggregation_alerts_once_for_each_outage(
    blocked_collection, make_server, receiver, helper, clock, db
):
    assert not receiver.documents
    replicas = [make_server(blocked_collection, db=db) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda replica: replica[1].run_round(), replicas))
    [document] = receiver.documents
    assert (document["kind"], document["since"]) == ("aggregation_blocked", "2020-02-01T00:00:00Z")
    assert "<!channel>" in document["error"] and not set("<>@") & set(document["text"])

    (app, alerts), *_ = replicas
    for helper_app, expected_count in (helper.app, 1), (helper.real_app, 1), (helper.app, 2):
        helper.app = helper_app
        ManualLeader(app).leader.run_round()
        clock.now += 86_400
        alerts.run_round()
        assert (
            len({d["id"] for d in receiver.documents}) == len(receiver.documents) == expected_count
        )


def test_failed_delivery_is_retried_with_backoff(
    blocked_collection, make_server, receiver, clock, db
):
    app, alerts = make_server(blocked_collection, db=db)
    for seconds, receiver.status, request_count, pending_count in [
        (0, 500, 1, 1),
        (59, 500, 1, 1),
        (1, 307, 2, 1),
        (119, 200, 2, 1),
        (1, 200, 3, 0),
        (7200, 200, 3, 0),
    ]:
        clock.now += seconds
        alerts.run_round()
        assert receiver.documents == receiver.documents[:1] * request_count
        assert f"twocoins_pending_alerts {pending_count}" in ManualLeader(app).get_metrics()


@pytest.mark.slow
def test_pending_request_blocks_no_upload_and_is_repeated_after_kill(
    blocked_collection, make_server, receiver, clock, db, tmp_path
):
    is_pending, is_killed = threading.Event(), threading.Event()
    receiver.before_response = lambda: (is_pending.set(), is_killed.wait(30))
    path = write_toml(tmp_path / "app.toml", blocked_collection)
    command = [sys.executable, "-m", "twocoins", "serve", path, "--db", db, "--port", "0"]
    command += ["--key", write_key_file(tmp_path, LEADER_KEY)]
    settings = {"TWOCOINS_WEBHOOK_URL": receiver.url, "TWOCOINS_HELPER_TOKEN": HELPER_TOKEN}
    with subprocess.Popen(
        command, env=os.environ | settings, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stdout.readline().split()[-1]
            [(upload_path, body)] = make_uploads(blocked_collection, 1)
            assert is_pending.wait(60)
            assert requests.put(url + upload_path, body, timeout=30).status_code == 201
        finally:
            server.kill()
            is_killed.set()
    clock.now = time.time() + 60
    make_server(blocked_collection, db=db)[1].run_round()
    first, second = receiver.documents
    assert first == second


@pytest.mark.slow
def test_crash_site_alerts_once_and_promptly_after_collect(
    make_app, make_server, receiver, helper, clock, monkeypatch
):
    """The budget is so large that the false-failure rate is under 1e-6."""
    site = "1.3 notes.store:add.<locals>.retry"
    collection = make_event_collection([site], url=helper.url, budget=1000, p=0.999999999)
    clock.set("2027-01-11")
    monkeypatch.setattr(periodic_worker, "ROUND_INTERVAL_SECONDS", 3600)
    secrets = {"keys": LEADER_KEY, "helper_token": HELPER_TOKEN, "webhook_url": receiver.url}
    aggregator = ManualLeader(make_app(collection, clock=clock, **secrets))
    aggregator.get_metrics()  # The first request starts the thread.
    codes = [collection.encode_values(v)[0] for v in [{"crash_site": site}] * 30 + [{}] * 70]
    reports = [build_report(collection, code, 0, {}) for code in codes]
    aggregator.upload([(report.path, report.body) for report in reports])
    aggregator.collect(collection.name)
    wait_until(lambda: receiver.documents)
    make_server(collection)[1].run_round()
    [document] = receiver.documents
    assert (document["kind"], document["version"], document["value"]) == ("crash_site", "1.3", site)
    assert document["estimate"] == pytest.approx(30, abs=2) and "30 devices" in document["text"]


def test_unlisted_crash_alerts_once_and_is_named_after_sync(
    make_server, receiver, clock, monkeypatch
):
    """The run is seeded, so it is deterministic."""
    site, rng, batches = "1.3 notes.store:add", np.random.default_rng(1), []
    monkeypatch.setattr(DapCountSource, "batches", batches)
    for period, candidates in enumerate([SITES, SITES, [*SITES, site]]):
        collection = make_event_collection(candidates)
        label, arrival = map(collection.schedule.format_period, (period, period + 1))
        cells = {Cell("crashes", 1, collection.revision, label, "{}"): 1000}
        totals = simulate_sketch(collection, {site: 100}, rng).tolist()
        batches.append(CollectedBatch(b"", b"", arrival, {}, cells, totals, ""))
        make_server(collection)[1].run_round()
    unlisted, named = receiver.documents
    assert (unlisted["kind"], unlisted["window"]) == ("unlisted_crash", "2027-W01..2027-W13")
    assert unlisted["estimate"] == pytest.approx(100, abs=20) and "sync" in unlisted["text"]
    assert (named["kind"], named["value"]) == ("crash_site", site)


def test_regression_alerts_once(make_server, receiver, clock):
    attributes = {"failed": {"description": "A run failed", "keep": "random"}}
    settings = {"epsilon": 4, "budget": 96, "segments": {"version": ["1.2", "1.3"]}}
    collection = make_collection(attributes, **MONTHLY, **settings)
    clock.set("2027-02-01")
    app, alerts = make_server(collection)
    for _ in range(2):
        reports = [
            make_report(collection, None, 0, {"version": version})
            | {"answers": {"failed": int(index < failure_count)}}
            for version, failure_count in (("1.2", 20), ("1.3", 100))
            for index in range(200)
        ]
        assert post_reports(app, reports).json["accepted"] == 400
        clock.now += 3600
        alerts.run_round()
    [document] = receiver.documents
    assert (document["kind"], document["version"]) == ("regression", "1.3")
    assert document["previous_version"] == "1.2" and 0 < document["low"] < 0.4 < document["high"]
