"""Divvi Up's JavaScript client reports to the leader and the helper. .ci/run installs it."""

import json
import subprocess
from pathlib import Path

import pytest
import requests
from support.common import AUTH_HEADERS, PROJECT_ROOT, run_serve_command
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection, write_key_file

from aggregator.storage.batches import BatchTable
from aggregator.storage.store import Store
from client_sdk.dap.codec import encode_base64url

NPM_DIRECTORY = PROJECT_ROOT / ".npm-peers"
SCRIPT = Path(__file__).with_name("npm_client.mjs").read_text()


@pytest.mark.slow
def test_npm_client_reports_are_aggregated(program, helper, tmp_path, monkeypatch):
    node = program("node")
    if not (NPM_DIRECTORY / "node_modules" / "@divviup" / "dap").is_dir():
        program("@divviup/dap")  # Skips or fails, as for any missing program.
    collection = make_dap_collection(
        {"dark": "Dark mode", "shell": {"choices": ["bash", "zsh"]}},
        helper.url,
        budget=1000,  # The noise is then nonzero with probability under 1e-90.
        period="month",
        starts="2025-03-01",
        ends="2025-03-31",
        segments={"os": ["linux", "other"]},
    )
    task = collection.task

    def send_reports(url, count, answers):
        vector = task.encode_measurement(collection.get_counter_indexes(answers))
        parameters = {"id": encode_base64url(task.id), "leader": url, "helper": helper.url}
        parameters |= {"length": task.length, "chunkLength": task.chunk_length}
        job = {"task": parameters, "vectors": [vector] * count, "time": "2025-03-01T00:00Z"}
        command = [node, "--input-type=module", "--eval", SCRIPT, json.dumps(job)]
        subprocess.run(command, cwd=NPM_DIRECTORY, check=True, timeout=120)
        return [count * entry for entry in vector]

    monkeypatch.setenv("TWOCOINS_HELPER_TOKEN", HELPER_TOKEN)
    with run_serve_command(
        tmp_path, collection, arguments=["--key", write_key_file(tmp_path, LEADER_KEY)]
    ) as server:
        prefixed_url = f"{server.url}/v1/dap/{collection.revision}/os=linux"
        first = send_reports(prefixed_url, 70, {"dark": True, "shell": "zsh"})
        second = send_reports(server.url, 30, {"dark": False, "shell": "bash"})
        collect_url = f"{server.url}/v1/collections/app/collect"
        response = requests.post(collect_url, headers=AUTH_HEADERS, timeout=60).json()
    assert (response["counted"], response["rejected"]) == (100, 0)

    with Store(tmp_path / "twocoins.db").begin_transaction() as tx:
        [batch] = BatchTable(tx.db).list_collected("app")
    assert batch.aggregate_result == [a + b for a, b in zip(first, second, strict=True)]
    by_system = {json.loads(cell.segments)["os"]: n for cell, n in batch.report_counts.items()}
    assert (batch.period, by_system) == ("2025-03", {"linux": 70, "other": 30})
