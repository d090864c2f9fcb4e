from fractions import Fraction

import numpy as np
import pytest
from scipy.stats import binom, chi2
from support.common import FALSE_FAILURE_RATE

from aggregator.errors import InputError
from aggregator.noise import gaussian
from aggregator.noise.gaussian import DiscreteGaussianSampler, convert_release_epsilon

SAMPLE_COUNT = 200_000


def make_sampler(sigma_squared):
    return DiscreteGaussianSampler(1, 1 / (2 * Fraction(sigma_squared)))


def compute_sampler_p_value(sampler):
    samples = sampler.add_noise(np.zeros(SAMPLE_COUNT, np.int64))
    return compute_p_value(samples, sampler.sigma_squared)


def compute_p_value(samples, sigma_squared):
    """Return the Bonferroni-corrected p-value of binomial tests on a histogram of samples."""
    sigma = float(sigma_squared) ** 0.5
    values = np.arange(-int(10 * sigma) - 2, int(10 * sigma) + 3)
    weights = np.exp(-(values**2) / (2 * sigma**2))
    observed = np.bincount(np.subtract(samples, values[0]), minlength=len(values))
    # One bin per value for a small σ, and bins of width σ/4 otherwise.
    bins = np.arange(len(values)) // max(1, int(sigma / 4))
    observed, expected = (
        np.bincount(bins, observed),
        binom(len(samples), np.bincount(bins, weights / weights.sum())),
    )
    return 2 * len(observed) * np.minimum(expected.cdf(observed), expected.sf(observed - 1)).min()


@pytest.mark.parametrize("sigma_squared", ["1/50", "1/3", "1", "15/2", "900", "4000000000"])
def test_samples_follow_distribution(sigma_squared):
    """The false-failure rate of a case is at most 1e-6."""
    assert compute_sampler_p_value(make_sampler(sigma_squared)) > FALSE_FAILURE_RATE


@pytest.mark.slow
@pytest.mark.parametrize("sigma_squared", ["1/3", "15/2", "1234567/1000"])
def test_vector_fits_its_variance_and_not_one_50_percent_larger(sigma_squared):
    """The false-failure rate of a case is under 1e-6."""
    sigma_squared = Fraction(sigma_squared)
    samples = gaussian.sample_gaussian_vector(15_000, sigma_squared)
    assert compute_p_value(samples, sigma_squared) > FALSE_FAILURE_RATE / 2
    assert compute_p_value(samples, sigma_squared * 3 / 2) < FALSE_FAILURE_RATE


@pytest.mark.parametrize("sigma_squared", [Fraction(3), Fraction(10**30, 7)])
def test_vector_has_its_variance_at_any_magnitude(sigma_squared):
    """The interval is that of a normal sample's variance, at a false-failure rate of 1e-7."""
    samples = gaussian.sample_gaussian_vector(1000, sigma_squared)
    low, high = chi2.interval(1 - FALSE_FAILURE_RATE / 10, len(samples))
    assert low < sum(sample**2 for sample in samples) / sigma_squared < high


def test_distribution_check_detects_broken_samplers(monkeypatch):
    """Each fault exceeds 12 standard errors, so it is missed with probability far below 1e-6."""
    mislabeled = make_sampler("1/3")
    mislabeled.sigma_squared *= Fraction(11, 10)
    assert compute_sampler_p_value(mislabeled) < FALSE_FAILURE_RATE
    monkeypatch.setattr(gaussian, "_sample_geometric", lambda _, count: np.zeros(count, np.int64))
    assert compute_sampler_p_value(make_sampler(8)) < FALSE_FAILURE_RATE


@pytest.mark.parametrize("min_variance", [Fraction(1, 7), Fraction(891, 7), Fraction(10**12 - 1)])
def test_variance_is_rounded_up_by_under_a_thousandth(min_variance):
    assert (
        min_variance
        <= make_sampler(min_variance).sigma_squared
        < min_variance * Fraction(1001, 1000)
    )


def test_privacy_parameters_are_converted_and_validated():
    assert float(convert_release_epsilon(2)) == pytest.approx(0.05613, abs=5e-6)
    with pytest.raises(InputError, match="millions"):
        make_sampler(10**13)
    for invalid_epsilon in (0, -1, float("nan"), float("inf")):
        with pytest.raises(InputError, match="epsilon must be"):
            convert_release_epsilon(invalid_epsilon)
