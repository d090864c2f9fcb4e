"""An acknowledged report is stored exactly once, despite server, database and disk faults."""

import os
import random
import resource
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest
import requests
from support.common import UNREACHABLE_URL, make_collection, make_report
from support.servers import execute_sql, run_aggregator, start_aggregator, wait_until

from aggregator.storage.store import Store

APP = make_collection(4)
SHORT_LOCK_TIMEOUTS = {
    "storage.databases.LOCK_TIMEOUT_SECONDS": {"read": 0.2, "write": 0.2, "exclusive": 60}
}


class LoadGenerator:
    """Each thread sends new reports to every server, and retries until one acknowledges them."""

    def __init__(self, servers):
        self.servers, self.done = servers, threading.Event()
        self.acknowledged, self.accepted, self.failures = [], [], []

    def send_reports(self, size):
        while not self.done.is_set():
            reports = [make_report(APP) for _ in range(size)]
            with ThreadPoolExecutor() as pool:  # Concurrently, in opposite orders.
                orders = [reports, reports[::-1]]
                if not any(list(pool.map(self._try_upload, self.servers, orders))):
                    wait_until(lambda: self._try_upload(self.servers[0], reports))  # noqa: B023
            self.acknowledged += reports

    def _try_upload(self, server, reports):
        try:
            response = server.post_reports(reports)
        except requests.RequestException as error:
            self.failures.append(error)
            return False
        assert response.status_code in (200, 503)
        if response.ok:
            assert response.json()["accepted"] + response.json()["duplicates"] == len(reports)
            self.accepted.append(response.json()["accepted"])
        return response.ok

    def wait_for_progress(self):
        before = len(self.accepted)
        wait_until(lambda: len(self.accepted) > before + 4)
        time.sleep(random.uniform(0, 0.02))  # Randomizes where in a commit the fault occurs.


@contextmanager
def generate_load(*servers):
    generator = LoadGenerator(servers)
    with ThreadPoolExecutor() as pool:
        threads = [pool.submit(generator.send_reports, size) for size in (1, 1, 20, 200)]
        try:
            yield generator
        finally:
            generator.done.set()
        for item in threads:
            item.result()


def assert_stored_exactly(db, reports):
    assert {report_id.hex() for (report_id,) in execute_sql(db, "SELECT id FROM reports")} == {
        r["id"] for r in reports
    }
    counters = APP.get_counter_indexes
    expected = Counter(counter for item in reports for counter in counters(item["answers"]))
    with Store(db).begin_transaction() as tx:
        cells = list(tx.get_report_counts(APP.name))
        assert dict(zip(*tx.sum_counters(cells)[1:], strict=True)) == expected
        assert tx.get_pair_counts(APP, cells, "a000", "a003").sum() == len(reports)
    assert execute_sql(db, "SELECT reports FROM cells") == [(len(reports),)]
    accepted = execute_sql(db, "SELECT sum(n) FROM intake WHERE outcome = 'accepted'")
    assert accepted == [(len(reports),)]


def kill_and_restart(server, directory, db):
    server.kill()
    server.url = UNREACHABLE_URL  # Another process may take the old port.
    vars(server).update(vars(start_aggregator(directory, APP, db=db)))
    wait_until(server.get_health_status)


@pytest.mark.slow
def test_sigkill_loses_and_duplicates_no_acknowledged_report(tmp_path, db):
    with run_aggregator(tmp_path, APP, db=db) as server, generate_load(server) as generator:
        for _ in range(20):
            generator.wait_for_progress()
            kill_and_restart(server, tmp_path, db)
    assert len(generator.failures) >= 20
    assert sum(generator.accepted) <= len(generator.acknowledged)
    assert_stored_exactly(db, generator.acknowledged)


@pytest.mark.slow
def test_replicas_survive_sigkill_and_database_crash(tmp_path, postgres):
    db = postgres.new_database()
    with (
        run_aggregator(tmp_path, APP, db=db) as first,
        run_aggregator(tmp_path, APP, db=db) as second,
        generate_load(first, second) as generator,
    ):
        for turn in range(20):
            generator.wait_for_progress()
            kill_and_restart((first, second)[turn % 2], tmp_path, db)
            if turn in (6, 13):
                postgres.crash()
                postgres.start()
    assert sum(generator.accepted) <= len(generator.acknowledged)
    assert_stored_exactly(db, generator.acknowledged)
    assert "deadlock" not in "".join(log.read_text() for log in tmp_path.glob("*.log"))


def test_sigterm_acknowledges_every_stored_upload(tmp_path):
    def send_reports():
        acknowledged = []
        with suppress(requests.RequestException):
            while server.post_reports(reports := [make_report(APP) for _ in range(50)]).ok:
                acknowledged += reports
        return acknowledged

    with run_aggregator(tmp_path, APP) as server, ThreadPoolExecutor() as pool:
        threads = [pool.submit(send_reports) for _ in range(4)]
        wait_until(lambda: server.get_report_count() > 1000)
        assert server.stop() == 0
    assert_stored_exactly(tmp_path / "twocoins.db", [r for item in threads for r in item.result()])


@pytest.mark.slow
def test_database_restart_returns_503_only_during_outage(tmp_path, postgres):
    db = postgres.new_database()
    with run_aggregator(tmp_path, APP, db=db) as busy, run_aggregator(tmp_path, APP, db=db) as idle:
        assert busy.post_reports([make_report(APP)]).ok and idle.post_reports([make_report(APP)]).ok
        postgres.crash()
        try:
            for response in (
                busy.post_reports([make_report(APP)]),
                *map(busy.get, ("/healthz", "/v1/collections")),
            ):
                assert (response.status_code, response.headers["Retry-After"]) == (503, "30")
                assert postgres.directory not in response.text
        finally:
            postgres.start()
        # The idle server still has its stale connection.
        assert idle.post_reports([make_report(APP)]).ok and busy.post_reports([make_report(APP)]).ok
        assert idle.get_report_count() == 4
        assert busy.log.read_text().count("the database is back") == 1


def test_locked_database_refuses_uploads_and_serves_reads(tmp_path, db):
    with run_aggregator(tmp_path, APP, db=db, patch=SHORT_LOCK_TIMEOUTS) as server:
        with Store(db).begin_transaction("exclusive"), ThreadPoolExecutor() as pool:
            responses = pool.map(lambda _: server.post_reports([make_report(APP)]), range(4))
            assert [response.status_code for response in responses] == [503] * 4
            assert server.get("/healthz").ok and server.get_report_count() == 0
            assert (
                Store(db, create=False).count_uploads("app", "2030-01-01") == 0
            )  # As `show` opens it.
        assert server.post_reports([make_report(APP)]).ok


@contextmanager
def suspend_processes(*processes):
    with ExitStack() as stack:
        for pid in processes:
            stack.callback(os.kill, pid, signal.SIGCONT)
            os.kill(pid, signal.SIGSTOP)
        yield


@pytest.mark.slow
def test_hung_database_returns_503_and_reconnects(tmp_path, postgres):
    db = postgres.new_database()
    patch = {
        "storage.databases.STATEMENT_TIMEOUT_SECONDS": {"read": 60, "write": 0.5, "exclusive": 60}
    }
    url = f"{db}?application_name=replica&connect_timeout=2"
    writer = "SELECT pid FROM pg_stat_activity WHERE application_name = 'replica'"
    with open(f"{postgres.directory}/data/postmaster.pid") as file:
        postmaster = int(file.readline())
    with run_aggregator(tmp_path, APP, db=url, patch=patch) as server, ThreadPoolExecutor() as pool:
        wait_until(lambda: not execute_sql(db, writer))
        wait_until(lambda: server.post_reports([make_report(APP)]).ok)
        with suspend_processes(execute_sql(db, writer)[-1][0]):
            with suspend_processes(postmaster):
                health = pool.submit(server.get, "/healthz")
                assert server.post_reports([make_report(APP)]).status_code == 503
                assert health.result().status_code == 503
            wait_until(lambda: server.post_reports([make_report(APP)]).ok)


@pytest.mark.slow
def test_blocked_reads_do_not_block_healthz_or_sigterm(tmp_path, postgres):
    import psycopg

    db = postgres.new_database()
    patch = {
        "storage.databases.LOCK_TIMEOUT_SECONDS": dict.fromkeys(("read", "write", "exclusive"), 999)
    }
    patch |= {
        "web.http_protocol.SHUTDOWN_TIMEOUT_SECONDS": 0.1,
        "web.server._EXIT_TIMEOUT_SECONDS": 0.1,
    }
    with (
        ThreadPoolExecutor(10) as pool,
        run_aggregator(tmp_path, APP, db=db, patch=patch) as server,
        psycopg.connect(db) as lock_holder,
    ):
        lock_holder.execute("LOCK TABLE rollups")
        reads = [pool.submit(server.get, "/v1/collections") for _ in range(10)]
        wait_until(
            lambda: execute_sql(db, "SELECT count(*) FROM pg_locks WHERE NOT granted") == [(8,)]
        )
        assert server.get("/healthz").ok and server.get("/metrics").ok
        assert requests.options(server.url + "/v1/reports", timeout=30).ok
        assert server.stop() == 0
        assert all(item.exception() for item in reads)  # Disconnected, with no 500.
        assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_full_disk_returns_503_and_recovers(tmp_path):
    def limit_file_size(size):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    db, acknowledged, refused = tmp_path / "twocoins.db", [], []
    with run_aggregator(tmp_path, APP) as server:
        limit_file_size(200_000)
        for _ in range(60):
            response = server.post_reports(reports := [make_report(APP) for _ in range(200)])
            assert response.status_code in (200, 503)
            (acknowledged if response.ok else refused).extend(reports)
        assert acknowledged and refused
        assert server.get_report_count() == len(acknowledged)
        assert server.get("/healthz").status_code == 503
        limit_file_size(resource.RLIM_INFINITY)
        assert server.post_reports(refused[:10_000]).json()["accepted"] == len(refused[:10_000])
        assert server.get("/healthz").status_code == 200
    assert_stored_exactly(db, acknowledged + refused[:10_000])
    assert execute_sql(db, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.slow
def test_forget_day_under_load_keeps_counts_consistent(tmp_path, db, monkeypatch):
    monkeypatch.setattr("aggregator.storage.store._MAX_DELETE_SIZE", 1000)
    with run_aggregator(tmp_path, APP, db=db) as server, generate_load(server) as generator:
        wait_until(lambda: len(generator.acknowledged) > 2000)
        [(day,)] = execute_sql(db, "SELECT min(day) FROM intake")
        removed = Store(db).delete_reports("app", day)
        generator.wait_for_progress()
    left = {report_id.hex() for (report_id,) in execute_sql(db, "SELECT id FROM reports")}
    assert 0 < removed == len(generator.acknowledged) - len(left)
    assert_stored_exactly(db, [item for item in generator.acknowledged if item["id"] in left])


def test_healthz_detects_full_disk_and_recovery_without_uploads(tmp_path):
    def limit_file_size(size):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with run_aggregator(
        tmp_path, APP, patch={"ingest.write_monitor.RESULT_TTL_SECONDS": 0}
    ) as server:
        assert server.post_reports([make_report(APP) for _ in range(500)]).ok
        limit_file_size((tmp_path / "twocoins.db-wal").stat().st_size)
        wait_until(lambda: server.get("/healthz").status_code == 503)
        assert server.get_report_count() == 500
        limit_file_size(resource.RLIM_INFINITY)
        wait_until(lambda: server.get("/healthz").ok)
