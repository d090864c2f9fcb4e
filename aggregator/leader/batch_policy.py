"""Batching policies: when a group's reports are closed into batches, and which are eligible."""

from typing import Protocol

from client_sdk.collection.task import MIN_BATCH_SIZE, Task

from ..estimation import batching
from ..estimation.batching import PeriodStage
from ..storage.queues import BatchHistory
from ..storage.scheduler_clock import SchedulerClock
from ..storage.waiting import ALL_REPORTS, POSITION_COUNT, ReportFilter

_EARLY_FILTER = ReportFilter(position_limit=int(POSITION_COUNT * batching.EARLY_FRACTION))


class BatchPolicy(Protocol):
    """The policy of one batch group on one day. It sees report counts, never answers."""

    is_settled: bool  # Whether no further report is expected on time.
    is_final_batch: bool  # Whether reports that arrive after a batch closed today are late.
    report_filter: ReportFilter  # Selects the eligible reports.

    def get_arrival_period(self, *, is_forced: bool) -> str | None:
        """Return the label of a batch that closes today, if that is not its reports' period."""

    def is_due(self, report_count: int, partition_count: int, history: BatchHistory) -> bool:
        """Return whether `report_count` reports close now, as `partition_count` batches."""


class PeriodBatchPolicy:
    """One batch for each period, preceded by an early one if its noise is negligible."""

    def __init__(self, task: Task, periods: range, clock: SchedulerClock) -> None:
        self._task, self._today = task, clock.today
        self._stage = batching.get_period_stage(task.schedule, periods[0], clock.today)
        self.is_settled = self.is_final_batch = self._stage is PeriodStage.SETTLED
        self.report_filter = _EARLY_FILTER if self._stage is PeriodStage.EARLY else ALL_REPORTS

    def get_arrival_period(self, *, is_forced: bool) -> None:
        return None

    def is_due(self, report_count: int, partition_count: int, history: BatchHistory) -> bool:
        return batching.is_batch_due(
            self._stage,
            report_count,
            history.report_count,
            history.has_settled_batch,
            (self._today - (history.last_day or self._today)).days,
            batching.compute_min_early_size(self._task, partition_count),
        )


class ArrivalBatchPolicy:
    """For event collections: at the end of each period, one batch of all that has arrived."""

    is_final_batch = False

    def __init__(self, task: Task, periods: range, clock: SchedulerClock) -> None:
        self._schedule = schedule = task.schedule
        self._current_period = schedule.get_period_index(clock.arrival_date)
        self._poll_period = schedule.get_period_index(clock.poll_date)
        stage = batching.get_period_stage(schedule, periods[-1], clock.today)
        self.is_settled = stage is PeriodStage.SETTLED
        start_date = schedule.get_start_date(self._current_period)
        self.report_filter = ReportFilter(
            arrival_day_limit=str(start_date), max_plausible_day=str(clock.max_plausible_date)
        )

    def get_arrival_period(self, *, is_forced: bool) -> str:
        period = self._poll_period if is_forced else self._current_period - 1
        return self._schedule.format_period(period)

    def is_due(self, report_count: int, partition_count: int, history: BatchHistory) -> bool:
        return report_count >= MIN_BATCH_SIZE


def create_batch_policy(task: Task, periods: range, clock: SchedulerClock) -> BatchPolicy:
    """Return the policy, as of `clock`, of the batch group that has `task` and `periods`."""
    policy_class = ArrivalBatchPolicy if task.max_events else PeriodBatchPolicy
    return policy_class(task, periods, clock)
