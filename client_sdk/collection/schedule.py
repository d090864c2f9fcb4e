"""Periods and sampling windows, as pure functions of a UTC date. Period indexes start at 0."""

from collections.abc import Mapping
from datetime import date, timedelta

from ..errors import CollectionError
from ..typing_shim import NamedTuple

ONCE = "once"
PERIOD_UNITS = (ONCE, "day", "week", "month", "quarter")
SECONDS_PER_DAY = 86_400
# A report id links its upload attempts across networks, so their number and duration are bounded.
MAX_UPLOAD_ATTEMPTS = 25
MAX_REPORT_AGE_DAYS = 90
_VALID_YEARS = range(1970, 3000)
_MONTHS_PER_UNIT = {"month": 1, "quarter": 3}
_EPOCH = date(1970, 1, 1)


def get_utc_date(timestamp: float) -> date:
    return _EPOCH + timedelta(days=timestamp // SECONDS_PER_DAY)


def _get_ordinal(unit: str, day: date) -> int:
    """Return the absolute number of the period of `unit` that contains `day`."""
    if unit in _MONTHS_PER_UNIT:
        return (day.year * 12 + day.month - 1) // _MONTHS_PER_UNIT[unit]
    # Day 1 of the proleptic calendar is a Monday, as is the first day of an ISO week.
    return (day.toordinal() - 1) // (7 if unit == "week" else 1)


def _get_start_date(unit: str, ordinal: int) -> date:
    if unit in _MONTHS_PER_UNIT:
        year, month_index = divmod(ordinal * _MONTHS_PER_UNIT[unit], 12)
        return date(year, month_index + 1, 1)
    return date.fromordinal(ordinal * (7 if unit == "week" else 1) + 1)


def _parse_start_date(unit: str, label: str) -> date:
    """Return the first day of the period with `label`. It also accepts some malformed labels."""
    if unit == "quarter":
        year, _, quarter = label.partition("-Q")
        return date(int(year[:4]), 3 * int(quarter[:1]) - 2, 1)
    return date.fromisoformat(label + "-01" if unit == "month" else label)


class Schedule(NamedTuple):
    """A collection's periods, divided into windows. A device contributes once per window."""

    unit: str = ONCE
    starts: date = date.min
    ends: date = date.max
    max_report_count: int = 1  # The number of reports that the budget covers.

    @property
    def repeats(self) -> bool:
        return self.unit != ONCE

    @property
    def period_count(self) -> int:
        return self.get_period_index(self.ends) + 1

    @property
    def window_count(self) -> int:
        return min(self.period_count, self.max_report_count)

    def get_period_index(self, day: date) -> int:
        """Return the period that contains `day`, extrapolating beyond `starts` and `ends`."""
        if not self.repeats:
            return 0
        return _get_ordinal(self.unit, day) - _get_ordinal(self.unit, self.starts)

    def get_active_period(self, day: date) -> int | None:
        """Return the period that contains `day`, or None before `starts` and after `ends`."""
        return self.get_period_index(day) if self.starts <= day <= self.ends else None

    def get_start_date(self, period: int) -> date:
        return _get_start_date(self.unit, _get_ordinal(self.unit, self.starts) + period)

    def get_timestamp(self, period: int) -> int:
        """Return the Unix time that a DAP report of `period` carries: its first midnight."""
        return (self.get_start_date(period) - _EPOCH).days * SECONDS_PER_DAY if self.repeats else 0

    def get_period_at(self, timestamp: int) -> int | None:
        """Return the period that contains a Unix time, or None if no period does."""
        if not self.repeats:
            return 0
        if self.get_timestamp(0) <= timestamp < self.get_timestamp(self.period_count):
            return self.get_period_index(get_utc_date(timestamp))
        return None

    def has_ended(self, period: int, today: date) -> bool:
        """Whether `period` can be reported. A `once` collection's always can."""
        return not self.repeats or self.get_period_index(today) > period

    def get_window_index(self, period: int) -> int:
        return period * self.window_count // self.period_count

    def get_window_periods(self, window: int) -> range:
        """Return the periods of a window. Window lengths differ by at most one."""
        start, stop = (-(-n * self.period_count // self.window_count) for n in (window, window + 1))
        return range(start, stop)

    def get_sampling_weight(self, period: int) -> int:
        """Return the inverse of the probability that a device samples `period`."""
        return len(self.get_window_periods(self.get_window_index(period)))

    def format_period(self, period: int) -> str:
        """Return a period's label, such as "2027-01", "2027-W01", "2027-Q1" or "once"."""
        if not self.repeats:
            return ONCE
        day = self.get_start_date(period)
        if self.unit == "week":
            return "{:04}-W{:02}".format(*day.isocalendar())
        if self.unit == "quarter":
            return f"{day.year:04}-Q{day.month // 3 + 1}"
        return day.isoformat()[: 7 if self.unit == "month" else 10]

    def format_window(self, window: int) -> str:
        """Return a window's label, such as "2027-W01..2027-W13", or its only period's."""
        periods = self.get_window_periods(window)
        return "..".join(map(self.format_period, sorted({periods[0], periods[-1]})))

    def parse_period(self, label: str) -> int:
        """Invert `format_period`, extrapolating beyond `starts` and `ends`. Raises ValueError."""
        if not self.repeats:
            if label != ONCE:
                raise ValueError(f"{label[:40]!r} is not a period: this collection is asked once")
            return 0
        try:
            period = self.get_period_index(_parse_start_date(self.unit, label))
            if self.format_period(period) == label:
                return period
        except ValueError:
            pass
        raise ValueError(f"{label[:40]!r} is not a period like {self.format_period(0)!r}")


def parse_schedule(source: Mapping[str, object]) -> Schedule:
    """Parse `period`, `starts` and `ends` into a schedule with one window per period."""
    unit = source.get("period", ONCE)
    if not isinstance(unit, str) or unit not in PERIOD_UNITS:
        raise CollectionError(f"`period` must be once, day, week, month or quarter, not {unit!r}")
    if unit == ONCE:
        return Schedule()
    schedule = Schedule(unit, _parse_date(source, "starts"), _parse_date(source, "ends"))
    if schedule.ends < schedule.starts:
        raise CollectionError("`ends` is before `starts`; swap or correct them")
    return schedule._replace(max_report_count=schedule.period_count)


def parse_event_windows(source: Mapping[str, object], schedule: Schedule) -> Schedule:
    """Parse `max_events`, and return `schedule` divided into that many windows."""
    if not schedule.repeats:
        raise CollectionError("`max_events` needs a repeating `period`; set one or remove it")
    max_events = source["max_events"]
    if type(max_events) is not int or not 0 < max_events <= schedule.period_count:
        raise CollectionError(
            f"`max_events` must be an integer from 1 to {schedule.period_count:,}, "
            "the number of periods"
        )
    return schedule._replace(max_report_count=max_events)


def _parse_date(source: Mapping[str, object], key: str) -> date:
    try:
        day = date.fromisoformat(str(source.get(key)))
        if day.year in _VALID_YEARS:
            return day
    except ValueError:
        pass
    raise CollectionError(
        f"`{key}` must be a date from {_VALID_YEARS[0]} to {_VALID_YEARS[-1]} with no time, "
        "such as 2027-01-31"
    )
