"""DAP tasks: ids, the measurement vector, periods and the parsing of descriptions."""

import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.common import DAP_SETTINGS, MONTHLY, make_collection

from client_sdk import CollectionError
from client_sdk.collection.compatibility import find_conflicts
from client_sdk.collection.task import Task
from client_sdk.privacy.attribute_types.sketch import hash_text

OTHER_KEY = "AwAgAAEAAQAg" + "C" * 42 + "E"
MIXED_ATTRIBUTES = {
    "a": "",
    "b": {"any_of": ["x", "y"]},
    "c": {"choices": ["z", "x"]},
    "d": {"buckets": [1]},
    "e": {"range": [0, 1]},
}
EVENT_ATTRIBUTES = {
    "a": "",
    "b": {"any_of": ["x", "y"], "max_labels": 1},
    "c": {"choices": ["x"]},
    "d": {"text": True},
    "e": "",
}


def make_monthly_collection(attributes=16, helper=(), **settings):
    helper_table = DAP_SETTINGS["helper"] | dict(helper)
    return make_collection(
        attributes, **DAP_SETTINGS | MONTHLY | {"helper": helper_table} | settings
    )


def get_conflicts(left, right):
    return find_conflicts(left.compatibility_spec, right.compatibility_spec)


TASK = make_monthly_collection().task
TEMPLATE = make_monthly_collection(helper={"task_per_period": True}).task


def test_task_id_and_revision_are_pinned():
    """Deployed devices use these values, so they must never change."""
    collection = make_monthly_collection(MIXED_ATTRIBUTES)
    assert collection.task.id.hex()[:16] == "7b99d5b020e06869"
    assert collection.revision == "c3d72eda60086f5f"


def test_encode_measurement_lays_out_every_attribute_type():
    collection = make_monthly_collection(MIXED_ATTRIBUTES)
    labels = collection.attributes["b"].format_answer([2 * n + (n == 2) for n in range(16)])
    assert labels.startswith("other=0|x=0|y=1|")
    counters = collection.get_counter_indexes({"a": 1, "b": labels, "c": "x", "d": 2, "e": 1})
    third_of_16 = [0, 0, 1] + [0] * 13
    task = collection.task
    assert task.encode_measurement(counters) == [1, *third_of_16, *third_of_16, 0, 0, 1, 0, 1, 0]
    assert (task.length, task.sensitivity) == (39, 1 + 16 + 2 + 2 + 2)


def test_task_id_is_stable_while_appended_labels_fit_padding():
    def make_release(labels, **settings):
        attributes = {"c": {"choices": labels}, "l": {"any_of": labels}}
        return make_monthly_collection(attributes, **settings)

    first, all_labels = make_release(["b"]), ["b", *(f"a{n}" for n in range(14))]
    moved_helper = {"url": DAP_SETTINGS["helper"]["url"] + "/moved", "split": ["os"]}
    later = make_release(all_labels, segments={"os": ["linux"]}, helper=moved_helper)
    assert first.task.id == later.task.id and first.revision != later.revision
    assert not get_conflicts(first, later)
    assert make_release([*all_labels, "one more"]).task.id != first.task.id
    assert get_conflicts(first, make_release(["a", "b"])) == ["attribute c", "attribute l"]
    assert make_release(["a", "b"]).revision != make_release(["b", "a"]).revision


def test_task_id_covers_every_setting_and_key():
    cases = [{}, {"budget": 7}, {"p": 0.8}, {"name": "b"}, {"ends": "2028-11-30"}]
    cases += [{"key": OTHER_KEY}, {"helper": {"key": OTHER_KEY}}, {"helper": {"operator": "B"}}]
    cases += [{"attributes": 17}, {"period": "week"}]
    assert len({make_monthly_collection(**case).task.id for case in cases}) == len(cases)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"helper": {"operator": "B"}}, ["operator"]),
        ({"key": OTHER_KEY}, []),
        ({"helper": {"noise": "gaussian"}}, []),
        ({"max_events": 4}, ["max_events"]),
        ({"helper": {"task_per_period": True}}, []),
    ],
)
def test_find_conflicts_for_dap_settings(overrides, expected):
    changed = make_monthly_collection(**overrides)
    assert get_conflicts(make_monthly_collection(), changed) == expected


def test_compute_privacy_loss_increases_to_budget():
    losses = [TASK.compute_privacy_loss(report_count) for report_count in range(25)]
    assert losses == sorted(set(losses)) and (losses[0], losses[-1]) == (0, 8)


def test_get_report_window_at_boundaries():
    first, second, end = (
        int(datetime(year, month, 1, tzinfo=UTC).timestamp())
        for year, month in ((2027, 1), (2027, 2), (2029, 1))
    )
    times = [0, first - 1, first, second - 1, second, end - 1, end, 2**64 - 1]
    assert [TASK.get_report_window(time) for time in times] == [None, None, 0, 0, 1, 23, None, None]
    assert TASK.spans_windows and TASK.list_period_tasks() == [TASK]


def test_task_per_period_accepts_each_period_in_one_task():
    tasks = TEMPLATE.list_period_tasks()
    assert len({task.id for task in [TEMPLATE, TASK, *tasks]}) == 24 + 2
    times = {period: TEMPLATE.schedule.get_timestamp(period) for period in range(-1, 25)}
    assert {TEMPLATE.get_report_window(time) for time in times.values()} == {None}
    for period, task in enumerate(tasks):
        assert [task.get_report_window(time) for time in times.values()] == [
            period if other == period else None for other in times
        ]
        assert task.noise == TASK.noise and not task.spans_windows


def test_task_per_period_does_not_affect_once_collection():
    settings = DAP_SETTINGS | {"helper": DAP_SETTINGS["helper"] | {"task_per_period": True}}
    assert make_collection(**settings).revision == make_collection(**DAP_SETTINGS).revision


@pytest.mark.parametrize(
    "overrides",
    [
        {"helper": {"task_per_period": True}},
        {"helper": {"noise": "gaussian"}},
        {"period": "quarter"},
        {"max_events": 4},
        {"attributes": {"x": {"any_of": ["a"], "max_labels": 1}}},
        {"attributes": {"x": {"text": True}}},
    ],
)
def test_new_task_omits_key_that_old_helpers_require(overrides):
    task = make_monthly_collection(**overrides).task.get_period_task(0)
    assert "draft" not in task.description
    assert Task(json.loads(json.dumps(task.description))).noise == task.noise


def test_explicit_default_noise_keeps_revision():
    explicit = make_monthly_collection(helper={"noise": "laplace"})
    assert explicit.revision == make_monthly_collection().revision


def test_task_per_period_has_one_task_per_event_window():
    template = make_monthly_collection(helper={"task_per_period": True}, max_events=5).task
    tasks = template.list_period_tasks()
    assert len({task.id for task in tasks}) == 5 and not tasks[0].spans_windows
    for period in range(24):
        window, timestamp = period * 5 // 24, template.schedule.get_timestamp(period)
        assert template.get_period_task(period).id == tasks[window].id
        assert [task.get_report_window(timestamp) for task in tasks] == [
            window if index == window else None for index in range(5)
        ]
    with pytest.raises(CollectionError, match="not the first of its window"):
        Task(template.description | {"period": "2027-02"})


def test_event_without_values_encodes_to_zero_vector():
    collection = make_monthly_collection(EVENT_ATTRIBUTES, max_events=4, p=1 - 1e-15)

    def list_ones(**values):
        counters = collection.get_counter_indexes(collection.randomize(values))
        return [i for i, bit in enumerate(collection.task.encode_measurement(counters)) if bit]

    assert list_ones() == list_ones(a=False, b=[], c=None, d="", e=False) == []
    columns = [34 + 256 * row + column for row, column in enumerate(hash_text("site"))]
    assert list_ones(a=True, b=["x", "y"], c="x", d="site", e=True) in [
        [0, label_entry, 17, 19, *columns, 1058] for label_entry in (2, 3)
    ]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, False),
        ({"a": False, "b": [], "c": None, "d": ""}, False),
        ({"a": True}, True),
        ({"b": "unlisted"}, True),
        ({"c": "unlisted"}, True),
        ({"a": False, "d": "site"}, True),
    ],
)
def test_is_event_only_for_nonzero_vector(values, expected):
    collection = make_monthly_collection(EVENT_ATTRIBUTES, max_events=4)
    prepared, errors = collection.prepare_values(values)
    assert not errors and collection.is_event(prepared) == expected


@pytest.mark.parametrize(
    "overrides",
    [
        {"unknown": 1},
        {"draft": 9},
        {"format": 3},
        {"format": 2.0},
        {"period": "1999-01"},
        {"period": None},
        {"noise": "uniform"},
        {"layout": [["x", 17, False, {"max_labels": 0}]]},
        {"layout": [["x", 17, False, {"max_labels": 1, "unknown": 1}]]},
        {"layout": [["x", 17, True, {"max_labels": 1}]]},
        {"layout": [["x", 17, True, {"rows": 2}]]},
        {"layout": [["x", 16, False, {"rows": 2}]]},
        {"terms": TASK.description["terms"] | {"max_events": 0}},
        {"terms": TASK.description["terms"] | {"max_events": None}},
        {"terms": TASK.description["terms"] | {"unknown": 4}},
    ],
)
def test_task_rejects_unknown_description(overrides):
    description = TEMPLATE.get_period_task(0).description
    with pytest.raises(CollectionError):
        Task(description | overrides)


def test_format_1_rejects_extensions():
    with pytest.raises(CollectionError, match="`period` is not a known key"):
        Task(TASK.description | {"period": "2027-01"})


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)
EVENT_TASK = make_monthly_collection(EVENT_ATTRIBUTES, {"noise": "gaussian"}, max_events=4).task
DESCRIPTIONS = [TASK.description, TEMPLATE.description, EVENT_TASK.description]


@given(st.sampled_from(DESCRIPTIONS), st.data(), ANY_JSON)
def test_task_raises_only_collection_error(description, draws, value):
    terms = description["terms"]
    overrides = [{key: value} for key in description]
    overrides += [{"terms": terms | {key: value}} for key in terms]
    try:
        task = Task(description | draws.draw(st.sampled_from(overrides)))
    except CollectionError:
        return
    assert task.noise.scale > 0 and task.id
