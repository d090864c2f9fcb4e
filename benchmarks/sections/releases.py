"""Benchmarks release health: decoding crash sites, the Releases page and version comparisons."""

import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np

from aggregator.storage.catalog import Catalog
from aggregator.storage.cells import Cell
from aggregator.storage.queues import PendingBatch, ReportQueues
from aggregator.storage.store import Store
from aggregator.storage.waiting import ALL_REPORTS
from client_sdk import Collection
from client_sdk.privacy.attribute_types.sketch import SKETCH_ROW_COUNT, SKETCH_WIDTH, hash_text

from .. import servers
from ..context import TWOCOINS_COMMAND, BenchmarkContext
from ..errors import BenchmarkError
from ..measure import measure_seconds
from ..table import ResultRow, make_limit_row
from ..workloads import (
    COLLECTION_NAME,
    generate_reports,
    make_buckets_attribute,
    make_dap_collection,
    make_weekly_collection,
    make_yes_no_attributes,
)
from .limits import API_PATH, DASHBOARD_PATH, create_database

_BATCH_REPORT_COUNT, _CRASH_COUNT = 1000, 50


def benchmark_releases(context: BenchmarkContext) -> Iterator[ResultRow]:
    yield from _measure_pages(context, version_count=4, candidate_count=1000, week_count=4)
    yield from _measure_pages(context, *context.select_size((40, 100_000, 52), (8, 5000, 8)))


def _measure_pages(
    context: BenchmarkContext, version_count: int, candidate_count: int, week_count: int
) -> Iterator[ResultRow]:
    versions = [f"1.{index}" for index in range(version_count)]
    sites = [
        f"{versions[n % version_count]} app.module:function{n}" for n in range(candidate_count)
    ]
    attributes = (
        make_yes_no_attributes(16) | make_buckets_attribute(6) | {"failed": {"keep": "random"}}
    )
    usage = make_weekly_collection(
        attributes, week_count, epsilon=4, segments={"version": versions}
    )
    reports = generate_reports(usage, _BATCH_REPORT_COUNT * week_count, range(week_count))
    db = create_database(context, [usage], reports)
    with servers.bind_unreachable_url() as helper_url:
        crashes = _make_event_collection(context, sites, week_count, helper_url)
        _store_batches(db, crashes, sites[:5])
        with servers.run_aggregator(context, [usage, crashes], db) as server:
            read_sites = partial(server.get, "/collections/crashes/releases")
            label = f"Decode {candidate_count:,} crash sites over {week_count} batches"
            yield make_limit_row(f"{label}: first page load", measure_seconds(read_sites, 1), 1)
            yield make_limit_row(f"{label}: later loads", measure_seconds(read_sites, 3), 1)
            if b"crashes in" not in read_sites():
                raise BenchmarkError("the Releases page does not name a frequent crash site")
            read_rows = partial(server.get, "/v1/collections/crashes/estimates")
            yield ResultRow(f"{label}: every row by the API", measure_seconds(read_rows, 1), "s")
            comparison = "compare?version=1.3&versus.version=1.2"
            for name, path in (
                (
                    f"Releases page, {version_count} versions, {week_count} weeks",
                    f"{DASHBOARD_PATH}/releases",
                ),
                (
                    f"Dashboard: two of {version_count} versions compared",
                    f"{DASHBOARD_PATH}/{comparison}",
                ),
                (f"API: two of {version_count} versions compared", f"{API_PATH}/{comparison}"),
            ):
                yield ResultRow(name, measure_seconds(partial(server.get, path), 3), "s")
    show_cost = context.measure_process([*TWOCOINS_COMMAND, "show", "crashes", "--db", db])
    yield ResultRow(f"`show` on {candidate_count:,} crash sites", show_cost.seconds, "s")


def _make_event_collection(
    context: BenchmarkContext, sites: list[str], week_count: int, helper_url: str
) -> Collection:
    """Return a collection whose last week has just ended."""
    path = context.make_directory() / "crash-sites.txt"
    path.write_text("\n".join(sites), "utf-8")
    today = datetime.now(UTC).date()
    monday = today - timedelta(today.weekday())
    dates = {
        "starts": str(monday - timedelta(weeks=week_count)),
        "ends": str(monday - timedelta(1)),
    }
    attributes = {"crash_site": {"text": True, "candidates_file": str(path)}}
    settings = {"name": "crashes", "app": COLLECTION_NAME, "period": "week", "max_events": 4}
    return make_dap_collection(attributes, helper_url, "gaussian", **settings, **dates)


def _store_batches(db: Path, collection: Collection, crashing_sites: list[str]) -> None:
    """Store a simulated batch for each week, without the cost of building its reports."""
    store, rng, schedule = Store(db), np.random.default_rng(0), collection.schedule
    Catalog([collection]).register_collections(store)
    noise_deviation = collection.trust_model.aggregate_noise_variance**0.5
    background_count = _BATCH_REPORT_COUNT * (1 - collection.p) / (SKETCH_WIDTH + 1)
    with store.begin_transaction("write") as tx:
        queues = ReportQueues(tx.db)
        for week in range(schedule.period_count):
            totals = rng.poisson(background_count, (SKETCH_ROW_COUNT, SKETCH_WIDTH))
            totals += rng.normal(0, noise_deviation, totals.shape).round().astype(int)
            for site in crashing_sites:
                totals[range(SKETCH_ROW_COUNT), list(hash_text(site))] += _CRASH_COUNT
            period, end_date = schedule.format_period(week), schedule.get_start_date(week + 1)
            cell = Cell.from_values(collection.name, collection.revision, period, {})
            queues.add_reports([(b"", cell, b"")], str(end_date))  # Registers the cell.
            queues.take_reports([cell], ALL_REPORTS, 1)
            batch = PendingBatch(os.urandom(32), collection.get_task().id, period, [{}], "")
            batch.cell_counts[cell.id] = _BATCH_REPORT_COUNT
            queues.add_batch(collection.name, batch)
            queues.close_batch(batch, end_date, is_final=False, arrival_period=period)
            queues.store_result(batch, totals.ravel().tolist())
