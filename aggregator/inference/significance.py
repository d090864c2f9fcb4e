"""P-values, and corrections for multiple and repeated testing."""

import math
from collections.abc import Sequence

from .intervals import compute_z_score

type Interval = tuple[float, float]

_STRICT_LEVEL_RATIO = 1e-5
_MIN_LEVEL = 1e-15  # Otherwise 1 − level would round to 1.
_MIN_GROWTH_EXPONENT = 0.1  # An interval stops growing where it reaches the end of its span.


def get_strict_confidence(confidence: float) -> float:
    """Return the confidence level of the `strict_interval` that `compute_p_value` takes."""
    return 1 - max((1 - confidence) * _STRICT_LEVEL_RATIO, _MIN_LEVEL)


def compute_p_value(interval: Interval, strict_interval: Interval, confidence: float) -> float:
    """Return the two-sided p-value of zero, by inverting two confidence intervals.

    The distance from the midpoint to a bound is interpolated as a power of the z-score. That is
    exact for normal errors. It is conservative if the distance is a polynomial in the z-score with
    positive coefficients, which describes skewed counts and Laplace noise.

    Args:
        interval: The interval at `confidence`.
        strict_interval: The interval at `get_strict_confidence(confidence)`. It is used only if
            `interval` excludes zero.
        confidence: The confidence level of `interval`.
    """
    low, high = interval
    midpoint, half_width = (low + high) / 2, (high - low) / 2
    if half_width <= 0:
        return float(midpoint == 0)
    z_score, exponent = max(compute_z_score(confidence), _MIN_LEVEL), 1.0
    if abs(midpoint) > half_width:
        distance = midpoint - strict_interval[0] if low > 0 else strict_interval[1] - midpoint
        z_ratio = compute_z_score(get_strict_confidence(confidence)) / z_score
        growth = math.log(max(distance / half_width, 1)) / math.log(max(z_ratio, 1.001))
        exponent = max(growth, _MIN_GROWTH_EXPONENT)
    return math.erfc(z_score * (abs(midpoint) / half_width) ** (1 / exponent) / math.sqrt(2))


def compute_discovery_threshold(p_values: Sequence[float], false_discovery_rate: float) -> float:
    """Return the largest p-value that the Benjamini–Hochberg procedure rejects, or −1 if none."""
    step = false_discovery_rate / max(len(p_values), 1)
    ranked = enumerate(sorted(p_values), 1)
    return max((p_value for rank, p_value in ranked if p_value <= rank * step), default=-1)


def compute_sequential_p_value(p_value: float, stderr: float, effect_stddev: float) -> float:
    """Convert a p-value to one that stays valid however often a growing sample is tested.

    This is the reciprocal of Robbins's normal mixture martingale.

    Args:
        p_value: Two-sided, for a single test.
        stderr: The standard error of the tested estimate.
        effect_stddev: The size of the effects against which the test is most powerful.
    """
    z_score = compute_z_score(1 - max(p_value, _MIN_LEVEL))
    ratio = (effect_stddev / stderr) ** 2
    return min(math.sqrt(1 + ratio) * math.exp(-(z_score**2) * ratio / (1 + ratio) / 2), 1.0)


def get_spending_fraction(index: int, expected_count: int, reserve: float) -> float:
    """Return the fraction of a significance level that test number `index`, from 0, may spend.

    The fractions add up to 1 over any number of tests. The first `expected_count` tests get equal
    parts of 1 − `reserve`, and later ones get quadratically decreasing parts of `reserve`.
    """
    if index < expected_count:
        return (1 - reserve) / expected_count
    return reserve * expected_count / (index * (index + 1))
