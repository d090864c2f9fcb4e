"""Predicts a period's batches, by replaying the leader's batching rule on uniform arrivals."""

from datetime import timedelta
from functools import cache, lru_cache
from itertools import count

from aggregator.estimation import batching
from aggregator.estimation.batching import PeriodStage
from client_sdk.collection.schedule import Schedule
from client_sdk.collection.task import MIN_BATCH_SIZE, Task
lazy from aggregator.leader.partitioning import compute_min_valid_count

_ONCE_ARRIVAL_DAYS = 31


def predict_batch_sizes(task: Task, report_count: int, partition_count: int = 1) -> tuple[int, ...]:
    """Return the batch sizes of one of `partition_count` equal partitions of a period.

    Its `report_count` reports arrive at a constant rate until the period settles or, in a `once`
    collection, for a month.
    """
    min_early_size = batching.compute_min_early_size(task, partition_count) / partition_count
    return _replay_arrivals(task.schedule, report_count, min_early_size)


@cache
def compute_min_partition_size() -> int:
    """Return the size at which equal partitions get a batch each.

    The leader opens a second batch only once a sample shows that the first could fill it too.
    """
    return next(
        size
        for size in count(MIN_BATCH_SIZE)
        if compute_min_valid_count(size, MIN_BATCH_SIZE, MIN_BATCH_SIZE) >= 2 * MIN_BATCH_SIZE
    )


@lru_cache(maxsize=1024)
def _replay_arrivals(
    schedule: Schedule, report_count: int, min_early_size: float
) -> tuple[int, ...]:
    arrival_days = batching.SETTLING_DAYS.get(schedule.unit, _ONCE_ARRIVAL_DAYS)
    start_date = schedule.get_start_date(1) if schedule.repeats else schedule.starts
    sizes: list[int] = []
    last_batch_day, has_settled_batch = 0, False
    for day in range(1, arrival_days + batching.MAX_ONCE_INTERVAL_DAYS + 1):
        stage = batching.get_period_stage(schedule, 0, start_date + timedelta(day))
        size = report_count * min(day, arrival_days) // arrival_days - sum(sizes)
        if stage is PeriodStage.EARLY:
            size = int(size * batching.EARLY_FRACTION)
        if batching.is_batch_due(
            stage, size, sum(sizes), has_settled_batch, day - last_batch_day, min_early_size
        ):
            sizes.append(size)
            last_batch_day, has_settled_batch = day, stage is PeriodStage.SETTLED
    return tuple(sizes)
