"""The leader with a helper that is unavailable, misconfigured, third-party or dishonest."""

import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from fractions import Fraction

import numpy as np
import pytest
import requests
from scipy.stats import binomtest
from support.common import AUTH_HEADERS, FALSE_FAILURE_RATE, MONTHLY
from support.dap import HELPER_KEY, HELPER_TOKEN, UNREACHABLE_URL, make_dap_collection
from support.leader import JANUARY_TIMESTAMP, NO_NOISE, make_uploads
from werkzeug import Request, Response

from aggregator.alerts.sources import iter_blocked_alerts
from aggregator.dap import keys, messages
from aggregator.dap.preparation import prepare_as_helper
from aggregator.helper import aggregation as helper_aggregation
from aggregator.helper.web import create_helper
from aggregator.leader import helper_client
from aggregator.leader.leader import Leader
from aggregator.storage import queues
from client_sdk import Collection
from client_sdk.privacy.aggregate_noise import DiscreteLaplaceNoise


@pytest.fixture(autouse=True)
def _disable_retry_delays(monkeypatch):
    monkeypatch.setattr(helper_client, "RETRY_DELAYS_SECONDS", (0, 0))


def intercept_responses(helper, path_fragment, modify):
    """Pass the helper's responses through `modify`, on paths that contain `path_fragment`."""

    @Request.application
    def handle_request(request):
        response = Response.from_app(helper.real_app, request.environ, buffered=True)
        return modify(response) if path_fragment in request.path else response

    helper.app = handle_request


def test_leader_aggregates_reports_after_helper_outage(make_leader, helper, clock, caplog):
    collection = make_dap_collection(1, helper.url, **MONTHLY)
    clock.set("2027-03-03")
    aggregator = make_leader(collection, clock=clock)
    helper.app = Response(status=503)
    for day in range(4, 11):
        clock.set(f"2027-03-{day:02}")
        aggregator.upload(
            make_uploads(collection, 100 if day == 4 else 10, timestamp=JANUARY_TIMESTAMP)
        )
        assert not aggregator.leader.run_round()
    assert aggregator.get_helper_status() == (None, "The helper answers with HTTP 503.")
    assert aggregator.get_progress() == (0, 160, 0, 0) and caplog.text.count("HTTP 503") == 1
    assert 'held_up{collection="app"} 1' in aggregator.get_metrics()

    helper.app = helper.real_app
    assert aggregator.leader.run_round() and aggregator.get_helper_status() == (clock(), "")
    assert aggregator.get_progress() == (160, 0, 0, 0) and len(aggregator.list_batches()) == 1


@pytest.mark.parametrize(
    ("location", "body_size", "expected"),
    [("http://[", 0, "HTTP 302"), ("/moved", 2 << 20, "too long")],
    ids=["malformed_location", "oversized_body"],
)
def test_redirect_is_neither_parsed_nor_buffered(
    make_leader, helper, monkeypatch, location, body_size, expected
):
    def send_redirect(environ, start_response):
        start_response("302 Found", [("Location", location)])
        return [bytes(body_size)]

    helper.app = send_redirect
    # Reading `content` buffers the whole body, whatever its size.
    monkeypatch.setattr(requests.Response, "content", property(lambda _: pytest.fail("buffered")))
    aggregator = make_leader(make_dap_collection(1, helper.url))
    assert not aggregator.leader.run_round() and expected in aggregator.get_helper_status().error


def test_unexpected_error_blocks_only_its_collection(make_leader, helper, monkeypatch, caplog):
    first = make_dap_collection(1, helper.url)
    second = Collection.from_dict(first.to_dict() | {"name": "second"})
    aggregator, ping_helper = make_leader(first, second), Leader._ping_helper

    def fail_first_collection(leader, scheduler, endpoint):
        if scheduler.name == first.name:
            raise MemoryError
        return ping_helper(leader, scheduler, endpoint)

    monkeypatch.setattr(Leader, "_ping_helper", fail_first_collection)
    assert not aggregator.leader.run_round()
    assert "MemoryError" in aggregator.get_helper_status().error and "Traceback" in caplog.text
    metrics = aggregator.get_metrics()
    assert 'held_up{collection="app"} 1' in metrics and 'held_up{collection="second"} 0' in metrics


def test_outage_that_began_under_future_clock_is_redated(make_leader, helper, clock):
    aggregator = make_leader(make_dap_collection(1, helper.url), clock=clock)
    helper.app = Response(status=503)
    for day in "2028-02-01", "2027-02-02":
        clock.set(day)
        assert not aggregator.leader.run_round()
    with aggregator.store.begin_transaction() as tx:
        assert len(list(iter_blocked_alerts(tx, "app", clock() + 86_400))) == 1


def test_collect_reports_unreachable_helper(make_leader):
    aggregator = make_leader(make_dap_collection(1, UNREACHABLE_URL))
    response = aggregator.client.post("/v1/collections/app/collect", headers=AUTH_HEADERS)
    assert (
        response.status_code == 502
        and f"{UNREACHABLE_URL} does not answer" in response.json["error"]
    )


def test_failed_request_is_retried_in_same_round(make_leader, helper):
    collection, failures = make_dap_collection(1, helper.url), [Response(status=502)]
    aggregator = make_leader(collection)
    aggregator.upload(make_uploads(collection, 100))
    intercept_responses(helper, "jobs", lambda response: failures.pop() if failures else response)
    assert aggregator.collect()["counted"] == 100 and not failures


def reverse_prepare_resps(response):
    return Response(
        messages.encode_aggregation_job_resp(
            messages.decode_aggregation_job_resp(response.data)[::-1]
        ),
        201,
    )


@pytest.mark.parametrize(
    ("path_fragment", "modify", "expected_error"),
    [
        ("jobs", lambda response: Response(status=500), "HTTP 500"),
        ("jobs", lambda response: Response("<html>Sign in</html>"), "malformed"),
        ("jobs", lambda response: Response(bytes(2 << 20)), "too long"),
        (
            "jobs",
            lambda response: Response(status=307, headers={"Location": "/healthz"}),
            "(HTTP 307); check `helper.url`",
        ),
        ("jobs", lambda response: Response('{"detail": "a\\u001b[2J\\nb"}', 400), "400: a[2Jb."),
        ("jobs", lambda response: Response("[" * 100_000, 400), "HTTP 400."),
        ("jobs", reverse_prepare_resps, "other reports"),
        (
            "jobs",
            lambda response: Response(response.data[:25] + b"?" + response.data[26:]),
            "invalid PrepareResp",
        ),
        (
            "shares",
            lambda response: Response(response.data[:-1] + bytes([response.data[-1] ^ 1])),
            "unread",
        ),
    ],
)
def test_invalid_response_loses_no_report(
    make_leader, helper, path_fragment, modify, expected_error
):
    collection = make_dap_collection(1, helper.url, **NO_NOISE)
    aggregator = make_leader(collection)
    aggregator.upload(make_uploads(collection, 100))
    intercept_responses(helper, path_fragment, modify)
    assert expected_error in aggregator.collect()["error"] and aggregator.get_progress() == (
        0,
        100,
        0,
        0,
    )
    helper.app = helper.real_app
    assert aggregator.leader.run_round()
    assert [batch.aggregate_result for batch in aggregator.list_batches()] == [[100]]


def test_batch_unknown_to_helper_blocks_no_other_and_is_abandoned(
    make_leader, helper, tmp_path, db, clock
):
    collection = make_dap_collection(1, helper.url)
    aggregator = make_leader(collection, db=db, clock=clock)
    aggregator.upload(make_uploads(collection, 100))
    intercept_responses(helper, "shares", lambda response: Response(status=503))
    aggregator.collect()
    helper.app = create_helper(HELPER_KEY, tmp_path / "empty.db", HELPER_TOKEN)
    aggregator.upload(make_uploads(collection, 101))
    assert "batchInvalid" in aggregator.collect()["error"]
    assert not aggregator.leader.run_round() and aggregator.get_progress() == (101, 100, 0, 0)
    assert not aggregator.skip_retention_period(clock) and aggregator.get_progress() == (
        101,
        0,
        100,
        0,
    )
    assert aggregator.leader.run_round() and aggregator.get_helper_status().error == ""


def test_batch_under_lost_key_is_abandoned_after_key_rotation(
    make_leader, helper, tmp_path, clock, monkeypatch
):
    monkeypatch.setattr(queues, "MAX_EXPIRED_PER_STATEMENT", 60)
    key = keys.generate_key()
    old, new = (
        make_dap_collection(1, helper.url),
        make_dap_collection(1, helper.url, helper_key=key),
    )
    aggregator = make_leader(old, clock=clock)
    aggregator.upload(make_uploads(old, 100))
    intercept_responses(helper, "jobs", lambda response: Response(status=503))
    aggregator.collect()
    aggregator.upload(make_uploads(old, 3))  # In addition to those that are queued or in a job.
    helper.app = create_helper(key, tmp_path / "empty.db", HELPER_TOKEN)
    assert not aggregator.skip_retention_period(clock) and aggregator.get_progress() == (
        0,
        103,
        0,
        0,
    )

    aggregator = make_leader(new, clock=clock)
    for expected in (0, 43, 60, 0), (0, 0, 103, 0):
        assert not aggregator.leader.run_round() and aggregator.get_progress() == expected
    assert aggregator.leader.run_round() and aggregator.count_queued_reports() == 0
    assert aggregator.count_devices() == 0  # None of the reports was validated.


def create_backup(tmp_path):
    with closing(sqlite3.connect(tmp_path / "twocoins.db")) as db:
        db.execute("VACUUM INTO ?", [str(tmp_path / "backup.db")])
    return tmp_path / "backup.db"


def test_restore_with_collected_open_batch_loses_no_later_report(make_leader, helper, tmp_path):
    collection = make_dap_collection(1, helper.url)
    aggregator = make_leader(collection)
    aggregator.upload(make_uploads(collection, 99) + make_uploads(collection, 1, [2]))
    aggregator.collect()
    backup = create_backup(tmp_path)
    aggregator.upload(make_uploads(collection, 1))
    assert aggregator.collect()["counted"] == 100

    restored = make_leader(collection, db=backup)
    restored.upload(make_uploads(collection, 150))
    restored.collect()
    assert restored.get_progress() == (150, 0, 99, 1) and restored.get_helper_status().error == ""


def test_restore_with_diverged_open_batch_loses_no_later_report(
    make_leader, helper, tmp_path, clock
):
    collection = make_dap_collection(1, helper.url)
    aggregator = make_leader(collection, clock=clock)
    aggregator.upload(make_uploads(collection, 99) + make_uploads(collection, 1, [2]))
    aggregator.collect()
    aggregator.upload(make_uploads(collection, 10))
    backup = create_backup(tmp_path)
    helper.app = Request.application(
        lambda request: Response(status=503) if "shares" in request.path else helper.real_app
    )
    assert "error" in aggregator.collect()  # The helper holds 109 reports, and the backup 99.

    helper.app = helper.real_app
    clock.set("2027-02-02")
    restored = make_leader(collection, db=backup, clock=clock)
    restored.upload(make_uploads(collection, 150))
    assert restored.collect()["counted"] == 150


@pytest.mark.slow
@pytest.mark.parametrize("prefix", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_trickling_helper_times_out(make_leader, monkeypatch, caplog, prefix):
    monkeypatch.setattr(helper_client, "REQUEST_TIMEOUT_SECONDS", 0.5)

    def trickle_response():
        with suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(prefix)
            for _ in range(1200):
                time.sleep(0.05)
                connection.sendall(b"x")
            return "finished"

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(60)
        aggregator = make_leader(
            make_dap_collection(1, f"http://127.0.0.1:{listener.getsockname()[1]}")
        )
        response = pool.submit(trickle_response)
        assert "timed out" in aggregator.collect()["error"] and "timed out" in caplog.text
        assert response.result() != "finished"
    assert 'held_up{collection="app"} 1' in aggregator.get_metrics()


def test_collect_requests_do_not_queue(make_leader, helper):
    aggregator, responses = make_leader(make_dap_collection(1, helper.url)), []

    @Request.application
    def collect_during_request(_):
        responses.append(aggregator.collect())
        return helper.real_app

    helper.app = collect_during_request
    assert "error" not in aggregator.collect() and "in progress" in responses[0]["error"]


@pytest.mark.parametrize("page", ["<h1>Coming soon</h1>", ""])
def test_web_page_is_not_a_helper_and_pins_no_verify_key(make_leader, helper, tmp_path, page):
    collection = make_dap_collection(1, helper.url)
    helper.app = Response(page)
    assert (
        "No helper is at"
        in make_leader(collection, helper_token="mistyped-" + HELPER_TOKEN).collect()["error"]
    )
    helper.app = helper.real_app
    make_leader(collection, db=tmp_path / "provisioning.db").collect()  # Pins the helper's key.
    aggregator = make_leader(collection)
    aggregator.upload(make_uploads(collection, 100))
    assert aggregator.collect()["counted"] == 100


def test_idle_leader_notices_stopped_helper_in_next_round(make_leader, helper):
    aggregator = make_leader(make_dap_collection(1, helper.url))
    assert aggregator.leader.run_round() and aggregator.get_helper_status().last_response_time
    helper.app = Response(status=503)
    assert not aggregator.leader.run_round() and "503" in aggregator.get_helper_status().error


def test_helper_that_lists_only_global_keys_is_accepted(make_leader, helper, tmp_path):
    collection = make_dap_collection(1, helper.url)
    make_leader(collection, db=tmp_path / "provisioning.db").collect()
    imitate_janus(helper, keys.generate_key())
    aggregator = make_leader(collection)
    aggregator.upload(make_uploads(collection, 100))
    assert aggregator.collect()["counted"] == 100


def test_seed_mismatch_is_counted_in_metric(make_leader, helper):
    collection = make_dap_collection(1, helper.url)
    aggregator = make_leader(collection)
    aggregator.upload(make_uploads(collection, 100))
    intercept_responses(
        helper,
        "jobs",
        lambda response: Response(response.data[:-1] + bytes([response.data[-1] ^ 1])),
    )
    assert aggregator.collect()["counted"] == 100
    metrics = aggregator.get_metrics()
    assert 'twocoins_seed_mismatches_total{collection="app"} 2.0' in metrics  # One in each job.


def imitate_janus(helper, key=HELPER_KEY):
    """Remove the provisioning route, and list only `key` in the HPKE configurations."""

    @Request.application
    def handle_request(request):
        if request.path == "/hpke_config":
            return Response(messages.encode_hpke_config_list([key.config]))
        return Response(status=404) if request.path.count("/") == 2 else helper.real_app

    helper.app = handle_request


@pytest.mark.parametrize("implementation", ["twocoins", "janus"])
def test_mistyped_token_pins_no_verify_key(make_leader, helper, tmp_path, implementation):
    collection = make_dap_collection(1, helper.url)
    if implementation == "janus":
        make_leader(collection, db=tmp_path / "provisioning.db").collect()
        imitate_janus(helper)
    mistyped = make_leader(collection, helper_token="mistyped-" + HELPER_TOKEN)
    mistyped.upload(make_uploads(collection, 100))
    assert "does not accept the token" in mistyped.collect()["error"]
    assert make_leader(collection).collect()["counted"] == 100


def test_token_rotation_keeps_verify_key(make_leader, helper, tmp_path):
    collection = make_dap_collection(1, helper.url)
    make_leader(collection).collect()
    helper.app = create_helper(HELPER_KEY, tmp_path / "helper.db", "new-" + HELPER_TOKEN)
    aggregator = make_leader(collection, helper_token="new-" + HELPER_TOKEN)
    aggregator.upload(make_uploads(collection, 100))
    assert aggregator.collect()["counted"] == 100


def test_no_report_is_sent_to_helper_without_task_or_key(
    make_leader, helper, tmp_path, monkeypatch
):
    collection = make_dap_collection(1, helper.url)
    aggregator = make_leader(collection)
    aggregator.upload(make_uploads(collection, 100))
    helper.app = create_helper(keys.generate_key(), tmp_path / "another.db", HELPER_TOKEN)
    assert "`helper.key` is not a key of this helper" in aggregator.collect()["error"]
    imitate_janus(helper)
    assert "its operator must add it" in aggregator.collect()["error"]
    helper.app = helper.real_app
    make_leader(collection, db=tmp_path / "provisioning.db").collect()
    imitate_janus(helper, keys.generate_key())
    monkeypatch.setattr(
        helper_aggregation,
        "prepare_as_helper",
        lambda task, _, *rest: prepare_as_helper(task, [], *rest),
    )
    assert f"{helper.url} does not have `helper.key`" in aggregator.collect()["error"]
    assert aggregator.count_queued_reports() == 100


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["laplace", "gaussian"])
def test_leader_adds_noise_when_helper_adds_none(make_leader, helper, monkeypatch, noise):
    monkeypatch.setattr(helper_aggregation, "sample_noise", lambda noise, count: [0] * count)
    collection = make_dap_collection(256, helper.url, helper_options={"noise": noise}, **MONTHLY)
    aggregator = make_leader(collection)
    aggregator.upload(make_uploads(collection, 100, [0] * 256, JANUARY_TIMESTAMP))
    aggregator.collect()
    [batch] = aggregator.list_batches()
    assert min(batch.aggregate_result) < 0

    def is_consistent(distribution):
        bound = int(collection.task.noise.scale)
        probability = sum(map(distribution.get_probability, range(-bound, bound + 1)))
        observed_count = int(np.count_nonzero(np.abs(batch.aggregate_result) <= bound))
        return binomtest(observed_count, 256, probability).pvalue > FALSE_FAILURE_RATE / 2

    assert is_consistent(collection.task.noise)
    assert not is_consistent(DiscreteLaplaceNoise(Fraction(collection.task.noise.scale) / 4))
