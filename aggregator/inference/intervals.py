"""Confidence intervals for weighted means of bounded values, for their ratios, and for counts.

Each bound on a mean is a quantile of a beta distribution, fitted to the mean and variance of the
sample plus one pseudo-observation: the most extreme value possible, at the maximum weight. For
equally weighted binary answers this is the Clopper–Pearson interval. The pseudo-observation
preserves coverage when a few heavily weighted reports happen to agree.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from statistics import NormalDist
from typing import Any, Final, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import betaincinv

from ..errors import InputError

type Floats = NDArray[np.float64]
type Integers = NDArray[np.int64]
type Booleans = NDArray[np.bool_]
type Side = Literal[-1, 1]

LOW: Final = -1
HIGH: Final = 1
MAX_INTERVAL_WIDTH = 0.4  # As a fraction of the span. An estimate with a wider one is suppressed.
_BISECTION_STEPS = 5
_SECANT_STEPS = 3
_BOUNDARY_TOLERANCE = 1e-13
_MIN_SERIES_SHAPE = 5000  # The least beta shape parameter for the Cornish–Fisher expansion.


def check_confidence(confidence: float) -> float:
    if not 0 < confidence < 1:
        raise InputError(f"confidence must lie between 0 and 1, such as 0.95, not {confidence:g}")
    return confidence


def is_suppressed(noise: float, width: float = 0) -> bool:
    """Return whether an estimate is too imprecise to show.

    Args:
        noise: Its standard error at the worst-case rate, as a fraction of its span. This is tested
            too, because the intervals that are narrow by chance are the ones that miss.
        width: The width of its interval, as a fraction of its span.
    """
    return max(width, 4 * noise) > MAX_INTERVAL_WIDTH


def compute_z_score(confidence: float) -> float:
    """Return the two-sided normal critical value: 1.96 at a `confidence` of 0.95."""
    return -NormalDist().inv_cdf((1 - confidence) / 2)


class WeightedSums(NamedTuple):
    """Sufficient statistics of reports with weight w and debiased value y. The fields broadcast."""

    sum_w: Any
    sum_w2: Any
    sum_wy: Any
    sum_w2y: Any
    sum_w2y2: Any
    max_weight: Any
    min_value: Any  # The range of y.
    max_value: Any
    min_variance: Any = 0  # The variance of Σw·y from randomized response alone.

    @classmethod
    def pool(cls, parts: Sequence[WeightedSums]) -> WeightedSums:
        reducers = [np.add] * 5 + [np.maximum, np.minimum, np.maximum, np.add]
        return cls(*map(reduce, reducers, zip(*parts, strict=True), strict=True))

    @property
    def mean(self) -> Floats:
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.asarray(self.sum_wy / self.sum_w)

    def compute_stderr(self, extra_variance: Any = 0) -> Floats:
        """Return the standard error of the mean, which is positive even if all reports agree.

        Its floors are `min_variance` and half the shift that one more report could cause.
        """
        with np.errstate(invalid="ignore", divide="ignore"):
            variance = np.maximum(self._sum_squares(self.mean), self.min_variance) / self.sum_w**2
            value_range = self.max_value - self.min_value
            max_shift = value_range * self.max_weight / (self.sum_w + self.max_weight)
            return np.asarray(np.sqrt(np.maximum(variance, max_shift**2 / 4) + extra_variance))

    def compute_interval(self, confidence: float) -> tuple[Floats, Floats]:
        return self.compute_bound(LOW, confidence), self.compute_bound(HIGH, confidence)

    def compute_bound(self, side: Side, confidence: float, extra_variance: Any = 0) -> Floats:
        """Return one bound of the interval on the mean, or NaN where there are no reports."""
        tail = max((1 - confidence) / 2, 1e-15)  # Otherwise 1 − tail would round to 1.
        extreme, quantile = (self.min_value, tail) if side == LOW else (self.max_value, 1 - tail)
        with np.errstate(invalid="ignore", divide="ignore"):
            total, value_range = self.sum_w + self.max_weight, self.max_value - self.min_value
            mean = (self.sum_wy + self.max_weight * extreme) / total
            squares = self._sum_squares(mean) + (self.max_weight * (extreme - mean)) ** 2
            variance = squares / (total * (total + self.max_weight)) + extra_variance
            rate = (mean - self.min_value) / value_range
            size = np.maximum(rate * (1 - rate) / (variance / value_range**2) - 1, 1e-3)
            bound = compute_beta_quantile(rate * size, (1 - rate) * size, quantile)
            bound = np.where(np.abs(rate - 0.5) > 0.5 - _BOUNDARY_TOLERANCE, np.round(rate), bound)
            bound = self.min_value + value_range * bound
            return np.asarray(np.where(self.sum_w > 0, bound, np.nan))

    def _sum_squares(self, center: Floats) -> Any:
        """Return Σw²·(y − center)²."""
        return np.maximum(self.sum_w2y2 - 2 * center * self.sum_w2y + center**2 * self.sum_w2, 0)


def compute_ratio_interval(
    compute_bound: Callable[[Floats, Side], Floats], estimate: Floats
) -> tuple[Floats, Floats]:
    """Return Fieller's interval on a ratio in [0, 1], for any error distribution.

    Args:
        compute_bound: Given ratios r, returns one bound on numerator − r·denominator. The interval
            holds each r for which those bounds include zero.
        estimate: The estimated ratios. Where one is NaN, the interval is [0, 1].
    """
    low = _find_root(lambda ratio: compute_bound(ratio, LOW), np.nan_to_num(estimate))
    high = _find_root(lambda rest: -compute_bound(1 - rest, HIGH), np.nan_to_num(1 - estimate))
    return low, 1 - high


def compute_fieller_interval(
    numerator: Floats,
    denominator: Floats,
    numerator_variance: Floats,
    covariance: Floats,
    denominator_variance: Floats,
    confidence: float,
) -> tuple[Floats, Floats]:
    """Return Fieller's interval on a ratio in [0, 1] in closed form, for normal errors.

    It is [0, 1] where the denominator is not significantly positive.
    """
    z_squared = compute_z_score(confidence) ** 2
    a = denominator**2 - z_squared * denominator_variance
    b = numerator * denominator - z_squared * covariance
    c = numerator**2 - z_squared * numerator_variance
    is_bounded = (a > 0) & (denominator > 0)
    a = np.where(is_bounded, a, 1)
    half_width = np.where(is_bounded, np.sqrt(np.maximum(b**2 - a * c, 0)) / a, 1)
    center = (b / a).clip(0, 1)  # Otherwise noise could move the whole interval out of range.
    return (center - half_width).clip(0, 1), (center + half_width).clip(0, 1)


def _find_root(function: Callable[[Floats], Floats], limit: Floats) -> Floats:
    """Return, elementwise, the point between 0 and `limit` up to which `function` is positive."""
    left, right = np.zeros_like(limit), limit
    left_value, right_value = function(left), function(right)
    for step in range(_BISECTION_STEPS + _SECANT_STEPS):
        # Near the root the function is almost linear, so a secant step gains more than bisection.
        with np.errstate(invalid="ignore", divide="ignore"):
            secant = np.where(right_value > 0, 1, left_value / (left_value - right_value))
            point = left + (right - left) * (0.5 if step < _BISECTION_STEPS else secant)
        point = np.where(left_value > 0, point, left)
        value = function(point)
        is_positive = value > 0
        left, right = np.where(is_positive, point, left), np.where(is_positive, right, point)
        left_value = np.where(is_positive, value, left_value)
        right_value = np.where(is_positive, right_value, value)
    return point


def compute_device_count_interval(
    report_count: int, weight: int, confidence: float
) -> tuple[float, float]:
    """Return Wilson's interval on the number of devices, if one in `weight` of them reports."""
    spread = compute_z_score(confidence) ** 2 * (1 - 1 / weight)
    center = report_count + spread / 2
    half_width = (spread * (report_count + spread / 4)) ** 0.5
    return max(weight * (center - half_width), report_count), weight * (center + half_width)


def compute_beta_quantile(a: Floats, b: Floats, quantile: float) -> Floats:
    """Return a quantile of Beta(`a`, `b`), elementwise.

    For large shapes the Cornish–Fisher expansion is within 0.0001 standard deviations of scipy's
    result. It is faster, and avoids an import that takes longer than reading a large CSV file.
    """
    n, z = a + b, NormalDist().inv_cdf(quantile)
    skewness = 2 * (b - a) * np.sqrt((n + 1) / (a * b)) / (n + 2)
    kurtosis = 6 * ((a - b) ** 2 * (n + 1) / (a * b) - (n + 2)) / ((n + 2) * (n + 3))
    score = z + skewness * (z**2 - 1) / 6 + kurtosis * (z**3 - 3 * z) / 24
    score -= skewness**2 * (2 * z**3 - 5 * z) / 36
    result = np.array((a + score * np.sqrt(a * b / (n + 1))) / n)
    if (is_small := np.minimum(a, b) < _MIN_SERIES_SHAPE).any():
        # Small counts repeat across groups, and sorting is far cheaper than `betaincinv`.
        pairs = np.asarray(a + 1j * b)[is_small]
        shapes, inverse = np.unique(pairs, return_inverse=True)
        result[is_small] = betaincinv(shapes.real, shapes.imag, quantile)[inverse]
    return result
