"""Chart geometry. Coordinates are percentages of the chart's box, so a chart fits any width."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from operator import add
from typing import NamedTuple

from .display_estimate import DisplayEstimate
from .number_formats import COUNT_FORMAT, PERCENT_FORMAT, NumberFormat, QuantileFormat

type Tick = tuple[float, str]  # A position and its label.

_MAX_EDGE_TICK_COUNT = 7
_MIN_DATE_TICK_SPACING = 24
_MIN_LABEL_SPACING = (14, 14)  # Between the labels of layers, in x or in y.
_MIN_LABELLED_PROPORTION = 0.12
_DASH_OFFSETS = (-0.6, 0.6)  # An isolated point is drawn as a short dash, to be visible.


class Axis(NamedTuple):
    """A linear scale from `low` to `high`, which applies after `transform`."""

    low: float
    high: float
    ticks: Sequence[Tick] = ()
    transform: Callable[[float], float] = float

    def get_offset(self, value: float) -> float:
        """Return the distance of `value` from the low end, clamped to the axis."""
        proportion = (self.transform(value) - self.low) / (self.high - self.low)
        return 0 if proportion < 0 else 100 if proportion > 1 else round(proportion * 100, 2)

    def get_y(self, value: float) -> float:
        """Return the SVG y coordinate of `value`, measured from the top."""
        return round(100 - self.get_offset(value), 2)


class TrendPoint(NamedTuple):
    """One point of a trend, and the horizontal extent of its periods."""

    x: float
    left: float
    width: float
    estimate: DisplayEstimate


class TrendChart(NamedTuple):
    """A line chart with a confidence band."""

    y_axis: Axis
    points: list[TrendPoint]
    line_path: str
    band_path: str  # Unlike the line, it includes suppressed estimates.
    date_ticks: list[Tick]
    provisional_x: float | None  # The left edge of the provisional periods.
    max_window_length: int  # The most periods pooled into one point.


class AreaChart(NamedTuple):
    """Stacked proportions by period."""

    y_axis: Axis
    layers: list[tuple[str, str]]  # The name and the path of each, from the bottom up.
    labels: list[tuple[float, float, str]]  # The x, y and name of layers that have no legend key.
    date_ticks: list[Tick]
    max_window_length: int


class StackedColumn(NamedTuple):
    """One day's counts."""

    label: str
    left: float
    width: float
    counts: Sequence[int]
    boxes: list[tuple[float, float]]  # The top and the height of each count.


class ColumnChart(NamedTuple):
    """Stacked counts by day."""

    y_axis: Axis
    columns: list[StackedColumn]
    date_ticks: list[Tick]


def build_axis(low: float, high: float, number_format: NumberFormat, step_count: int = 4) -> Axis:
    """Return an axis that includes `low` and `high`, with ticks at round numbers."""
    if isinstance(number_format, QuantileFormat):
        return _build_quantile_axis(number_format)
    minimum, maximum = number_format.span
    resolution = 10.0**-number_format.decimals / (100 if number_format.is_percent else 1)
    min_step = max(high - low, step_count * resolution) / step_count
    magnitude = 10.0 ** math.floor(math.log10(min_step))
    step = next(magnitude * n for n in (1, 2, 5, 10) if magnitude * n >= min_step * (1 - 1e-9))
    first = math.floor(low / step + 1e-9)
    last = max(math.ceil(high / step - 1e-9), first + 1)
    axis = Axis(max(first * step, minimum), min(last * step, maximum))
    if axis.low >= axis.high:
        return build_axis(minimum, maximum, number_format, step_count)
    tolerance = step * 1e-9
    ticks = [
        (axis.get_offset(value), number_format.format_tick(value, step))
        for value in (index * step for index in range(first, last + 1))
        if minimum - tolerance <= value <= maximum + tolerance
    ]
    return axis._replace(ticks=ticks)


def build_full_axis(number_format: NumberFormat = PERCENT_FORMAT) -> Axis:
    """Return an axis over the whole span of `number_format`."""
    return build_axis(*number_format.span, number_format)


def build_bar_axis(estimates: Sequence[DisplayEstimate]) -> Axis:
    """Return an axis from the lowest possible value to the highest upper bound in `estimates`."""
    number_format = estimates[0].number_format if estimates else PERCENT_FORMAT
    highs = [estimate.high for estimate in estimates if not estimate.suppression_reason]
    if not highs:
        return build_full_axis(number_format)
    return build_axis(number_format.span[0], max(highs), number_format)


def compute_symmetric_extent(differences: Sequence[DisplayEstimate]) -> float:
    """Return how far an axis must extend on each side of zero, relative to each row's span."""
    extents = (
        abs(bound) / difference.number_format.span_length
        for difference in differences
        for bound in (difference.low, difference.high)
    )
    return 1.05 * max(extents, default=1)


def build_trend_chart(
    series: Sequence[DisplayEstimate], format_period: Callable[[int], str], *, from_zero: bool
) -> TrendChart | None:
    """Lay out `series`, oldest first. Return None if all of it is suppressed.

    With `from_zero`, the vertical axis starts at the lowest possible value.
    """
    visible = [estimate for estimate in series if not estimate.suppression_reason]
    if not visible:
        return None
    number_format = visible[0].number_format
    low = number_format.span[0] if from_zero else min(estimate.low for estimate in visible)
    y_axis = build_axis(low, max(estimate.high for estimate in visible), number_format)
    first, last = series[0].periods[0], series[-1].periods[-1]
    x_axis = Axis(first, last) if first < last else Axis(first - 1, last + 1)
    points = [_build_trend_point(estimate, x_axis) for estimate in series]
    period_offsets = list(map(x_axis.get_offset, range(first, last + 1)))

    def get_vertices(run: list[DisplayEstimate], field: str) -> list[str]:
        # Pooled periods are drawn as a horizontal segment.
        is_isolated = len(run) == len(run[0].periods) == 1
        return [
            f"{period_offsets[period - first] + dx:g},{y_axis.get_y(getattr(estimate, field)):g}"
            for estimate in run
            for period in estimate.periods[:: max(len(estimate.periods) - 1, 1)]
            for dx in (_DASH_OFFSETS if is_isolated else (0,))
        ]

    band_runs = _split_at_gaps([estimate for estimate in series if estimate.reports])
    return TrendChart(
        y_axis,
        points,
        line_path=_format_path(get_vertices(run, "estimate") for run in _split_at_gaps(visible)),
        band_path=_format_path(
            get_vertices(run, "high") + get_vertices(run, "low")[::-1] for run in band_runs
        ),
        date_ticks=_select_date_ticks(period_offsets, lambda index: format_period(first + index)),
        provisional_x=next((point.left for point in points if point.estimate.provisional), None),
        max_window_length=max(len(estimate.periods) for estimate in series),
    )


def build_area_chart(
    estimates: Sequence[DisplayEstimate], format_period: Callable[[int], str], legend_count: int
) -> AreaChart:
    """Stack the trends of `estimates`, which must be proportions over the same windows.

    The first `legend_count` keep their order. The others follow, the latest to peak first. Each
    path extends down to zero, so they must be drawn in reverse order.
    """
    windows = [point.periods for point in estimates[0].trend]
    first, stop = windows[0].start, windows[-1].stop
    x_axis = Axis(first, stop)
    moves = [f"H{x_axis.get_offset(window.stop):g}" for window in windows]
    for index, (window, next_window) in enumerate(pairwise(windows)):
        if window.stop < next_window.start:  # Drop to zero over missing periods.
            moves[index] += f"V100H{x_axis.get_offset(next_window.start):g}"
    series = [
        (e.label, [0 if point.suppression_reason else point.estimate for point in e.trend])
        for e in estimates
    ]
    others = [(name, heights) for name, heights in series[legend_count:] if any(heights)]
    series[legend_count:] = sorted(others, key=lambda item: -_find_peak_index(item[1]))
    layers, totals = [], [0.0] * len(windows)
    labels: list[tuple[float, float, str]] = []
    for rank, (name, heights) in enumerate(series):
        totals = list(map(add, totals, heights, strict=False))
        steps = (f"V{100 - 100 * top:.1f}{move}" for top, move in zip(totals, moves, strict=True))
        layers.append((name, f"M0,100{''.join(steps)}V100"))
        peak = _find_peak_index(heights)
        x = x_axis.get_offset((windows[peak].start + windows[peak].stop) / 2)
        y = round(100 - 100 * (totals[peak] - heights[peak] / 2), 1)
        min_dx, min_dy = _MIN_LABEL_SPACING
        overlaps = any(abs(x - x2) < min_dx and abs(y - y2) < min_dy for x2, y2, _ in labels)
        if rank >= legend_count and heights[peak] >= _MIN_LABELLED_PROPORTION and not overlaps:
            labels.append((x, y, name))
    offsets = [x_axis.get_offset(period + 0.5) for period in range(first, stop)]
    date_ticks = _select_date_ticks(offsets, lambda index: format_period(first + index))
    return AreaChart(build_full_axis(), layers, labels, date_ticks, max(map(len, windows)))


def build_column_chart(counts_by_day: Mapping[str, Sequence[int]]) -> ColumnChart:
    """Lay out one stacked column for each day."""
    y_axis = build_axis(0, max(map(sum, counts_by_day.values())), COUNT_FORMAT)
    width, columns = 100 / len(counts_by_day), []
    for index, (day, counts) in enumerate(counts_by_day.items()):
        tops = map(y_axis.get_y, accumulate(counts))
        boxes = list(zip(tops, map(y_axis.get_offset, counts), strict=True))
        columns.append(StackedColumn(day, round(index * width, 2), round(width, 2), counts, boxes))
    centers = [column.left + width / 2 for column in columns]
    return ColumnChart(y_axis, columns, _select_date_ticks(centers, lambda i: columns[i].label))


def _find_peak_index(values: Sequence[float]) -> int:
    return values.index(max(values))


def _build_quantile_axis(number_format: QuantileFormat) -> Axis:
    edges = number_format.edges
    axis = Axis(0, len(edges) + 1, transform=number_format.get_position)
    labelled_edges = edges[:: math.ceil(len(edges) / _MAX_EDGE_TICK_COUNT)]
    ticks = [(axis.get_offset(edge), number_format.format_edge(edge)) for edge in labelled_edges]
    return axis._replace(ticks=ticks)


def _build_trend_point(estimate: DisplayEstimate, x_axis: Axis) -> TrendPoint:
    first, last = estimate.periods[0], estimate.periods[-1]
    left, right = x_axis.get_offset(first - 0.5), x_axis.get_offset(last + 0.5)
    return TrendPoint(x_axis.get_offset((first + last) / 2), left, round(right - left, 2), estimate)


def _select_date_ticks(offsets: Sequence[float], get_label: Callable[[int], str]) -> list[Tick]:
    """Label the first and last of `offsets`, and those between that do not overlap."""
    indexes = [0]
    for index, x in enumerate(offsets):
        if min(x - offsets[indexes[-1]], offsets[-1] - x) >= _MIN_DATE_TICK_SPACING:
            indexes.append(index)
    return [(offsets[index], get_label(index)) for index in sorted({*indexes, len(offsets) - 1})]


def _split_at_gaps(series: Sequence[DisplayEstimate]) -> list[list[DisplayEstimate]]:
    """Split `series` into runs of consecutive periods."""
    runs: list[list[DisplayEstimate]] = []
    for estimate in series:
        if not runs or runs[-1][-1].periods.stop != estimate.periods.start:
            runs.append([])
        runs[-1].append(estimate)
    return runs


def _format_path(polylines: Iterable[Sequence[str]]) -> str:
    return "".join("M" + " ".join(vertices) for vertices in polylines)
