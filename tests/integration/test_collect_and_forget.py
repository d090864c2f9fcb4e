"""The `collect` route and the `forget` command on a collection with a helper."""

import threading
from contextlib import ExitStack

import pytest
import requests
from click.testing import CliRunner
from support.common import AUTH_HEADERS, TOKEN, UNREACHABLE_URL
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection, write_key_file
from support.leader import ManualLeader, make_uploads, run_local_helper
from support.servers import TIMEOUT_SECONDS, run_aggregator

from twocoins.cli import cli

COLLECT_REQUEST = (
    f"POST /v1/collections/app/collect HTTP/1.1\r\nHost: t\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"
).encode()


@pytest.mark.slow
def test_abandoned_collect_requests_do_not_block_reads(tmp_path):
    helper_called, test_finished = threading.Event(), threading.Event()

    def stall_request(environ, start_response):
        helper_called.set()
        test_finished.wait(TIMEOUT_SECONDS)
        start_response("503 Service Unavailable", [])
        return []

    with run_local_helper(tmp_path / "helper.db") as helper, ExitStack() as stack:
        helper.app = stall_request
        stack.callback(test_finished.set)
        options = {"key": write_key_file(tmp_path, LEADER_KEY)}
        server = stack.enter_context(
            run_aggregator(tmp_path, make_dap_collection(1, helper.url), options=options)
        )
        for _ in range(12):
            with server.connect(COLLECT_REQUEST):
                assert server.get("/metrics").ok  # The server has read the request by now.
        assert helper_called.wait(TIMEOUT_SECONDS)
        assert requests.get(server.url + "/v1/collections", headers=AUTH_HEADERS, timeout=30).ok


def test_forget_keeps_replay_protection_for_dap_reports(make_app, db):
    source = make_dap_collection(1, UNREACHABLE_URL)
    aggregator = ManualLeader(make_app(source, db=db, keys=LEADER_KEY, helper_token=HELPER_TOKEN))
    first_upload, second_upload = make_uploads(source, 2)
    assert aggregator.put(*first_upload) == "accepted"
    assert CliRunner().invoke(cli, ["forget", "app", "--db", db, "--yes"]).exit_code == 0
    assert aggregator.put(*first_upload) == "duplicate"
    assert aggregator.put(*second_upload) == "accepted"
    assert aggregator.get_progress() == (0, 1, 0, 0)
