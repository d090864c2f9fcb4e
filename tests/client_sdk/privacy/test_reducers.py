"""The `keep` reducers, which merge a period's values into one."""

from collections import Counter
from fractions import Fraction
from functools import reduce
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.common import make_collection

from client_sdk.privacy.attribute_types import ATTRIBUTE_TYPES, ReducedValue, base

TABLES = {
    "": {},
    "choices": {"choices": ["a", "b"]},
    "any_of": {"any_of": [f"l{n}" for n in range(1024)]},
    "range": {"range": [-5, 5]},
    "buckets": {"buckets": [-1, 1]},
    "text": {"text": True},
}


def make_attribute(table, **overrides):
    return make_collection({"x": table | overrides}, epsilon=2).attributes["x"]


def reduce_values(attribute, values):
    return reduce(attribute.merge_values, map(attribute.prepare_value, values), ReducedValue())


@pytest.mark.parametrize(
    ("table", "values", "expected"),
    [
        ({}, [False, True, False], True),
        ({"keep": "last"}, [True, False], False),
        ({"choices": ["a", "b"]}, ["b", "a"], "a"),
        ({"any_of": ["a", "b", "c"]}, ["a", ["c", "zzz"], [], None], {"a", "c", "other"}),
        ({"any_of": ["a", "b"], "keep": "last"}, ["a", ["b"]], "b"),
        ({"range": [0, 10]}, [], None),
        ({"range": [0, 10]}, [9, None], 9),
        ({"range": [0, 10], "default": 5}, [], 5),
        ({"range": [0, 10], "default": 5, "keep": "max"}, [3, 1], 3),
        ({"range": [10, 100], "keep": "sum"}, [3, 3, 3, 3], 12),
        ({"range": [0, 10], "keep": "sum"}, [50, -45], 5),
        ({"range": [0, 10], "keep": "sum"}, [float("inf"), 1], 10),
        ({"buckets": [0.3, 1], "keep": "sum"}, [0.1, 0.2], 0.3),
        ({"buckets": [1, 2], "keep": "max"}, [1.5, None, 0], 2),
        ({"buckets": [1, 2]}, [], None),
    ],
)
def test_reducer_result(table, values, expected):
    attribute = make_attribute(table)
    code = attribute.finalize_value(reduce_values(attribute, values))
    assert code == attribute.encode_value(expected)


def test_bucket_includes_upper_edge():
    encode = make_attribute({"buckets": [1, 2]}).encode_value
    assert [encode(value) for value in (-9, 1, 1.01, 2, 1e99, None)] == [0, 0, 1, 1, 2, 3]


@pytest.mark.parametrize("run_lengths", [[1, 1, 1, 1], [3, 1], [1, 3], [2, 2]])
def test_random_reducer_is_uniform_for_any_grouping(run_lengths, monkeypatch):
    attribute, probabilities = make_attribute({"buckets": [0, 1, 2]}, keep="random"), Counter()
    for samples in product(range(12), repeat=3):  # 12 is a multiple of every limit.
        queue, values = iter(samples), iter(range(4))
        monkeypatch.setattr(base, "sample_uniform_int", lambda n, queue=queue: next(queue) % n)
        runs = [reduce_values(attribute, [next(values) for _ in range(n)]) for n in run_lengths]
        probabilities[reduce(attribute.merge_values, runs)] += Fraction(1, 12**3)
    assert probabilities == {ReducedValue(code, 4): Fraction(1, 4) for code in range(4)}


def test_tables_cover_every_attribute_type():
    assert TABLES.keys() == {"", *ATTRIBUTE_TYPES}


@pytest.mark.parametrize("type_key", TABLES)
def test_serialize_value_has_fixed_width_and_round_trips(type_key):
    for reducer in make_attribute(TABLES[type_key]).supported_reducers:
        attribute = make_attribute(TABLES[type_key], keep=reducer)
        extremes = [-1e300, 1e300] if reducer == "sum" else []
        values = [*attribute.get_example_values()[-5:], *extremes]
        reductions = [ReducedValue(), *map(attribute.prepare_value, values)]
        reductions.append(reduce_values(attribute, values[-1:] * 300))
        texts = [attribute.serialize_value(reduction) for reduction in reductions]
        assert len(set(map(len, texts))) == 1
        assert [attribute.deserialize_value(text) for text in texts] == reductions


@given(st.lists(st.floats(-1e6, 1e6), max_size=6), st.randoms())
def test_sum_reducer_is_order_independent(values, random):
    attribute = make_attribute({"range": [-1e6, 1e6]}, keep="sum")
    shuffled = random.sample(values, len(values))
    assert reduce_values(attribute, values) == reduce_values(attribute, shuffled)


def test_convert_value_maps_choices_by_label():
    old, new = (make_attribute({"choices": labels}) for labels in (["m"], ["a", "m"]))
    assert old.convert_value(new.prepare_value("m"), new) == old.prepare_value("m")
    assert old.convert_value(new.prepare_value("a"), new) == old.prepare_value("other")


def test_convert_value_maps_any_of_by_label():
    old, new = (make_attribute({"any_of": labels}) for labels in (["m"], ["a", "m"]))
    expected = old.prepare_value(["m", "other"])
    assert old.convert_value(new.prepare_value(["a", "m"]), new) == expected
    assert new.convert_value(old.prepare_value("m"), old) == new.prepare_value("m")
