"""The compose files. Their commands and the proxy's configuration run outside a container."""

import os
import re
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager, suppress
from http.client import HTTPSConnection
from pathlib import Path

import pytest
import requests
import yaml
from support.common import (
    JSON_LINES_HEADERS,
    PROJECT_ROOT,
    TOKEN,
    UNREACHABLE_URL,
    encode_batch,
    make_collection,
    make_report,
    write_toml,
)
from support.servers import TIMEOUT_SECONDS, wait_until

from client_sdk.protocol import REPORTS_PATH

pytestmark = pytest.mark.slow

DEPLOY_DIRECTORY = PROJECT_ROOT / "deploy"
SETTINGS = {
    "AGGREGATOR_DOMAIN": "t.example.com",
    "HELPER_DOMAIN": "helper.example.com",
    "TWOCOINS_TOKEN": TOKEN,
    "HELPER_ACCEPTED_TOKENS": "a-token-of-at-least-22-characters",
}
CLIENT_ADDRESSES = ("127.0.0.71", "127.0.0.72")
APP = make_collection()


@pytest.fixture
def load_services(program):
    """A function that validates and merges compose files, and returns their services."""

    def run_compose_config(*names):
        options = [f"--file={DEPLOY_DIRECTORY / name}.yaml" for name in names]
        command = [program("docker-compose"), *options, "config"]
        return yaml.safe_load(subprocess.check_output(command, env=os.environ | SETTINGS))[
            "services"
        ]

    return run_compose_config


@contextmanager
def run_process(command, directory, environment):
    """Run `command`, and yield the process and its log file."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    log = directory / f"{Path(command[0]).name}.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            command,
            cwd=directory,
            env=os.environ | {"PATH": path} | environment,
            stdout=output,
            stderr=output,
        ) as process,
    ):
        try:
            yield process, log
        finally:
            process.terminate()


@contextmanager
def run_service(service, directory, **variables):
    """Run a service's command on a free loopback port, with `directory` as its volumes."""
    command = [word.replace("/collections", str(directory)) for word in service["command"]]
    variables |= {"TWOCOINS_PORT": "0", "TWOCOINS_HELPER_PORT": "0"}
    with run_process(command, directory, service["environment"] | variables) as (process, log):

        def find_url():
            assert process.poll() is None, log.read_text()
            return re.search(r"at (http://127\.0\.0\.1:\d+)\s", log.read_text())

        yield wait_until(find_url)[1]
    assert process.returncode == 0  # SIGTERM reached the server, and not only a shell.


def find_listening_port(process):
    """Return the TCP port that `process` listens on. Caddy 2.6 does not log it."""
    assert process.poll() is None
    with suppress(FileNotFoundError):  # A descriptor was closed meanwhile.
        sockets = {str(path.readlink()) for path in Path(f"/proc/{process.pid}/fd").iterdir()}
        for line in Path(f"/proc/{process.pid}/net/tcp").read_text().splitlines()[1:]:
            _, address, _, state, *_, inode = line.split()[:10]
            if state == "0A" and f"socket:[{inode}]" in sockets:
                return int(address.partition(":")[2], 16)


@contextmanager
def run_proxy(caddy, directory, aggregator_url):
    """Run the Caddyfile on a free loopback port, with certificates from a temporary CA."""
    test_options = "default_bind 127.0.0.1\nauto_https disable_redirects\nskip_install_trust\n"
    config = (DEPLOY_DIRECTORY / "Caddyfile").read_text()
    config = config.replace("admin off\n", f"admin off\nlocal_certs\n{test_options}")
    config = config.replace("servers {\n", "servers {\nprotocols h1 h2\n")
    config = config.replace("aggregator:8470", aggregator_url)
    (directory / "Caddyfile").write_text(config.replace("helper:8471", UNREACHABLE_URL))
    environment = dict.fromkeys(("HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"), str(directory))
    environment["AGGREGATOR_DOMAIN"] = "https://localhost:0"
    environment["HELPER_DOMAIN"] = "https://helper.localhost:0"
    with run_process([caddy, "run"], directory, environment) as (process, log):
        wait_until(lambda: process.poll() or log.read_text().count("obtained successfully") == 2)
        yield wait_until(lambda: find_listening_port(process)), log


def test_files_combine_on_one_host(load_services):
    services = load_services("aggregator", "helper")
    assert services["proxy"]["environment"].keys() == {"AGGREGATOR_DOMAIN", "HELPER_DOMAIN"}
    assert [name for name, service in services.items() if "ports" in service] == ["proxy"]
    assert services["aggregator"]["environment"]["TWOCOINS_HELPER_TOKEN"] == ""
    for name in ("aggregator", "helper"):
        assert f"{name}-data" in str(services[name]["volumes"])
        assert Path(services[name]["build"]["context"]) == PROJECT_ROOT


def test_aggregator_serves_through_proxy_without_logging_addresses(
    load_services, program, tmp_path
):
    write_toml(tmp_path / "telemetry.toml", APP)
    service = load_services("aggregator")["aggregator"]
    with (
        run_service(service, tmp_path, TWOCOINS_RATE_LIMIT="1") as url,
        run_proxy(program("caddy"), tmp_path, url) as (port, log),
    ):
        context = ssl.create_default_context(
            cafile=tmp_path / "caddy/pki/authorities/local/root.crt"
        )

        def post_report(address, host="localhost"):
            connection = HTTPSConnection(host, port, context=context)
            plain = socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS, (address, 0))
            with context.wrap_socket(plain, server_hostname=host) as connection.sock:
                headers = JSON_LINES_HEADERS | {"X-Forwarded-For": "127.0.0.99"}
                connection.request("POST", REPORTS_PATH, encode_batch([make_report(APP)]), headers)
                with connection.getresponse() as response:
                    return response.status

        first, second = CLIENT_ADDRESSES
        # Each client has its own rate limit, whatever header it sends.
        assert [post_report(address) for address in (first, second, first)] == [200, 200, 429]
        assert post_report(first, "helper.localhost") == 502
    assert first not in log.read_text() and (tmp_path / "twocoins.db").exists()


def test_helper_restarts_with_its_volume(load_services, tmp_path):
    keygen = [sys.executable, "-m", "twocoins", "keygen", "helper.key"]
    subprocess.run(keygen, cwd=tmp_path, check=True, capture_output=True)
    service = load_services("helper")["helper"]
    for _ in range(2):
        with run_service(service, tmp_path) as url:
            assert requests.get(f"{url}/hpke_config", timeout=TIMEOUT_SECONDS).ok
    assert (tmp_path / "helper.db").exists()


@pytest.mark.parametrize("variable", ["AGGREGATOR_DOMAIN", "HELPER_DOMAIN"])
def test_caddyfile_is_valid_with_one_server(program, variable):
    command = [program("caddy"), "adapt", "--config", DEPLOY_DIRECTORY / "Caddyfile"]
    config = subprocess.check_output(command, env=os.environ | {variable: "t.example.com"})
    assert re.findall(rb'"listen":\["(.*?)"\]', config) == [b":443", b":80"]
