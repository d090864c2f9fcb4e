"""Benchmarks replica start-up and `forget --day` while another server accepts uploads."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

import requests

from client_sdk import protocol

from .. import servers
from ..context import TWOCOINS_COMMAND, BenchmarkContext, run_command
from ..load import measure_upload_rate
from ..table import ResultRow, make_limit_row
from ..workloads import (
    COLLECTION_NAME,
    generate_reports,
    make_choice_attributes,
    make_collection,
    make_segments,
    make_yes_no_attributes,
)

_BACKGROUND_COLLECTION = make_collection(make_yes_no_attributes(2), name="background", p=0.75)


def benchmark_maintenance(context: BenchmarkContext) -> Iterator[ResultRow]:
    count, db = context.select_size(200, 5), context.make_directory() / "twocoins.db"
    collections = [
        make_collection(
            make_yes_no_attributes(16) | make_choice_attributes(2, 20),
            name=f"app{index}",
            epsilon=4,
        )
        for index in range(count)
    ]
    with servers.run_aggregator(context, _BACKGROUND_COLLECTION, db) as server:
        for occasion in ("for the first time", "again"):
            with _upload_in_background(server) as rows:
                start_time = time.perf_counter()
                with servers.run_aggregator(context, collections, db) as replica:
                    replica.get("/healthz")
                    duration = time.perf_counter() - start_time
            yield make_limit_row(f"Starting with {count} collections, {occasion}", duration, 3)
            yield from rows

    count, db = context.select_size(50_000, 500), context.make_directory() / "twocoins.db"
    wide = make_collection(
        make_choice_attributes(1, 1024), epsilon=1, segments=make_segments(a=10, b=10, c=10)
    )
    with servers.run_aggregator(context, [wide, _BACKGROUND_COLLECTION], db) as server:
        measure_upload_rate(
            context,
            server,
            generate_reports(wide, count // 10),
            batch_size=1000,
            connection_count=2,
            max_count=count,
        )
        with _upload_in_background(server) as rows:
            start_time, today = time.perf_counter(), datetime.now(UTC).date()
            run_command(
                [*TWOCOINS_COMMAND, "forget", COLLECTION_NAME, "--db", db, "--day", today, "--yes"]
            )
            duration = time.perf_counter() - start_time
    yield ResultRow(f"`forget --day` on {count:,} reports of 1,024 choices", duration, "s")
    yield from rows


@contextmanager
def _upload_in_background(server: servers.ServerHandle) -> Iterator[list[ResultRow]]:
    """Send 20 reports per second. After the block exits, the yielded list holds the result."""

    def send_reports() -> None:
        latencies, rejected_count = [], 0
        with requests.Session() as session:
            session.trust_env = False
            while not stop_event.wait(0.05):
                start_time = time.perf_counter()
                [report] = generate_reports(_BACKGROUND_COLLECTION, 1)
                rejected_count += not session.post(
                    server.urls[0] + protocol.REPORTS_PATH, report, timeout=60
                ).ok
                latencies.append(time.perf_counter() - start_time)
        verdict = f"**missed**: {rejected_count} refused" if rejected_count else "none refused"
        rows.append(ResultRow("The longest upload meanwhile", max(latencies), "s", note=verdict))

    stop_event, rows = threading.Event(), []
    with ThreadPoolExecutor() as pool:
        future = pool.submit(send_reports)
        try:
            yield rows
        finally:
            stop_event.set()
        future.result()
