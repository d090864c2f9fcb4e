"""Margins of error, and the number of devices that a margin requires.

A margin is the half-width of the 95% interval on a population's rate, in one period. For a
numeric attribute it is a fraction of the range.
"""

import math
from bisect import bisect_left

import numpy as np

from aggregator.errors import InputError
from aggregator.inference.intervals import compute_z_score
from client_sdk import Collection

from .strategy import ExpectedCounts, get_planning_strategy
from .variance import EstimateVariance, predict_worst_variance

Z_95 = compute_z_score(0.95)
MAX_DEVICE_COUNT = 10**15
MARGIN_TOLERANCE = 1 + 1e-12  # So that a planned margin, given as a target, yields the same plan.
_RATE_GRID = np.linspace(0, 1, 1001)


def validate_device_count(device_count: float) -> int:
    if not 1 <= device_count <= MAX_DEVICE_COUNT or device_count != int(device_count):
        raise InputError(
            f"a device or user count must be a whole number from 1 to {MAX_DEVICE_COUNT:.0e}"
        )
    return int(device_count)


def validate_margin(margin: float) -> None:
    if not 0 < margin < 1:
        raise InputError(
            f"the margin must lie between 0 and 1, such as 0.02 for ±2 points, not {margin:g}"
        )


def compute_margin(
    collection: Collection, device_count: float, rate: float | None = None, period_count: int = 1
) -> float:
    """Return the widest margin at `rate`, or at the worst-case rate if it is None.

    The result is infinite if no report would be aggregated.
    """
    counts = get_planning_strategy(collection).predict_counts(device_count)
    return max(compute_group_margins(collection, counts.scale_by(period_count), rate))


def compute_group_margins(
    collection: Collection, counts: ExpectedCounts, rate: float | None
) -> list[float]:
    """Return the margin of each of `collection.groups`."""
    return [_to_margin(variance, counts) for variance in _predict_group_variances(collection, rate)]


def find_device_count(
    collection: Collection, margin: float, rate: float | None = None
) -> int | None:
    """Return the device count that meets `margin`, or None if it exceeds MAX_DEVICE_COUNT."""
    strategy = get_planning_strategy(collection)
    variances = _predict_group_variances(collection, rate)

    def meets_target(device_count: int) -> bool:
        counts = strategy.predict_counts(device_count)
        return all(_to_margin(v, counts) <= margin * MARGIN_TOLERANCE for v in variances)

    device_count = bisect_left(range(MAX_DEVICE_COUNT + 1), True, lo=1, key=meets_target)
    return device_count if device_count <= MAX_DEVICE_COUNT else None


def format_margin(margin: float) -> str:
    return f"±{100 * margin:,.3g} points" if margin < 1 else "over ±100 points"


def _predict_group_variances(collection: Collection, rate: float | None) -> list[EstimateVariance]:
    rates = _RATE_GRID if rate is None else rate
    return [predict_worst_variance(collection, g.names[0], rates) for g in collection.groups]


def _to_margin(variance: EstimateVariance, counts: ExpectedCounts) -> float:
    return Z_95 * math.sqrt(np.max(variance.compute_total(counts)))
