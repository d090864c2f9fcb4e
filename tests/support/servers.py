"""Real servers that start in milliseconds, forked from a process with the imports preloaded."""

import getpass
import json
import multiprocessing
import os
import pkgutil
import re
import resource
import socket
import subprocess
import sys
import time
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import requests

from aggregator import create_app
from aggregator.storage.store import Store
from client_sdk.protocol import REPORTS_PATH
from support.common import (
    JSON_LINES_HEADERS,
    TOKEN,
    ServerProcess,
    encode_batch,
    make_collection,
    write_toml,
)

TIMEOUT_SECONDS = 60
FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(
    [
        "aggregator.app",
        "aggregator.web.server",
        "twocoins.cli",
        "aggregator.leader.leader",
        "sqlite_utils",
        "psycopg",
        "pytest",
    ]
)
# Entirely in the past, so that a server on the real clock accepts every period.
PAST_SCHEDULE = {
    "period": "month",
    "starts": "2020-01-01",
    "ends": "2020-12-31",
    "budget": 24,
    "epsilon": 4,
}
ALL_ATTRIBUTE_TYPES = {
    "dark": "Uses the dark theme",
    "export": "Exported",
    "sync": "Synced",
    "theme": {"choices": ["light", "dark", "auto"]},
    "rating": {"range": [-10, 10], "default": 0},
    "home": {"text": True, "candidates": ["example.com", "example.org"]},
}


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was false for {TIMEOUT_SECONDS} s"
        time.sleep(0.01)
    return result


def create_listener():
    """Return a socket that listens on a free loopback port, for a server process to inherit."""
    return socket.create_server(("127.0.0.1", 0))


@contextmanager
def run_nginx(executable, directory, server_blocks, listeners):
    """Run nginx with verbose global logs, on `listeners`, whose addresses the blocks must name."""
    modules = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temp_paths = "".join(f"{module}_temp_path {module};" for module in modules)
    (directory / "nginx.conf").write_text(
        f"daemon off; user {getpass.getuser()}; pid pid; error_log error.log info; "
        "events {} http { "
        f"access_log access.log; {temp_paths} {server_blocks} }}"
    )
    descriptors = [listener.fileno() for listener in listeners]
    for listener in listeners:
        listener.setblocking(False)
    # nginx inherits the sockets in this variable, as it does during a binary upgrade.
    environment = os.environ | {"NGINX": "".join(f"{fd};" for fd in descriptors)}
    command = [executable, "-p", directory, "-c", "nginx.conf", "-e", "error.log"]
    with subprocess.Popen(command, cwd=directory, env=environment, pass_fds=descriptors) as process:
        port = listeners[0].getsockname()[1]
        for listener in listeners:
            listener.close()
        try:
            yield ForkedServer(process, port, directory / "error.log")
        finally:
            process.terminate()


def post_reports(app, reports):
    return app.test_client().post(
        REPORTS_PATH, data=encode_batch(reports), headers=JSON_LINES_HEADERS
    )


def execute_sql(db, statement):
    with closing(Store(db).connect()) as connection, connection.begin_transaction("write"):
        return connection.execute(statement)


def dump_tables(db):
    """Return the sorted rows of every table, except the random key and the erasure's tables."""
    with Store(db).begin_transaction() as tx:
        names = [
            n for n in tx.db.list_tables() if not re.fullmatch(r"ledger_key|erasure|.*_[01]", n)
        ]
        return {name: sorted(tx.db.execute(f"SELECT * FROM {name}")) for name in names}


class ForkedServer(ServerProcess):
    """A server process, with raw socket access and its log file."""

    def __init__(self, process, port, log):
        super().__init__(process, f"http://127.0.0.1:{port}")
        self.port, self.log = port, log

    def connect(self, data=b"", source="127.0.0.1"):
        connection = socket.create_connection(
            ("127.0.0.1", self.port), TIMEOUT_SECONDS, (source, 0)
        )
        connection.sendall(data)
        return connection

    def send_raw_request(self, request, source="127.0.0.1"):
        """Send raw bytes, and return the first bytes of the response, or b"" if there is none."""
        with suppress(ConnectionError), self.connect(request, source) as connection:
            return connection.recv(65536)
        return b""

    def get_health_status(self):
        assert self.process.is_alive(), self.log.read_text()
        with suppress(requests.ConnectionError):
            return self.get("/healthz").status_code

    def get_peak_megabytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def stop(self):
        """Send SIGTERM, and return the exit code."""
        self.process.terminate()
        self.process.join(TIMEOUT_SECONDS)
        return self.process.exitcode

    def kill(self):
        self.process.kill()
        self.process.join()


def start_aggregator(
    directory, *collections, db=None, wsgi=False, options=(), patch=(), files=None
):
    """Start `twocoins serve`, or gunicorn if `wsgi` is true, on port 0.

    `patch` overrides module attributes in the server, such as timeouts. `files` is its limit on
    open files.
    """
    name = f"server-{uuid.uuid4().hex[:8]}"
    paths = [str(write_toml(directory / f"{name}-{n}.toml", c)) for n, c in enumerate(collections)]
    log = directory / f"{name}.log"
    log.touch()
    db = str(db or directory / "twocoins.db")
    arguments = (paths, db, wsgi, dict(options), dict(patch), files, log)
    process = FORK_CONTEXT.Process(target=_run_server, args=arguments)
    process.start()

    def find_port():
        assert process.is_alive(), log.read_text()
        return re.search(r"at:? http://127\.0\.0\.1:(\d+)\s", log.read_text())

    return ForkedServer(process, int(wait_until(find_port)[1]), log)


@contextmanager
def run_aggregator(directory, *collections, **settings):
    server = start_aggregator(directory, *collections, **settings)
    try:
        wait_until(server.get_health_status)
        yield server
    finally:
        # gunicorn needs SIGTERM to stop its workers.
        server.stop() if settings.get("wsgi") else server.kill()


def _run_server(paths, db, wsgi, options, patch, files, log):
    with open(log, "ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.environ.update(TWOCOINS_TOKEN=TOKEN, TWOCOINS_HELPER_TOKEN="shared-authentication-token")
    for name, value in patch.items():
        module, _, attribute = name.rpartition(".")
        target = pkgutil.resolve_name(f"aggregator.{module}")
        assert hasattr(target, attribute), name
        setattr(target, attribute, value)
    if files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    if wsgi:
        from gunicorn.app.wsgiapp import run

        factory = f"aggregator:create_app({json.dumps(paths)}, {db!r})"
        sys.argv = ["gunicorn", "--preload", "--workers=2", "--threads=4", "--graceful-timeout=1"]
        sys.argv += ["--no-control-socket", "--bind=127.0.0.1:0", factory]
        run()
    else:
        from twocoins.cli import cli

        flags = [f"--{name}={value}" for name, value in options.items()]
        cli(["serve", *paths, "--db", db, "--port=0", *flags])


def create_apps_at_barrier(barrier, databases):
    for db in databases:
        barrier.wait(TIMEOUT_SECONDS)
        try:
            create_app(make_collection(), db, TOKEN)
        except Exception:
            barrier.abort()
            raise
