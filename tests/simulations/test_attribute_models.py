"""Simulated counts and noise must have the same distribution as the real samplers' output."""

from fractions import Fraction

import numpy as np
import pytest
from support.common import make_collection
from support.simulations import (
    CLIPPED_LABELS,
    HOME,
    LABELS,
    RATING,
    SECONDS,
    STARS,
    THEME,
    compute_z_threshold,
)

from aggregator.noise.sampling import sample_noise
from aggregator.noise.simulated import simulate_noise_sums
from aggregator.noise.vectorized import randomize_codes
from client_sdk.privacy.aggregate_noise import DiscreteGaussianNoise, DiscreteLaplaceNoise
from simulations import from_table, with_helper
from simulations.attribute_models import AnswerDistribution, get_attribute_model

TRIAL_COUNT = 4000
CASES = [
    ({"x": "X", "y": "Y", "z": "Z"}, 1, [1, 1, 0, 0, 0] * 4),
    ({"x": THEME, "y": THEME}, 2, ["dark"] * 15 + ["auto"] * 5),
    ({"x": {"choices": list("abcdefghij")}}, 1, [*"aaaaaaaaaaaccccjjjj", "other"]),
    ({"x": {"choices": list("abcdefghij")}, "y": "Y"}, 0.3, list("bbbbbbbbbbbbbbbbbbbe")),
    ({"x": RATING}, 4, [-10, -3.3, 0.1, 7, 10] * 4),
    ({"x": STARS, "y": {"weight": 3}}, 2, [None, None, 9, 9.5, 0] * 4),
    ({"x": SECONDS}, 0.7, [None, 0.2, 0.2, 5, 50] * 4),
]


def sample_real_counts(population, resample, rng):
    """Return attribute x's counters in each trial, from the vectorized mechanisms."""
    size, attribute = len(population), population.collection.attributes["x"]
    rows = np.tile(np.arange(size), TRIAL_COUNT)
    rows = rng.integers(size, size=len(rows)) if resample else rows
    codes = {name: column[rows] for name, column in population.codes.items()}
    noisy = randomize_codes(population.collection, codes, rng.bytes)["x"]
    counts = np.zeros((TRIAL_COUNT, attribute.counter_count), int)
    np.add.at(counts, (np.flatnonzero(noisy.is_sampled)[:, None] // size, noisy.counters), 1)
    return counts


def compute_discrepancy(first, second):
    """Return the largest z-score among means and covariances, divided by its threshold."""
    center = np.vstack([first, second]).mean(axis=0)
    a, b = (
        np.hstack([t, (t[:, :, None] * t[:, None, :]).reshape(len(t), -1)])
        for t in (first - center, second - center)
    )
    z_scores = np.abs(a.mean(0) - b.mean(0)) / np.sqrt((a.var(0) + b.var(0)) / len(a))
    return z_scores.max() / compute_z_threshold(len(z_scores))


@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize(("attributes", "epsilon", "values"), CASES)
def test_sample_counts_matches_mechanism(attributes, epsilon, values, resample):
    collection, rng = make_collection(attributes, epsilon=epsilon), np.random.default_rng(1)
    table = {n: values if entry == attributes["x"] else [0] * 20 for n, entry in attributes.items()}
    population = from_table(collection, table)
    distribution = AnswerDistribution.from_population(population, "x", 20 if resample else None)
    model = get_attribute_model(collection.attributes["x"])
    probability = collection.get_sampling_probability("x")
    expected = sample_real_counts(population, resample, rng)
    actual = model.sample_counts(distribution, probability, TRIAL_COUNT, rng)
    assert not (actual.sum(axis=1) % model.decoder.counters_per_answer).any()
    assert compute_discrepancy(expected, actual) < 1
    biased = model.sample_counts(distribution, probability * 0.9, TRIAL_COUNT, rng)
    assert compute_discrepancy(expected, biased) > 1


@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize("use_helper", [False, True])
def test_sample_counts_matches_mechanism_for_each_label(use_helper, resample):
    collection, rng = make_collection({"x": LABELS}, epsilon=2), np.random.default_rng(1)
    collection = with_helper(collection) if use_helper else collection
    population = from_table(collection, {"x": ["label1|label2", "label1", "", "label1"] * 5})
    distribution = AnswerDistribution.from_population(population, "x", 20 if resample else None)
    expected = sample_real_counts(population, resample, rng)
    actual = get_attribute_model(collection.attributes["x"]).sample_counts(
        distribution, collection.get_sampling_probability("x"), TRIAL_COUNT, rng, 20 * use_helper
    )
    for label in (slice(start, start + 2) for start in range(0, 8, 2)):
        # The threshold is raised for the four comparisons.
        assert compute_discrepancy(expected[:, label], actual[:, label]) < 1.1
    assert compute_discrepancy(expected[:, :4], actual[:, 2:6]) > 1


@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize("use_helper", [False, True])
def test_sample_counts_matches_mechanism_for_clipped_labels(use_helper, resample):
    collection, rng = make_collection({"x": CLIPPED_LABELS}, epsilon=2), np.random.default_rng(1)
    collection = with_helper(collection) if use_helper else collection
    population = from_table(collection, {"x": ["label1|label2|label3", "label1", "", "label4"] * 5})
    distribution = AnswerDistribution.from_population(population, "x", 20 if resample else None)
    expected = sample_real_counts(population, resample, rng)
    model = get_attribute_model(collection.attributes["x"])
    actual = model.sample_counts(distribution, 1, TRIAL_COUNT, rng)
    assert (actual.sum(axis=1) == expected.sum(axis=1)).all()
    counters = [
        model.decoder.get_score_vector(row)[0] for row in ("label1", "label2", "(truncated)")
    ]
    for counter in counters:  # The threshold is raised for the three comparisons.
        assert compute_discrepancy(expected[:, counter], actual[:, counter]) < 1.1
    assert compute_discrepancy(expected[:, counters[0]], actual[:, counters[1]]) > 1.1


def test_sample_counts_matches_mechanism_for_sketch():
    collection, rng = (
        with_helper(make_collection({"x": HOME}, epsilon=1), p=0.6),
        np.random.default_rng(1),
    )
    population = from_table(collection, {"x": ["a.org", "a.org", "b.org", ""] * 5})
    model = get_attribute_model(collection.attributes["x"])
    counters = [*model.get_truthful_counters("a.org"), *model.get_truthful_counters("")]
    expected = sample_real_counts(population, False, rng)[:, counters]
    distribution = AnswerDistribution.from_population(population, "x")
    for probability, matches in ((1, True), (0.9, False)):
        actual = model.sample_counts(distribution, probability, TRIAL_COUNT, rng)[:, counters]
        assert (compute_discrepancy(expected, actual) < 1) == matches


@pytest.mark.parametrize("noise_class", [DiscreteLaplaceNoise, DiscreteGaussianNoise])
@pytest.mark.parametrize("parameter", [Fraction(3, 2), Fraction(50_000)], ids=["exact", "binned"])
def test_simulate_noise_sums_matches_exact_sampler(noise_class, parameter):
    noise, rng, shape = noise_class(parameter), np.random.default_rng(1), (TRIAL_COUNT, 1)
    expected = np.reshape(sample_noise(noise, 2 * TRIAL_COUNT), (2, *shape)).sum(axis=0)
    assert compute_discrepancy(expected, simulate_noise_sums(noise, 2, shape, rng)) < 1
    assert compute_discrepancy(expected, simulate_noise_sums(noise, 1, shape, rng)) > 1


@pytest.mark.parametrize("resample_size", [None, 5000, 10**9])
def test_sample_counts_of_text_follow_collision_probabilities(resample_size):
    collection = make_collection({"x": HOME}, epsilon=1)
    population = from_table(collection, {"x": ["a.org"] * 1500 + ["z"] * 3500})
    distribution = AnswerDistribution.from_population(population, "x", resample_size)
    model = get_attribute_model(collection.attributes["x"])
    counts = model.sample_counts(distribution, 1, 20, np.random.default_rng(1))
    assert set(counts.sum(axis=1)) == {resample_size or 5000}
    true_positive, false_positive = model.decoder.positive_probabilities
    target, other = map(model.get_truthful_counters, ("a.org", "z"))
    collision_rate, p = np.mean(target == other), collection.attributes["x"].mechanism.p
    expected = 0.3 * true_positive + 0.7 * (p * collision_rate + (1 - p) * false_positive)
    tolerance = compute_z_threshold(1) * 0.5 / np.sqrt(counts.sum())
    assert counts[:, target].sum() / counts.sum() == pytest.approx(expected, abs=tolerance)
