"""The time that the batch scheduler acts on, which follows a jump of the wall clock with a delay.

A forward jump is either a wrong clock or downtime, during which devices could not upload. Closing
a period's final batch at once would strand its remaining reports in both cases.
"""

from datetime import date, timedelta
from typing import NamedTuple, Self

from client_sdk.collection.schedule import SECONDS_PER_DAY, get_utc_date

MAX_STEP_SECONDS = SECONDS_PER_DAY  # A larger difference between two times is a jump.
MAX_CONFIRMATION_SECONDS = 31 * SECONDS_PER_DAY  # The longest time that a period takes to settle.


class SchedulerClock(NamedTuple):
    """The state at the last poll by any replica. Times are seconds since 1970."""

    poll_time: int  # By the wall clock.
    trusted_time: int  # The same, less any unconfirmed jump.
    unconfirmed_seconds: int = 0  # The uptime since the two times last agreed.

    @property
    def today(self) -> date:
        """The date that decides what is due or expired. It is the earlier one: waiting is safe."""
        return get_utc_date(min(self.poll_time, self.trusted_time))

    @property
    def trusted_date(self) -> date:
        """The date that is stored with a batch."""
        return get_utc_date(self.trusted_time)

    @property
    def poll_date(self) -> date:
        return get_utc_date(self.poll_time)

    @property
    def arrival_date(self) -> date:
        """The date for batches that go by arrival. None is final, so a day's uptime suffices."""
        return self.poll_date if self.unconfirmed_seconds >= MAX_STEP_SECONDS else self.today

    @property
    def max_plausible_date(self) -> date:
        """The latest date that a correct clock can show before the next poll."""
        return get_utc_date(max(self.poll_time, self.trusted_time) + MAX_STEP_SECONDS)

    def predict_date(self, day: date) -> date:
        """Return the wall clock's date when `today` reaches `day`, if the server stays up."""
        lag_seconds = max(self.poll_time - self.trusted_time, 0)
        if not lag_seconds:
            return day
        remaining_seconds = min(lag_seconds, MAX_CONFIRMATION_SECONDS) - self.unconfirmed_seconds
        confirmation_date = get_utc_date(self.poll_time + remaining_seconds)
        return max(day, min(day + timedelta(seconds=lag_seconds), confirmation_date))

    def advance_to(self, now: int) -> Self:
        """Return the state after a poll. A jump is confirmed by as much uptime as it spans."""
        elapsed_seconds = now - self.poll_time
        if elapsed_seconds > MAX_STEP_SECONDS and self.poll_time > self.trusted_time:
            # A second gap confirms the first, or a server that runs part-time would never catch up.
            return type(self)(now, self.poll_time)
        uptime_seconds = elapsed_seconds if 0 <= elapsed_seconds <= MAX_STEP_SECONDS else 0
        trusted_time = self.trusted_time + uptime_seconds
        unconfirmed_seconds = self.unconfirmed_seconds + uptime_seconds
        jump_seconds = min(abs(now - trusted_time), MAX_CONFIRMATION_SECONDS)
        if jump_seconds <= max(MAX_STEP_SECONDS, unconfirmed_seconds):
            return type(self)(now, now)
        return type(self)(now, trusted_time, unconfirmed_seconds)
