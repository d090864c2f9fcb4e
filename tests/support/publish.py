"""A database to publish from, filled without a server."""

import csv
import os
from collections import defaultdict
from datetime import date

import numpy as np

from aggregator.noise import vectorized
from aggregator.publish.measurer import create_measurer
from aggregator.publish.publisher import publish_collection
from aggregator.query.count_sources import create_count_source
from aggregator.storage.catalog import Catalog
from aggregator.storage.cells import Cell
from aggregator.storage.store import Store
from aggregator.tabular.population import from_table

AFTER_ALL_PERIODS = date(2030, 1, 1)  # Every test period is finalized.
ARRIVAL_DAY = "2029-01-01"  # On which reports arrive.


class PublishDatabase:
    def __init__(self, location, *revisions):
        self.location, self.revisions, self.store = location, revisions, Store(location)
        Catalog(revisions).register_collections(self.store)

    def add_messages(self, collection, messages, period=0, day=ARRIVAL_DAY):
        """Store `messages` of (segments, counters), where counters is None for a headcount."""
        label, reports = collection.schedule.format_period(period), {}
        for segments, counters in messages:
            id, cell = (
                os.urandom(16),
                Cell.from_values(collection.name, collection.revision, label, segments),
            )
            reports[id] = id, cell, counters
        with self.store.begin_transaction("write") as tx:
            tx.add_reports(reports, day)

    def add_reports(self, collection, table, period=0, day=ARRIVAL_DAY):
        """Randomize and store a report for each row of true values in `table`."""
        population = from_table(collection, table)
        counters = [[] for _ in range(len(population))]
        for name, noisy in vectorized.randomize_codes(collection, population.codes).items():
            counter_lists = (
                noisy.counters.astype(int) + collection.counter_layout.offsets[name]
            ).tolist()
            for device, indexes in zip(
                np.flatnonzero(noisy.is_sampled), counter_lists, strict=True
            ):
                counters[device] += indexes
        nodes = [
            {index: v[device] for index, v in population.segments.items()}
            for device in range(len(population))
        ]
        self.add_messages(collection, zip(nodes, counters, strict=True), period, day)
        if collection.headcount:
            self.add_messages(collection, [(node, None) for node in nodes], period, day)

    def publish(self, output_directory, today=AFTER_ALL_PERIODS, **options):
        return publish_collection(
            self.revisions[-1].name, self.location, output_directory, today=today, **options
        )


def make_measurer(tx, revisions):
    source = create_count_source(tx, {revision.revision: revision for revision in revisions})
    return create_measurer(tx, source)


def read_table_rows(output_directory):
    with (output_directory / "tables.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_files(output_directory):
    return {
        str(p.relative_to(output_directory)): p.read_bytes()
        for p in output_directory.rglob("*")
        if p.is_file()
    }


def assert_consistent_sums(rows, segments, choices=(), histograms=()):
    """Assert that counts are non-negative integers that sum over nodes and over values."""
    devices, children, values = {}, defaultdict(int), defaultdict(int)
    for row in rows:
        assert row["devices"].isdecimal(), row
        node = tuple(row[name] for name in segments if row[name] != "all")
        period, attribute, value = row["period"], row["attribute"], row["value"]
        count = devices[period, node, attribute, value] = int(row["devices"])
        if node:
            children[period, node[:-1], attribute, value] += count
        if attribute in choices or (
            attribute in histograms and value.startswith(tuple("uo0123456789"))
        ):
            values[period, node, attribute] += count
        if row["share"]:
            assert float(row["low"] or "-inf") <= float(row["share"]) <= float(row["high"] or "inf")
    assert len(devices) == len(rows)
    assert all(devices[key] == total for key, total in children.items())
    for (period, node, attribute, _), count in devices.items():
        assert attribute == "(devices)" or count <= devices[period, node, "(devices)", "reporting"]
    for (period, node, attribute), total in values.items():
        total_key = ("(devices)", "reporting") if attribute in choices else (attribute, "recorded")
        assert total == devices[period, node, *total_key]
