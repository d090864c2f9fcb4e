"""Constrained least squares and rounding over a hierarchy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls

from aggregator.publish.fitting import fit_to_margins, round_to_margins
from aggregator.publish.hierarchy import Hierarchy


def make_hierarchy(fanouts):
    return Hierarchy({f"s{level}": range(fanout) for level, fanout in enumerate(fanouts)})


@given(
    st.lists(st.integers(1, 5), max_size=3),
    st.lists(st.sampled_from([0, 0, 1, 3, 1000, 10**12]), min_size=1),
    st.sampled_from([0.01, 10, 10**6]),
    st.integers(1, 6),
    st.integers(0, 999),
)
def test_fitted_counts_are_consistent_integers_for_any_noise(fanouts, sizes, sigma, answers, seed):
    random, hierarchy = np.random.default_rng(seed), make_hierarchy(fanouts)
    true = hierarchy.aggregate_leaves(random.choice(sizes, (hierarchy.level_sizes[-1], 2, answers)))
    noisy = true + random.normal(0, sigma, true.shape)
    devices = hierarchy.fit_integer_counts(noisy[:, 0].sum(axis=1))
    tables = hierarchy.fit_integer_tables(
        noisy, 10 ** random.uniform(-3, 9, true.shape[:2]), devices
    )
    for counts in (devices, tables):
        assert counts.dtype == np.int64 and counts.min() >= 0
        assert (hierarchy.aggregate_leaves(counts[hierarchy.level_slices[-1]]) == counts).all()
    assert (tables.sum(axis=2) == devices[:, None]).all()


def test_fit_keeps_consistent_counts_unchanged():
    hierarchy = make_hierarchy([3, 4])
    true = hierarchy.aggregate_leaves(np.random.default_rng(0).choice([0, 1, 10**9], (12, 1, 3)))
    devices = hierarchy.fit_integer_counts(true.sum(axis=(1, 2)) * 1.0)
    assert (hierarchy.fit_integer_tables(true * 1.0, np.ones((16, 1)), devices) == true).all()


@pytest.mark.parametrize("seed", range(5))
def test_fit_matches_scipy_and_rounding_stays_close(seed):
    random = np.random.default_rng(seed)
    true = random.choice([0, 2, 50], (5, 4))
    noisy, variances = true + random.normal(0, 9, true.shape), random.uniform(1, 30, (5, 1))
    rows, columns = true.sum(axis=1), true.sum(axis=0)
    weights = np.broadcast_to(variances, true.shape).ravel() ** -0.5
    sums = np.vstack([np.eye(5).repeat(4, axis=1), np.tile(np.eye(4), 5)])
    expected, _ = nnls(
        np.vstack([np.diag(weights), 1e5 * sums]),
        np.concatenate([weights * noisy.ravel(), 1e5 * rows, 1e5 * columns]),
    )
    fitted = fit_to_margins(noisy, variances, rows, columns)
    assert fitted.ravel() == pytest.approx(expected, abs=0.05)
    assert np.abs(round_to_margins(fitted, rows, columns) - fitted).max() < 2


def test_combine_levels_matches_least_squares():
    hierarchy, variances = make_hierarchy([2, 3]), [4.0, 1.0, 9.0]
    noisy = np.random.default_rng(0).integers(-20, 99, 9)
    sums, precision = (
        hierarchy.aggregate_leaves(np.eye(6)),
        1 / np.repeat(variances, hierarchy.level_sizes),
    )
    covariance = sums @ np.linalg.inv(sums.T * precision @ sums) @ sums.T
    combined, node_variances = hierarchy.combine_levels(noisy, variances)
    assert combined == pytest.approx(covariance @ (precision * noisy))
    assert node_variances == pytest.approx(covariance.diagonal())
