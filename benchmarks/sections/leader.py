"""DAP mode from upload to aggregate result, with both servers and the client on one machine."""

import asyncio
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from client_sdk import Collection
from client_sdk.dap.messages import REPORT_MEDIA_TYPE, build_upload_path
from client_sdk.protocol import UploadRequest

from .. import servers
from ..context import BenchmarkContext
from ..errors import BenchmarkError
from ..table import RATE_UNIT, ResultRow
from ..workloads import (
    ATTRIBUTES_BY_LENGTH,
    COLLECTION_NAME,
    AttributeTables,
    generate_dap_reports,
    make_any_of_attribute,
    make_dap_collection,
)

_CONNECTION_COUNT = 64
_COLLECT_PATH = f"/v1/collections/{COLLECTION_NAME}/collect"


def benchmark_end_to_end(context: BenchmarkContext) -> Iterator[ResultRow]:
    clipped = make_any_of_attribute(53, max_labels=8)
    for description, attributes, count, database, target in (
        ("16 answers", ATTRIBUTES_BY_LENGTH[16], 20_000, "SQLite", 2000),
        ("16 answers", ATTRIBUTES_BY_LENGTH[16], 20_000, "PostgreSQL", 2000),
        ("53 labels with `max_labels`", clipped, 4000, "SQLite", None),
        ("256 answers", ATTRIBUTES_BY_LENGTH[256], 3000, "SQLite", None),
        ("a sketch", ATTRIBUTES_BY_LENGTH[1024], 2000, "SQLite", None),
    ):
        count = context.select_size(count, 200)
        upload_seconds, aggregation_seconds = _measure_pipeline(
            context, attributes, count, database
        )
        label, rate = (
            f"With a helper, {description}, {database}",
            count / (upload_seconds + aggregation_seconds),
        )
        yield ResultRow(
            f"{label}: from upload to result", rate, RATE_UNIT, target, "the target", target and 1
        )
        yield ResultRow(f"{label}: aggregation alone", count / aggregation_seconds, RATE_UNIT)


def benchmark_waiting_disk(context: BenchmarkContext) -> Iterator[ResultRow]:
    for length, count, limit in ((16, 5000, 1100), (1024, 500, None)):
        db, count = context.make_directory() / "twocoins.db", context.select_size(count, 200)
        attributes = ATTRIBUTES_BY_LENGTH[length]
        requests = _build_requests(make_dap_collection(attributes), 2 * count)
        first_growth = _measure_growth(context, attributes, db, requests[:count])
        with (
            servers.run_helper(context) as url,
            servers.run_aggregator(context, make_dap_collection(attributes, url), db) as server,
        ):
            server.post(_COLLECT_PATH)
        second_growth = _measure_growth(context, attributes, db, requests[count:])
        label = f"Disk for a waiting report of {len(requests[0].body):,} bytes"
        yield ResultRow(label, first_growth / count, "B", limit, "the limit", limit and 1)
        yield ResultRow(f"{label}, once as many have been aggregated", second_growth / count, "B")


def _build_requests(collection: Collection, count: int) -> list[UploadRequest]:
    task = collection.get_task()
    path = build_upload_path(task.id, collection.revision, {})
    reports = generate_dap_reports(task, count)
    return [UploadRequest("PUT", path, REPORT_MEDIA_TYPE, report.encode()) for report in reports]


def _measure_growth(
    context: BenchmarkContext,
    attributes: AttributeTables,
    db: Path,
    requests: Sequence[UploadRequest],
) -> int:
    """Return the bytes by which `requests` grow the database while the helper is unreachable."""
    with (
        servers.bind_unreachable_url() as url,
        servers.run_aggregator(context, make_dap_collection(attributes, url), db) as server,
        closing(sqlite3.connect(db)) as connection,
    ):
        size_query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        [(initial_size,)] = connection.execute(size_query)
        asyncio.run(_upload_reports(server.urls[0], requests))
        [(final_size,)] = connection.execute(size_query)
    return final_size - initial_size


def _measure_pipeline(
    context: BenchmarkContext, attributes: AttributeTables, count: int, database: str
) -> tuple[float, float]:
    """Return the seconds that uploading takes, and those that `collect` then takes."""
    with ExitStack() as stack:
        leader_db, helper_db = (
            stack.enter_context(servers.run_postgres()) if database == "PostgreSQL" else None
            for _ in range(2)
        )
        helper_url = stack.enter_context(servers.run_helper(context, helper_db))
        collection = make_dap_collection(attributes, helper_url, "gaussian")
        requests = _build_requests(collection, count)
        server = stack.enter_context(servers.run_aggregator(context, collection, leader_db))
        server.post(_COLLECT_PATH)  # Provisions the task.
        start_time = time.perf_counter()
        asyncio.run(_upload_reports(server.urls[0], requests))
        upload_end_time = time.perf_counter()
        if msgspec.json.decode(server.post(_COLLECT_PATH))["counted"] != count:
            raise BenchmarkError("not every report was aggregated")
        return upload_end_time - start_time, time.perf_counter() - upload_end_time


async def _upload_reports(url: str, reports: Sequence[UploadRequest]) -> None:
    """Send each report once, in its own request."""
    address, pending = urlsplit(url), iter(reports)

    async def run_connection() -> None:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        for method, path, content_type, body in pending:
            header = f"{method} {path} HTTP/1.1\r\nHost: {address.netloc}\r\n"
            header += f"Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\n\r\n"
            writer.write(header.encode() + body)
            if not (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 201"):
                raise BenchmarkError("an upload was rejected")
        writer.close()

    await asyncio.gather(*(run_connection() for _ in range(_CONNECTION_COUNT)))
