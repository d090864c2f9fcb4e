"""The public page's cards: the latest estimates for all devices, and their trends.

An imprecise period is pooled with its neighbours' stored measurements, at no privacy cost.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from client_sdk import Collection
from client_sdk.privacy.attribute_types.clipped import TRUNCATED

from ..attribute_types import get_decoder
from ..estimation.notes import describe_truncation
from ..estimation.pooling import compute_trend_windows
from ..presentation import Card, DisplayEstimate, create_card
from ..presentation.number_formats import COUNT_FORMAT
from ..query.periods import get_partial_periods
from .root_statistics import RootRows, RootStatistics
from .tables import ACTIVE, DEVICES, REPORTING, PeriodTable


class _PeriodEntry(NamedTuple):
    """One period of one card."""

    estimates: dict[object, DisplayEstimate]  # By value.
    statistics: RootStatistics


class _CardHistory(NamedTuple):
    """An empty card, and its data by period index."""

    card: Card
    periods: dict[int, _PeriodEntry]


class PublicOverview:
    """Keeps the root of each period's table, so that the tables need not all be in memory."""

    def __init__(self, revisions: Sequence[Collection]) -> None:
        self.collection = revisions[-1]
        self.device_trend: list[DisplayEstimate] = []
        self.latest_report_count = 0
        self._attributes = {n: a for revision in revisions for n, a in revision.attributes.items()}
        self.omitted_descriptions = [
            attribute.description
            for attribute in self._attributes.values()
            if not get_decoder(attribute).is_publishable
        ]
        self._partial_periods = get_partial_periods(self.collection.schedule)
        self._incomplete_periods: set[int] = set()
        self._histories: dict[tuple[str, str], _CardHistory] = {}  # By shape and name.

    def add_table(self, table: PeriodTable) -> None:
        """Add the next period. Tables must be added oldest first."""
        if table.is_incomplete:
            self._incomplete_periods.add(table.period)
        self.latest_report_count = table.report_count
        has_headcounts = self.collection.headcount and (DEVICES, ACTIVE) in table.rows
        population = ACTIVE if has_headcounts else REPORTING
        self.device_trend.append(self._build_device_estimate(table, population))

        rows_by_name: dict[str, RootRows] = defaultdict(dict)
        for (name, value), row in table.rows.items():
            rows_by_name[name][value] = row
        measured = {n: a for revision in table.revisions for n, a in revision.attributes.items()}
        for name, statistics in table.statistics.items():
            attribute = self._attributes.get(name, measured[name])
            card = create_card(name, attribute, is_retired=name not in self.collection.attributes)
            self._add_entry(card, table.period, rows_by_name[name], statistics)
        for name in table.hierarchy.segments:
            card = create_card(name, None, is_retired=name not in self.collection.segments)
            card.uses_headcounts = has_headcounts
            self._add_entry(card, table.period, *table.summarize_segment(name, population))

    def build_cards(self) -> list[Card]:
        """Return the attributes' cards, and then the segments'. Call it once."""
        histories = sorted(self._histories.values(), key=lambda history: history.card.is_segment)
        # Yes/no attributes share a table, so they share their windows.
        rate_windows = _compute_windows([h for h in histories if h.card.is_yes_no])
        cards = [
            self._fill_card(h, rate_windows if h.card.is_yes_no else _compute_windows([h]))
            for h in histories
        ]
        for card in cards:
            notes = (
                describe_truncation(self.collection, card.name, row.low, self.latest_report_count)
                for row in card.summaries
                if row.value == TRUNCATED
            )
            card.notes = list(filter(None, notes))
        return cards

    def _build_device_estimate(self, table: PeriodTable, population: str) -> DisplayEstimate:
        count = table.get_device_count(population)
        half_width = table.compute_device_half_width(population)
        periods = range(table.period, table.period + 1)
        return DisplayEstimate(
            count,
            low=max(count - half_width, 0),
            high=count + half_width,
            reports=max(table.report_count, 1),
            number_format=COUNT_FORMAT,
            periods=periods,
            partial=self._is_partial(periods),
        )

    def _add_entry(
        self, card: Card, period: int, rows: RootRows, statistics: RootStatistics
    ) -> None:
        history = self._histories.setdefault((card.shape, card.name), _CardHistory(card, {}))
        periods = range(period, period + 1)
        estimates = self._convert_rows(
            card, rows, periods, statistics.report_count, statistics.noise
        )
        history.periods[period] = _PeriodEntry(estimates, statistics)

    def _fill_card(self, history: _CardHistory, windows: Sequence[range]) -> Card:
        card, schedule = history.card, self.collection.schedule
        windows = [window for window in windows if not history.periods.keys().isdisjoint(window)]
        if card.row_noun and not card.is_segment:  # An attribute's list is shown with no trend.
            windows = windows[-1:]
        trend = [self._pool_window(history, window) for window in windows]
        if not schedule.repeats:
            return card.add_estimates(trend[0].values())
        labels = map(schedule.format_period, (windows[-1][0], windows[-1][-1]))
        card.period_label = " to ".join(dict.fromkeys(labels))
        # A value that a later revision added has no reports in the earlier windows.
        placeholders = [DisplayEstimate(periods=window) for window in windows]
        points = list(zip(trend, placeholders, strict=True))
        return card.add_estimates(
            replace(latest, trend=[point.get(value, placeholder) for point, placeholder in points])
            for value, latest in trend[-1].items()
        )

    def _pool_window(self, history: _CardHistory, window: range) -> dict[object, DisplayEstimate]:
        if len(window) == 1:
            return history.periods[window[0]].estimates
        statistics = [history.periods[p].statistics for p in window if p in history.periods]
        rows, noise = statistics[-1].pool_with(statistics[:-1])
        report_count = sum(period.report_count for period in statistics)
        return self._convert_rows(history.card, rows, window, report_count, noise)

    def _convert_rows(
        self, card: Card, rows: RootRows, periods: range, report_count: int, noise: float
    ) -> dict[object, DisplayEstimate]:
        """`noise` applies to the main rows. It suppresses an interval that is narrow by chance."""
        is_incomplete = not card.is_segment and not self._incomplete_periods.isdisjoint(periods)
        is_partial, results = self._is_partial(periods), {}
        for value, row in rows.items():
            result = results[value] = card.create_estimate(value)
            result.reports, result.periods = report_count, periods
            result.partial, result.incomplete = is_partial, is_incomplete
            if math.isnan(row.estimate[0]):
                result.noise = math.inf
            else:
                result.estimate, result.low, result.high = (float(array[0]) for array in row[1:])
                result.noise = noise if card.is_main_row(value) else 0
        return results

    def _is_partial(self, periods: range) -> bool:
        label = self.collection.schedule.format_period(periods[0])
        return len(periods) == 1 and label in self._partial_periods


def _compute_windows(histories: Sequence[_CardHistory]) -> list[range]:
    return compute_trend_windows(
        (period, entry.statistics.noise)
        for history in histories
        for period, entry in history.periods.items()
    )
