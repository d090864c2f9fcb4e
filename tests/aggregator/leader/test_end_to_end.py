"""Real Clients report to a leader under gunicorn."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
import requests
from support.common import AUTH_HEADERS, TOKEN, FakeClock, write_toml
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection, write_key_file

from aggregator.dap import auth_token
from client_sdk import Client


@contextmanager
def run_gunicorn(app_factory, working_directory):
    """Yield the server's URL. Requests queue on its socket until a worker has started."""
    environment = os.environ | {"TWOCOINS_TOKEN": TOKEN, auth_token.TOKEN_VARIABLE: HELPER_TOKEN}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=2"]
        command += ["--no-control-socket", f"--bind=fd://{listener.fileno()}", app_factory]
        with subprocess.Popen(
            command,
            cwd=working_directory,
            env=environment,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        ) as process:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                os.killpg(process.pid, signal.SIGKILL)


def make_release(helper_url, commands, versions):
    return make_dap_collection(
        {"commands": {"any_of": commands}, "seconds": {"buckets": [1, 10]}},
        helper_url,
        period="month",
        starts="2020-01-01",
        ends="2020-01-31",
        headcount=True,
        p=0.999999999999,
        budget=1000,
        segments={"version": versions},
    )


@pytest.mark.slow
def test_clients_of_two_releases_share_one_batch(tmp_path, helper):
    """The noise is so small that the false-failure rate is under 1e-6."""
    old = make_release(helper.url, ["add"], ["1"])
    new = make_release(helper.url, ["add", "drop"], ["1", "2"])
    paths = [str(write_toml(tmp_path / f"{each.revision}.toml", each)) for each in (old, new)]
    key_path = str(write_key_file(tmp_path, LEADER_KEY))
    with run_gunicorn(f"aggregator:create_app({paths}, keys={key_path!r})", tmp_path) as url:
        assert requests.get(f"{url}/healthz", timeout=60).ok
        for device_index in range(100):
            clock = FakeClock("2020-01-15")
            collection, version = (new, "2") if device_index < 40 else (old, "1")
            client = Client(
                collection,
                url,
                consent=True,
                segments={"version": version},
                state_dir=tmp_path / "devices" / str(device_index),
                clock=clock,
            )
            client.record(commands="drop" if device_index < 10 else "add", seconds=device_index % 4)
            clock.set("2020-02-01")
            assert client.flush()
            client.close()
        api_url, options = f"{url}/v1/collections/app", {"headers": AUTH_HEADERS, "timeout": 60}
        summary = requests.post(f"{api_url}/collect", **options).json()
        rows = requests.get(f"{api_url}/estimates", **options).json()["estimates"]
    assert (summary["counted"], summary["batches"]) == (100, 1)
    estimates = {(row["attribute"], row["value"]): row["estimate"] for row in rows}
    expected = {
        ("commands", "add"): 0.9,
        ("commands", "drop"): 0.25,
        ("version", "2"): 0.4,
        ("seconds", "recorded"): 1,
    }
    assert {key: estimates[key] for key in expected} == pytest.approx(expected, abs=0.001)
