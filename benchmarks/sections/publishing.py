"""Benchmarks `publish` on a long history, and `Curator.tables` against inf-tda."""

import os
from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd

from aggregator.noise.gaussian import convert_release_epsilon
from aggregator.publish.hierarchy import Hierarchy
from aggregator.storage.catalog import Catalog
from aggregator.storage.cells import Cell
from aggregator.storage.store import Store
from simulations import Curator

from ..context import TWOCOINS_COMMAND, BenchmarkContext
from ..measure import SampleMean, measure_seconds
from ..table import ResultRow
from ..workloads import (
    COLLECTION_NAME,
    generate_true_answers,
    make_collection,
    make_yes_no_attributes,
)


def benchmark_publish(context: BenchmarkContext) -> Iterator[ResultRow]:
    month_count, reports_per_month = context.select_size(24, 2), context.select_size(4000, 400)
    sizes = {"os": 4, "plan": 5, "version": 10}  # Including "other".
    segments = {
        name: [f"{name}{index}" for index in range(size - 1)] for name, size in sizes.items()
    }
    dates = {
        "period": "month",
        "starts": "2020-01-01",
        "ends": context.select_size("2021-12-31", "2020-02-29"),
    }
    collection = make_collection(
        make_yes_no_attributes(100), epsilon=8, budget=8 * month_count, segments=segments, **dates
    )
    store = Store(db := context.scratch_directory / "published.db")
    output_directory = context.scratch_directory / "site"
    Catalog([collection]).register_collections(store)
    counter_indexes = [
        collection.get_counter_indexes(collection.randomize(item))
        for item in generate_true_answers(collection, reports_per_month)
    ]
    combinations = [
        dict(zip(sizes, item, strict=True)) for item in product(*collection.segments.values())
    ]
    for month in map(collection.schedule.format_period, range(month_count)):
        cells = [
            Cell.from_values(COLLECTION_NAME, collection.revision, month, combination)
            for combination in combinations
        ]
        reports = [
            (os.urandom(16), cells[index % len(cells)], item)
            for index, item in enumerate(counter_indexes)
        ]
        with store.begin_transaction("write") as tx:
            tx.add_reports({report[0]: report for report in reports}, "2022-01-01")
    command = [*TWOCOINS_COMMAND, "publish", COLLECTION_NAME, "--db", db, "--out", output_directory]
    first, second = context.measure_process(command), context.measure_process(command)
    label = f"`publish`, {month_count} months of {len(combinations)} combinations and 100 answers"
    yield ResultRow(label, first.seconds, "s", 60, "the limit", 1)
    yield ResultRow("The same again, with nothing to measure", second.seconds, "s")
    yield ResultRow("Its peak memory", first.peak_memory_bytes, "B")


def benchmark_curator_tables(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Compare at equal ρ. For both, neighboring data sets differ in one record's values."""
    records = context.load_dataset("adult.csv.gz")[["sex", "native_country", "education"]]
    levels = {name: sorted(set(records[name])) for name in records}
    hierarchy, trial_count, epsilon = Hierarchy(levels), context.select_size(200, 5), 2
    leaves = pd.MultiIndex.from_product(levels.values())
    true_counts = hierarchy.aggregate_leaves(
        records.value_counts().reindex(leaves, fill_value=0).to_numpy()
    )

    def release_tables() -> list[dict[str, object]]:
        return Curator(epsilon).tables(records, levels, epsilon=epsilon)

    arguments = {
        "columns": records.to_dict("list"),
        "levels": levels,
        "rho": float(convert_release_epsilon(epsilon)),
    }
    peer = context.call_peer(
        "topdown", "topdown.release_tables", trial_count=trial_count, **arguments
    )
    our_counts = np.array([[row["count"] for row in release_tables()] for _ in range(trial_count)])
    peer_counts = np.array(
        [hierarchy.aggregate_leaves(np.array(counts)) for counts in peer["counts"]]
    )
    for name, level, target in zip(levels, hierarchy.level_slices[1:], (1, 1.5, 1.5), strict=True):
        errors = [
            SampleMean.from_samples(((item - true_counts)[:, level] ** 2).mean(axis=1))
            for item in (our_counts, peer_counts)
        ]
        label = f"`Curator.tables`, squared error at the level of {name}, ε = {epsilon}"
        yield ResultRow(
            label, errors[0], "", errors[1], "inf-tda", target, within_error=target == 1
        )
    label = f"`Curator.tables`, {len(records):,} people"
    yield ResultRow(label, measure_seconds(release_tables, 21), "s", peer["seconds"], "inf-tda", 2)
