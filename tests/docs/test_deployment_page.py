"""Runs the examples of the API and deployment pages in a temporary directory."""

import html
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path

import pytest
from support.common import (
    JSON_LINES_HEADERS,
    MONTHLY,
    PROJECT_ROOT,
    TOKEN,
    UNREACHABLE_URL,
    FakeClock,
    encode_batch,
    make_collection,
    make_report,
    read_code_blocks,
    write_toml,
)
from support.servers import (
    TIMEOUT_SECONDS,
    ForkedServer,
    create_listener,
    dump_tables,
    run_aggregator,
    run_nginx,
    wait_until,
)

from aggregator.ingest.rate_limit import PROXY_WARNINGS
from aggregator.web.base_app import get_server_context
from client_sdk.protocol import MAX_REQUEST_BYTES, REPORTS_PATH
from twocoins.commands.serve import serve

PAGE = "docs/deployment.md"
APP = make_collection(name="acme-editor")
BIN_DIRECTORY = Path(sys.executable).parent


def get_code_block(language, marker, directory, port=8470):
    """Return the block that contains `marker`, with its absolute paths under `directory`."""
    [text] = [item for item in read_code_blocks(PAGE, language) if marker in item]
    text = text.replace("/opt/twocoins/bin", str(BIN_DIRECTORY)).replace(":8470", f":{port}")
    return re.sub("/(etc|var/lib)/twocoins", lambda _: str(directory), text)


def build_environment(**overrides):
    path = f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "TWOCOINS_TOKEN": TOKEN} | overrides


def run_shell(script, directory, stdin="", **variables):
    options = {
        "cwd": directory,
        "env": build_environment(**variables),
        "input": stdin,
        "text": True,
    }
    result = subprocess.run(["bash", "-ec", script], capture_output=True, timeout=120, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


@contextmanager
def run_daemon(command, directory, listener=None, **variables):
    """Run a server that inherits `listener`, or else prints its URL."""
    log = directory / "daemon.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            ["bash", "-c", f"exec {command}"],
            cwd=directory,
            env=build_environment(**variables),
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()] if listener else [],
        )

    def find_port():
        assert process.poll() is None, log.read_text()
        return re.search(r"http://127\.0\.0\.1:(\d+)\s", log.read_text())

    try:
        port = listener.getsockname()[1] if listener else int(wait_until(find_port)[1])
        yield ForkedServer(process, port, log)
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait(TIMEOUT_SECONDS)


@pytest.mark.slow
def test_api_page_examples_run(tmp_path, make_app, program):
    program("curl")
    attributes = {"dark_mode": "Dark", "used_export": "Exported", "homepage": {"text": True}}
    settings = MONTHLY | {"epsilon": 8, "budget": 192, "segments": {"os": ["linux"]}}
    monthly = make_collection(attributes, name="acme-editor", **settings)
    reports = [make_report(monthly, None, n % 6, {"os": "linux"}) for n in range(60)]
    make_app(monthly).test_client().post(
        REPORTS_PATH, data=encode_batch(reports), headers=JSON_LINES_HEADERS
    )
    with run_aggregator(tmp_path, monthly) as server:
        script = "".join(read_code_blocks("docs/api.md", "sh")).replace(":8470", f":{server.port}")
        output = run_shell(script, tmp_path)
    for expected_text in (
        '"reports":60',
        "2027-06,dark_mode,true,10,",
        "example.net",
        "verdict",
        "joint",
    ):
        assert expected_text in output
    assert re.search(r"^2027-06 +used_export", output, re.MULTILINE)


def test_page_lists_every_setting_and_metric(make_app):
    text = (PROJECT_ROOT / PAGE).read_text("utf-8")
    variables = {parameter.envvar for parameter in serve.params} | {
        "TWOCOINS_TOKEN",
        "TWOCOINS_HELPER_TOKEN",
        "TWOCOINS_WEBHOOK_URL",
    }
    assert set(re.findall(r"TWOCOINS_\w+", text)) == variables
    registry = get_server_context(make_app(webhook_url=UNREACHABLE_URL)).metrics.registry
    families = {item.name for item in registry.collect() if "twocoins" in item.name}
    assert set(re.findall(r"`(twocoins_\w+?)(?:_total)?`", text)) == families


@pytest.mark.slow
def test_systemd_unit_is_valid_and_serves(tmp_path, program):
    etc = tmp_path / "etc"
    write_toml(tmp_path / "telemetry.toml", APP)
    # The first two lines install the package, as the tests' own environment already has.
    run_shell(get_code_block("sh", "openssl", etc).split("\n", 2)[2], tmp_path)
    assert (etc / "env").stat().st_mode & 0o077 == 0
    unit = get_code_block("ini", "[Unit]", etc)
    (tmp_path / "twocoins.service").write_text(unit)
    assert run_shell(f"{program('systemd-analyze')} verify ./twocoins.service", tmp_path) == ""
    keys = dict(line.split("=", 1) for line in unit.splitlines() if "=" in line)
    settings = [keys["Environment"], Path(keys["EnvironmentFile"]).read_text().strip()]
    variables = dict(item.split("=") for item in settings) | {"TWOCOINS_PORT": "0"}
    with run_daemon(keys["ExecStart"], tmp_path, **variables) as server:
        assert server.post_reports([make_report(APP)]).ok and (etc / "twocoins.db").exists()
    assert server.process.returncode == 0
    assert variables["TWOCOINS_TOKEN"] not in server.log.read_text()


@pytest.mark.slow
def test_gunicorn_command_serves_and_logs_no_address(tmp_path):
    write_toml(tmp_path / "telemetry.toml", APP)
    with create_listener() as listener:
        command = get_code_block("sh", "gunicorn", tmp_path)
        command = command.replace("127.0.0.1:8470", f"fd://{listener.fileno()}")
        with run_daemon(command, tmp_path, listener, HOME=str(tmp_path)) as server:
            assert server.post_reports([make_report(APP)]).json()["accepted"] == 1
            assert server.get_report_count() == 1
            response = server.send_raw_request(b"not http\r\n\r\n", "127.45.67.89")
            assert response.startswith(b"HTTP/1.1 400")
    assert "127.45.67.89" not in server.log.read_text()


@pytest.mark.parametrize("omitted_line", ["", "access_log off;", "error_log /dev/null;"])
@pytest.mark.slow
def test_nginx_configuration_proxies_and_logs_no_address(tmp_path, program, omitted_line):
    nginx, source = program("nginx", "/usr/sbin/nginx"), "127.45.67.89"
    run_shell(
        f"{program('openssl')} req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
        "-subj /CN=t -addext subjectAltName=IP:127.0.0.1 -keyout privkey.pem -out fullchain.pem",
        tmp_path,
    )

    def run_curl(path, options="", address=source):
        command = f"{program('curl')} -s -o /dev/null -w '%{{http_code}}' --cacert fullchain.pem"
        url = f"https://127.0.0.1:{port}{path}"
        return int(run_shell(f"{command} --interface {address} {options} {url} || true", tmp_path))

    def upload_report(body, **keys):
        (tmp_path / "body").write_text(body)
        return run_curl(
            REPORTS_PATH, "-H 'Content-Type: application/x-ndjson' --data-binary @body", **keys
        )

    options = {"trusted-proxies": 1, "rate-limit": 1}
    with run_aggregator(tmp_path, APP, options=options) as server, create_listener() as listener:
        port = listener.getsockname()[1]
        config = get_code_block("nginx", "upstream", tmp_path, server.port)
        config = config.replace(omitted_line, "").replace("listen 443", f"listen 127.0.0.1:{port}")
        with run_nginx(nginx, tmp_path, config, [listener]) as proxy, socket.socket() as holder:
            padded_body = encode_batch([make_report(APP)]).ljust(1 << 16) + "\n".ljust(2 << 20)
            assert upload_report(padded_body) == 200
            assert upload_report(encode_batch([make_report(APP)])) == 429
            assert upload_report(encode_batch([make_report(APP)]), address="127.0.0.2") == 200
            assert upload_report(" " * (MAX_REQUEST_BYTES + 1)) == 413
            assert run_curl("/v1/collections", f"-H 'Authorization: Bearer {TOKEN}'") == 200
            for invalid_request in (b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01\x00\x04junk"):
                proxy.send_raw_request(invalid_request, source)
            server.kill()
            # Hold the port without listening, so that no other process can take it.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", server.port))
            assert run_curl("/healthz") == 502
    logged = "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert (source in logged) is bool(omitted_line)  # Each of the two lines is needed.


@pytest.mark.parametrize(
    ("proxies", "trusted", "warning"),
    [
        (["bare"], 0, "proxy_silent"),
        (["bare"], 1, "proxy_silent"),
        (["documented"], 0, "proxy_untrusted"),
        (["documented"], 1, None),
        (["documented"], 2, "proxy_silent"),
        (["documented", "documented"], 1, "proxy_shared"),
        (["documented", "documented"], 2, None),
        (["bare", "documented"], 1, "proxy_shared"),
    ],
)
@pytest.mark.slow
def test_proxy_misconfiguration_is_reported(tmp_path, program, proxies, trusted, warning):
    def upload_report(source):
        with closing(HTTPConnection("127.0.0.1", ports[0], source_address=(source, 0))) as client:
            client.request("POST", REPORTS_PATH, encode_batch([make_report(APP)]))
            return client.getresponse().status

    [forwarding] = re.findall(
        "proxy_set_header X-Forwarded-For .*", get_code_block("nginx", "upstream", "")
    )
    nginx = program("nginx", "/usr/sbin/nginx")
    options = {"trusted-proxies": trusted, "rate-limit": 1}
    with run_aggregator(tmp_path, APP, options=options) as server:
        listeners = [create_listener() for _ in proxies]
        ports = [*(listener.getsockname()[1] for listener in listeners), server.port]
        config = "".join(
            f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass "
            f"http://127.0.0.1:{upstream_port}; {'' if proxy == 'bare' else forwarding} }} }}"
            for proxy, (port, upstream_port) in zip(proxies, pairwise(ports), strict=True)
        )
        with run_nginx(nginx, tmp_path, config, listeners):
            statuses = [upload_report(source) for source in ("127.0.0.2", "127.0.0.3")]
            assert statuses == [200, 429 if warning else 200]
        health = html.unescape(server.get(f"/collections/{APP.name}/health").text)
    for code, advice in PROXY_WARNINGS.items():
        assert server.log.read_text().count(advice) == (code == warning)
        assert (advice in health) is (code == warning)
    assert ("429" in health) is bool(warning)


@pytest.mark.slow
def test_backup_and_restore_commands_round_trip(tmp_path, db, program):
    backup, restore = ("pg_dump", "pg_restore") if "://" in db else ("VACUUM", ".restore")
    program(backup if "://" in db else "sqlite3")
    first, later = make_report(APP), make_report(APP)
    with run_aggregator(tmp_path, APP, db=db) as server:
        assert server.post_reports([first]).ok
        run_shell(get_code_block("sh", backup, tmp_path), tmp_path, TWOCOINS_DB=db)
        backed_up = dump_tables(db)
        assert server.post_reports([later]).ok
    run_shell(get_code_block("sh", restore, tmp_path), tmp_path, TWOCOINS_DB=db)
    assert dump_tables(db) == backed_up
    with run_aggregator(tmp_path, APP, db=db) as server:
        assert (
            server.post_reports([first, later]).json()["duplicates"] == 1
            and server.get_report_count() == 2
        )


@pytest.mark.slow
def test_forget_command_removes_one_day(tmp_path, make_app):
    make_app(APP, clock=FakeClock("2027-03-14")).test_client().post(
        REPORTS_PATH, json=make_report(APP)
    )
    assert "Removed 1 " in run_shell(get_code_block("sh", "forget", tmp_path), tmp_path, "y\n")
