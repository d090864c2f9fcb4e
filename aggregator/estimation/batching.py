"""The rule that decides when a period's waiting reports are closed into a batch.

Each batch adds a draw of noise, so a period normally has one, closed on its settlement date. An
early batch closes only if it is large enough for its noise to be negligible. After settlement,
and for a `once` collection, a further batch must multiply the aggregated count by GROWTH_FACTOR.
That alone could leave three quarters of a `once` collection's reports waiting indefinitely, so
after MAX_ONCE_INTERVAL_DAYS it is enough to add a quarter.
"""

import math
from datetime import date, timedelta
from enum import Enum, auto

from client_sdk.collection.schedule import Schedule
from client_sdk.collection.task import MIN_BATCH_SIZE, Task
from client_sdk.collection.trust_model.dap import SERVER_COUNT

# Days after a period's end. Most reports have arrived by the first; it settles at the second.
EARLY_DAYS = {"day": 2, "week": 3, "month": 7, "quarter": 7}
SETTLING_DAYS = {"day": 14, "week": 14, "month": 31, "quarter": 31}
GROWTH_FACTOR = 4
MAX_ONCE_INTERVAL_DAYS = 31

MAX_MARGIN_INCREASE = 0.04
# An early batch takes only the reports whose random queue position is in this fraction. With
# MIN_EARLY_SIZE valid reports in it, fewer than 100 valid ones remain for the final batch with
# probability under 1e-12, however many invalid uploads there are.
EARLY_FRACTION = 7 / 8
MIN_EARLY_SIZE = 1400

_REPORT_VARIANCE = 1 / 4  # Of one entry at a rate of one half.


class PeriodStage(Enum):
    """A period's age, relative to its early and settlement dates."""

    ONCE = auto()  # The collection has one period, which never ends.
    YOUNG = auto()
    EARLY = auto()
    SETTLED = auto()


def get_settlement_date(schedule: Schedule, period: int) -> date | None:
    """Return the day on which the period's batch closes, or None for a `once` collection."""
    if not schedule.repeats:
        return None
    return schedule.get_start_date(period + 1) + timedelta(SETTLING_DAYS[schedule.unit])


def get_period_stage(schedule: Schedule, period: int, today: date) -> PeriodStage:
    settlement_date = get_settlement_date(schedule, period)
    if settlement_date is None:
        return PeriodStage.ONCE
    if today >= settlement_date:
        return PeriodStage.SETTLED
    early_date = schedule.get_start_date(period + 1) + timedelta(EARLY_DAYS[schedule.unit])
    return PeriodStage.EARLY if today >= early_date else PeriodStage.YOUNG


def compute_min_early_size(task: Task, partition_count: int = 1) -> int:
    """Return the report count at which early batches widen the final margin by under 4%.

    Args:
        task: Gives the noise of one batch.
        partition_count: The number of batches that close together, as `split` requires.
    """
    noise_variance = partition_count * SERVER_COUNT * task.noise.variance
    max_variance_increase = (1 + MAX_MARGIN_INCREASE) ** 2 - 1
    min_report_variance = noise_variance / max_variance_increase - noise_variance
    return max(math.floor(min_report_variance / _REPORT_VARIANCE) + 1, MIN_EARLY_SIZE)


def is_batch_due(
    stage: PeriodStage,
    batch_size: int,
    aggregated_count: int,
    has_settled_batch: bool = False,
    days_since_last_batch: int = 1,
    min_early_size: float = math.inf,
) -> bool:
    """Return whether a batch closes now. The decision uses report counts, never answers.

    Args:
        stage: The stage of the period.
        batch_size: The reports that the batch would hold. In the early stage that is
            EARLY_FRACTION of those waiting.
        aggregated_count: The reports in earlier batches of the same task and period.
        has_settled_batch: Whether one of those closed after the period settled.
        days_since_last_batch: The age of the most recent one.
        min_early_size: The result of `compute_min_early_size`.
    """
    if batch_size < MIN_BATCH_SIZE or stage is PeriodStage.YOUNG:
        return False
    if stage is PeriodStage.EARLY:
        return not aggregated_count and batch_size >= min_early_size
    if not aggregated_count or (stage is PeriodStage.SETTLED and not has_settled_batch):
        return True
    if days_since_last_batch < 1:
        return False
    if stage is PeriodStage.ONCE and days_since_last_batch >= MAX_ONCE_INTERVAL_DAYS:
        return GROWTH_FACTOR * batch_size >= aggregated_count
    return batch_size + aggregated_count >= GROWTH_FACTOR * aggregated_count
