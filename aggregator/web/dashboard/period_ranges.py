"""The period menu's presets, and a comparison's default ranges."""

import math
from collections.abc import Sequence
from dataclasses import replace

from client_sdk.collection.schedule import Schedule

from ...query.engine import QueryEngine
from ...query.parameters import PeriodRange, Query

_PRESET_LENGTHS = frozendict(
    day=(7, 30, 90, 365), week=(4, 13, 26, 52), month=(3, 6, 12), quarter=(2, 4)
)


def build_presets(engine: QueryEngine, periods: Sequence[str]) -> dict[str, PeriodRange]:
    """Return ranges that end at the last of `periods`, by menu label."""
    schedule = engine.schedule
    if not schedule.repeats or not periods:
        return {}
    latest = periods[-1]
    first, last = map(schedule.parse_period, (periods[0], latest))
    presets: dict[str, PeriodRange] = {"All time": (None, None)}
    presets[f"Latest {schedule.unit}"] = latest, latest
    if engine.periods and (answered := engine.periods[-1]) != latest:
        presets[f"Latest {schedule.unit} with answers"] = answered, answered
    for length in _PRESET_LENGTHS[schedule.unit]:
        if length <= last - first:
            start = schedule.format_period(last - length + 1)
            presets[f"Latest {length} {schedule.unit}s"] = start, latest
    return presets


def add_default_baseline(engine: QueryEngine, query: Query) -> Query:
    """Compare `query.periods`, or else the latest finalized periods, with as many before them."""
    schedule = engine.schedule
    complete = [period for period in engine.periods if not engine.is_partial(period)]
    complete = complete or engine.periods
    finalized = [period for period in complete if not engine.is_provisional(period)]
    start, end = query.periods
    if end is None:
        end = finalized[-1] if len(finalized) > 1 and not start else complete[-1]
    last = schedule.parse_period(end)
    half_history = (last - schedule.parse_period(complete[0]) + 1) // 2
    length = max(1, min(half_history, _PRESET_LENGTHS[schedule.unit][0]))
    first = schedule.parse_period(start) if start else last - length + 1
    last = max(first, last)

    def format_range(first: int, last: int, minimum: int) -> PeriodRange:
        return schedule.format_period(max(first, minimum)), schedule.format_period(
            max(last, minimum)
        )

    # No report precedes period 0, and much earlier indexes may be outside the calendar.
    baseline = format_range(2 * first - last - 1, first - 1, minimum=-1)
    return replace(query, periods=format_range(first, last, minimum=0), versus=baseline)


def has_overlapping_ranges(schedule: Schedule, query: Query) -> bool:
    """Return whether `query.periods` and `query.versus` share a period."""
    starts, ends = zip(query.periods, query.versus, strict=True)
    latest_start = max(schedule.parse_period(start) if start else -math.inf for start in starts)
    return latest_start <= min(schedule.parse_period(end) if end else math.inf for end in ends)
