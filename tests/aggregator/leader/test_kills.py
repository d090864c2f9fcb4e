"""Both servers are killed around every commit of an aggregation."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
import requests
from support.common import AUTH_HEADERS, TOKEN, write_toml
from support.dap import HELPER_KEY, HELPER_TOKEN, LEADER_KEY, make_dap_collection, write_key_file
from support.leader import make_uploads

from aggregator.dap import auth_token
from aggregator.storage.batches import BatchTable
from aggregator.storage.store import Store

SERVER_SCRIPT = Path(__file__).with_name("crashing_server.py")


def list_kill_points(methods):
    return [f"{phase}:{method}" for method in methods.split() for phase in ("before", "after")]


LEADER_KILL_POINTS = list_kill_points(
    "pin_verify_key add_reports add_batch add_job delete_job close_batch store_result"
)
HELPER_KILL_POINTS = list_kill_points("add_task add_job add_job save_batch")


@contextmanager
def run_crashing_server(log_path, kill_points, *arguments):
    """Yield the server's URL."""
    command = [sys.executable, SERVER_SCRIPT, log_path, ",".join(kill_points), *arguments]
    environment = os.environ | {"TWOCOINS_TOKEN": TOKEN, auth_token.TOKEN_VARIABLE: HELPER_TOKEN}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def retry_request(method, url, **options):
    """Repeat the request until it succeeds, as a device does."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(requests.ConnectionError):
            if (response := requests.request(method, url, timeout=60, **options)).ok:
                return response.json()
        time.sleep(0.03)
    raise TimeoutError(url)


@pytest.mark.slow
def test_kills_lose_no_report_duplicate_none_and_draw_noise_once(tmp_path, db, request):
    is_postgres = db.startswith("postgresql:")
    helper_db = request.getfixturevalue("postgres").new_database() if is_postgres else f"{db}2"
    log_path = tmp_path / "log"
    with ExitStack() as stack:
        arguments = ["helper", "--db", helper_db, "--key", write_key_file(tmp_path, HELPER_KEY)]
        helper = run_crashing_server(log_path, HELPER_KILL_POINTS, *arguments)
        collection = make_dap_collection(2, stack.enter_context(helper))
        arguments = ["serve", write_toml(tmp_path / "app.toml", collection), "--db", db]
        arguments += ["--key", write_key_file(tmp_path, LEADER_KEY)]
        url = stack.enter_context(run_crashing_server(log_path, LEADER_KILL_POINTS, *arguments))
        collect_url = f"{url}/v1/collections/app/collect"
        retry_request("POST", collect_url, headers=AUTH_HEADERS)  # Pins the verify key.
        uploads = make_uploads(collection, 120, [1, 0]) + make_uploads(collection, 3, [2, 0])
        for path, body in uploads:
            retry_request("PUT", url + path, data=body)
        summary = retry_request("POST", collect_url, headers=AUTH_HEADERS)

    events = [json.loads(line) for line in log_path.read_text().splitlines()]
    kills = [event["kill_point"] for event in events if "kill_point" in event]
    assert sorted(kills) == sorted(LEADER_KILL_POINTS + HELPER_KILL_POINTS) and len(kills) >= 20
    assert (summary["counted"], summary["waiting"], summary["rejected"]) == (120, 0, 3)
    with Store(db).begin_transaction() as tx:
        [batch] = BatchTable(tx.db).list_collected("app")
    # Each noise marker is slightly over 100, in separate decimal digits for each server.
    totals = batch.aggregate_result
    decoded = [(total // 10**11, total // 10**6 % 1000, total % 10**4) for total in totals]
    assert decoded == [(1, 1, 120), (1, 1, 0)]
    results = [event["aggregate_result"] for event in events if "aggregate_result" in event]
    assert len(results) > 1 and all(result == totals for result in results)
