"""The vectorized clipping, PrivSet and sketch must have the SDK samplers' distributions.

Each comparison is a chi-squared test of homogeneity, with a false-failure rate of 1e-6.
"""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import chi2_contingency, chisquare, hypergeom
from support.common import DAP_SETTINGS, FALSE_FAILURE_RATE, make_collection

from aggregator.noise import vectorized
from client_sdk.privacy.attribute_types.clipped import ClippedAnyOfAttribute, PrivSetAttribute

SAMPLE_COUNT = 6000
LABELS = list("abcdefgh")
CLIPPED_SET = {"any_of": LABELS, "max_labels": 2}


def compute_p_value(collection, value, get_cell=str):
    """Compare the two samplers' histograms of the value that `get_cell` derives from an answer."""
    attribute = collection.attributes["x"]
    code = attribute.encode_value(value)
    codes = {"x": np.full(SAMPLE_COUNT, code, np.min_scalar_type(code))}
    samples = (
        [attribute.randomize(code) for _ in range(SAMPLE_COUNT)],
        vectorized.randomize_codes(collection, codes)["x"].encode_answers(attribute).tolist(),
    )
    histograms = [Counter(map(get_cell, answers)) for answers in samples]
    cells = histograms[0] | histograms[1]
    return chi2_contingency([[histogram[c] for c in cells] for histogram in histograms]).pvalue


@pytest.mark.parametrize("value", [[], ["b"], ["a", "h"], ["a", "c", "d", "other"]], ids=len)
@pytest.mark.parametrize(("epsilon", "subset_size"), [(0.3, 2), (2, 1)])
def test_privset_matches_sdk(epsilon, subset_size, value):
    collection = make_collection({"x": CLIPPED_SET}, epsilon=epsilon)
    attribute = collection.attributes["x"]
    assert (type(attribute), attribute.mechanism.subset_size) == (PrivSetAttribute, subset_size)
    assert compute_p_value(collection, value) > FALSE_FAILURE_RATE


def test_privset_weights_intersecting_subsets_equally():
    """Without the rejection step, a subset with two members would be twice as likely."""
    table = {"any_of": [*map(str, range(70))], "max_labels": 9}
    collection, count = make_collection({"x": table}, epsilon=1), 50_000
    attribute, mechanism = collection.attributes["x"], collection.attributes["x"].mechanism
    codes = {"x": np.full(count, attribute.encode_value(table["any_of"][-9:]), object)}
    first_dummy = attribute.truncated_index + 1
    members = [*map(attribute.index_by_label.get, table["any_of"][-9:]), first_dummy]
    outputs = vectorized.randomize_codes(collection, codes)["x"].counters
    overlaps = np.arange(mechanism.subset_size + 1)
    weights = hypergeom.pmf(overlaps, mechanism.domain_size, len(members), mechanism.subset_size)
    weights *= np.exp(overlaps > 0)
    observed = np.bincount(np.isin(outputs, members).sum(axis=1), minlength=len(overlaps))
    assert len(overlaps) > 2
    assert chisquare(observed, count * weights / weights.sum()).pvalue > FALSE_FAILURE_RATE


def test_clipping_matches_sdk():
    collection = make_collection({"x": CLIPPED_SET}, **DAP_SETTINGS | {"p": 1 - 1e-12})
    assert type(collection.attributes["x"]) is ClippedAnyOfAttribute
    assert compute_p_value(collection, ["a", "c", "d", "other"]) > FALSE_FAILURE_RATE


def test_comparison_detects_biased_clipping(monkeypatch):
    clip = vectorized._clip_label_sets
    monkeypatch.setattr(vectorized, "_clip_label_sets", lambda _, *rest: clip(bytes, *rest))
    collection = make_collection({"x": CLIPPED_SET}, epsilon=2)
    assert compute_p_value(collection, ["a", "c", "d", "other"]) < FALSE_FAILURE_RATE


@pytest.mark.parametrize("text", ["", "a text"])
def test_sketch_matches_sdk(text):
    collection = make_collection({"x": {"text": True}}, **DAP_SETTINGS | {"p": 0.6})
    exact = make_collection({"x": {"text": True}}, **DAP_SETTINGS | {"p": 1 - 1e-12})
    true_counters = exact.randomize({"x": text})["x"].split("|")

    def find_truthful_rows(answer):
        collection.attributes["x"].get_counter_indexes(answer)  # It raises if invalid.
        return tuple(map(str.__eq__, answer.split("|"), true_counters, strict=True))

    assert compute_p_value(collection, text, find_truthful_rows) > FALSE_FAILURE_RATE
