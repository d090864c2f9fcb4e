"""P-values, and corrections for multiple and repeated testing."""

import numpy as np
import pytest
from scipy import stats
from support.common import FALSE_FAILURE_RATE

from aggregator.inference.significance import (
    compute_discovery_threshold,
    compute_p_value,
    compute_sequential_p_value,
    get_spending_fraction,
    get_strict_confidence,
)


@pytest.mark.parametrize("p_value", [0.05, 1e-2, 1e-4, 1e-6])
@pytest.mark.parametrize(("distribution", "max_ratio"), [(stats.norm, 1), (stats.laplace, 1.6)])
def test_p_value_is_exact_for_normal_errors_and_conservative_for_laplace(
    distribution, max_ratio, p_value
):
    estimate = distribution.isf(p_value / 2)
    intervals = [distribution.interval(c, estimate) for c in (0.95, get_strict_confidence(0.95))]
    assert 0.999 <= compute_p_value(*intervals, 0.95) / p_value <= max_ratio + 0.001


def test_discovery_threshold_matches_scipy():
    for p_values in np.random.default_rng(0).random((50, 20)) ** 3:
        is_rejected = p_values <= compute_discovery_threshold(p_values.tolist(), 0.05)
        assert (is_rejected == (stats.false_discovery_control(p_values) <= 0.05)).all()


def test_sequential_p_value_holds_its_level_over_repeated_tests():
    stderr = np.arange(1, 101) ** -0.5
    means = np.random.default_rng(0).normal(size=(300, 100)).cumsum(axis=1) * stderr**2
    p_values = 2 * stats.norm.sf(abs(means) / stderr)
    sequential = np.vectorize(compute_sequential_p_value)(p_values, stderr, 0.5)
    false_counts = [(values.min(axis=1) < 0.05).sum() for values in (sequential, p_values)]
    assert false_counts[0] <= stats.binom.isf(FALSE_FAILURE_RATE, 300, 0.05) < false_counts[1]


def test_spending_fractions_add_up_to_one():
    assert 0.999 < sum(get_spending_fraction(index, 52, 0.1) for index in range(10_000)) < 1
