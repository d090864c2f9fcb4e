"""Benchmarks each operation on small and large attributes of every type."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from aggregator import estimate_table
from client_sdk import Collection
from simulations import randomize_table

from .. import servers
from ..context import TWOCOINS_COMMAND, BenchmarkContext
from ..load import measure_upload_rate
from ..measure import measure_seconds
from ..table import RATE_UNIT, ResultRow
from ..workloads import (
    generate_reports,
    generate_true_answers,
    generate_true_table,
    make_any_of_attribute,
    make_buckets_attribute,
    make_choice_attributes,
    make_collection,
    make_range_attributes,
    make_text_attribute,
    make_yes_no_attributes,
)
from .service import API_PATH

# A low ε makes a choice's answer large, and a high one a number's grid and a text's buckets.
BASIC_COLLECTIONS = {
    "1 yes/no, p = 0.75": make_collection(make_yes_no_attributes(1), p=0.75),
    "256 yes/no, p = 0.75": make_collection(make_yes_no_attributes(256), p=0.75),
    "4 choices, ε = 2": make_collection(make_choice_attributes(1, 4), epsilon=2),
    "1,024 choices, ε = 2": make_collection(make_choice_attributes(1, 1024), epsilon=2),
    "A number, ε = 8": make_collection(make_range_attributes(1), epsilon=8),
    "A text, 5,000 candidates, ε = 8": make_collection(make_text_attribute(5000), epsilon=8),
}
_OPTIONAL_RANGE = {"stars": {"range": [0, 10]}}
_WEIGHTED = (
    {"used": make_any_of_attribute(40)["used"] | {"weight": 4}}
    | make_yes_no_attributes(4)
    | make_buckets_attribute(6)
    | _OPTIONAL_RANGE
)
# Attributes that may have several values, or none.
OPTIONAL_COLLECTIONS = {
    "Any of 4 labels, ε = 2": make_collection(make_any_of_attribute(4), epsilon=2),
    "Any of 1,024 labels, ε = 8": make_collection(make_any_of_attribute(1024), epsilon=8),
    "At most 2 of 16 labels, ε = 2": make_collection(
        make_any_of_attribute(16, max_labels=2), epsilon=2
    ),
    "At most 12 of 1,024 labels, ε = 4": make_collection(
        make_any_of_attribute(1024, max_labels=12), epsilon=4
    ),
    "65 buckets, ε = 2": make_collection(make_buckets_attribute(64), epsilon=2),
    "Four groups with weights, ε = 4": make_collection(_WEIGHTED, epsilon=4),
}


def benchmark_basic_types(context: BenchmarkContext) -> Iterator[ResultRow]:
    return _measure_collections(context, BASIC_COLLECTIONS)


def benchmark_optional_types(context: BenchmarkContext) -> Iterator[ResultRow]:
    return _measure_collections(context, OPTIONAL_COLLECTIONS)


def _measure_collections(
    context: BenchmarkContext, collections: dict[str, Collection]
) -> Iterator[ResultRow]:
    for description, collection in collections.items():
        for operation, value, unit in _measure_operations(context, collection):
            yield ResultRow(f"{description}: {operation}", value, unit)


def _measure_operations(
    context: BenchmarkContext, collection: Collection
) -> Iterator[tuple[str, float, str]]:
    [answers] = generate_true_answers(collection, 1)
    yield (
        "`Collection.randomize`",
        measure_seconds(partial(collection.randomize, answers), call_count=200),
        "s",
    )

    row_count = context.select_size(100_000, 2000)
    table = generate_true_table(collection, row_count)
    noisy = randomize_table(collection, table)
    yield (
        f"`randomize_table`, {row_count:,} rows",
        measure_seconds(partial(randomize_table, collection, table), 3),
        "s",
    )
    yield (
        "`estimate_table` on those",
        measure_seconds(partial(estimate_table, collection, noisy), 3),
        "s",
    )

    true_csv = context.scratch_directory / "true.csv"
    noisy_csv = context.scratch_directory / "noisy.csv"
    pd.DataFrame(table).to_csv(true_csv, index=False)
    privacy = ("--collection", context.write_collection(collection))
    yield (
        "`randomize` on their CSV",
        context.measure_process(
            [*TWOCOINS_COMMAND, "randomize", true_csv, *privacy], noisy_csv
        ).seconds,
        "s",
    )
    yield (
        "`estimate` on its output",
        context.measure_process([*TWOCOINS_COMMAND, "estimate", noisy_csv, *privacy]).seconds,
        "s",
    )

    with servers.run_aggregator(context, collection) as server:
        # Enough distinct reports that a text's counters exceed the CPU cache.
        reports = generate_reports(collection, row_count // 10)
        rate = measure_upload_rate(
            context,
            server,
            reports,
            batch_size=1000,
            connection_count=4,
            seconds=context.select_size(1, 0.1),
        )
        yield "batches of 1,000 over HTTP", rate, RATE_UNIT
        yield (
            "read estimates",
            measure_seconds(partial(server.get, f"{API_PATH}/estimates"), 9),
            "s",
        )
