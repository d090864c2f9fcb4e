"""Runs Janus 0.7 as a helper on loopback, for benchmarks and tests.

JANUS is the path of `janus_aggregator`. JANUS_MIGRATIONS is the `db` directory of its source, and
is needed only if the program was moved out of Cargo's target directory.
"""

import json
import os
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg

from client_sdk.dap.codec import encode_base64url

from .errors import BenchmarkError, SectionSkippedError

_STARTUP_TIMEOUT_SECONDS = 60
_BOUND_ADDRESS_PATTERN = re.compile(r"aggregator_bound_address\W+(127\.0\.0\.1:[1-9]\d*)[\s\"]")


def find_janus_program() -> Path:
    if not os.environ.get("JANUS"):
        raise SectionSkippedError("set JANUS to the path of janus_aggregator")
    return Path(os.environ["JANUS"]).resolve()


@contextmanager
def run_janus(directory: Path, database_url: str, tasks_yaml: str) -> Iterator[str]:
    """Yield the URL of a Janus that has `tasks_yaml` provisioned in an empty database."""
    program = find_janus_program()
    _apply_migrations(program, database_url)
    # With only these keys, Janus exports no metrics or traces and serves no task API.
    common_config = {
        "database": {"url": database_url, "check_schema_version": False},
        "health_check_listen_address": "127.0.0.1:0",
    }
    server_config = {
        "listen_address": "127.0.0.1:0",
        "max_upload_batch_size": 100,
        "max_upload_batch_write_delay_ms": 250,
        "batch_aggregation_shard_count": 32,
    }
    (directory / "tasks.yaml").write_text(tasks_yaml)
    (directory / "cli.yaml").write_text(json.dumps(common_config))
    (directory / "janus.yaml").write_text(json.dumps(common_config | server_config))
    log_path = directory / "janus.log"
    environment = {
        "DATASTORE_KEYS": encode_base64url(os.urandom(16)),
        "RUST_LOG": "warn,janus_aggregator::binaries=info",  # Logs the bound address.
        "NO_COLOR": "1",
    }
    with log_path.open("w") as log_file:
        options = {"cwd": directory, "env": environment, "stdout": log_file, "stderr": log_file}
        provision = ["janus_cli", "--config-file=cli.yaml", "provision-tasks", "tasks.yaml"]
        if subprocess.run([program, *provision], **options).returncode:
            raise BenchmarkError(f"Janus rejected the tasks: {log_path.read_text()}")
        serve = ["aggregator", "--config-file=janus.yaml"]
        with subprocess.Popen([program, *serve], **options) as process:
            try:
                yield f"http://{_wait_for_address(process, log_path)}"
            finally:
                process.kill()


def _apply_migrations(program: Path, database_url: str) -> None:
    directory = Path(os.environ.get("JANUS_MIGRATIONS") or program.parents[2] / "db")
    if not (migration_paths := sorted(directory.glob("*.up.sql"))):
        raise BenchmarkError("set JANUS_MIGRATIONS to the db directory of Janus's source")
    with psycopg.connect(database_url, autocommit=True) as connection:
        for path in migration_paths:
            connection.execute(path.read_bytes())


def _wait_for_address(process: subprocess.Popen[bytes], log_path: Path) -> str:
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while not (match := _BOUND_ADDRESS_PATTERN.search(log_path.read_text())):
        if process.poll() is not None or time.monotonic() > deadline:
            raise BenchmarkError(f"Janus did not start: {log_path.read_text()}")
        time.sleep(0.05)
    return match[1]
