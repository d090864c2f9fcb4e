"""Compares the error at `compute_groups_per_report`'s group count with that at the best count."""

from collections.abc import Iterator
from unittest.mock import patch

import numpy as np

from aggregator.attribute_types import get_decoder
from simulations.population import compute_true_rates, made_up

from ..context import BenchmarkContext
from ..table import ResultRow
from ..workloads import (
    AttributeTables,
    make_choice_attributes,
    make_collection,
    make_range_attributes,
    make_yes_no_attributes,
)
from .accuracy import run_trials

# A long list replaces a text attribute, whose millions of counters are too slow for these trials.
ATTRIBUTE_MIXES = {
    "mostly yes/no": make_yes_no_attributes(8)
    | make_choice_attributes(1, 5)
    | make_range_attributes(1)
    | make_choice_attributes(1, 100),
    "six choices": make_choice_attributes(3, 4) | make_choice_attributes(3, 16),
    "six numbers": make_range_attributes(6),
    "mixed": make_yes_no_attributes(4)
    | make_choice_attributes(2, 5)
    | make_choice_attributes(1, 40)
    | make_range_attributes(2)
    | make_choice_attributes(1, 100),
}


def measure_error(
    attributes: AttributeTables,
    epsilon: float,
    group_count: int,
    device_count: int,
    trial_count: int,
) -> float:
    """Return `device_count` times the range-normalized squared error, averaged by attribute."""
    with patch(
        "client_sdk.collection.collection.compute_groups_per_report", return_value=group_count
    ):
        collection = make_collection(attributes, epsilon=epsilon)
    population, errors = made_up(collection, device_count, seed=0), []
    for estimates in run_trials(population, trial_count):
        low, high = get_decoder(collection.attributes[estimates.attribute]).span
        expected = compute_true_rates(population, estimates.attribute, estimates.values)
        errors.append(np.mean(((estimates.unbiased - expected) / (high - low)) ** 2))
    return device_count * float(np.mean(errors))


def benchmark_group_count(context: BenchmarkContext) -> Iterator[ResultRow]:
    for mix, attributes in ATTRIBUTE_MIXES.items():
        for epsilon in context.select_size((4, 6, 8, 16), (8,)):
            sizes = context.select_size((2000, 500), (1000, 20))
            errors = {
                group_count: measure_error(attributes, epsilon, group_count, *sizes)
                for group_count in (1, 2, 3, 4)
            }
            selected_count = make_collection(attributes, epsilon=epsilon).groups_per_report
            best_count = min(errors, key=errors.get)
            relative = ", ".join(f"{value / errors[best_count]:.2f}" for value in errors.values())
            label = f"Groups a report, {mix}, ε = {epsilon}: asks {selected_count}"
            yield ResultRow(
                label,
                errors[selected_count],
                "",
                errors[best_count],
                f"asking {best_count}",
                note=f"1 to 4: {relative}",
            )
