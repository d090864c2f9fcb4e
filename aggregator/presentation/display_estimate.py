"""One estimate, with what a page needs to format or suppress it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..inference.intervals import is_suppressed
from .number_formats import PERCENT_FORMAT, NumberFormat

_MIN_LOWER_BOUND = 0.2  # A suppressed proportion shows its lower bound only above this.


@dataclass(slots=True)
class DisplayEstimate:
    """An estimate with its confidence interval, flags and trend."""

    estimate: float = 0
    low: float = 0
    high: float = 0
    reports: int = 0  # If 0, `estimate`, `low` and `high` are undefined.
    number_format: NumberFormat = PERCENT_FORMAT
    label: str = ""
    attribute: str = ""
    value: object = None
    noise: float = 0  # The standard error at the worst-case rate, relative to the span.
    periods: range = range(0)  # The indexes of the periods that it covers.
    provisional: bool = False
    partial: bool = False  # The collection starts or ends within one of its periods.
    partly_pooled: bool = False  # Some reports of its segment value are in a pooled batch.
    incomplete: bool = False  # Over 5% of the valid reports were never aggregated.
    suspect: bool = False
    is_detected: bool = False  # A text that is significant among all the candidates.
    upper_bound: float | None = None  # Of a label's true proportion, allowing for `max_labels`.
    trend: Sequence[DisplayEstimate] = ()

    @property
    def suppression_reason(self) -> str:
        """The text to show in place of the estimate, or "" if the estimate is shown."""
        if not self.reports:
            return "no reports"
        width = self.number_format.get_relative_width(self.low, self.high)
        return "too few reports" if is_suppressed(self.noise, width) else ""

    @property
    def formatted_lower_bound(self) -> str:
        """The lower bound of a suppressed proportion that is clearly high, else "".

        `low` must be two more standard errors above zero, since a list has many rows.
        """
        is_high = self.number_format.is_percent and self.low > max(2 * self.noise, _MIN_LOWER_BOUND)
        is_shown = is_high and self.reports and self.suppression_reason and not self.suspect
        return f"at least {int(100 * self.low)}%" if is_shown else ""

    @property
    def formatted_value(self) -> str:
        return self._interval_format.format_value(self.estimate)

    @property
    def formatted_interval(self) -> str:
        return self._interval_format.format_interval(self.low, self.high)

    @property
    def _interval_format(self) -> NumberFormat:
        return self.number_format.with_interval_precision(self.low, self.high)
