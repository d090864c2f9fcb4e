"""Generates load on a loopback server with wrk, and verifies that no accepted report is lost."""

import re
import secrets
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .context import BenchmarkContext, run_command
from .errors import BenchmarkError, SectionSkippedError
from .servers import ServerHandle

_MAX_DURATION_SECONDS = 1800  # Applies when `max_count` is meant to end the load.
_DRAIN_TIMEOUT_SECONDS = 60  # For the last responses.


def measure_upload_rate(
    context: BenchmarkContext,
    server: ServerHandle,
    reports: Sequence[str],
    *,
    batch_size: int = 1,
    connection_count: int = 64,
    seconds: float = _MAX_DURATION_SECONDS,
    max_count: int = 10**12,
) -> float:
    """Upload `reports` in a loop, under new ids, and return the reports stored per second.

    The connections and `max_count` are divided evenly among the server's replicas.
    """
    if not shutil.which("wrk"):
        raise SectionSkippedError("wrk is not installed")
    reports_path = context.make_directory() / "reports.jsonl"
    reports_path.write_text("\n".join(reports))
    initial_count, replica_count = server.count_reports(), len(server.urls)
    timeout = int(seconds + _DRAIN_TIMEOUT_SECONDS)

    def run_wrk(url: str) -> tuple[int, float]:
        command = ["wrk", "-t1", f"-c{connection_count // replica_count}", f"-d{timeout}"]
        command += [f"--timeout={timeout}", "-s", Path(__file__).with_name("load.lua"), url, "--"]
        command += [reports_path, batch_size, seconds, max_count // replica_count]
        output = run_command([*command, secrets.randbits(52)])
        if not (match := re.search(r"^finished\t(\d+)\t(\d+)\t(\S+)$", output, re.MULTILINE)):
            raise BenchmarkError("some uploads got no response")
        if match[1] != match[2]:
            raise BenchmarkError(f"{match[1]} reports were sent, and {match[2]} accepted")
        return int(match[2]), float(match[3])

    with ThreadPoolExecutor(replica_count) as pool:
        counts, durations = zip(*pool.map(run_wrk, server.urls), strict=True)
    if (stored_count := server.count_reports() - initial_count) != sum(counts):
        raise BenchmarkError(f"{sum(counts)} reports were acknowledged, and {stored_count} stored")
    return sum(counts) / max(durations)
