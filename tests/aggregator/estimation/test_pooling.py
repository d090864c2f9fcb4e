"""The windows over which a trend pools imprecise periods."""

from aggregator.estimation.pooling import compute_trend_windows


def test_trend_windows_follow_the_median_noise_of_each_period():
    # Two periods at 0.1 are together precise enough, and one at 0.01 is alone.
    noise = {0: [0.1], 1: [0.1], 2: [0.01, 0.1, 0.1], 3: [0.01, 0.01, 0.5]}
    samples = [(period, value) for period, values in noise.items() for value in values]
    assert compute_trend_windows(samples) == [range(1), range(1, 3), range(3, 4)]
    assert compute_trend_windows([]) == []
