"""Converts monthly active users to the devices that report on one period.

A device sends a period's report at its first launch after that period, so a user who never
returns sends none. Those who do return are assumed to launch the app on one day in ten.
"""

from aggregator.errors import InputError
from client_sdk.collection.schedule import Schedule

DEFAULT_RETURN_RATE = 0.5
DAYS_PER_PERIOD = frozendict(day=1, week=7, month=365.25 / 12, quarter=365.25 / 4)
_DAILY_LAUNCH_PROBABILITY = 0.1


def compute_devices_per_user(schedule: Schedule, return_rate: float) -> float:
    """Return the devices that report on one period, per monthly active user.

    A `once` collection reports at once, so it counts one month's users whether or not they return.
    """
    if not 0 < return_rate <= 1:
        raise InputError(
            f"the return rate must be above 0 and at most 1, such as 0.5, not {return_rate:g}"
        )
    if not schedule.repeats:
        return 1
    active_ratio = _compute_active_probability(schedule.unit) / _compute_active_probability("month")
    return return_rate * active_ratio


def _compute_active_probability(unit: str) -> float:
    return float(1 - (1 - _DAILY_LAUNCH_PROBABILITY) ** DAYS_PER_PERIOD[unit])
