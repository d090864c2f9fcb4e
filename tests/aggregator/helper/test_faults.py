"""The helper under process kills, database outages and oversized requests."""

import itertools
import multiprocessing
import os
import signal
import stat
import tracemalloc

import psycopg
import pytest
import requests
from support.common import MONTHLY, run_cli
from support.dap import (
    HELPER_KEY,
    HELPER_TOKEN,
    SKETCH,
    HelperResponseError,
    ScriptedLeader,
    make_dap_collection,
    run_helper,
)

from aggregator.dap import keys
from aggregator.dap.messages import AggregationJobInitReq, PrepareInit
from aggregator.dap.preparation import prepare_as_helper
from aggregator.helper.web import create_helper
from aggregator.noise import laplace
from aggregator.storage import databases
from client_sdk.dap.messages import HpkeCiphertext, ReportHeader
from client_sdk.protocol import MAX_REQUEST_BYTES

BATCH_A = b"a" * 32


class CrashInjectingLeader(ScriptedLeader):
    """Retries each request on new helpers, each killed one statement later, until one responds."""

    def __init__(self, db, collection, noise_log):
        super().__init__(None, collection)
        self.db, self.noise_log, self.kill_count = db, noise_log, 0

    def send_request(self, *request, **options):
        fork = multiprocessing.get_context("fork")
        for statement_count in itertools.count(1):
            responses = fork.SimpleQueue()
            child = fork.Process(
                target=self._serve_request, args=[statement_count, responses, request, options]
            )
            child.start()
            child.join()
            if child.exitcode == 0:
                return responses.get()
            assert child.exitcode == -signal.SIGKILL
            self.kill_count += 1

    def _serve_request(self, statement_count, responses, request, options):
        self.helper = create_helper(HELPER_KEY, self.db, HELPER_TOKEN)
        database_class = databases.PostgreSQL if "://" in self.db else databases.SQLite
        original_run = database_class.execute
        original_sampler = laplace.sample_laplace
        statement_counter = itertools.count(1)
        noise_log = os.open(self.noise_log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        noise = []

        def record_noise(scale):
            noise.append(original_sampler(scale))
            return noise[-1]

        def run_then_kill(db, sql, *parameters):
            rows = original_run(db, sql, *parameters)
            if sql == "COMMIT" and noise:
                os.write(noise_log, f"{noise}\n".encode())
            if next(statement_counter) == statement_count:
                os.kill(os.getpid(), signal.SIGKILL)
            return rows

        database_class.execute, laplace.sample_laplace = run_then_kill, record_noise
        responses.put(super().send_request(*request, **options))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_kill_after_any_statement_keeps_exactly_once_semantics(db, tmp_path):
    leader = CrashInjectingLeader(db, make_dap_collection(**MONTHLY), tmp_path / "committed noise")
    leader.provision_task()
    assert leader.run_job(BATCH_A, leader.make_reports(100, [1, 0, 1, 1])) == ["accepted"] * 100
    total = leader.collect_aggregate(BATCH_A)
    assert leader.kill_count >= 20
    # Exactly one draw of noise was committed, and it is the one in the response.
    noise = [
        observed - expected for observed, expected in zip(total, [100, 0, 100, 100], strict=True)
    ]
    assert leader.noise_log.read_text() == f"{noise}\n"


def test_unavailable_database_only_delays_job(tmp_path):
    """The helper must not create an empty database, which would lose its replay protection."""
    path = tmp_path / "helper.db"
    leader = ScriptedLeader(create_helper(HELPER_KEY, path, HELPER_TOKEN), make_dap_collection())
    leader.provision_task()
    leader.run_job(BATCH_A, leader.make_reports(99))
    last_report, moved_path = leader.make_reports(1), path.rename(tmp_path / "elsewhere")
    assert leader.helper.test_client().get("/healthz").status_code == 503
    with pytest.raises(HelperResponseError, match="503"):
        leader.run_job(BATCH_A, last_report)
    assert not path.exists()
    moved_path.rename(path)
    assert leader.run_job(BATCH_A, last_report) == ["accepted"]
    assert leader.request_aggregate_share(BATCH_A)


def test_job_reconnects_after_idle_connection_is_dropped(postgres):
    url = postgres.new_database()
    leader = ScriptedLeader(create_helper(HELPER_KEY, url, HELPER_TOKEN), make_dap_collection())
    leader.provision_task()
    leader.run_job(BATCH_A, leader.make_reports(1))
    with psycopg.connect(url) as connection:
        terminated = connection.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid != pg_backend_pid()"
        )
        assert (True,) in terminated.fetchall()
    assert leader.run_job(BATCH_A, leader.make_reports(1)) == ["accepted"]


def measure_peak_memory(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_oversized_job_is_rejected_in_bounded_memory(tmp_path):
    leader = ScriptedLeader(
        create_helper(HELPER_KEY, tmp_path / "helper.db", HELPER_TOKEN), make_dap_collection()
    )
    leader.provision_task()
    minimal_init = PrepareInit(ReportHeader(bytes(16), 0, b""), HpkeCiphertext(0, b"x", b"x"), b"")
    body = AggregationJobInitReq(BATCH_A, [minimal_init] * 100_000).encode()

    def send_job():
        with pytest.raises(HelperResponseError, match=r"invalidMessage: .* more than 10,000"):
            leader.put_job(body)

    assert measure_peak_memory(send_job) < 4 * len(body)


@pytest.mark.slow
def test_output_shares_are_accumulated_incrementally(monkeypatch):
    """The helper's share is 48 bytes on the wire, and 16 for each entry after expansion."""
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)  # Workers' memory is not traced.
    leader = ScriptedLeader(None, make_dap_collection(SKETCH))
    prepare_init = leader.make_prepare_init(*leader.make_reports(1))

    def measure_job(report_count):
        arguments = leader.task, [HELPER_KEY], leader.verify_key, [prepare_init] * report_count
        return measure_peak_memory(lambda: prepare_as_helper(*arguments))

    assert measure_job(500) - measure_job(200) < 300 * 1024 * 4


@pytest.mark.slow
def test_helper_process_enforces_limits_and_exits_cleanly(tmp_path):
    with run_helper(tmp_path) as server:
        leader = ScriptedLeader(server.url, make_dap_collection())
        with pytest.raises(HelperResponseError, match="413"):
            leader.put_job(bytes(MAX_REQUEST_BYTES + 1))
        assert requests.put(server.url + leader.path, bytes(100_000), timeout=30).status_code == 401
        assert requests.get(f"{server.url}/healthz", timeout=30).ok
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert (tmp_path / "helper.db").exists()  # Beside the key.


def test_keygen_prints_public_key_and_never_overwrites(tmp_path):
    path = tmp_path / "new.key"
    result = run_cli("keygen", path)
    assert result.stdout == keys.read_key_file(path).public + "\n"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    second_result = run_cli("keygen", path)
    assert second_result.returncode == 1 and "never overwritten" in second_result.stderr
    assert result.stdout == keys.read_key_file(path).public + "\n"
