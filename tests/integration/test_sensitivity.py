"""Exhaustive small cases of the sensitivity, on the vectors that the real randomizer outputs.

Two histories are compared under the same random draws, as in the proof in docs/privacy.md.
"""

import os
import random
from itertools import combinations, product

import numpy as np
import pytest
from support.common import DAP_SETTINGS, make_collection

from client_sdk.privacy import calibration
from client_sdk.privacy.accounting import convert_epsilon_to_rho

SETTINGS = DAP_SETTINGS | {"period": "month", "starts": "2027-01-01", "ends": "2027-04-30"}
SETTINGS["helper"] = DAP_SETTINGS["helper"] | {"noise": "gaussian"}
SEEDS = range(12)


@pytest.fixture(autouse=True)
def disable_padding(monkeypatch):
    monkeypatch.setattr(calibration, "PADDING_MULTIPLE", 1)


def list_subsets(labels):
    return [subset for size in range(len(labels) + 1) for subset in combinations(labels, size)]


def encode_vectors(collection, inputs, seed):
    """Return the measurement of each input, all under the same random draws."""
    vectors = []
    for values in inputs:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "urandom", random.Random(seed).randbytes)
            counters = collection.get_counter_indexes(collection.randomize(values))
        vectors.append(collection.task.encode_measurement(counters))
    return np.array(vectors, np.int8)


def compute_max_squared_distance(vectors):
    vectors = vectors[:, vectors.any(axis=0)].astype(float)
    products = vectors @ vectors.T
    return (products.diagonal()[:, None] + products.diagonal() - 2 * products).max()


@pytest.mark.parametrize(("max_labels", "expected"), [(1, 3), (2, 5), (3, 7), (4, 7)])
def test_max_labels_sensitivity_bounds_every_pair_of_sets(max_labels, expected):
    table = {"any_of": list("abcde"), "max_labels": max_labels}
    collection = make_collection({"x": table}, **SETTINGS)
    inputs = [{"x": subset} for subset in list_subsets([*"abcde", "unlisted"])]
    distance = max(
        compute_max_squared_distance(encode_vectors(collection, inputs, seed)) for seed in SEEDS
    )
    assert distance <= collection.task.sensitivity == expected
    assert distance == expected or max_labels == 4  # Six labels have no disjoint sets of four.


def test_sketch_sensitivity_is_two_entries_per_row():
    collection = make_collection({"x": {"text": True}}, **SETTINGS)
    inputs = [{"x": text} for text in ("", "a", "b", "c")]
    distance = max(
        compute_max_squared_distance(encode_vectors(collection, inputs, seed)) for seed in SEEDS
    )
    assert distance == collection.task.sensitivity == 8


def compute_max_event_loss(collection, events, batches):
    """Return the highest ρ between two histories with at most one event in each of two windows."""
    inputs = [{}, *events]
    event_indexes = range(1, len(inputs))
    window_histories = [(0, 0), *((i, 0) for i in event_indexes), *((0, i) for i in event_indexes)]
    histories = np.array([[*a, *b] for a, b in product(window_histories, repeat=2)])
    distances = []
    for seed in SEEDS:
        reports = [
            encode_vectors(collection, inputs, 4 * seed + period)[histories[:, period]]
            for period in range(4)
        ]
        totals = np.hstack([sum(reports[period] for period in batch) for batch in batches])
        distances.append(compute_max_squared_distance(totals))
    return int(max(distances)) * collection.task.noise.rho


@pytest.mark.parametrize(
    ("attributes", "events"),
    [
        ({"x": ""}, [{"x": True}]),
        ({"x": {"text": True}}, [{"x": "a"}, {"x": "b"}]),
        ({"x": {"any_of": ["a"]}}, [{"x": subset} for subset in list_subsets("ab")]),
        (
            {"x": {"any_of": ["a", "b"], "max_labels": 1}},
            [{"x": subset} for subset in list_subsets("abc")],
        ),
        (
            {"x": "", "y": {"choices": ["a"]}},
            [{"x": x, "y": y} for x in (False, True) for y in (None, "a", "b")],
        ),
    ],
)
def test_event_lifetime_loss_is_within_budget_for_any_batching_by_window(attributes, events):
    collection = make_collection(attributes, **SETTINGS, max_events=2)
    rho = convert_epsilon_to_rho(collection.task.budget)
    window_batchings = [[(0, 1)], [(0,), (1,)]], [[(2, 3)], [(2,), (3,)]]
    losses = [
        compute_max_event_loss(collection, events, first + second)
        for first, second in product(*window_batchings)
    ]
    assert 0.999 * rho < max(losses) <= rho
    # The check detects batches that mix windows.
    assert compute_max_event_loss(collection, events, [(0, 2), (1, 3)]) > 1.9 * rho
