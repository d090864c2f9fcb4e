"""The count sketch's randomized response and answer validation."""

import math
from collections import Counter

import pytest
from scipy.stats import binom
from support.common import DAP_SETTINGS, FALSE_FAILURE_RATE, make_collection

from client_sdk.privacy.attribute_types.sketch import hash_text


def make_sketch_collection(p=0.5):
    return make_collection({"x": {"text": True}}, **DAP_SETTINGS | {"p": p})


def test_epsilon_adds_over_rows():
    assert make_sketch_collection().epsilon == pytest.approx(4 * math.log(1 + 257))


@pytest.mark.parametrize(("text", "symbols"), [("", [256] * 4), ("site", hash_text("site"))])
def test_rows_are_randomized_independently(text, symbols):
    """The false-failure rate is at most 1e-6. The fault, p = 0.9, exceeds 30 standard errors."""
    true_counters = {257 * row + symbol for row, symbol in enumerate(symbols)}

    def compute_p_value(p, sample_count=2000):
        attribute = make_sketch_collection(p).attributes["x"]
        answers = (attribute.randomize(attribute.encode_value(text)) for _ in range(sample_count))
        counts = Counter(
            len(true_counters.intersection(attribute.get_counter_indexes(a))) for a in answers
        )
        observed = [counts[match_count] for match_count in range(5)]
        expected = binom(sample_count, binom.pmf(range(5), 4, 0.5 + 0.5 / 257))
        return 10 * min(*expected.cdf(observed), *expected.sf([n - 1 for n in observed]))

    assert compute_p_value(0.5) > FALSE_FAILURE_RATE > compute_p_value(0.9)


@pytest.mark.parametrize(
    "answer",
    [3, "", "0|257|514", "0|1|514|771", "0|257|514|1028", "00|257|514|771", "0|257|514|771|"],
)
def test_get_counter_indexes_rejects_impossible_answer(answer):
    with pytest.raises(ValueError, match="one counter of each of 4 rows"):
        make_sketch_collection().get_counter_indexes({"x": answer})
