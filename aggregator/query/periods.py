"""The status of each period: partial, provisional, incomplete or undercounted."""

from collections import Counter
from collections.abc import Collection
from datetime import date, timedelta
from functools import cached_property

from client_sdk.collection.schedule import MAX_REPORT_AGE_DAYS, Schedule

from ..estimation.batching import PeriodStage, get_period_stage
from .cell_table import CellTable
from .collection_data import CollectionData

MIN_COMPLETENESS = 0.95
_REFERENCE_PERIOD_COUNT = 6  # Earlier periods from which the final response rate is estimated.
_MIN_REFERENCE_HEADCOUNTS = 100  # Fewer may be the developers' own devices, before the launch.


def get_partial_periods(schedule: Schedule) -> set[str]:
    """Return the first and last period, where `starts` or `ends` falls inside it."""
    if not schedule.repeats:
        return set()
    day = timedelta(1)
    adjacent = {
        schedule.get_period_index(schedule.starts - day),
        schedule.get_period_index(schedule.ends + day),
    }
    return {schedule.format_period(period) for period in adjacent & {0, schedule.period_count - 1}}


class PeriodStatus:
    """Classifies a collection's periods, by label, as of one day."""

    def __init__(self, data: CollectionData, today: date) -> None:
        self._data, self._schedule, self._today = data, data.schedule, today
        self.report_counts = _sum_by_period(data.source.get_cell_table())
        self.headcounts = _sum_by_period(data.source.get_cell_table(headcounts=True))

    @cached_property
    def partial(self) -> set[str]:
        return get_partial_periods(self._schedule)

    @cached_property
    def provisional(self) -> set[str]:
        """The periods with any message whose answers are provisional."""
        return set(filter(self.is_provisional, self.report_counts | self.headcounts))

    @cached_property
    def provisional_for_segments(self) -> set[str]:
        """The same for segment proportions. Headcounts are complete when their period ends."""
        if self._data.current.headcount:
            return set(filter(self.is_open, self.headcounts))
        return set(filter(self._expects_more_reports, self.report_counts))

    @cached_property
    def incomplete(self) -> set[str]:
        """The periods in which many valid reports will never be aggregated."""
        return {
            period
            for period, progress in self._data.source.progress.items()
            if progress.counted < MIN_COMPLETENESS * (progress.counted + progress.late)
        }

    def is_undercounted(self, period: str) -> bool:
        """Return whether headcounts were lost: every device that reports also sends one."""
        return self._data.current.headcount and self.report_counts[period] > self.headcounts[period]

    def is_provisional(self, period: str) -> bool:
        """Return whether many of a period's reports have yet to arrive or to be aggregated."""
        progress = self._data.source.progress.get(period)
        if progress and progress.counted < MIN_COMPLETENESS * (progress.counted + progress.waiting):
            return True
        return self._expects_more_reports(period)

    def is_open(self, period: str) -> bool:
        return not self._schedule.has_ended(self._data.parse_period(period), self._today)

    def _expects_more_reports(self, period: str) -> bool:
        if not self._schedule.repeats:
            return False
        expiry_day = self._today - timedelta(MAX_REPORT_AGE_DAYS)
        if self._schedule.has_ended(self._data.parse_period(period), expiry_day):
            return False
        if not self.headcounts[period] or self.is_undercounted(period):
            return not self._is_finalized(period)
        if self.is_open(period):
            return True
        # Some devices never return, so the target is the rate that earlier periods reached.
        rate = self._compute_response_rate([period])
        earlier = [p for p in self._reference_periods if p < period][-_REFERENCE_PERIOD_COUNT:]
        if sum(self.headcounts[p] for p in earlier) >= _MIN_REFERENCE_HEADCOUNTS:
            return rate < MIN_COMPLETENESS * self._compute_response_rate(earlier)
        return rate < MIN_COMPLETENESS and not self._is_finalized(period)

    def _compute_response_rate(self, periods: Collection[str]) -> float:
        """Return the ratio of reports to headcounts in `periods`."""
        report_count = sum(self.report_counts[period] for period in periods)
        return report_count / sum(self.headcounts[period] for period in periods)

    @cached_property
    def _reference_periods(self) -> list[str]:
        finalized = filter(self._is_finalized, self.headcounts)
        return sorted(period for period in finalized if not self.is_undercounted(period))

    def _is_finalized(self, period: str) -> bool:
        """Return whether the period is old enough that most returning devices have reported."""
        return (
            get_period_stage(self._schedule, self._data.parse_period(period), self._today)
            is PeriodStage.SETTLED
        )


def _sum_by_period(table: CellTable) -> Counter[str]:
    totals = Counter[str]()
    for index, count in zip(table.period_index.tolist(), table.counts.tolist(), strict=True):
        totals[table.periods[index]] += count
    return totals
