"""Benchmarks in-memory randomization against other libraries."""

import statistics
from collections.abc import Iterator
from functools import partial

import numpy as np

from aggregator import estimate_table
from simulations import randomize_table

from ..context import BenchmarkContext
from ..measure import measure_seconds
from ..table import ResultRow
from ..workloads import (
    DEFAULT_COLLECTION,
    generate_true_answers,
    generate_true_table,
    make_choice_attributes,
    make_collection,
    make_yes_no_attributes,
)


def benchmark_arrays(context: BenchmarkContext) -> Iterator[ResultRow]:
    answer_count = context.select_size(1_000_000, 100_000)
    collection = make_collection(make_yes_no_attributes(1), p=0.75)
    [(name, booleans)] = generate_true_table(collection, answer_count).items()

    def measure_ours(answers: np.ndarray) -> float:
        return measure_seconds(
            lambda: estimate_table(collection, randomize_table(collection, {name: answers})), 15
        )

    trasgodp = context.call_peer(
        "trasgodp", "speed.time_trasgodp", answer_count=answer_count, epsilon=collection.epsilon
    )
    pure_ldp = context.call_peer(
        "research", "speed.time_pure_ldp", answer_count=answer_count, epsilon=collection.epsilon
    )
    label, duration = f"Randomize and estimate {answer_count:,} answers", measure_ours(booleans)
    yield ResultRow(label, duration, "s", trasgodp, "trasgodp", 5)
    yield ResultRow(label, duration, "s", pure_ldp, "pure-ldp", 50)
    yield ResultRow(
        'The same, given as "y" and "n"',
        measure_ours(np.where(booleans, "y", "n")),
        "s",
        trasgodp,
        "trasgodp",
    )


def benchmark_single_report(context: BenchmarkContext) -> Iterator[ResultRow]:
    [answers] = generate_true_answers(DEFAULT_COLLECTION, 1)
    call_count = context.select_size(500, 100)
    time_peers = partial(
        context.call_peer,
        "research",
        "speed.time_single_report",
        answers=answers,
        epsilon=DEFAULT_COLLECTION.epsilon / 16,
        call_count=call_count,
    )
    randomize = partial(DEFAULT_COLLECTION.randomize, answers)
    # Interleaved, because the machine's speed changes within seconds.
    rounds = [
        time_peers() | {"ours": measure_seconds(randomize, 25, call_count)}
        for _ in range(context.select_size(7, 1))
    ]
    peers = {name: statistics.median(times[name] for times in rounds) for name in rounds[0]}
    ours = peers.pop("ours")
    fastest = min(peers, key=peers.get)
    for name, peer in peers.items():
        yield ResultRow(
            "`Collection.randomize`, 16 attributes",
            ours,
            "s",
            peer,
            name,
            5 if name == fastest else None,
        )


def benchmark_wide_choice(context: BenchmarkContext) -> Iterator[ResultRow]:
    row_count = context.select_size(100_000, 5000)
    collection = make_collection(make_choice_attributes(1, 1024), epsilon=2)
    noisy = randomize_table(collection, generate_true_table(collection, row_count))
    duration = measure_seconds(partial(estimate_table, collection, noisy), 3)
    yield ResultRow(
        f"`estimate_table`, {row_count:,} answers of 1,024 choices",
        duration,
        "s",
        0.5,
        "the limit",
        1,
    )
