"""Whole jobs, in worker processes."""

import os
import signal
import subprocess
import sys

import pytest
from support.dap import HELPER_KEY, LEADER_KEY, make_dap_collection

from aggregator.dap import workers
from aggregator.dap.field128 import sum_encoded_vectors
from aggregator.dap.messages import PrepareError, PrepareInit
from aggregator.dap.preparation import prepare_as_helper, prepare_as_leader
from client_sdk.collection.trust_model.dap_report import shard_and_encrypt
from client_sdk.vdaf.field128 import decode_vector, sum_vectors

pytestmark = pytest.mark.slow
VERIFY_KEY = bytes(16)


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    return workers._get_pool(os.getpid())


def test_large_job_keeps_order_and_aggregates_valid_reports(caplog):
    task = make_dap_collection(3).task
    valid, invalid = (shard_and_encrypt(task, [1, 0, last], 0) for last in (1, 2))
    undecryptable = valid._replace(leader_share=invalid.leader_share)
    reports = [valid, invalid, undecryptable] * 133
    states = prepare_as_leader(task, LEADER_KEY, VERIFY_KEY, reports)
    assert [state is None for state in states] == [False, False, True] * 133
    prepare_inits = [
        PrepareInit(report.header, report.helper_share, state.message)
        for report, state in zip(reports, states, strict=True)
        if state
    ]
    outcomes, helper_share = prepare_as_helper(task, [HELPER_KEY], VERIFY_KEY, prepare_inits)
    assert outcomes == [states[0].expected_reply, PrepareError.VDAF_PREP_ERROR] * 133
    leader_share = sum_encoded_vectors([state.output_share for state in states[::3]], 3)
    assert sum_vectors([decode_vector(leader_share), helper_share]) == [133, 0, 133]
    assert not caplog.records


def test_killed_worker_loses_no_job_and_is_replaced(pool, caplog):
    assert workers.map_chunks(sum, range(5)) == [3, 7]
    pool._workers[1]._process.kill()
    assert workers.map_chunks(sum, range(4)) == [6]
    assert "worker process failed" in caplog.text
    assert workers.map_chunks(sum, range(6)) == [3, 12]


def test_hung_worker_loses_no_job_and_is_replaced(pool, monkeypatch):
    assert workers.map_chunks(sum, range(5)) == [3, 7]
    pool._workers[1]._process.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(workers, "_JOB_TIMEOUT_SECONDS", 0.05)
        assert workers.map_chunks(sum, range(4)) == [6]
    assert workers.map_chunks(sum, range(6)) == [3, 12]


def test_workers_start_with_path_object_in_sys_path(pool, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    assert workers.map_chunks(sum, range(5)) == [3, 7]


def test_job_runs_in_process_without_python_executable(pool, monkeypatch):
    monkeypatch.setattr(sys, "executable", None)
    assert workers.map_chunks(sum, range(5)) == [10]


def test_idle_workers_stop(pool, monkeypatch):
    monkeypatch.setattr(workers, "_IDLE_TIMEOUT_SECONDS", 0)
    workers.map_chunks(sum, range(2))
    pool._timer.join()
    assert pool._workers == []


def test_workers_exit_when_their_parent_is_killed():
    """The workers inherit stderr, so capturing it returns only once they have exited."""
    script = (
        "import os; from aggregator.dap import workers; os.process_cpu_count = lambda: 2;"
        "assert workers.map_chunks(sum, [1, 2]) == [1, 2]; os.kill(os.getpid(), 9)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (-signal.SIGKILL, b"")
