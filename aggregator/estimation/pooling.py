"""Chooses which adjacent periods a trend pools, where single ones are too imprecise.

The choice depends on each period's noise, which follows from its report count and not from its
answers, so it adds no selection bias.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import median

from ..inference.intervals import MAX_INTERVAL_WIDTH

# Below the suppression threshold, since a small sample's interval is wider than its noise implies.
_MAX_NOISE = 0.75 * MAX_INTERVAL_WIDTH / 4


def compute_trend_windows(samples: Iterable[tuple[int, float]]) -> list[range]:
    """Return shared windows for several trends, given (period, noise) for each of their points."""
    noise_by_period = defaultdict(list)
    for period, noise in samples:
        noise_by_period[period].append(noise)
    return compute_pooling_windows({p: median(values) for p, values in noise_by_period.items()})


def compute_pooling_windows(noise: Mapping[int, float]) -> list[range]:
    """Return the shortest precise enough ranges of periods, oldest first. `noise` is by period.

    They are built backward from the latest period, so a growing app's recent periods stay separate.
    The remainder is its own window, and a period that is precise enough alone is never pooled.
    """
    windows: list[range] = []
    min_precision, window_precision = _MAX_NOISE**-2, 0.0
    for period in sorted(noise, reverse=True):
        precision = noise[period] ** -2 if noise[period] else min_precision
        if windows and max(window_precision, precision) < min_precision:
            windows[-1] = range(period, windows[-1].stop)
            window_precision += precision
        else:
            windows.append(range(period, period + 1))
            window_precision = precision
    return windows[::-1]
