"""Verifies ε by enumerating every path of the real sampler, and tests both samplers against it."""

import os
import random
from collections import Counter
from decimal import Context
from fractions import Fraction
from itertools import combinations, product
from math import log, prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom
from support.common import DAP_SETTINGS, FALSE_FAILURE_RATE, make_collection
from support.enumeration import BranchEnumerator

from aggregator.noise import vectorized
from client_sdk import CollectionError
from client_sdk.privacy import calibration, groups, mechanisms, secure_random
from client_sdk.privacy.attribute_types import base, text
from client_sdk.privacy.secure_random import UINT64_RANGE
from simulations import randomize_table

CHOICE = {"choices": ["a", "b", "c"]}
NUMBER = {"range": [0, 8], "default": 0}
TEXT = {"text": True}
CASES = {
    "warner": ({"x": ""}, {"p": 0.75}),
    "warner on two bits": ({"x": "", "y": ""}, {"p": 0.6}),
    "one of three bits": ({"x": "", "y": "", "z": ""}, {"epsilon": 1}),
    "two of three bits": ({"x": "", "y": "", "z": ""}, {"epsilon": 2}),
    "three of three bits": ({"x": "", "y": "", "z": ""}, {"epsilon": 4}),
    "choice": ({"x": CHOICE}, {"epsilon": 2}),
    "choice subset": ({"x": {"choices": ["a", "b", "c", "d"]}}, {"epsilon": 0.4}),
    "number": ({"x": NUMBER}, {"epsilon": 3}),
    "text": ({"x": TEXT}, {"epsilon": 1}),
    "one of three groups": ({"w": "", "x": "", "y": CHOICE, "z": NUMBER}, {"epsilon": 2}),
    "two of three groups": (
        {"x": "", "y": {"choices": ["a"]}, "z": {"choices": ["a"]}},
        {"epsilon": 8},
    ),
    "one label": ({"x": {"any_of": ["a", "b"]}}, {"epsilon": 1}),
    "two labels": ({"x": {"any_of": ["a", "b"]}}, {"epsilon": 2}),
    "buckets": ({"x": {"buckets": [1, 5]}}, {"epsilon": 2}),
    "bucket subset": ({"x": {"buckets": [1, 2, 5]}}, {"epsilon": 0.4}),
    "optional number": ({"x": {"range": [0, 8]}}, {"epsilon": 3}),
    "one weighted group": (
        {"x": {"weight": 4}, "y": CHOICE, "z": {"any_of": ["a"], "weight": 2}},
        {"epsilon": 1},
    ),
    "two weighted groups": (
        {"x": {"weight": 9}, "y": {"choices": ["a"], "weight": 2}, "z": {"choices": ["a"]}},
        {"epsilon": 8},
    ),
    "dap choice": ({"w": "", "x": {"choices": ["a"]}}, DAP_SETTINGS),
    "dap labels": ({"x": {"any_of": ["a"]}}, DAP_SETTINGS),
    "dap number": ({"x": {"range": [0, 8]}}, DAP_SETTINGS),
    "dap buckets": ({"x": {"buckets": [1, 5]}}, DAP_SETTINGS),
}
TRUE_VALUES_BY_TYPE = {
    "yes/no": [0, 1],
    "choice": ["a", "b", "other"],
    "number": [0, 3, 8],
    "text": ["", "é"],
    "list of labels": [(), ("a",), ("a", "b", "unlisted")],
    "histogram": [1, 3, 9],
}


def make_case(name):
    attributes, settings = CASES[name]
    return make_collection(attributes, **settings)


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    # Small sizes keep the number of paths low. The bound holds for each hash function separately.
    monkeypatch.setattr(text, "MAX_HASH_COUNT", 4)
    monkeypatch.setattr(calibration, "PADDING_MULTIPLE", 3)
    return make_case(request.param)


def list_inputs(collection):
    values = [
        TRUE_VALUES_BY_TYPE[attribute.type_name] + [None] * (attribute.default is None)
        for attribute in collection.attributes.values()
    ]
    return [dict(zip(collection.attributes, row, strict=True)) for row in product(*values)]


def enumerate_distribution(collection, true_values):
    """Return the exact probability of each output of `Collection.randomize`."""
    enumerator = BranchEnumerator({group.mechanism.threshold for group in collection.groups})

    def sample_int_by_eighths(limit):
        # For the true values above, a number's salt matters only by its eighth of the range.
        return enumerator.choose_uniformly(range(0, limit, limit // 8 if limit > 8 else 1))

    patches = [
        (mechanisms, "sample_uint64s", enumerator.sample_uint64s),
        (secure_random, "sample_uniform_int", sample_int_by_eighths),
        (base, "sample_uniform_int", sample_int_by_eighths),
        (groups, "sample_uniform_int", lambda limit: enumerator.choose_uniformly(range(limit))),
    ]
    # A tuple of items, so that a key order that leaks the branch is a distinct output.
    return enumerator.enumerate_outputs(
        lambda: tuple(collection.randomize(true_values).items()), patches
    )


def compute_ratio_bound(collection):
    """Return e^ε from the file's settings alone, to 80 digits."""
    source = collection.to_dict()
    if "p" in source:
        p = Fraction(str(source["p"]))
        domain_sizes = []
        for attribute in collection.attributes.values():
            if attribute.bit_count:  # Inputs differ only in listed labels: padding is always 0.
                domain_sizes += [2] * len(getattr(attribute, "labels", [None]))
            else:
                domain_sizes.append(attribute.counter_count)
        return prod(1 + size * p / (1 - p) for size in domain_sizes)
    context = Context(prec=80)
    return Fraction(context.exp(context.create_decimal(str(source["epsilon"]))))


def test_max_likelihood_ratio_is_exp_epsilon(case):
    inputs = list_inputs(case)
    if case.groups_per_report > 1:  # Each input has many paths, so test only the extremes.
        inputs = [inputs[0], inputs[-1]]
    distributions = [enumerate_distribution(case, true_values) for true_values in inputs]
    outputs = distributions[0].keys()
    assert all(distribution.keys() == outputs for distribution in distributions)
    columns = [[distribution[output] for distribution in distributions] for output in outputs]
    max_ratio = max(max(column) / min(column) for column in columns)
    assert 1 - Fraction(1, 10**15) < max_ratio / compute_ratio_bound(case) <= 1
    assert log(max_ratio) < case.epsilon + 1e-12
    for output in outputs:  # The aggregator accepts every output.
        assert case.get_counter_indexes(dict(output))


@pytest.mark.parametrize("name", ["warner on two bits", "two of three bits", "choice subset"])
def test_mechanism_max_likelihood_ratio_matches_enumeration(name):
    collection = make_case(name)
    inputs = list_inputs(collection)
    first, last = (enumerate_distribution(collection, inputs[index]) for index in (0, -1))
    expected = max(first[output] / last[output] for output in first)
    assert collection.attributes["x"].mechanism.max_likelihood_ratio == expected


@pytest.mark.parametrize(
    "name", ["one weighted group", "two weighted groups", "one of three groups"]
)
def test_group_sampling_probability_matches_enumeration(name):
    collection = make_case(name)
    distribution = enumerate_distribution(collection, {})
    for group in collection.groups:
        outputs = [output for output in distribution if dict(output).keys() & set(group.names)]
        assert sum(distribution[output] for output in outputs) == group.sampling_probability


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(1, 6))
def test_group_sampler_probabilities_are_exact(weights, sample_size):
    attributes = {f"a{n}": CHOICE | {"weight": weight} for n, weight in enumerate(weights)}
    collection = make_collection(attributes, epsilon=4 * sample_size)
    sampler, counts = collection.group_sampler, Counter()
    probabilities = [group.sampling_probability for group in collection.groups]
    assert sum(probabilities) == min(sample_size, len(weights))
    assert len({p / weight for p, weight in zip(probabilities, weights, strict=True) if p < 1}) <= 1
    for offset in () if sampler.is_uniform else range(sampler.step):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(groups, "sample_uniform_int", lambda _, offset=offset: offset)
            indexes = sampler.sample_indexes()
        assert len(indexes) == sampler.sample_size
        counts.update(indexes)
    assert all(Fraction(n, sampler.step) == probabilities[index] for index, n in counts.items())


def compute_p_value(counts, distribution):
    """Return a Bonferroni-corrected p-value for `counts` being samples of `distribution`."""
    if counts.keys() - distribution.keys():
        return 0
    observed = np.array([counts[output] for output in distribution])
    expected = binom(sum(counts.values()), np.array(list(distribution.values()), float))
    tails = np.minimum(expected.cdf(observed), expected.sf(observed - 1))
    return 2 * len(distribution) * tails.min()


def sample_device(collection, true_values):
    return Counter(tuple(collection.randomize(true_values).items()) for _ in range(12_000))


def sample_vectorized(collection, true_values):
    columns = {name: [value] * 30_000 for name, value in true_values.items()}
    table = randomize_table(collection, columns)
    names = sorted(table)
    row_counts = Counter(zip(*(table[name].tolist() for name in names), strict=True))
    return Counter(
        {
            tuple(item for item in zip(names, row, strict=True) if item[1] is not None): count
            for row, count in row_counts.items()
        }
    )


def test_samplers_follow_enumerated_distribution(case):
    """Each case has a false-failure rate of at most 1e-6."""
    true_values = list_inputs(case)[1]
    distribution = enumerate_distribution(case, true_values)
    for sample in (sample_device, sample_vectorized):
        assert compute_p_value(sample(case, true_values), distribution) > FALSE_FAILURE_RATE / 2


@pytest.mark.parametrize("sample", [sample_device, sample_vectorized])
@pytest.mark.parametrize("name", ["warner", "two of three bits", "choice subset", "number"])
def test_sampler_check_detects_excessive_threshold(sample, name):
    """The fault exceeds 14 standard errors, so the miss rate is far below 1e-6."""
    collection = make_case(name)
    true_values = list_inputs(collection)[0]
    distribution = enumerate_distribution(collection, true_values)
    mechanism = collection.attributes["x"].mechanism
    mechanism.threshold += (UINT64_RANGE - mechanism.threshold) // 2
    assert compute_p_value(sample(collection, true_values), distribution) < FALSE_FAILURE_RATE / 2


@pytest.mark.parametrize(("p", "epsilon"), [(0.75, 1.9459), (0.6, 1.3863)])
def test_warner_epsilon(p, epsilon):
    assert make_collection(1, p=p).epsilon == pytest.approx(epsilon, abs=5e-5)
    assert make_collection(3, p=p).epsilon == pytest.approx(3 * epsilon, abs=2e-4)
    assert make_collection(1, p=p).p == p


@pytest.mark.parametrize(
    ("bit_count", "epsilon", "k", "p", "squared_error"),
    [
        (16, 1, 1, 0.4621, 17.59),
        (16, 2, 2, 0.6150, 4.62),
        (16, 4, 3, 0.8701, 1.255),
        (16, 8, 8, 0.9209, 0.280),
        (8, 6, 6, 0.8628, 0.177),
    ],
)
def test_shared_mechanism_parameters(bit_count, epsilon, k, p, squared_error):
    collection = make_collection(bit_count, epsilon=epsilon)
    assert (collection.groups[0].mechanism.k, collection.epsilon) == (k, epsilon)
    assert collection.p == pytest.approx(p, abs=5e-5)
    true_variance = np.mean([rate * (1 - rate) for rate in np.linspace(0.05, 0.6, bit_count)])
    noise_variance = (1 - collection.p**2) / (4 * collection.p**2)
    actual_error = bit_count / k * (noise_variance + true_variance) - true_variance
    assert actual_error == pytest.approx(squared_error, rel=3e-3)


@pytest.mark.parametrize("epsilon", [1e-6, 0.1, 1, 2.5, 7.9, 8, 13, 30])
@pytest.mark.parametrize("extra_count", [0, 1, 3])
def test_large_collection_loss_is_tight(epsilon, extra_count):
    tables = [{"choices": [str(n) for n in range(1024)]}, NUMBER, TEXT][:extra_count]
    attributes = {f"a{n}": "" for n in range(200)} | {f"b{n}": t for n, t in enumerate(tables)}
    collection = make_collection(attributes, epsilon=epsilon)
    ratios = sorted(group.mechanism.max_likelihood_ratio for group in collection.groups)
    bound = compute_ratio_bound(collection)
    assert prod(ratios[-collection.groups_per_report :]) <= bound
    assert prod(ratios[: collection.groups_per_report]) > bound * (1 - Fraction(1, 10**5))


@pytest.mark.parametrize("settings", [{"epsilon": 60}, {"epsilon": 1e-30}, {"p": 1e-30}])
def test_calibration_rejects_probability_that_rounds_to_0_or_1(settings):
    with pytest.raises(CollectionError, match="noise"):
        make_collection(1, **settings)


@pytest.mark.parametrize(
    ("epsilon", "expected"), [(0.5, 1), (4, 1), (7.99, 1), (8, 2), (11.9, 2), (12, 3), (40, 3)]
)
def test_groups_per_report_increases_with_epsilon(epsilon, expected):
    collection = make_collection({"a": "", "b": CHOICE, "c": NUMBER}, epsilon=epsilon)
    assert len(collection.randomize({})) == collection.groups_per_report == expected


@pytest.mark.parametrize(("bit_count", "expected"), [(3, 5), (4, 4), (7, 4), (8, 3), (200, 3)])
def test_groups_per_report_decreases_with_bit_count(bit_count, expected):
    attributes = {f"a{n}": "" for n in range(bit_count)} | {f"b{n}": CHOICE for n in range(9)}
    assert make_collection(attributes, epsilon=20).groups_per_report == expected


def test_sample_uniform_int_rejects_biased_samples(monkeypatch):
    last_unbiased = UINT64_RANGE - UINT64_RANGE % 3 - 1
    queue = iter([last_unbiased + 1, last_unbiased])
    monkeypatch.setattr(os, "urandom", lambda size: next(queue).to_bytes(size))
    assert secure_random.sample_uniform_int(3) == 2


def test_sample_subset_is_uniform(monkeypatch):
    counts = Counter()
    for samples in product(range(3), range(4), range(5)):
        queue = iter(samples)
        monkeypatch.setattr(secure_random, "sample_uniform_int", lambda _, q=queue: next(q))
        counts[tuple(secure_random.sample_subset(3, 5))] += 1
    assert counts == dict.fromkeys(combinations(range(5), 3), 6)


def test_sample_truthful_mask_compares_all_64_bits():
    mechanism = make_collection(1, p=0.6).groups[0].mechanism
    high, low = divmod(mechanism.threshold, 1 << 56)
    low_bytes = b"".join((value << 8 | 255).to_bytes(8, "little") for value in (low - 1, low))
    queue = iter([bytes([high - 1, high, high, high + 1]), low_bytes])
    mask = vectorized.sample_truthful_mask(lambda _: next(queue), mechanism, 4)
    assert mask.tolist() == [True, True, False, False]


def test_sample_uniform_ints_rejects_biased_bytes():
    queue = iter([bytes(range(256)), bytes([0])])
    samples = vectorized.sample_uniform_ints(lambda _: next(queue), 3, 256)
    assert np.bincount(samples).tolist() == [86, 85, 85]


def test_noise_ignores_global_seeds():
    """The false-failure rate is below 2⁻⁷⁰."""
    collection, runs = make_collection(200), []
    for _ in range(2):
        random.seed(1)
        np.random.seed(1)
        table = randomize_table(make_collection(["x"]), {"x": np.zeros(200, bool)})
        runs.append((collection.randomize({}), table["x"].tolist()))
    assert runs[0][0] != runs[1][0] and runs[0][1] != runs[1][1]
