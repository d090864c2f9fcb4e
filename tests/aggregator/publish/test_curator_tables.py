"""`Curator.tables`, which applies the same noise and fit to true data."""

import numpy as np
import pandas as pd
import pytest

from aggregator.errors import InputError
from aggregator.noise.gaussian import DiscreteGaussianSampler, convert_release_epsilon
from aggregator.publish.hierarchy import Hierarchy
from simulations import BudgetExceeded, Curator

LEVELS = {"paid": [True, False], "town": ["a", "b", "nowhere"]}
PEOPLE = pd.DataFrame({"paid": [True] * 900 + [False] * 100, "town": ["a", "b"] * 500})


def test_curator_tables_are_consistent_and_spend_the_budget():
    """Each count is allowed over seven standard errors."""
    curator = Curator(3)
    table = pd.DataFrame(curator.tables(PEOPLE, LEVELS, epsilon=2))
    assert table["paid"].tolist() == ["all", True, False, *[True] * 3, *[False] * 3]
    counts = table["count"].to_numpy()
    assert counts[0] == 1000 == counts[1:3].sum() and counts.min() >= 0
    assert (counts[3:].reshape(2, 3).sum(axis=1) == counts[1:3]).all()
    assert counts[1:] == pytest.approx([900, 100, 450, 450, 0, 50, 50, 0], abs=60)
    with pytest.raises(BudgetExceeded):
        curator.tables(PEOPLE, LEVELS, epsilon=2)
    assert curator.spent == 2


def test_curator_tables_cost_rho_per_changed_record(monkeypatch):
    calls = []
    monkeypatch.setattr(
        DiscreteGaussianSampler, "add_noise", lambda noise, c: calls.append((noise, c.copy())) or c
    )
    changed = PEOPLE.copy()
    changed.loc[0] = False, "nowhere"
    for people in (PEOPLE, changed):
        Curator(2).tables(people, LEVELS, epsilon=2)
    pairs = zip(calls[:2], calls[2:], strict=True)
    cost = sum(
        int(np.square(a - b).sum()) / (2 * noise.sigma_squared) for (noise, a), (_, b) in pairs
    )
    assert 0.999 < cost / convert_release_epsilon(2) <= 1


def test_first_of_three_levels_gets_a_third_of_rho(monkeypatch):
    calls = []
    monkeypatch.setattr(
        DiscreteGaussianSampler,
        "add_noise",
        lambda noise, c: calls.append(noise.sigma_squared) or c,
    )
    Curator(2).tables(PEOPLE.assign(age=1), LEVELS | {"age": [1, 2]}, epsilon=2)
    assert float(1 / calls[0] / convert_release_epsilon(2)) == pytest.approx(1 / 3, rel=1e-3)


def test_shrinkage_lowers_error_and_keeps_outliers():
    random, hierarchy = np.random.default_rng(0), Hierarchy({"a": range(60), "b": range(12)})
    leaf_counts = random.poisson(np.outer(np.full(60, 50), 0.5 ** np.arange(1, 13))).ravel()
    leaf_counts[-1] = 100
    true = hierarchy.aggregate_leaves(leaf_counts)
    combined, noise = hierarchy.combine_levels(true + random.normal(0, 7, len(true)), [49] * 3)
    unshrunk, shrunk = (
        hierarchy.fit_integer_counts(combined),
        hierarchy.fit_integer_counts(combined, noise),
    )
    assert np.square(shrunk - true).sum() < np.square(unshrunk - true).sum() / 1.3
    assert shrunk[-1] == pytest.approx(100, abs=30)


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        ({"town": ["a"]}, "row 1: town holds 'b'; list it"),
        ({"town": ["a", "b", "a"]}, "twice"),
        ({"age": [1]}, "no column 'age'"),
        ({"town": []}, "combinations"),
        ({}, "must name columns"),
    ],
)
def test_invalid_levels_spend_no_budget(levels, message):
    curator = Curator(2)
    with pytest.raises(InputError, match=message):
        curator.tables(PEOPLE, levels, epsilon=1)
    assert curator.spent == 0
