"""The discrete Laplace sampler, against the distribution of its specification."""

from collections import Counter
from fractions import Fraction
from random import Random, SystemRandom

import pytest
from scipy.stats import chisquare
from support.common import FALSE_FAILURE_RATE

from aggregator.noise import laplace
from aggregator.noise.sampling import sample_noise
from client_sdk.privacy.aggregate_noise import DiscreteLaplaceNoise

SAMPLE_COUNT = 20_000


def fits_distribution(samples, noise):
    """Run a chi-squared test on each value that is expected 20 times, and on the two tails."""
    radius = max(n for n in range(1000) if noise.get_probability(n) * len(samples) >= 20)
    histogram = Counter(max(-radius, min(radius, sample)) for sample in samples)
    inner = [noise.get_probability(n) for n in range(1 - radius, radius)]
    tail = (1 - sum(inner)) / 2
    observed = [histogram[n] for n in range(-radius, radius + 1)]
    expected = [probability * len(samples) for probability in (tail, *inner, tail)]
    return chisquare(observed, expected).pvalue > FALSE_FAILURE_RATE


@pytest.mark.parametrize("scale", [Fraction(2, 3), Fraction(5), Fraction(162_003, 10_000)])
def test_samples_fit_their_scale_and_not_one_10_percent_larger(scale):
    random = Random(1)
    samples = [laplace.sample_laplace(scale, random) for _ in range(SAMPLE_COUNT)]
    assert fits_distribution(samples, DiscreteLaplaceNoise(scale))
    assert not fits_distribution(samples, DiscreteLaplaceNoise(scale * Fraction(11, 10)))


def test_sample_noise_follows_specification_from_secure_source():
    assert isinstance(laplace.SECURE_RANDOM, SystemRandom)
    noise = DiscreteLaplaceNoise(Fraction(3, 2))
    assert fits_distribution(sample_noise(noise, 2000), noise)


def test_probabilities_sum_to_one_and_match_variance():
    values, noise = range(-400, 401), DiscreteLaplaceNoise(Fraction(7, 2))
    assert sum(map(noise.get_probability, values)) == pytest.approx(1)
    assert sum(n * n * noise.get_probability(n) for n in values) == pytest.approx(noise.variance)
