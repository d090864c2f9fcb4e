"""A synthetic year of a command-line tool with a helper, in which one release has a bug."""

import os
from collections.abc import Sequence
from datetime import date, timedelta
from itertools import product

import numpy as np
from numpy.random import Generator

from aggregator.estimation.batching import get_settlement_date
from aggregator.noise.vectorized import Array
from aggregator.storage import cells
from aggregator.storage.cells import Cell
from aggregator.storage.store import Store
from aggregator.tabular.csv_reader import ProgressCallback
from client_sdk import Collection

from .synthetic_batches import store_batch

USAGE_NAME, CRASHES_NAME = "notes-usage", "notes-crashes"
BAD_VERSION, BAD_SITE = "1.3", "notes.index:Index.merge"
_RELEASE_AGES_DAYS = {"1.0": 500, "1.1": 330, "1.2": 240, BAD_VERSION: 150, "1.4": 90}
_MEAN_UPGRADE_DAYS = 45
_INITIAL_USER_COUNT, _MONTHLY_GROWTH = 10_000, 1.03
_RETURN_RATE, _WEEKLY_REPORT_COUNT = 0.5, 3000
# The percentage of devices that use each command in a month.
_COMMAND_PERCENTAGES = {
    "add": 72,
    "find": 55,
    "edit": 41,
    "sync": 33,
    "list": 26,
    "tag add": 14,
    "tag list": 9,
    "export": 6,
    "import": 3,
    "tag rename": 2,
    "vault lock": 1,
    "vault repair": 0,
}
_MODULES = ("cli", "index", "store", "sync", "render", "config")
_FUNCTIONS = (
    "load",
    "save",
    "validate",
    "Index.add",
    "Index.merge",
    "Session.open",
    "Session.close",
)
_WEEKLY_BAD_CRASH_RATE, _WEEKLY_RARE_CRASH_RATE = 0.08, 0.002


def build_collections(today: date, served: Collection) -> list[Collection]:
    """Return a usage and an event collection, with the keys and the helper of `served`."""
    common = {"p": 0.9, "budget": 8, "ends": today, "key": served.key}
    helper = served.to_dict()["helper"] | {"noise": "gaussian"}
    suffix = "-synthetic" if served.name in (USAGE_NAME, CRASHES_NAME) else ""
    sites = [f"{v} notes.{m}:{f}" for v, m, f in product(_RELEASE_AGES_DAYS, _MODULES, _FUNCTIONS)]
    usage = {
        "name": USAGE_NAME + suffix,
        "period": "month",
        "starts": date(today.year - 1, today.month, 1),
        "headcount": True,
        "helper": helper | {"split": ["version"]},
        "segments": {"version": list(_RELEASE_AGES_DAYS)},
        "attributes": {
            "failed": {"description": "A run failed", "keep": "random"},
            "seconds": {"description": "Run time", "buckets": [0.1, 0.3, 1, 3], "keep": "random"},
            "commands": {
                "description": "Commands used",
                "any_of": list(_COMMAND_PERCENTAGES),
                "max_labels": 5,
            },
        },
    }
    crashes = {
        "name": CRASHES_NAME + suffix,
        "app": USAGE_NAME + suffix,
        "period": "week",
        "starts": today - timedelta(weeks=52),
        "max_events": 4,
        "helper": helper,
        "attributes": {
            "crash_site": {"description": "Where it crashed", "text": True, "candidates": sites}
        },
    }
    return [Collection.from_dict(common | usage), Collection.from_dict(common | crashes)]


def store_year(
    collections: Sequence[Collection], db: str | os.PathLike[str], progress: ProgressCallback
) -> None:
    """Store the batches of every period that has been aggregated by the collections' last day."""
    usage, crashes = collections
    store, rng = Store(db), np.random.default_rng()
    for period in range(usage.schedule.period_count):
        _store_month(store, usage, period, rng)
    progress(0.5)
    windows = crashes.get_task().windows
    for window in range(windows.window_count):
        _store_window(store, crashes, windows.get_window_periods(window), rng)
        progress(0.5 + 0.5 * (window + 1) / windows.window_count)


def _sample_versions(collection: Collection, period: int, count: int, rng: Generator) -> Array:
    """Return the newest release of each device at its last upgrade before the period's end."""
    schedule = collection.schedule
    period_age = max((schedule.ends - schedule.get_start_date(period + 1)).days, 0)
    upgrade_ages = period_age + rng.exponential(_MEAN_UPGRADE_DAYS, count)
    indexes = (upgrade_ages[:, None] <= list(_RELEASE_AGES_DAYS.values())[1:]).sum(axis=1)
    return np.asarray(np.take(list(_RELEASE_AGES_DAYS), indexes))


def _store_month(store: Store, usage: Collection, period: int, rng: Generator) -> None:
    schedule, minimum = usage.schedule, usage.trust_model.min_batch_size
    active_count = rng.poisson(_INITIAL_USER_COUNT * _MONTHLY_GROWTH**period)
    versions = _sample_versions(usage, period, active_count, rng)
    closing_day = get_settlement_date(schedule, period)
    assert closing_day
    for version, user_count in zip(*np.unique(versions, return_counts=True), strict=True):
        segments = {"version": str(version)}
        cell = Cell.from_values(
            usage.name, usage.revision, schedule.format_period(period), segments
        )
        with store.begin_transaction("write") as tx:
            cells.add_totals(tx.db, {cell: (0, int(user_count))})
        report_count = rng.binomial(user_count, _RETURN_RATE)
        if closing_day <= schedule.ends and report_count >= minimum:
            codes = _generate_usage(usage, report_count, version == BAD_VERSION, rng)
            store_batch(store, usage, codes, period, closing_day, rng, segments)


def _generate_usage(
    usage: Collection, count: int, has_bug: bool, rng: Generator
) -> dict[str, Array]:
    seconds = rng.lognormal(-0.4 if has_bug else -1.2, 1, count).round(2)
    is_used = rng.random((count, len(_COMMAND_PERCENTAGES))) * 100 < [
        *_COMMAND_PERCENTAGES.values()
    ]
    label_codes = list(map(usage.attributes["commands"].encode_value, _COMMAND_PERCENTAGES))
    return {
        "failed": rng.random(count) < (0.24 if has_bug else 0.05),
        "seconds": np.array(list(map(usage.attributes["seconds"].encode_value, seconds.tolist()))),
        "commands": is_used @ label_codes,
    }


def _store_window(store: Store, crashes: Collection, periods: range, rng: Generator) -> None:
    """The same devices report every week, and only each one's first crash counts."""
    schedule, attribute = crashes.schedule, crashes.attributes["crash_site"]
    site_codes = list(map(attribute.encode_value, attribute.get_example_values()))
    bad_code, has_event = (
        attribute.encode_value(f"{BAD_VERSION} {BAD_SITE}"),
        np.zeros(_WEEKLY_REPORT_COUNT, bool),
    )
    for period in periods:
        closing_day = schedule.get_start_date(period + 2)  # Reports arrive in the next week.
        if closing_day > schedule.ends:
            return
        has_bug = _sample_versions(crashes, period, len(has_event), rng) == BAD_VERSION
        draws = rng.random(len(has_event))
        codes = np.select(
            [
                has_event,
                draws < _WEEKLY_RARE_CRASH_RATE,
                has_bug & (draws < _WEEKLY_BAD_CRASH_RATE),
            ],
            [attribute.default_code, rng.choice(site_codes, len(draws)), bad_code],
            attribute.default_code,
        )
        has_event |= codes != attribute.default_code
        store_batch(store, crashes, {"crash_site": codes}, period, closing_day, rng)
