"""Runs servers on loopback: the aggregator, the helper, the baseline and PostgreSQL."""

import os
import re
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

import msgspec

from aggregator.dap import auth_token, keys
from client_sdk import Collection

from .context import (
    TWOCOINS_COMMAND,
    BenchmarkContext,
    CommandLine,
    build_process_environment,
    run_command,
)
from .environments import PROJECT_ROOT
from .errors import BenchmarkError, SectionSkippedError
from .workloads import HELPER_KEY, HELPER_TOKEN, LEADER_KEY

_TOKEN = "bench-token"


class ServerHandle(NamedTuple):
    """A running server."""

    urls: list[str]  # One for each replica.
    count_reports: Callable[[], int]
    pid: int

    def get(self, path: str) -> bytes:
        return _send_request(self.urls[0] + path)

    def post(self, path: str) -> bytes:
        return _send_request(self.urls[0] + path, "POST")

    def get_peak_memory(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


@contextmanager
def run_aggregator(
    context: BenchmarkContext,
    collections: Collection | list[Collection],
    db: Path | str | None = None,
    replica_count: int = 1,
) -> Iterator[ServerHandle]:
    """Run `twocoins serve` with its defaults. `db` defaults to an empty SQLite database."""
    db = db or context.make_directory() / "twocoins.db"
    collections = collections if isinstance(collections, list) else [collections]
    command = [
        *TWOCOINS_COMMAND,
        "serve",
        *map(context.write_collection, collections),
        "--db",
        db,
        "--port",
        0,
    ]
    if any(collection.trust_model.tasks for collection in collections):
        keys.write_key(key_path := context.make_directory() / "aggregator.key", LEADER_KEY)
        command += ["--key", key_path]
    urls, settings = [], {"TWOCOINS_TOKEN": _TOKEN, auth_token.TOKEN_VARIABLE: HELPER_TOKEN}
    with ExitStack() as stack:
        for _ in range(replica_count):
            process = stack.enter_context(_run_process(command, settings))
            if not (match := re.search(r"http://\S+", process.stdout.readline())):
                raise BenchmarkError("twocoins serve did not start")
            urls.append(match[0])

        def count_reports() -> int:
            listing = msgspec.json.decode(_send_request(urls[0] + "/v1/collections"))
            return sum(collection["reports"] for collection in listing["collections"])

        yield ServerHandle(urls, count_reports, process.pid)


@contextmanager
def run_helper(context: BenchmarkContext, db: Path | str | None = None) -> Iterator[str]:
    """Yield the URL of `twocoins helper`. `db` defaults to an empty SQLite database."""
    keys.write_key(key_path := context.make_directory() / "helper.key", HELPER_KEY)
    command = [
        *TWOCOINS_COMMAND,
        "helper",
        "--key",
        key_path,
        "--db",
        db or key_path.with_suffix(".db"),
    ]
    with _run_process(
        [*command, "--port", 0], {auth_token.TOKEN_VARIABLE: HELPER_TOKEN}
    ) as process:
        if not (match := re.search(r"http://\S+", process.stdout.readline())):
            raise BenchmarkError("twocoins helper did not start")
        yield match[0]


@contextmanager
def run_baseline(
    context: BenchmarkContext, worker_count: int, thread_count: int
) -> Iterator[ServerHandle]:
    db = context.make_directory() / "baseline.db"

    def count_reports() -> int:
        with closing(sqlite3.connect(db)) as connection:
            return connection.execute("SELECT count(*) FROM reports").fetchone()[0]

    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        command = [
            context.get_interpreter("baseline"),
            "-m",
            "gunicorn",
            "--preload",
            "--no-control-socket",
        ]
        command += [f"--bind=fd://{listener.fileno()}", "--log-level=warning"]
        command += [f"--workers={worker_count}", f"--threads={thread_count}"]
        command += [f"benchmarks.peers.baseline:create_app({str(db)!r})"]
        with _run_process(command, {}, pass_fds=[listener.fileno()], cwd=PROJECT_ROOT) as process:
            server = ServerHandle([get_socket_url(listener)], count_reports, process.pid)
            listener.close()  # Otherwise a request would block if gunicorn failed to start.
            server.get("/healthz")
            yield server


@contextmanager
def run_postgres() -> Iterator[str]:
    """Yield the URL of an empty database on a new default server, over a Unix socket."""
    program_directory = find_postgres_directory()
    user = "postgres" if os.getuid() == 0 else None  # It refuses to run as root.
    # That user may lack access to the scratch directory, and /tmp is often a tmpfs.
    with tempfile.TemporaryDirectory(prefix="twocoins-bench-", dir="/var/tmp") as directory:
        if user:
            shutil.chown(directory, user)

        def run_program(program: str, *arguments: str) -> None:
            run_command(
                [program_directory / program, *arguments, "-D", "data"], user=user, cwd=directory
            )

        run_program("initdb", "--auth=trust", "--username=bench", "--encoding=UTF8", "--no-sync")
        run_program("pg_ctl", "start", "--wait", "-l", "log", "-o", f"-h '' -k {directory}")
        try:
            yield f"postgresql://bench@{quote(directory, safe='')}/postgres"
        finally:
            run_program("pg_ctl", "stop", "--wait", "--mode=immediate")


def find_postgres_directory() -> Path:
    debian_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    if not (initdb := next(filter(None, map(shutil.which, ["initdb", *debian_paths])), None)):
        raise SectionSkippedError("PostgreSQL is not installed")
    return Path(initdb).resolve().parent


def get_socket_url(listener: socket.socket) -> str:
    return "http://{}:{}".format(*listener.getsockname())


@contextmanager
def bind_unreachable_url() -> Iterator[str]:
    """Yield the URL of a socket that is bound but not listening."""
    with socket.socket() as unreachable:
        unreachable.bind(("127.0.0.1", 0))
        yield get_socket_url(unreachable)


@contextmanager
def _run_process(command: CommandLine, settings: dict[str, str], **options: Any) -> Iterator[Any]:
    arguments, variables = list(map(str, command)), build_process_environment() | settings
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, text=True, env=variables, **options
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def _send_request(url: str, method: str = "GET") -> bytes:
    request = Request(url, method=method, headers={"Authorization": f"Bearer {_TOKEN}"})
    with build_opener(ProxyHandler({})).open(request, timeout=600) as response:
        return response.read()
