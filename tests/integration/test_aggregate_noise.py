"""The noise specification and its accounting, against independent numerical results."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import binom, norm
from support.common import DAP_SETTINGS, MONTHLY, make_collection

from client_sdk.privacy.accounting import convert_epsilon_to_rho
from client_sdk.privacy.aggregate_noise import DiscreteGaussianNoise, DiscreteLaplaceNoise

MIXED_ATTRIBUTES = {
    "a": "",
    "b": {"any_of": ["x", "y"]},
    "c": {"choices": ["z", "x"]},
    "d": {"buckets": [1]},
    "e": {"range": [0, 1]},
}


def make_task(attributes, **settings):
    return make_collection(attributes, **DAP_SETTINGS | settings).task


@pytest.mark.parametrize(
    ("budget", "rho", "scale"), [(1, 0.01497, 113.2), (2, 0.05613, 58.5), (8, 0.73283, 16.2)]
)
def test_noise_scale_for_16_monthly_attributes(budget, rho, scale):
    assert round(float(convert_epsilon_to_rho(Fraction(budget))), 5) == rho
    assert round(float(make_task(16, budget=budget, **MONTHLY).noise.scale), 1) == scale


def test_once_collection_uses_smaller_of_pure_and_concentrated_noise():
    assert make_task(2, budget=1).noise == DiscreteLaplaceNoise(Fraction(2))
    assert make_task(200, budget=1).noise.scale < 82


@pytest.mark.parametrize("scale", [Fraction(1, 2), Fraction(2), Fraction(16)])
def test_laplace_rho_is_tight_bound_on_renyi_divergence(scale):
    values = np.arange(-3000, 3001)
    log_p, log_q = (-np.abs(values - shift) / float(scale) for shift in (0, 1))
    divergence_ratios = [
        (logsumexp(order * log_p + (1 - order) * log_q) - logsumexp(log_p)) / (order - 1) / order
        for order in [1.0001, 1.01, 1.5, 2, 5, 20, 200]
    ]
    rho = DiscreteLaplaceNoise(scale).rho
    assert 0.999 * rho < max(divergence_ratios) <= rho * (1 + 1e-8)


@pytest.mark.parametrize("scale", [Fraction(1, 2), Fraction(16)])
def test_laplace_variance_and_pure_epsilon_match_probabilities(scale):
    noise, values = DiscreteLaplaceNoise(scale), np.arange(-800, 801)
    probabilities = np.array([noise.get_probability(value) for value in values.tolist()])
    assert probabilities.sum() == pytest.approx(1)
    assert probabilities @ values**2 == pytest.approx(noise.variance)
    log_ratio = math.log(noise.get_probability(0) / noise.get_probability(3))
    assert noise.get_pure_epsilon(3) == pytest.approx(log_ratio)


@pytest.mark.parametrize(("draw_count", "confidence"), list(product([1, 2, 6], [0.95, 0.999])))
def test_laplace_critical_value_matches_convolution(draw_count, confidence):
    noise = DiscreteLaplaceNoise(Fraction(50))
    single = probabilities = np.array([noise.get_probability(n) for n in range(-1000, 1001)])
    for _ in range(draw_count - 1):
        probabilities = np.convolve(probabilities, single)
    quantile = np.searchsorted(probabilities.cumsum(), (1 + confidence) / 2) - 1000 * draw_count
    expected = quantile / math.sqrt(draw_count * noise.variance)
    assert noise.get_critical_value(draw_count, confidence) == pytest.approx(expected, rel=0.01)


def test_laplace_critical_value_is_at_least_normal():
    noise = DiscreteLaplaceNoise(Fraction(1))
    assert noise.get_critical_value(1, 0.5) == pytest.approx(norm.ppf(0.75))
    assert noise.get_critical_value(10**6, 0.95) == pytest.approx(norm.ppf(0.975), rel=0.01)


def compute_exact_delta(epsilon, draws):
    """Return δ at `epsilon`, given pairs of a scale b and a count of entries that change by 1.

    Each entry's privacy loss is ±1/b, so the total is a sum of binomial variables.
    """
    losses, probabilities = np.zeros(1), np.ones(1)
    for scale, count in draws:
        positives = np.arange(count + 1)
        losses = np.add.outer(losses, (2 * positives - count) / float(scale)).ravel()
        pmf = binom.pmf(positives, count, 1 / (1 + math.exp(-1 / scale)))
        probabilities = np.outer(probabilities, pmf).ravel()
    return probabilities @ -np.expm1(np.minimum(epsilon - losses, 0))


@pytest.mark.parametrize(("budget", "old_period_count"), list(product([0.5, 2, 8, 30], [0, 7, 23])))
def test_exact_loss_across_revisions_is_within_budget(budget, old_period_count):
    old, new = (make_task(table, budget=budget, **MONTHLY) for table in (3, MIXED_ATTRIBUTES))
    draws = [
        (old.noise.scale, old_period_count * old.sensitivity),
        (new.noise.scale, (24 - old_period_count) * new.sensitivity),
    ]
    assert compute_exact_delta(budget, draws) <= 1e-9
    # The check detects a scale that is a quarter too small.
    assert compute_exact_delta(budget, [(scale * 3 / 4, count) for scale, count in draws]) > 1e-9


GAUSSIAN_HELPER = DAP_SETTINGS["helper"] | {"noise": "gaussian"}


def test_gaussian_noise_has_half_the_variance_at_the_same_rho():
    laplace = make_task(16, **MONTHLY).noise
    gaussian = make_task(16, helper=GAUSSIAN_HELPER, **MONTHLY).noise
    assert gaussian.variance == pytest.approx(laplace.variance / 2, rel=2e-3)
    assert 1 - 1e-5 < gaussian.rho * 16 * 24 / convert_epsilon_to_rho(Fraction(8)) <= 1


@pytest.mark.parametrize(
    ("attribute_count", "expected"), [(2, DiscreteLaplaceNoise), (200, DiscreteGaussianNoise)]
)
def test_once_collection_keeps_laplace_noise_if_smaller(attribute_count, expected):
    task = make_task(attribute_count, helper=GAUSSIAN_HELPER)
    assert type(task.noise) is expected and task.is_pure == (expected is DiscreteLaplaceNoise)
    assert task.noise.variance <= make_task(attribute_count).noise.variance


@pytest.mark.parametrize("sigma_squared", [Fraction(1, 10), Fraction(3999, 1000), Fraction(4), 500])
def test_gaussian_specification_matches_probabilities(sigma_squared):
    noise, values = DiscreteGaussianNoise(Fraction(sigma_squared)), np.arange(-400, 401)
    probabilities = np.array([noise.get_probability(value) for value in values.tolist()])
    assert probabilities.sum() == pytest.approx(1, rel=1e-12)
    assert probabilities @ values**2 == pytest.approx(noise.variance, rel=1e-12)
    log_p, log_q = (-((values - shift) ** 2) / (2 * float(sigma_squared)) for shift in (0, 1))
    divergence_ratios = [
        (logsumexp(order * log_p + (1 - order) * log_q) - logsumexp(log_p)) / (order - 1) / order
        for order in [1.01, 1.5, 2, 5, 20]
    ]
    assert max(divergence_ratios) == pytest.approx(float(noise.rho), rel=1e-8)
