"""The rule that decides when a batch closes."""

import math
from datetime import date, timedelta

import pytest
from scipy.stats import nbinom
from support.common import MONTHLY
from support.dap import make_dap_collection

from aggregator.estimation import batching
from aggregator.estimation.batching import (
    PeriodStage,
    compute_min_early_size,
    get_period_stage,
    is_batch_due,
)
from client_sdk.collection.schedule import Schedule

SCHEDULE = Schedule("month", date(2027, 1, 1), date(2028, 12, 31))


def simulate_batches(schedule, daily_arrivals, min_early_size=math.inf):
    """Return each batch's day and size. Days count from the end of the first period."""
    waiting_count, batches, has_settled_batch = 0, [], False
    for day, arrival_count in enumerate(daily_arrivals):
        current_stage = get_period_stage(schedule, 0, date(2027, 2, 1) + timedelta(day))
        waiting_count += arrival_count
        history = sum(size for _, size in batches), has_settled_batch
        age_days = day - batches[-1][0] if batches else 0
        if is_batch_due(current_stage, waiting_count, *history, age_days, min_early_size):
            batches.append((day, waiting_count))
            waiting_count, has_settled_batch = 0, current_stage is PeriodStage.SETTLED
    return batches


@pytest.mark.parametrize(
    ("daily_arrivals", "expected"),
    [
        ([100] * 90, [(31, 3200)]),
        ([1000] * 90, [(9, 10_000), (31, 22_000)]),
        ([2] * 90, [(49, 100)]),
        ([1] * 99, []),
        ([100] + [0] * 30 + [100] + [599, 1], [(31, 200), (33, 600)]),
    ],
)
def test_is_batch_due_closes_early_batch_only_at_min_early_size(daily_arrivals, expected):
    assert simulate_batches(SCHEDULE, daily_arrivals, 10_000) == expected


def test_is_batch_due_requires_growth_in_once_collection():
    expected = [(1, 100), (7, 300), (31, 1200), (62, 400)]
    assert simulate_batches(Schedule(), [50] * 40 + [0] * 99) == expected
    assert simulate_batches(Schedule(), [1000, 249] + [0] * 99) == [(0, 1000)]
    assert not is_batch_due(PeriodStage.ONCE, 9000, 100, days_since_last_batch=0)


def test_get_settlement_date():
    assert batching.get_settlement_date(SCHEDULE, 0) == date(2027, 3, 4)
    assert batching.get_settlement_date(Schedule(), 0) is None


@pytest.mark.parametrize("partition_count", [1, 3])
def test_min_early_size_is_where_margin_widens_by_four_percent(partition_count):
    task = make_dap_collection(16, **MONTHLY).task
    noise_variance = partition_count * 2 * task.noise.variance

    def compute_margin_ratio(size):
        return math.sqrt((size / 4 + 2 * noise_variance) / (size / 4 + noise_variance))

    size = compute_min_early_size(task, partition_count)
    assert compute_margin_ratio(size) < 1.04 <= compute_margin_ratio(size - 1)


def test_early_batch_leaves_enough_valid_reports_for_final_batch():
    assert nbinom.cdf(99, batching.MIN_EARLY_SIZE, batching.EARLY_FRACTION) < 1e-12
