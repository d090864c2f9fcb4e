"""Fills cards from the query engine, estimating only the rows that a page shows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property

from ...attribute_types.hashing import is_search_approximate
from ...estimation.pooling import compute_trend_windows
from ...estimation.rows import Conditional, DeviceCountRow, EstimateRow, Joint
from ...presentation import TOP_ROW_COUNT, Card, DisplayEstimate, create_card
from ...presentation.cards import get_rank_key
from ...presentation.number_formats import COUNT_FORMAT
from ...query.engine import QueryEngine
from ...query.parameters import PeriodRange, Query

_MIN_LOADED_CANDIDATES = 200  # So that a card can count the detected ones.


class CardLoader:
    """Loads one collection's cards under the filters of one query."""

    def __init__(self, engine: QueryEngine, query: Query) -> None:
        self._engine = engine
        self._query = replace(
            query, attributes=(), versus=(None, None), versus_where={}, sort_by=None
        )

    @cached_property
    def device_rows(self) -> list[DeviceCountRow]:
        """One row for each period. Empty if no message matches the filters."""
        return self._engine.count_devices(self._query)

    @cached_property
    def has_answers(self) -> bool:
        """False if there are only headcounts, or reports that have not been aggregated."""
        return any(row.counted for row in self.device_rows)

    def get_period_range(self, card: Card) -> PeriodRange:
        """Return the first and last period that the estimates of `card` cover."""
        if ranges := [estimate.periods for estimate in card.estimates if estimate.reports]:
            covered = range(min(r.start for r in ranges), max(r.stop for r in ranges))
            return self.format_periods(covered)
        return self.device_rows[0].period, self.device_rows[-1].period

    def format_periods(self, periods: range) -> tuple[str, str]:
        """Return the labels of the first and last of `periods`."""
        schedule = self._engine.schedule
        return schedule.format_period(periods[0]), schedule.format_period(periods[-1])

    def list_names(self) -> list[str]:
        """Return the attributes, and then the segments that the query does not filter by."""
        segments = [name for name in self._engine.segments if name not in self._query.where]
        return list(dict.fromkeys([*self._engine.attributes, *segments]))

    def list_values(self, name: str) -> Sequence[object]:
        """Return the `value` of each main row, without estimating any."""
        card = self.create_card(name)
        return list(filter(card.is_main_row, self._engine.get_row_values(name, self._query)))

    def create_card(self, name: str) -> Card:
        """Return a card with no estimates."""
        current = self._engine.current
        attribute = None if name in current.segments else self._engine.attributes.get(name)
        is_current = name in current.attributes or name in current.segments
        card = create_card(name, attribute, is_retired=not is_current)
        card.uses_headcounts = current.headcount and card.is_segment
        return card

    def load_rate_cards(self, names: Sequence[str]) -> list[Card]:
        """Load yes/no attributes, sorted with the highest rate first and retired ones last."""
        cards = {name: self.create_card(name) for name in names}
        for row in self._estimate_rows(names):
            card = cards[row.attribute]
            card.add_estimates([convert_estimate_row(card, row)])
        return sorted(
            cards.values(), key=lambda card: (card.is_retired, get_rank_key(card.estimates[0]))
        )

    def load_card(
        self, name: str, top_k: int = TOP_ROW_COUNT, only: Sequence[object] | None = None
    ) -> Card:
        """Load all rows, or those in `only`. A text gets at least its `top_k` highest."""
        card = self.create_card(name)
        rows = self._estimate_rows([name], only=only, top_k=max(top_k, _MIN_LOADED_CANDIDATES))
        card.add_estimates(convert_estimate_row(card, row) for row in rows)
        summary_rows = (row for row in rows if not card.is_main_row(row.value))
        card.notes = list(filter(None, map(self._engine.get_row_note, summary_rows)))
        if card.has_candidates:
            card.row_count = len(self.list_values(name))
        return card

    def load_overview_card(self, name: str) -> Card:
        """Load a card for the overview, where a long candidate list is searched approximately."""
        query = replace(self._query, approximate_top_k=True)
        card = CardLoader(self._engine, query).load_card(name)
        card.is_approximate = is_search_approximate(card.row_count)
        if not card.row_noun:
            self.add_trends(card.estimates)
        return self.load_latest_card(card) or card

    def load_latest_card(self, card: Card) -> Card | None:
        """Reload a segment for its latest window, since all periods together hide a new version.

        Return None for an attribute, and for a segment with no trend.
        """
        if not card.is_segment:
            return None
        self.add_trends(card.estimates[:1])
        trend = card.estimates[0].trend
        visible = [point for point in trend if not point.suppression_reason]
        if not visible:
            return None
        period_range = self.format_periods(visible[-1].periods)
        loader = CardLoader(self._engine, replace(self._query, periods=period_range))
        latest = loader.load_card(card.name)
        latest.period_label = " to ".join(dict.fromkeys(period_range))
        if visible[-1].provisional:
            latest.period_label += " so far"
        overall = {estimate.value: estimate.estimate for estimate in card.estimates}
        latest.estimates.sort(key=lambda estimate: (-estimate.estimate, -overall[estimate.value]))
        query = replace(self._query, by=["period"], windows=[point.periods for point in trend])
        trends = self._load_groups(latest.estimates, query)
        for estimate, series in zip(latest.estimates, trends, strict=True):
            estimate.trend = series
        return latest

    def add_trends(self, estimates: Sequence[DisplayEstimate]) -> None:
        """Set each estimate's `trend`, over shared windows that pool imprecise periods."""
        if len(self.device_rows) < 2 or not estimates:
            return
        query = replace(self._query, by=["period"])
        trends = self._load_groups(estimates, query)
        for estimate, trend in zip(estimates, trends, strict=True):
            # A label that a later revision added covers fewer periods than its attribute.
            if covered := [point.periods for point in trend if point.reports]:
                estimate.periods = range(covered[0].start, covered[-1].stop)
        samples = [(p.periods.start, p.noise) for trend in trends for p in trend if p.reports]
        period_count = len({period for period, _ in samples})
        windows = compute_trend_windows(samples)
        if len(windows) < period_count:
            trends = self._load_groups(estimates, replace(query, windows=windows))
        for estimate, trend in zip(estimates, trends, strict=True):
            estimate.trend = trend if period_count > 1 else ()

    def load_segment_breakdowns(
        self, estimate: DisplayEstimate
    ) -> dict[str, list[DisplayEstimate]]:
        """Return, for each segment, the row of `estimate` within each of its values."""
        return {
            segment: self._load_groups([estimate], replace(self._query, by=[segment]))[0]
            for segment in self._engine.splittable_segments
            if segment != estimate.attribute
        }

    def load_device_trend(self, today: date) -> list[DisplayEstimate]:
        """Return the active devices by period or, without headcounts, the returning devices."""
        schedule, trend = self._engine.schedule, []
        for row in self.device_rows:
            period = schedule.parse_period(row.period)
            if row.active is None:
                point = DisplayEstimate(row.devices, row.low, row.high, provisional=row.provisional)
            else:  # Headcounts are final as soon as their period ends.
                point = DisplayEstimate(row.active, row.active_low or 0, row.active_high or 0)
                point.provisional = not schedule.has_ended(period, today)
            point.reports, point.number_format = 1, COUNT_FORMAT
            point.periods, point.partial = range(period, period + 1), row.partial
            trend.append(point)
        return trend

    def _load_groups(
        self, estimates: Sequence[DisplayEstimate], query: Query
    ) -> list[list[DisplayEstimate]]:
        """Return the row of each of `estimates` in each group of the query's one `by` column."""
        [column] = query.by
        cards = {estimate.attribute: self.create_card(estimate.attribute) for estimate in estimates}
        groups: dict[tuple[str, object], list[DisplayEstimate]] = {
            (estimate.attribute, estimate.value): [] for estimate in estimates
        }
        values = list(dict.fromkeys(estimate.value for estimate in estimates))
        for row in self._estimate_rows(list(cards), query, only=values):
            estimate = convert_estimate_row(cards[row.attribute], row)
            estimate.label = row.by[column]
            if column == "period" and not estimate.periods:  # The attribute was not asked then.
                period = self._engine.schedule.parse_period(estimate.label)
                estimate.periods = range(period, period + 1)
            groups[row.attribute, row.value].append(estimate)
        return list(groups.values())

    def _estimate_rows(
        self,
        names: Sequence[str],
        query: Query | None = None,
        only: Sequence[object] | None = None,
        top_k: int | None = None,
    ) -> list[EstimateRow]:
        query = replace(query or self._query, attributes=names)
        return self._engine.estimate_rows(query, only=only, top_k=top_k) if names else []


def convert_crosstab_row(row: Joint | Conditional, report_count: int) -> DisplayEstimate:
    """Return an estimate whose `value` is `row` itself."""
    noise = math.inf if row.estimate is None else getattr(row, "stderr", 0)
    bounds = row.low or 0, row.high or 0
    return DisplayEstimate(row.estimate or 0, *bounds, report_count, value=row, noise=noise)


def convert_estimate_row(card: Card, row: EstimateRow) -> DisplayEstimate:
    """Return `row` with the label and number format of `card`."""
    result = card.create_estimate(row.value)
    result.estimate, result.low, result.high = row.estimate or 0, row.low or 0, row.high or 0
    relative_stderr = (row.stderr or 0) / result.number_format.span_length
    result.noise = math.inf if row.estimate is None else max(row.noise, relative_stderr)
    result.reports, result.periods, result.suspect = row.reports, row.periods, row.suspect
    result.provisional, result.partial = row.provisional, row.partial
    result.partly_pooled, result.incomplete = row.partly_pooled, row.incomplete
    result.upper_bound = row.upper_bound
    result.is_detected = bool(row.detected) and not result.suppression_reason
    return result


def get_suspect_names(*estimate_lists: Iterable[DisplayEstimate]) -> list[str]:
    """Return the attributes that have an estimate from impossible counts."""
    names = (e.attribute for estimates in estimate_lists for e in estimates if e.suspect)
    return list(dict.fromkeys(names))


def is_mostly_suppressed(estimates: Sequence[DisplayEstimate]) -> bool:
    flags = [bool(estimate.suppression_reason) for estimate in estimates if estimate.reports]
    return 2 * sum(flags) > len(flags)
