from datetime import UTC, date, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from client_sdk.collection.schedule import Schedule, get_utc_date

DAYS = st.dates(date(1970, 1, 1), date(2990, 1, 1))
LABELS = {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", "quarter": "%Y-Q{quarter}"}
INEXACT_LABELS = ["", "2027", "20270104", "2027-13", "2027W01", "2027-W01-1", "2027-Q5", "2027-Q11"]


@st.composite
def generate_schedules(draw):
    starts = draw(DAYS)
    ends = starts + timedelta(draw(st.integers(0, 1500)))
    return Schedule(draw(st.sampled_from(list(LABELS))), starts, ends, draw(st.integers(1, 200)))


@given(generate_schedules())
def test_windows_partition_periods_evenly(schedule):
    windows = [schedule.get_window_periods(number) for number in range(schedule.window_count)]
    assert len(windows) == min(schedule.period_count, schedule.max_report_count)
    assert [period for item in windows for period in item] == list(range(schedule.period_count))
    assert max(map(len, windows)) - 1 <= min(map(len, windows)) > 0
    for number, item in enumerate(windows):
        assert {(schedule.get_window_index(p), schedule.get_sampling_weight(p)) for p in item} == {
            (number, len(item))
        }


@given(generate_schedules(), st.integers(-40, 1540))
def test_period_matches_calendar(schedule, offset):
    day = schedule.starts + timedelta(offset)
    period = schedule.get_period_index(day)
    label = day.strftime(LABELS[schedule.unit]).format(quarter=(day.month + 2) // 3)
    assert schedule.format_period(period) == label
    assert schedule.parse_period(schedule.format_period(period)) == period
    assert schedule.get_active_period(day) == (
        period if schedule.starts <= day <= schedule.ends else None
    )
    after = schedule.get_start_date(period + 1)
    assert schedule.get_start_date(period) <= day < after
    assert schedule.has_ended(period, after) and not schedule.has_ended(
        period, after - timedelta(1)
    )


@given(st.integers(-(10**9), 10**10))
def test_dates_are_utc(seconds):
    assert get_utc_date(seconds + 0.5) == datetime.fromtimestamp(seconds, UTC).date()


@pytest.mark.parametrize("unit", ["once", *LABELS])
@pytest.mark.parametrize("label", INEXACT_LABELS)
def test_parse_period_rejects_inexact_label(unit, label):
    with pytest.raises(ValueError, match="is not a period"):
        Schedule(unit, date(2027, 1, 1), date(2028, 1, 1)).parse_period(label)
