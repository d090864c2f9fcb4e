import math

import numpy as np
import pytest
from support.simulations import compute_z_threshold

from aggregator.errors import InputError
from simulations import BudgetExceeded, Curator, Laplace


@pytest.mark.parametrize(("epsilon", "scale"), [(0.5, 2), (0.2, 5), (0.1, 10)])
def test_laplace_scale_is_sensitivity_over_epsilon(epsilon, scale):
    assert Laplace(1, epsilon).scale == scale
    assert Curator(1).count([True, False], epsilon=epsilon).scale == scale


def test_laplace_max_likelihood_ratio():
    noise = Laplace(1, 0.5).noise
    assert (
        round(
            max(noise.get_probability(n) / noise.get_probability(n + 1) for n in range(-50, 50)), 4
        )
        == 1.6487
    )
    assert sum(map(noise.get_probability, range(-99, 99))) == pytest.approx(1)
    assert sum(n * n * noise.get_probability(n) for n in range(-99, 99)) == pytest.approx(
        noise.variance
    )


@pytest.mark.parametrize(("sensitivity", "epsilon"), [(1, 0.5), (1, 1.7), (3, 0.7)])
def test_laplace_draws_follow_probabilities(sensitivity, epsilon):
    mechanism, count = Laplace(sensitivity, epsilon), 20_000
    draws = [mechanism.draw() for _ in range(count)]
    assert {type(draw) for draw in draws} == {int}

    def matches_draws(claimed):
        probabilities = np.array([claimed.noise.get_probability(n) for n in range(-3, 4)])
        errors = np.array([draws.count(n) / count for n in range(-3, 4)]) - probabilities
        return (np.abs(errors) < compute_z_threshold(7) * np.sqrt(probabilities / count)).all()

    assert matches_draws(mechanism) and not matches_draws(Laplace(sensitivity, epsilon * 1.4))


def test_curator_sensitivities():
    curator = Curator(10)
    assert curator.count([1, 0], epsilon=1).sensitivity == 1
    assert curator.sum([50], 0, 100, epsilon=0.5)[1:] == (100, 200)
    assert curator.sum([5], -10, 10, epsilon=1)[1:] == (20, 20)
    assert curator.mean([5] * 40, -10, 10, epsilon=1)[1:] == (0.5, 0.5)


def test_curator_clips_values_and_tolerates_missing_ones():
    curator, values = Curator(1e9), [1e300, -math.inf, 2.5, math.nan, None]
    assert curator.sum(values, -10, 10, epsilon=1e8).value == pytest.approx(-17.5, abs=1e-4)
    assert curator.mean(values, -10, 10, epsilon=1e8).value == pytest.approx(-3.5, abs=1e-4)
    assert curator.count([True, 1, 0, None, math.nan], epsilon=1e8).value == 2


def test_curator_sum_noise_has_stated_scale():
    curator, count = Curator(10_000), 4000
    errors = [abs(curator.sum([3], -10, 10, epsilon=0.5).value - 3) for _ in range(count)]
    assert np.mean(errors) == pytest.approx(40, rel=1.1 * compute_z_threshold(1) / math.sqrt(count))


def test_curator_refuses_query_over_budget():
    curator = Curator(0.8)
    for _ in range(2):
        curator.count([1], epsilon=0.3)
    assert (curator.spent, curator.remaining) == (0.6, 0.2)
    with pytest.raises(BudgetExceeded, match=r"only 0\.2 is left"):
        curator.count([1], epsilon=0.3)
    curator.mean([1], 0, 1, epsilon=0.2)
    assert curator.remaining == 0


@pytest.mark.parametrize(
    "query",
    [
        *(lambda c, e=e: c.count([1], epsilon=e) for e in (0, -1, math.nan, math.inf)),
        lambda c: c.count(["yes"], epsilon=1),
        lambda c: c.count([[1, 1]], epsilon=1),
        lambda c: c.sum([1], 5, 5, epsilon=1),
        lambda c: c.sum([1], 0, math.inf, epsilon=1),
        lambda c: c.mean([], 0, 1, epsilon=1),
    ],
)
def test_curator_invalid_query_spends_nothing(query):
    with pytest.raises(InputError):
        query(curator := Curator(5))
    assert curator.spent == 0
