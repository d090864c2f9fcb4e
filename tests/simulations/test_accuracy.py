import math

import numpy as np
import pytest
from support.common import make_collection
from support.simulations import (
    CLIPPED_LABELS,
    COUNTRY,
    LABELS,
    RATING,
    SURVEY_ATTRIBUTES,
    THEME,
    TOOL_ATTRIBUTES,
    compute_z_threshold,
    make_paced_settings,
)

from aggregator.attribute_types import AttributeDecoder
from aggregator.errors import InputError
from simulations import Odds, compare, from_csv, from_table, made_up, simulate, with_helper

TRIAL_COUNT = 2000
# Bounds on an RMS error and on a coverage, valid even if all rows are perfectly correlated.
TOLERANCE = compute_z_threshold(20) * math.sqrt(0.5 / TRIAL_COUNT)
MIN_COVERAGE = 0.95 - compute_z_threshold(20) * math.sqrt(0.05 * 0.95 / TRIAL_COUNT)


def simulate_at(population, epsilon, **options):
    return simulate(population, [Odds("epsilon", epsilon)], seed=1, **options).results[0]


def assert_matches_theory(population, epsilon, devices):
    result = simulate_at(population, epsilon, devices=devices, trials=TRIAL_COUNT)
    for row in result.get_attribute_rows():
        max_bias = 2 * compute_z_threshold(20) * row["error"] / math.sqrt(TRIAL_COUNT)
        assert row["error"] == pytest.approx(row["theory"], rel=TOLERANCE), row
        assert abs(row["bias"]) < max_bias, row
        assert row["coverage"] > MIN_COVERAGE, row


@pytest.mark.parametrize("devices", [None, 10**9])
@pytest.mark.parametrize("keys", [{"epsilon": 2.0}, {"epsilon": 9.0}, make_paced_settings(2.0, 4)])
def test_simulate_matches_theory(keys, devices):
    attributes = {"a": "A", "b": "B", "theme": THEME, "rating": RATING}
    attributes |= {"country": COUNTRY} if devices else {}
    population = made_up(make_collection(attributes, **keys), 20_000, seed=1)
    assert_matches_theory(population, keys["epsilon"], devices)


@pytest.mark.parametrize(
    ("epsilon", "helper", "devices"),
    [(1.0, False, 10**6), (3.0, False, None), (0.2, True, None), (0.05, True, 10**6)],
)
def test_simulate_matches_theory_for_labels_buckets_weights_and_dap(epsilon, helper, devices):
    collection = make_collection(
        TOOL_ATTRIBUTES | {"theme": THEME | {"weight": 2}}, epsilon=epsilon
    )
    population = made_up(with_helper(collection) if helper else collection, 200_000, seed=1)
    assert_matches_theory(population, epsilon, devices)


@pytest.mark.parametrize("devices", [None, 50_000])
@pytest.mark.parametrize(("epsilon", "helper"), [(0.5, False), (4, False), (12, False), (1, True)])
def test_simulate_matches_theory_for_max_labels(epsilon, helper, devices):
    collection = make_collection({"x": CLIPPED_LABELS}, epsilon=epsilon)
    population = made_up(with_helper(collection) if helper else collection, 20_000, seed=1)
    assert_matches_theory(population, epsilon, devices)


def test_simulate_ignores_unsampled_labels():
    population = made_up(make_collection({"x": LABELS}, epsilon=1), 1000, seed=1)
    result = simulate_at(population, 1, devices=20, trials=200)
    assert np.isnan(result.attributes[0].errors[:, 1:]).any()
    assert result.error > 0.5 and result.coverage > 0.95


def test_simulate_detects_a_biased_estimator(monkeypatch):
    # Only the estimator is affected: counts are sampled with the mechanism's own p.
    monkeypatch.setattr(AttributeDecoder, "positive_probabilities", (0.9, 0.1))
    result = simulate_at(made_up(make_collection(1), 20_000, seed=1), 1, trials=200)
    assert result.coverage < 0.1 and result.bias > 5 * result.theory


def test_simulate_against_own_rates_excludes_sampling_error():
    population = from_table(make_collection(1), {"a000": [0, 1] * 5000})
    fixed, resampled = (simulate_at(population, 8, devices=devices) for devices in (None, 10_000))
    assert resampled.error == pytest.approx(0.005, rel=TOLERANCE)
    assert fixed.error < resampled.error / 10


def test_simulate_text_without_candidates_matches_theory():
    collection = make_collection({"word": {"text": True}}, epsilon=2)
    words = [f"w{number}" for number in range(50) for _ in range(100 + number)]
    result = simulate_at(from_table(collection, {"word": words}), 2, trials=100)
    assert result.attributes[0].estimand.rows[0] == "w49"
    tolerance = compute_z_threshold(1) * math.sqrt(0.5 / 1000)
    assert result.error == pytest.approx(result.theory, rel=tolerance)


@pytest.mark.parametrize(
    ("name", "gains"), [("nltcs", [1, 2.5, 10]), ("msweb", [1, 1.9, 6])], ids=["nltcs", "msweb"]
)
@pytest.mark.slow
def test_compare_gains_on_real_data(data, name, gains):
    population = from_csv(data / f"{name}.csv.gz", Odds("epsilon", 1))
    simulation = simulate(population, [Odds("epsilon", e) for e in (1, 4, 8)], seed=1)
    assert simulation.against == "own"
    # Each gain rests on 20,000 errors a side, so 12% is over six deviations.
    assert [row["gain"] for row in compare(simulation, seed=2)] == pytest.approx(gains, rel=0.12)


def test_compare_gains_on_synthetic_data():
    population = made_up(make_collection(16, epsilon=4), 20_000, seed=1)
    (row,) = compare(simulate(population, [Odds("epsilon", 4)], seed=1), seed=2)
    assert 20_000 * row["error"] ** 2 == pytest.approx(1.255, rel=0.08)
    assert 20_000 * row["one"] ** 2 == pytest.approx(3.17, rel=0.08)
    assert row["split"] > row["one"]


@pytest.mark.parametrize(("devices", "margin"), [(50_000, 0.02), (150, 0.3)])
def test_simulate_selects_most_private_sufficient_setting(devices, margin):
    population = made_up(make_collection(4), 5000, seed=1)
    simulation = simulate(population, devices=devices, margin=margin, trials=200, seed=1)
    assert 0.93 * margin < simulation.best.margin <= margin
    more_private = [r for r in simulation.results if r.epsilon < simulation.best.epsilon]
    assert all(result.margin > margin for result in more_private)


def test_simulate_with_one_device_meets_no_margin():
    population = made_up(make_collection(SURVEY_ATTRIBUTES, epsilon=1), 100, seed=1)
    simulation = simulate(population, [Odds("epsilon", 1)], devices=1, margin=0.2, trials=4, seed=1)
    assert simulation.best is None and simulation.results[0].margin > 0.5


def test_simulate_is_reproducible_with_a_seed():
    population = made_up(make_collection(2), 1000, seed=1)
    first, repeated, other = (
        simulate(population, trials=20, seed=seed).to_dict() for seed in (1, 1, 2)
    )
    assert first == repeated != other


def test_simulate_rejects_invalid_arguments():
    population = made_up(make_collection(SURVEY_ATTRIBUTES, epsilon=1), 100)
    for options, message in [
        ({"sweep": [Odds("p", 0.5)]}, "use epsilon"),
        ({"trials": 0}, "trials must"),
        ({"trials": 10**9}, "trials must"),
        ({"devices": 0}, "whole number"),
        ({"margin": math.nan}, "margin must"),
    ]:
        with pytest.raises(InputError, match=message):
            simulate(population, **options)
