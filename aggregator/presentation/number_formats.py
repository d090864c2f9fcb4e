"""Formats estimates, intervals and axis ticks with the precision that they support."""

import math
from dataclasses import dataclass, replace
from typing import override

import numpy as np

_SI_PREFIXES = frozendict({12: "T", 9: "G", 6: "M", 3: "k"})  # By power of ten.
_MAX_EXTRA_DECIMALS = 3  # For a narrow interval.
_MAX_EXTRA_SIGN_DECIMALS = 2  # For a bound that is close to zero.


@dataclass(frozen=True)
class NumberFormat:
    """The range and precision of one quantity."""

    span: tuple[float, float]
    decimals: int = 0  # Negative if even integers would be false precision.
    is_percent: bool = False

    @classmethod
    def from_span(cls, low: float, high: float) -> NumberFormat:
        """Return a format with a resolution of about 1/200 of the range from `low` to `high`."""
        return cls((low, high), math.ceil(2.3 - math.log10(high - low)))

    @property
    def span_length(self) -> float:
        return self.span[1] - self.span[0]

    def get_relative_width(self, low: float, high: float) -> float:
        """Return the width of an interval as a proportion of the span."""
        return (high - low) / self.span_length

    def with_interval_precision(self, low: float, high: float) -> NumberFormat:
        """Return a format with enough decimals to distinguish `low`, `high` and their midpoint."""
        is_at_boundary = self.is_percent and (low == 0 or high == 1)
        if low == high or is_at_boundary or self._describe_extreme_interval(low, high):
            return self
        resolution = (high - low) / (2 if self.is_percent else 4)
        return self._with_resolution(resolution, _MAX_EXTRA_DECIMALS)

    def with_sign_precision(self, low: float, high: float) -> NumberFormat:
        """Like `with_interval_precision`, but neither bound of a difference rounds to zero."""
        smallest = min((abs(bound) for bound in (low, high) if bound), default=self.span_length)
        interval_format = self.with_interval_precision(low, high)
        return interval_format._with_resolution(2 * smallest, _MAX_EXTRA_SIGN_DECIMALS)

    def format_value(self, value: float) -> str:
        return self._format_digits(value) + ("%" if self.is_percent else "")

    def format_interval(self, low: float, high: float) -> str:
        if low == high:
            return "exact"
        if description := self._describe_extreme_interval(low, high):
            return description
        separator = " to " if low < 0 else "–"
        return self._format_digits(low) + separator + self.format_value(high)

    def format_difference(self, value: float) -> str:
        """Format a difference, in percentage points for a proportion. Zero has no sign."""
        zero = self._format_digits(0)
        return zero if self._format_digits(value) == zero else self.format_signed(value)

    def format_signed(self, value: float) -> str:
        """Format a bound of a difference, with its sign even if it rounds to zero."""
        sign = "+" if value > 0 else "−" if value < 0 else ""
        return sign + self._format_digits(abs(value))

    def format_tick(self, value: float, step: float) -> str:
        """Format the label of an axis whose ticks are `step` apart."""
        decimals = -math.floor(math.log10(self._scale_value(step)) + 1e-9)
        tick_format = replace(self, decimals=decimals)
        if value and step >= 1000 and abs(value) < 1e6:
            return tick_format._format_digits(value, exponent=3)
        return tick_format.format_value(value)

    def _scale_value(self, value: float) -> float:
        return value * 100 if self.is_percent else value

    def _with_resolution(self, resolution: float, max_extra_decimals: int) -> NumberFormat:
        required = math.ceil(-math.log10(self._scale_value(resolution)))
        decimals = min(max(self.decimals, required), self.decimals + max_extra_decimals)
        return replace(self, decimals=decimals)

    def _describe_extreme_interval(self, low: float, high: float) -> str:
        """Describe an interval that would round to exactly 0% or 100%. Return "" for others."""
        if self.is_percent and 0 <= low <= high < 0.0005:
            return "under 0.1%"
        return "over 99.9%" if self.is_percent and low > 0.9995 else ""

    def _format_digits(self, value: float, exponent: int = 0) -> str:
        """Format `value`, with an SI prefix from 1e6 up if that takes at most 4 decimals."""
        exponents = (e for e in (12, 9, 6) if abs(value) >= 10**e and self.decimals + e <= 4)
        exponent = next(exponents, exponent)
        mantissa = self._scale_value(value) / 10**exponent
        decimals = max(0, self.decimals + exponent)
        return f"{mantissa:z,.{decimals}f}{_SI_PREFIXES.get(exponent, '')}".replace("-", "−")


@dataclass(frozen=True)
class QuantileFormat(NumberFormat):
    """The format of a quantile, whose resolution is one bucket. All buckets have equal width."""

    edges: tuple[float, ...] = ()

    def get_position(self, value: float) -> float:
        """Map `value` to a scale on which bucket i extends from i to i + 1."""
        if math.isinf(value):
            return 0 if value < 0 else len(self.edges) + 1
        return float(np.interp(value, self.edges, range(1, len(self.edges) + 1)))

    @override
    def get_relative_width(self, low: float, high: float) -> float:
        # An interval of one bucket is the narrowest possible, so it has width 0.
        return (self.get_position(high) - self.get_position(low) - 1) / (len(self.edges) + 1)

    @override
    def with_interval_precision(self, low: float, high: float) -> NumberFormat:
        return self

    @override
    def format_value(self, value: float) -> str:
        if self.edges[0] < value < self.edges[-1]:
            bucket = int(self.get_position(value))
            low, high = self.edges[bucket - 1 : bucket + 1]
            decimals = math.ceil(0.5 - math.log10(high - low))
            return "≈ " + NumberFormat((low, high), decimals).format_value(value)
        if len(self.edges) == 1:
            return "≈ " + self.format_edge(value)
        return ("≥ " if value >= self.edges[-1] else "≤ ") + self.format_edge(value)

    @override
    def format_interval(self, low: float, high: float) -> str:
        if math.isinf(low):
            return f"up to {self.format_edge(high)}"
        if math.isinf(high):
            return f"over {self.format_edge(low)}"
        return f"{self.format_edge(low)} to {self.format_edge(high)}"

    def format_edge(self, value: float) -> str:
        """Format a bucket edge exactly, with an SI prefix if one divides it."""
        for exponent, prefix in _SI_PREFIXES.items():
            if value and value % 10**exponent == 0:
                return self.format_edge(value / 10**exponent) + prefix
        return f"{value:,.15g}".replace("-", "−")


PERCENT_FORMAT = NumberFormat((0, 1), 1, is_percent=True)
COUNT_FORMAT = NumberFormat((0, math.inf))
