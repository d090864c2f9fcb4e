"""Bias and coverage of intervals, mostly by exact summation over every outcome."""

import numpy as np
import pytest
from scipy.stats import beta, binom
from support.common import make_collection

from aggregator.errors import InputError
from aggregator.estimation.estimator import (
    ReportCounts,
    estimate_attributes,
    estimate_segment_proportions,
    estimate_survey,
)
from aggregator.inference.intervals import (
    compute_beta_quantile,
    compute_device_count_interval,
    compute_fieller_interval,
)


def enumerate_binomial(n, probability):
    """Return the outcomes outside the 1e-13 tails, and their probabilities."""
    low, high = binom.ppf([1e-13, 1 - 1e-13], n, probability)
    yes = np.arange(low, high + 1, dtype=int)
    return yes, binom.pmf(yes, n, probability)


def make_counts(collection, n, yes, weight=1):
    return ReportCounts.from_table(collection, np.stack([n - yes, yes], axis=1), weight)


def get_yes_probability(collection, rate):
    return collection.p * rate + (1 - collection.p) / 2


def compute_coverage(result, probabilities, truth):
    return probabilities @ (
        (result.low[:, 0] <= truth + 1e-12) & (truth - 1e-12 <= result.high[:, 0])
    )


@pytest.mark.parametrize("rate", [0, 0.01, 0.5, 1])
@pytest.mark.parametrize("n", [10, 100, 1000, 100_000])
def test_estimate_is_unbiased_and_interval_covers(rate, n):
    for p, confidence in [(0.2, 0.95), (0.75, 0.95), (0.75, 0.99), (0.99, 0.8)]:
        collection = make_collection(1, p=p)
        yes, probabilities = enumerate_binomial(n, get_yes_probability(collection, rate))
        [result] = estimate_attributes(
            collection.attributes, [make_counts(collection, n, yes)], len(yes), confidence
        )
        assert probabilities @ result.unbiased[:, 0] == pytest.approx(rate, abs=1e-9)
        assert compute_coverage(result, probabilities, rate) >= confidence
        assert (result.low <= result.estimate).all() and (result.estimate <= result.high).all()
        assert result.low.min() >= 0 and result.high.max() <= 1
        assert probabilities @ result.suspect[:, 0] < 1e-8


def test_interval_equals_clopper_pearson_with_equal_weights():
    collection, yes = make_collection(1, p=0.75), np.arange(3, 38)
    [result] = estimate_attributes(
        collection.attributes, [make_counts(collection, 40, yes, weight=7)], len(yes)
    )
    bounds = beta.ppf(0.025, yes, 41 - yes), beta.ppf(0.975, yes + 1, 40 - yes)
    for actual, expected in zip((result.low, result.high), bounds, strict=True):
        assert actual[:, 0] == pytest.approx(np.clip((expected - 0.125) / 0.75, 0, 1), abs=1e-9)


def estimate_mixed_weights(epsilon, weight, light_rate, heavy_rate):
    collection = make_collection(1, epsilon=epsilon)
    (a, light), (b, heavy) = (
        enumerate_binomial(500, get_yes_probability(collection, light_rate)),
        enumerate_binomial(10, get_yes_probability(collection, heavy_rate)),
    )
    parts = [
        make_counts(collection, 500, np.repeat(a, len(b))),
        make_counts(collection, 10, np.tile(b, len(a)), weight),
    ]
    [result] = estimate_attributes(collection.attributes, parts, len(a) * len(b))
    truth = (500 * light_rate + 10 * weight * heavy_rate) / (500 + 10 * weight)
    return result, np.outer(light, heavy).ravel(), truth


@pytest.mark.parametrize("epsilon", [0.5, 2, 8])
@pytest.mark.parametrize("weight", [2, 16, 100, 1000])
def test_interval_covers_with_unequal_weights(epsilon, weight):
    for rates in [(0, 0), (0.02, 0.02), (0.3, 0.3), (0.5, 0.5), (0.05, 0.6), (0.9, 0.1), (0, 1)]:
        result, probabilities, truth = estimate_mixed_weights(epsilon, weight, *rates)
        assert probabilities @ result.unbiased[:, 0] == pytest.approx(truth, abs=1e-9)
        assert compute_coverage(result, probabilities, truth) >= 0.95


def test_wald_interval_undercovers_with_unequal_weights():
    result, probabilities, truth = estimate_mixed_weights(8, 100, 0.2, 0.2)
    assert probabilities @ (abs(result.unbiased - truth) <= 1.96 * result.stderr)[:, 0] < 0.9


@pytest.mark.parametrize("rates", [(0.02, 0.02), (0.5, 0.5), (0.1, 0.8)])
def test_interval_approaches_wald_with_large_counts(rates):
    collection, sizes, weights = make_collection(1, epsilon=2), np.array([500_000, 10_000]), [1, 50]
    yes = np.rint(sizes * get_yes_probability(collection, np.array(rates))).astype(int)
    parts = [make_counts(collection, sizes[n], yes[n : n + 1], weights[n]) for n in (0, 1)]
    [result] = estimate_attributes(collection.attributes, parts)
    answers = np.concatenate([np.arange(n) < y for n, y in zip(sizes, yes, strict=True)])
    weight = np.repeat(weights, sizes)
    wald = np.linalg.norm(weight * (answers - np.average(answers, weights=weight))) / weight.sum()
    assert (result.high - result.low).item() <= 1.01 * 2 * 1.96 * wald / collection.p


def test_impossible_counts_are_suspect():
    collection, yes = make_collection(1, p=0.75), np.array([0, 125, 500, 875, 1000])
    [result] = estimate_attributes(
        collection.attributes, [make_counts(collection, 1000, yes)], len(yes)
    )
    assert result.suspect[:, 0].tolist() == [True, False, False, False, True]


def test_interval_is_precise_with_trillion_reports():
    collection = make_collection(1, p=0.75)
    [result] = estimate_attributes(
        collection.attributes, [make_counts(collection, 10**12, np.array([5 * 10**11]))]
    )
    assert (result.high - 0.5).item() == pytest.approx(1.96 * 0.5e-6 / 0.75, rel=1e-2)


@pytest.mark.parametrize("quantile", [0.0005, 0.025, 0.5, 0.975, 0.9995])
def test_beta_quantile_matches_scipy(quantile):
    a, b = np.meshgrid(*[[3.0, 4999, 5000, 1e5, 1e8]] * 2)
    error = compute_beta_quantile(a, b, quantile) - beta.ppf(quantile, a, b)
    assert (abs(error) < 1e-4 * beta.std(a, b)).all()


@pytest.mark.parametrize(("active", "weight"), [(40, 6), (5000, 24), (100, 1)])
def test_device_count_interval_covers(active, weight):
    reports, probabilities = enumerate_binomial(active, 1 / weight)
    low, high = np.array([compute_device_count_interval(n, weight, 0.95) for n in reports]).T
    assert probabilities @ ((low <= active) & (active <= high)) == pytest.approx(0.97, abs=0.031)


def test_interval_covers_when_revision_rarely_samples_attribute():
    """All of 500 devices at rate 0.1 report it, and each of 150 at 0.6 with probability 1/128."""
    light, heavy = make_collection(2, epsilon=2), make_collection(256, epsilon=2)
    (a, light_probabilities), answer_counts = (
        enumerate_binomial(500, get_yes_probability(light, 0.1)),
        np.arange(8),
    )
    covered = 0
    for n, probability in zip(answer_counts, binom.pmf(answer_counts, 150, 1 / 128), strict=True):
        b = np.arange(n + 1)
        yes = np.tile(b, len(a))
        table = np.stack([n - yes, yes, np.full_like(yes, 150)], axis=1)
        parts = [
            make_counts(light, 500, np.repeat(a, n + 1)),
            ReportCounts.from_table(heavy, table),
        ]
        result = estimate_attributes(light.attributes, parts, len(yes))[0]
        probabilities = np.outer(
            light_probabilities, binom.pmf(b, n, get_yes_probability(heavy, 0.6))
        ).ravel()
        covered += probability * compute_coverage(result, probabilities, (50 + 90) / 650)
    assert covered >= 0.95


@pytest.mark.parametrize(("n", "yes"), [(1000, 100), (1000, 0), (1000, 1000), (4, 0), (1, 1)])
def test_stderr_and_interval_width_are_positive(n, yes):
    collection = make_collection(1, p=0.75)
    [result] = estimate_attributes(
        collection.attributes, [make_counts(collection, n, np.array([yes]))]
    )
    min_stderr = np.sqrt(0.875 * 0.125 / n) / 0.75
    assert result.stderr.item() >= min_stderr - 1e-12
    assert (result.high - result.low).item() >= min_stderr - 1e-12
    assert result.misfit.item() == (n == 1000)


@pytest.mark.parametrize(
    "probabilities", [(0.7, 0.3), (0.3, 0.7), (5 / 6, 1 / 6), (1, 0.5), (0.5, 0)]
)
@pytest.mark.parametrize("rate", [0, 0.3, 1])
def test_survey_estimate_is_unbiased_and_interval_covers(probabilities, rate):
    yes = np.arange(61)
    weights = binom.pmf(yes, 60, probabilities[1] + (probabilities[0] - probabilities[1]) * rate)
    result = estimate_survey("q", np.stack([60 - yes, yes], axis=1), probabilities)
    assert weights @ result.unbiased[:, 0] == pytest.approx(rate, abs=1e-9)
    assert compute_coverage(result, weights, rate) >= 0.95
    assert (result.stderr > 0).all() and (result.high > result.low).all()


@pytest.mark.parametrize("probabilities", [(0.5, 0.5), (1.2, 0.1), (float("nan"), 0)])
def test_survey_rejects_invalid_probabilities(probabilities):
    with pytest.raises(InputError, match="two probabilities"):
        estimate_survey("q", np.array([[1, 1]]), probabilities)


@pytest.mark.parametrize("weight", [2, 3, 24])
@pytest.mark.parametrize(("matching_count", "other_count"), [(3, 400), (30, 30), (200, 900)])
def test_segment_interval_covers_finite_population(weight, matching_count, other_count):
    (a, probabilities), (b, other_probabilities) = (
        enumerate_binomial(matching_count, 1 / weight),
        enumerate_binomial(other_count, 1 / weight),
    )
    n = np.stack([np.repeat(a, len(b)), np.tile(b, len(a))], axis=1)
    group, value_index = np.indices(n.shape).reshape(2, -1)
    table = np.array([group, value_index, n.ravel(), np.full(n.size, weight)])
    result = estimate_segment_proportions("os", ["linux"], table, len(n), 0.95)
    weights = np.outer(probabilities, other_probabilities).ravel() * n.any(axis=1)
    assert (
        compute_coverage(
            result, weights / weights.sum(), matching_count / (matching_count + other_count)
        )
        >= 0.945
    )


def test_segment_proportion_is_exact_without_pacing():
    result = estimate_segment_proportions(
        "os", ["linux"], np.array([[0, 0], [0, 1], [30, 10], [1, 1]]), 1, 0.95
    )
    assert result.low == result.estimate == result.high == 0.75


@pytest.mark.parametrize("weight", [1, 6])
def test_pooled_interval_covers_repeatedly_reporting_devices(weight):
    """2,000 devices have fixed traits, and report on one period in each of four sampling windows.

    Seeded. With random seeds the false-failure rate is under 1e-6.
    """
    collection, rng, trial_count = make_collection(1, epsilon=6), np.random.default_rng(1), 1000

    def make_coverage_function(traits):
        used = traits[..., None] & (rng.random((2000, 4)) < 0.9)
        # With pacing, the sampled period represents the others in its window.
        observed = (
            used if weight == 1 else traits[..., None] & (rng.random((trial_count, 2000, 4)) < 0.9)
        )
        true_yes = np.broadcast_to(observed.sum(axis=(-2, -1)), trial_count)
        true_positive = get_yes_probability(collection, 1)
        yes = rng.binomial(true_yes, true_positive) + rng.binomial(
            8000 - true_yes, 1 - true_positive
        )
        [result] = estimate_attributes(
            collection.attributes, [make_counts(collection, 8000, yes, weight)], trial_count
        )
        return lambda truth: compute_coverage(result, np.ones(trial_count), truth)

    traits, min_covered = np.arange(2000) < 800, binom.ppf(1e-6, trial_count, 0.95)
    assert make_coverage_function(traits)(0.4 * 0.9) >= min_covered
    # The intervals do not cover a superpopulation from which the devices are sampled.
    assert (
        make_coverage_function(rng.random((trial_count, 2000)) < 0.4)(0.4 * 0.9)
        < 0.85 * trial_count
    )


@pytest.mark.parametrize("ratio", [0, 0.3, 1])
@pytest.mark.parametrize(("denominator", "max_coverage"), [(2, 1), (50, 0.98)])
def test_fieller_interval_covers(ratio, denominator, max_coverage):
    """Seeded. The 0.005 tolerance is 7 standard errors. The denominator includes the numerator."""
    rng = np.random.default_rng(0)
    numerator, rest = rng.normal(
        [[ratio * denominator], [(1 - ratio) * denominator]], 1, (2, 10**5)
    )
    variances = np.full((3, 1), [[1], [1], [2]])
    low, high = compute_fieller_interval(numerator, numerator + rest, *variances, 0.95)
    assert 0.945 <= ((low <= ratio) & (ratio <= high)).mean() <= max_coverage
    assert ((low >= 0) & (low < high) & (high <= 1)).all()
