"""Which revisions may share a collection name."""

import pytest
from support.common import DAP_SETTINGS, MONTHLY, make_collection

from client_sdk.collection.compatibility import describe_remedy, find_conflicts, merge_specs

REPEATING = MONTHLY | {"budget": 4}


def make_spec(attributes, **settings):
    return make_collection(attributes, epsilon=1, **settings).compatibility_spec


def make_choice_spec(*choices, **settings):
    return make_spec({"x": {"choices": list(choices)}}, **settings)


@pytest.mark.parametrize(
    ("old_table", "new_table", "expected"),
    [
        ({"choices": ["b"]}, {"choices": ["a", "b", "c"]}, []),
        ({"any_of": ["b"]}, {"any_of": ["a", "b"], "weight": 3}, []),
        ({"choices": ["a", "b"]}, {"choices": ["a", "c"]}, ["attribute x"]),
        ({"choices": ["a", "b"]}, {"choices": ["a", "c", "d"]}, ["attribute x"]),
        ({"choices": ["a"]}, {"any_of": ["a"]}, ["attribute x"]),
        ({"choices": ["a"]}, {"choices": ["a", "b"], "keep": "random"}, ["attribute x"]),
        ({"buckets": [1]}, {"buckets": [1, 2]}, ["attribute x"]),
        ({"range": [0, 1]}, {"range": [0, 1], "default": 0}, ["attribute x"]),
        ({"any_of": ["a"]}, {"any_of": ["a"], "max_labels": 1}, ["attribute x"]),
        ({"any_of": ["a"], "max_labels": 1}, {"any_of": ["a", "b"], "max_labels": 1}, []),
        ({}, {"keep": "max"}, []),
    ],
)
def test_find_conflicts_compares_attributes(old_table, new_table, expected):
    old, new = (make_spec({"x": table}, **REPEATING) for table in (old_table, new_table))
    assert find_conflicts(old, new) == find_conflicts(new, old) == expected


def test_find_conflicts_freezes_attributes_of_once_collection():
    assert find_conflicts(make_choice_spec("a"), make_choice_spec("a", "b")) == ["attributes"]


def test_find_conflicts_compares_settings():
    with_headcount = make_choice_spec("a", headcount=True, **REPEATING)
    assert find_conflicts(make_choice_spec("a", **REPEATING), with_headcount) == ["headcount"]


def test_merge_specs_keeps_removed_attributes_and_longest_lists():
    first = make_choice_spec("a", **REPEATING)
    merged = merge_specs(make_choice_spec("a", "b", **REPEATING), make_spec(["y"], **REPEATING))
    merged = merge_specs(merged, first)
    assert not find_conflicts(merged, first) and merged["attributes"].keys() == {"x", "y"}
    assert find_conflicts(merged, make_choice_spec("a", "c", **REPEATING)) == ["attribute x"]


@pytest.mark.parametrize(
    ("settings", "new_table", "expected"),
    [
        (REPEATING | {"epsilon": 1}, {"any_of": ["a", "d"]}, 'put "b", "c" back in `attributes.x`'),
        (DAP_SETTINGS | MONTHLY, {"any_of": ["a", "c"]}, 'put "b" back in `attributes.x`'),
        (
            DAP_SETTINGS | MONTHLY,
            {"any_of": ["c", "b", "a"]},
            "restore the order of `attributes.x`",
        ),
        (DAP_SETTINGS | MONTHLY, {"any_of": ["a", "c"], "keep": "last"}, ""),
        (DAP_SETTINGS | MONTHLY, {"any_of": ["a", "b", "c", "d"]}, ""),
        ({"epsilon": 1}, {"any_of": ["a", "c"]}, 'put "b" back in `attributes.x`'),
        ({"epsilon": 1}, {"any_of": ["a", "b", "c", "d"]}, ""),
    ],
)
def test_describe_remedy_only_if_restoring_lists_suffices(settings, new_table, expected):
    old, new = (
        make_collection({"x": table}, **settings).compatibility_spec
        for table in ({"any_of": ["a", "b", "c"]}, new_table)
    )
    assert describe_remedy(old, new).partition(":")[0] == expected
