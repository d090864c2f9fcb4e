"""The difference between two estimates: its confidence interval, p-value and verdict."""

from math import hypot, inf

from msgspec.structs import replace

from ..attribute_types.base import PROPORTION_SPAN, Span
from ..inference.intervals import is_suppressed
from ..inference.significance import Interval, compute_p_value
from .rows import ComparisonRow, EstimateRow, Verdict


class Difference:
    """One estimate minus another. `value` and `interval` are None unless both sides have one."""

    def __init__(
        self,
        row: EstimateRow,
        baseline: EstimateRow,
        span: Span = PROPORTION_SPAN,
        bias: Interval = (0, 0),
    ) -> None:
        """Compute `row` minus `baseline`.

        Args:
            row: An estimate whose interval was not clipped.
            baseline: The same row for the other side, also not clipped.
            span: The range of values that either estimate can take.
            bias: What to add to each end of the interval, if the two sides do not measure quite
                the same quantity. Without a significant change, they are then "not comparable".
        """
        self.row, self.baseline, self.span, self.bias = row, baseline, span, bias
        self.noise = max(row.noise, baseline.noise)
        self.is_quantile = row.stderr is None
        self.value: float | None = None
        self.interval: Interval | None = None
        if row.estimate is None or baseline.estimate is None:
            return
        self.value = row.estimate - baseline.estimate
        if self.is_quantile:
            self.interval = _compute_quantile_interval(row, baseline)
        else:
            length = span[1] - span[0]
            low, high = _compute_mean_interval(row, baseline, span)
            self.interval = (
                max(min(low, self.value) + bias[0], -length),
                min(max(high, self.value) + bias[1], length),
            )

    @property
    def is_testable(self) -> bool:
        return self.interval is not None and not is_suppressed(self.noise)

    @property
    def sign(self) -> int:
        """1 if the interval is above zero, −1 if it is below, and otherwise 0."""
        low, high = self.interval or (-inf, inf)
        if self.is_quantile:  # A bucket excludes its lower edge, so zero is not in the interval.
            return (low >= 0) - (high <= 0)
        return (low > 0) - (high < 0)

    def compute_p_value(self, strict: Difference, confidence: float) -> float:
        """Return the two-sided p-value. If `sign` is 0, `strict` may be this difference itself.

        Args:
            strict: The same difference at `get_strict_confidence(confidence)`.
            confidence: The confidence level of `interval`.
        """
        assert self.interval and strict.interval
        return compute_p_value(self.interval, strict.interval, confidence)

    def to_row(self, p_value: float | None, is_significant: bool, is_biased: bool) -> ComparisonRow:
        """Return the result row. `is_biased` is true if a partial period invalidates a verdict."""
        row, baseline, verdict = self.row, self.baseline, self._get_verdict(is_significant)
        is_defined = self.interval is not None and (is_significant or not any(self.bias))
        low, high = self.interval if self.interval and is_defined else (None, None)
        if is_biased and verdict not in ("no reports", "too few reports"):
            verdict = "partial period"
        periods = [side.periods for side in (row, baseline) if side.reports] or [range(0)]
        return ComparisonRow(
            attribute=row.attribute,
            value=row.value,
            reports=row.reports,
            estimate=row.estimate,
            versus_reports=baseline.reports,
            versus_estimate=baseline.estimate,
            difference=self.value if is_defined else None,
            low=low,
            high=high,
            verdict=verdict,
            provisional=row.provisional or baseline.provisional,
            suspect=row.suspect or baseline.suspect,
            partial=row.partial or baseline.partial,
            partly_pooled=row.partly_pooled or baseline.partly_pooled,
            incomplete=row.incomplete or baseline.incomplete,
            p_value=p_value,
            by=row.by,
            periods=range(min(p.start for p in periods), max(p.stop for p in periods)),
            noise=self.noise,
        )

    def _get_verdict(self, is_significant: bool) -> Verdict:
        if not (self.row.reports and self.baseline.reports):
            return "no reports"
        if self.interval is None or not self.is_testable:
            return "too few reports"
        if is_significant:
            return "higher" if self.sign > 0 else "lower"
        if any(self.bias):
            return "not comparable"
        width = (self.interval[1] - self.interval[0]) / (self.span[1] - self.span[0])
        is_wide = not self.is_quantile and is_suppressed(self.noise, width)
        return "too few reports" if is_wide else "no clear change"


def make_empty_estimate(row: EstimateRow) -> EstimateRow:
    """Return `row` as it would be for a side on which its group has no reports."""
    columns = dict.fromkeys(("estimate", "unbiased", "stderr", "low", "high"))
    return replace(row, reports=0, devices=0, noise=inf, **columns)


def _compute_mean_interval(row: EstimateRow, baseline: EstimateRow, span: Span) -> Interval:
    """Newcombe's interval, limited to the differences that values within `span` can have."""
    low, center, high = _get_interval_points(row)
    baseline_low, baseline_center, baseline_high = _get_interval_points(baseline)
    lower = center - baseline_center - hypot(center - low, baseline_high - baseline_center)
    upper = center - baseline_center + hypot(high - center, baseline_center - baseline_low)
    (low, high), (baseline_low, baseline_high) = (_clip_interval(r, span) for r in (row, baseline))
    minimum, maximum = low - baseline_high, high - baseline_low
    stderr = min(hypot(row.stderr or 0, baseline.stderr or 0), maximum - minimum)
    return min(max(lower, minimum), maximum - stderr), max(min(upper, maximum), minimum + stderr)


def _compute_quantile_interval(row: EstimateRow, baseline: EstimateRow) -> Interval:
    low, _, high = _get_interval_points(row)
    baseline_low, _, baseline_high = _get_interval_points(baseline)
    return low - baseline_high, high - baseline_low


def _clip_interval(row: EstimateRow, span: Span) -> Interval:
    """The interval that an estimates query gives: within `span`, and at least one stderr wide."""
    (low, _, high), (start, end), stderr = _get_interval_points(row), span, row.stderr or 0
    return max(min(low, end - stderr), start), min(max(high, start + stderr), end)


def _get_interval_points(row: EstimateRow) -> tuple[float, float, float]:
    assert row.low is not None and row.high is not None
    # A ratio's interval is always within its span, but its `unbiased` need not be.
    return row.low, min(max(row.unbiased or 0, row.low), row.high), row.high
