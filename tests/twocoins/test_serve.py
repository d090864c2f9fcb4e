"""`serve`, `show` and `forget`."""

import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
import requests
from click.testing import CliRunner
from support.common import (
    AUTH_HEADERS,
    JSON_LINES_HEADERS,
    encode_batch,
    make_collection,
    make_report,
    write_toml,
)
from support.servers import ALL_ATTRIBUTE_TYPES, PAST_SCHEDULE

from client_sdk.protocol import REPORTS_PATH
from twocoins.cli import cli

APP = make_collection(ALL_ATTRIBUTE_TYPES, segments={"os": ["linux"]}, **PAST_SCHEDULE)


def invoke_cli(*arguments, **options):
    return CliRunner().invoke(cli, list(map(str, arguments)), **options)


@pytest.fixture
def client(make_app, db):
    client = make_app(APP, db=db).test_client()
    reports = [make_report(APP, None, n % 3, {"os": ("linux", "other")[n % 2]}) for n in range(120)]
    client.post(REPORTS_PATH, data=encode_batch(reports), headers=JSON_LINES_HEADERS)
    return client


def test_serve_reads_environment_and_generates_token(tmp_path):
    files = [write_toml(tmp_path / f"{name}.toml", make_collection(name=name)) for name in "ab"]
    settings = {"FILES": os.pathsep.join(map(str, files)), "DB": str(tmp_path / "named.db")}
    settings |= {"PORT": "0", "HOST": "127.0.0.1", "RATE_LIMIT": "1", "TRUSTED_PROXIES": "1"}
    environment = os.environ | {f"TWOCOINS_{name}": value for name, value in settings.items()}
    command = [sys.executable, "-m", "twocoins", "serve"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            link, token = (process.stdout.readline().split()[-1] for _ in range(2))
            assert token not in link
            assert [requests.get(link).status_code for _ in range(2)] == [200, 401]
            bearer = {"Authorization": f"Bearer {token}"}
            listed = requests.get(f"{url}/v1/collections", headers=bearer).json()["collections"]
            assert len(token) >= 32 and [item["name"] for item in listed] == ["a", "b"]
            client_headers = [{"X-Forwarded-For": f"192.0.2.{n}"} for n in (1, 2, 1)]
            responses = [
                requests.post(url + REPORTS_PATH, "x", headers=item) for item in client_headers
            ]
            assert [response.status_code for response in responses] == [422, 422, 429]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0 and (tmp_path / "named.db").exists()


def test_serve_reports_port_in_use_before_creating_database(tmp_path):
    file = write_toml(tmp_path / "app.toml", APP)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = invoke_cli("serve", file, "--port", port, "--db", tmp_path / "db")
    assert result.exit_code == 1 and not (tmp_path / "db").exists()
    assert result.output == f"Error: port {port} is in use; free it, or pick another with --port\n"


def test_show_matches_api(client, db):
    for options, query in {
        "": "",
        "--by period,os --from 2020-02 --confidence 0.8": "by=period,os&from=2020-02&confidence=.8",
        "--where os=linux --to 2020-02 --by revision": "os=linux&to=2020-02&by=revision",
        "--attributes home --candidate a --candidate b": "attributes=home&candidates=a,b",
    }.items():
        show = ["show", "app", "--db", db, *options.split(), "--format"]
        path = f"/v1/collections/app/estimates?{query}"
        assert (
            json.loads(invoke_cli(*show, "json").output)
            == client.get(path, headers=AUTH_HEADERS).json
        )
        assert (
            invoke_cli(*show, "csv").output
            == client.get(f"{path}&format=csv", headers=AUTH_HEADERS).text
        )
    assert "theme: dark" in invoke_cli("show", "app", env={"TWOCOINS_DB": db}).output
    assert "there is app" in invoke_cli("show", "typo", "--db", db).output
    assert "SEGMENT=VALUE" in invoke_cli("show", "app", "--db", db, "--where", "linux").output


@pytest.mark.parametrize("command", ["show", "forget"])
def test_command_does_not_modify_missing_or_foreign_database(tmp_path, command):
    path = tmp_path / "other.db"
    assert "there is no database" in invoke_cli(command, "app", "--db", path).output
    assert not path.exists()
    with closing(sqlite3.connect(path)) as other:
        other.execute("CREATE TABLE customers (name)")
    before = path.read_bytes()
    assert "not one of twocoins" in invoke_cli(command, "app", "--db", path).output
    assert path.read_bytes() == before


def test_forget_requires_confirmation(client, db):
    def get_report_count():
        return client.get("/v1/collections", headers=AUTH_HEADERS).json["collections"][0]["reports"]

    forget = ["forget", "app", "--db", db]
    for refusal in ("n\n", "\n", ""):
        result = invoke_cli(*forget, input=refusal)
        assert "Remove 120 reports of app" in result.output and result.exit_code == 1
    assert "there are no reports" in invoke_cli(*forget, "--day", "2020-01-01", "-y").output
    assert get_report_count() == 120
    assert "Removed 120 " in invoke_cli(*forget, "--day", "2030-01-01", input="y\n").output
    assert get_report_count() == 0
    assert invoke_cli(*forget, "--yes").exit_code == 0
    assert "there are none" in invoke_cli("show", "app", "--db", db).output
