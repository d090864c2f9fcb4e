"""Benchmarks queries on collections at the limits of width, duration and revision count."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import median

from aggregator import create_app
from aggregator.web.base_app import get_server_context
from client_sdk import Collection, protocol

from .. import servers
from ..context import BenchmarkContext
from ..errors import BenchmarkError
from ..measure import measure_seconds
from ..table import ResultRow, make_limit_row
from ..workloads import (
    COLLECTION_NAME,
    AttributeTables,
    generate_reports,
    make_choice_attributes,
    make_collection,
    make_segments,
    make_text_attribute,
    make_yes_no_attributes,
)

API_PATH, DASHBOARD_PATH = f"/v1/collections/{COLLECTION_NAME}", f"/collections/{COLLECTION_NAME}"
_UPLOAD_BATCH_SIZE = 2000
_HISTORY_PATHS = {
    "overview": DASHBOARD_PATH,
    "the text's page": f"{DASHBOARD_PATH}/attributes/homepage",
    "estimates": f"{API_PATH}/estimates",
    "estimates under two filters": f"{API_PATH}/estimates?os=os1&country=country1",
}


def benchmark_limits(context: BenchmarkContext) -> Iterator[ResultRow]:
    for benchmark in (_benchmark_wide_choice, _benchmark_text_pages, _benchmark_revisions):
        yield from benchmark(context)


def benchmark_long_history(context: BenchmarkContext) -> Iterator[ResultRow]:
    day_count, report_count = context.select_size(730, 30), context.select_size(300_000, 3000)
    attributes = (
        make_yes_no_attributes(1) | make_choice_attributes(1, 100) | make_text_attribute(20)
    )
    collection = _make_daily_collection(
        attributes, day_count, segments=make_segments(os=5, version=10, country=4)
    )
    reports = generate_reports(collection, report_count, range(day_count))
    small_db, large_db = (
        create_database(context, [collection], reports[:count])
        for count in (report_count // 10, report_count)
    )
    shape = f"{day_count} days, 200 combinations and a text, {report_count:,} reports"
    with (
        servers.run_aggregator(context, collection, small_db) as small_server,
        servers.run_aggregator(context, collection, large_db) as large_server,
    ):
        for name, path in _HISTORY_PATHS.items():
            rounds = [
                [measure_seconds(partial(s.get, path), 1) for s in (small_server, large_server)]
                for _ in range(context.select_size(7, 1))
            ]
            small, large = map(median, zip(*rounds, strict=True))
            label = f"{shape}: {name}"
            if path == DASHBOARD_PATH:
                yield make_limit_row(label, large, 1)
            yield ResultRow(label, large, "s", small, "ours with a tenth of them", 1 / 1.5)


def _benchmark_wide_choice(context: BenchmarkContext) -> Iterator[ResultRow]:
    count = context.select_size(10_000, 200)
    collection = make_collection(
        make_choice_attributes(1, 1024), epsilon=1, segments=make_segments(a=10, b=10, c=10)
    )
    db = create_database(context, [collection], generate_reports(collection, count))
    size = sum(file.stat().st_size for file in db.parent.iterdir())
    paths = [
        DASHBOARD_PATH,
        f"{DASHBOARD_PATH}/attributes/choice1024_0",
        f"{API_PATH}/estimates?a=a1&b=b1",
    ]
    with (
        servers.run_aggregator(context, collection, db) as server,
        ThreadPoolExecutor(8) as readers,
    ):
        list(readers.map(server.get, [path for path in paths for _ in range(8)]))
        memory = server.get_peak_memory()
    label = f"1,024 choices at ε = 1, 1,000 combinations, {count:,} reports"
    yield make_limit_row(f"{label}: memory with eight readers", memory, 500e6, "B")
    yield make_limit_row(f"{label}: disk for each report", size / count, 1000, "B")


def _benchmark_text_pages(context: BenchmarkContext) -> Iterator[ResultRow]:
    day_count = context.select_size(730, 30)
    collection = _make_daily_collection(make_text_attribute(20), day_count)
    db = create_database(
        context,
        [collection],
        [generate_reports(collection, 1, [day])[0] for day in range(day_count)],
    )
    with servers.run_aggregator(context, collection, db) as server:
        duration = measure_seconds(partial(server.get, f"{DASHBOARD_PATH}/attributes/homepage"), 3)
    yield make_limit_row(f"A text's page, one report on each of {day_count} days", duration, 1)

    candidate_count, count = context.select_size((100_000, 100_000), (1000, 1000))
    collection = make_collection(make_text_attribute(candidate_count), epsilon=4)
    with servers.run_aggregator(
        context,
        collection,
        create_database(context, [collection], generate_reports(collection, count)),
    ) as server:
        duration = measure_seconds(partial(server.get, DASHBOARD_PATH), context.select_size(3, 1))
    yield make_limit_row(
        f"Overview with {candidate_count:,} candidates, {count:,} reports", duration, 2
    )


def _benchmark_revisions(context: BenchmarkContext) -> Iterator[ResultRow]:
    count = context.select_size(100, 5)
    revisions = [
        _make_daily_collection(
            make_yes_no_attributes(16 + index)
            | make_choice_attributes(1, 20 + index)
            | make_text_attribute(1000),
            30,
        )
        for index in range(count)
    ]
    reports = [
        report for revision in revisions for report in generate_reports(revision, 300, range(30))
    ]
    with servers.run_aggregator(
        context, revisions[-1], create_database(context, revisions, reports)
    ) as server:
        duration = measure_seconds(partial(server.get, f"{API_PATH}/estimates"), 3)
    yield make_limit_row(
        f"Estimates over {count} revisions, with a text of 1,000 candidates", duration, 2
    )


def _make_daily_collection(
    attributes: AttributeTables, day_count: int, **settings: object
) -> Collection:
    """Return a collection that ended yesterday, with budget for one report per day."""
    ends = datetime.now(UTC).date() - timedelta(1)
    schedule = {"period": "day", "starts": str(ends - timedelta(day_count - 1)), "ends": str(ends)}
    return make_collection(attributes, epsilon=4, budget=4 * day_count, **schedule, **settings)


def create_database(
    context: BenchmarkContext, revisions: Sequence[Collection], reports: Sequence[str]
) -> Path:
    db = context.make_directory() / "twocoins.db"
    app = create_app(revisions, db, "filling", rate_limit=0)
    with get_server_context(app).exit_stack:
        for start in range(0, len(reports), _UPLOAD_BATCH_SIZE):
            body = "\n".join(reports[start : start + _UPLOAD_BATCH_SIZE])
            response = app.test_client().post(
                protocol.REPORTS_PATH, data=body, content_type=protocol.JSON_LINES_MEDIA_TYPE
            )
            if response.status_code != 200 or response.json["rejected"]:
                raise BenchmarkError(f"reports were rejected: {response.text[:200]}")
    return db
