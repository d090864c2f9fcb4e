"""Benchmarks the aggregator over HTTP: uploads, a large database, PostgreSQL and queries."""

from collections.abc import Iterator
from functools import partial

from .. import servers
from ..context import BenchmarkContext
from ..load import measure_upload_rate
from ..measure import measure_seconds
from ..table import RATE_UNIT, ResultRow, make_limit_row
from ..workloads import (
    COLLECTION_NAME,
    DEFAULT_COLLECTION,
    generate_reports,
    make_weekly_collection,
    make_yes_no_attributes,
)

API_PATH = f"/v1/collections/{COLLECTION_NAME}"
_CROSSTAB_PATH = f"{API_PATH}/crosstab?attributes=a000,a001"
_LOADS = {
    "Single reports": {"batch_size": 1, "connection_count": 64},
    "Batches of 1,000": {"batch_size": 1000, "connection_count": 8},
}
_GUNICORN_SETTINGS = ((1, 1), (2, 1), (5, 1), (2, 4))  # Workers and threads.
_CONSTANT_COST_TARGET = 1 / 1.5


def _measure_load(context: BenchmarkContext, server: servers.ServerHandle, load: str) -> float:
    reports = generate_reports(DEFAULT_COLLECTION, 2000)
    return measure_upload_rate(
        context, server, reports, seconds=context.select_size(3, 0.5), **_LOADS[load]
    )


def _fill_database(
    context: BenchmarkContext, server: servers.ServerHandle, reports: list[str], count: int
) -> None:
    measure_upload_rate(
        context, server, reports, batch_size=5000, connection_count=8, max_count=count
    )


def benchmark_uploads(context: BenchmarkContext) -> Iterator[ResultRow]:
    def measure_baseline(setting: tuple[int, int], duration: float) -> float:
        with servers.run_baseline(context, *setting) as server:
            return measure_upload_rate(
                context, server, generate_reports(DEFAULT_COLLECTION, 2000), seconds=duration
            )

    trial_rates = {
        setting: measure_baseline(setting, context.select_size(1.5, 0.3))
        for setting in _GUNICORN_SETTINGS
    }
    best_setting = max(trial_rates, key=trial_rates.get)
    peer = measure_baseline(best_setting, context.select_size(3, 0.5))
    peer_name = "Flask on gunicorn (workers {}, threads {})".format(*best_setting)
    for load, target in zip(_LOADS, (10, 25), strict=True):
        with servers.run_aggregator(context, DEFAULT_COLLECTION) as server:
            rate = _measure_load(context, server, load)
        yield ResultRow(f"{load} over HTTP", rate, RATE_UNIT, peer, peer_name, target)


def benchmark_large_database(context: BenchmarkContext) -> Iterator[ResultRow]:
    small_count, large_count = 10_000, context.select_size(2_000_000, 200_000)
    small_db, large_db = (context.make_directory() / "twocoins.db" for _ in range(2))
    for db, count in ((small_db, small_count), (large_db, large_count)):
        with servers.run_aggregator(context, DEFAULT_COLLECTION, db) as server:
            _fill_database(context, server, generate_reports(DEFAULT_COLLECTION, 20_000), count)
    size_label = f"{large_count:,} stored"
    size = sum(file.stat().st_size for file in large_db.parent.iterdir())
    yield ResultRow(f"Disk for each report of 16 answers, {size_label}", size / large_count, "B")

    with (
        servers.run_aggregator(context, DEFAULT_COLLECTION, large_db) as large_server,
        servers.run_aggregator(context, DEFAULT_COLLECTION, small_db) as small_server,
    ):
        for name, path in (
            ("Read estimates", f"{API_PATH}/estimates"),
            ("Read a crosstab", _CROSSTAB_PATH),
        ):
            ours, peer = (
                measure_seconds(partial(server.get, path), 101)
                for server in (large_server, small_server)
            )
            yield ResultRow(
                f"{name}, {size_label}",
                ours,
                "s",
                peer,
                f"ours with {small_count:,}",
                _CONSTANT_COST_TARGET,
            )
        yield make_limit_row("That crosstab", ours, 1)

    for load in _LOADS:
        rates, memory = [], []
        for db in (large_db, None):
            with servers.run_aggregator(context, DEFAULT_COLLECTION, db) as server:
                rates.append(_measure_load(context, server, load))
                memory.append(server.get_peak_memory())
        yield ResultRow(
            f"{load}, {size_label}", rates[0], RATE_UNIT, rates[1], "ours when empty", 0.5
        )
        yield ResultRow(
            "The server's peak memory in that",
            memory[0],
            "B",
            memory[1],
            "ours when empty",
            _CONSTANT_COST_TARGET,
        )


def benchmark_postgres(context: BenchmarkContext) -> Iterator[ResultRow]:
    for replica_count, name in ((1, "one replica"), (2, "two replicas")):
        with (
            servers.run_postgres() as db,
            servers.run_aggregator(context, DEFAULT_COLLECTION, db, replica_count) as server,
        ):
            for load in _LOADS:
                yield ResultRow(
                    f"{load}, PostgreSQL, {name}", _measure_load(context, server, load), RATE_UNIT
                )


def benchmark_dashboard(context: BenchmarkContext) -> Iterator[ResultRow]:
    segments = {"os": ["linux", "darwin", "win32"], "channel": ["stable", "beta"]}
    week_count, count = 104, context.select_size(100_000, 10_000)
    collection = make_weekly_collection(
        make_yes_no_attributes(256), week_count, epsilon=8, segments=segments
    )
    shape = f"256 attributes, {week_count} weeks, 12 segments and {count:,} reports"
    pages = f"/collections/{COLLECTION_NAME}"
    with servers.run_aggregator(context, collection) as server:
        _fill_database(
            context, server, generate_reports(collection, count, range(week_count)), count
        )
        for name, path in (
            (f"Dashboard with {shape}: overview", pages),
            ("Dashboard: overview of one system", f"{pages}?os=linux"),
            ("Dashboard: one attribute", f"{pages}/attributes/a000"),
            ("Dashboard: comparison", f"{pages}/compare"),
            ("Dashboard: crosstab", f"{pages}/crosstab"),
            ("The same reports by the API: estimates", f"{API_PATH}/estimates"),
            ("API: estimates by week", f"{API_PATH}/estimates?by=period"),
            ("API: estimates by week and system", f"{API_PATH}/estimates?by=period,os"),
            ("API: crosstab", _CROSSTAB_PATH),
        ):
            yield ResultRow(
                name, measure_seconds(partial(server.get, path), context.select_size(3, 1)), "s"
            )
