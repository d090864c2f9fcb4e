"""`max_labels` in local mode: the exact distribution of the real sampler, for every set."""

from collections import Counter, defaultdict
from decimal import Context
from fractions import Fraction
from functools import cache
from itertools import combinations, permutations

import pytest
from scipy.stats import binom
from support.common import FALSE_FAILURE_RATE, make_collection
from support.enumeration import BranchEnumerator, RejectedSampleError

from client_sdk.privacy import mechanisms
from client_sdk.privacy.attribute_types import any_of, clipped
from client_sdk.privacy.attribute_types.clipped import ClippedAnyOfAttribute, PrivSetAttribute
from client_sdk.privacy.calibration import EpsilonCalibration
from client_sdk.privacy.secure_random import UINT64_RANGE

# The label count including "other", `max_labels`, ε, and the expected class and output size.
CASES = [
    (4, 1, 2, PrivSetAttribute, 1),
    (5, 2, 2, PrivSetAttribute, 1),
    (5, 1, 0.2, PrivSetAttribute, 2),
    (3, 2, 2, ClippedAnyOfAttribute, 2),
]


def make_attribute(label_count, max_labels, epsilon):
    table = {"any_of": [f"l{n}" for n in range(label_count - 1)], "max_labels": max_labels}
    return make_collection({"x": table}, epsilon=epsilon).attributes["x"]


def enumerate_outputs(function, threshold=UINT64_RANGE // 2):
    """Return the exact distribution of `function()`, by following every branch of every draw."""
    enumerator, subset_sizes = BranchEnumerator([threshold]), []

    def sample_subset(size, limit):
        subset_sizes.append(size)
        if len(subset_sizes) > 2:  # PrivSet draws two subsets, unless it rejects the first.
            raise RejectedSampleError
        return enumerator.choose_uniformly(combinations(range(limit), size))

    def sample_sort_keys(count):
        return enumerator.choose_uniformly(permutations(range(count)))

    def run_path():
        subset_sizes.clear()
        return function()

    patches = [
        (mechanisms, "sample_subset", sample_subset),
        (any_of, "sample_subset", sample_subset),
        (mechanisms, "sample_uint64s", enumerator.sample_uint64s),
        (clipped, "sample_uint64s", sample_sort_keys),
    ]
    return enumerator.enumerate_outputs(run_path, patches)


@cache
def enumerate_clipped_answers(attribute, clipped_code):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attribute, "clip_code", lambda _: clipped_code)
        return enumerate_outputs(lambda: attribute.randomize(0), attribute.mechanism.threshold)


def enumerate_answers(attribute, code):
    distribution = defaultdict(Fraction)
    for clipped_code, weight in enumerate_outputs(lambda: attribute.clip_code(code)).items():
        for answer, probability in enumerate_clipped_answers(attribute, clipped_code).items():
            distribution[answer] += weight * probability
    return distribution


@pytest.mark.parametrize(("label_count", "max_labels", "epsilon", "expected_class", "size"), CASES)
def test_likelihood_ratio_is_exp_epsilon_for_every_set(
    label_count, max_labels, epsilon, expected_class, size
):
    attribute = make_attribute(label_count, max_labels, epsilon)
    assert type(attribute) is expected_class
    distributions = [enumerate_answers(attribute, code) for code in range(1 << label_count)]
    answers = distributions[0].keys()
    assert all(distribution.keys() == answers for distribution in distributions)
    assert {len(attribute.get_counter_indexes(answer)) for answer in answers} == {size}
    columns = [[distribution[answer] for distribution in distributions] for answer in answers]
    max_ratio = max(max(column) / min(column) for column in columns)
    context = Context(prec=80)
    bound = Fraction(context.exp(context.create_decimal(str(epsilon))))
    assert max_ratio == attribute.mechanism.max_likelihood_ratio
    assert 1 - Fraction(1, 10**15) < max_ratio / bound <= 1


@pytest.mark.parametrize("code", [0b00000, 0b10100, 0b10110, 0b11111])
def test_clip_code_keeps_uniform_subset_and_marks_truncation(code):
    attribute = make_attribute(5, 2, 2)
    bits = [1 << index for index in range(5) if code >> index & 1]
    expected = [sum(pair) | 1 << 5 for pair in combinations(bits, 2)] if len(bits) > 2 else [code]
    distribution = enumerate_outputs(lambda: attribute.clip_code(code))
    assert distribution == dict.fromkeys(expected, Fraction(1, len(expected)))


def test_inclusion_probabilities_match_enumeration():
    attribute = make_attribute(5, 1, 0.2)
    distribution = enumerate_answers(attribute, attribute.encode_value("l0"))
    assert attribute.mechanism.inclusion_probabilities == tuple(
        sum(p for answer, p in distribution.items() if label in answer.split("|"))
        for label in ("l0", "l1")
    )


@pytest.mark.parametrize("case", [(4, 1, 2), (5, 1, 0.2), (3, 2, 2)])
def test_sampler_follows_enumerated_distribution(case):
    """The false-failure rate is at most 1e-6. The injected fault exceeds 15 standard errors."""
    attribute = make_attribute(*case)
    distribution = enumerate_answers(attribute, 0b111)

    def compute_p_value(sample_count=20_000):
        counts = Counter(attribute.randomize(0b111) for _ in range(sample_count))
        tails = [
            min(expected.cdf(counts[answer]), expected.sf(counts[answer] - 1))
            for answer, p in distribution.items()
            for expected in [binom(sample_count, float(p))]
        ]
        return 2 * len(tails) * min(tails)

    assert compute_p_value() > FALSE_FAILURE_RATE
    attribute.mechanism.threshold = UINT64_RANGE - 1
    assert compute_p_value() < FALSE_FAILURE_RATE


@pytest.mark.parametrize(("label_count", "max_labels"), [(30, 1), (170, 12), (170, 3)])
@pytest.mark.parametrize("epsilon", [0.25, 1, 4])
def test_select_privset_minimizes_variance(label_count, max_labels, epsilon):
    calibration = EpsilonCalibration(Fraction(epsilon))
    selected = calibration.select_privset(label_count, max_labels)
    sizes = selected.domain_size, selected.set_size

    def compute_variance(subset_size):
        odds = (calibration.likelihood_ratio - 1) * mechanisms.compute_intersection_probability(
            *sizes, subset_size
        )
        mechanism = mechanisms.PrivSet(odds / (1 + odds), *sizes, subset_size)
        true_positive, false_positive = map(float, mechanism.inclusion_probabilities)
        gap = true_positive - false_positive
        positive = false_positive + gap * max_labels / (2 * label_count)
        return positive * (1 - positive) / gap**2

    assert selected.subset_size == min(range(1, sizes[0] // 2), key=compute_variance)


def test_convert_value_between_revisions_with_different_mechanisms():
    old, new = make_attribute(3, 2, 2), make_attribute(40, 2, 2)
    assert type(old) is not type(new)
    converted = old.convert_value(new.prepare_value(["l0", "l1", "l30"]), new)
    restored = old.deserialize_value(old.serialize_value(converted))
    assert old.decode_labels(restored.value) == ["l0", "l1", "other"]


def test_recorded_value_never_matches_reserved_item():
    attribute = make_attribute(4, 1, 2)
    assert attribute.decode_labels(attribute.encode_value(["(truncated)", "(dummy 0)"])) == [
        "other"
    ]
