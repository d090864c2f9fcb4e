"""Comparisons, ordering, and the periods and devices that a row describes."""

import json

import pytest
from support.common import AUTH_HEADERS, MONTHLY, FakeClock, make_collection, make_report
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection
from support.leader import JANUARY_TIMESTAMP, ManualLeader, make_uploads, run_local_helper
from support.simulations import run_command

from aggregator.query.parameters import Query
from aggregator.web.service import get_aggregator
from client_sdk import protocol

PRECISE = {"epsilon": 20, "budget": 480, **MONTHLY}
NOISY = {"epsilon": 2, "budget": 48, **MONTHLY}
FEBRUARY_VERSUS_JANUARY = {"from": "2027-02", "versus_to": "2027-01"}


def make_reports(collection, period, counts, **segments):
    """Build `counts[answer]` reports with each randomized answer to attribute x."""
    answers = [answer for answer, count in counts.items() for _ in range(count)]
    return [make_report(collection, {"x": answer}, period, segments) for answer in answers]


def make_headcounts(collection, period, count, **segments):
    return [
        json.loads(protocol.build_headcount_request(collection, period, segments).body)
        for _ in range(count)
    ]


def get_comparisons(get, **query):
    rows = get("compare", **FEBRUARY_VERSUS_JANUARY, **query)["comparisons"]
    return {row["value"]: row for row in rows}


def test_compare_gives_no_verdict_for_a_choice_that_was_counted_as_other(make_app, make_reader):
    old, new = (make_collection({"x": {"choices": list(c)}}, **PRECISE) for c in ("ab", "abc"))
    reports = make_reports(old, 0, {"a": 150, "b": 50, "other": 200})
    reports += make_reports(new, 1, {"a": 50, "b": 150, "c": 200})
    rows = get_comparisons(make_reader(make_app(old, new), reports))
    assert {value: row["verdict"] for value, row in rows.items()} == {
        "a": "lower",
        "b": "higher",
        "c": "not comparable",
        "other": "not comparable",
    }
    assert rows["c"]["difference"] is rows["other"]["high"] is None


def test_compare_finds_a_new_choice_that_exceeds_all_of_other(make_app, make_reader):
    old, new = (make_collection({"x": {"choices": list(c)}}, **PRECISE) for c in ("ab", "abc"))
    reports = make_reports(old, 0, {"a": 360, "other": 40})
    reports += make_reports(new, 1, {"a": 200, "c": 200})
    row = get_comparisons(make_reader(make_app(old, new), reports))["c"]
    assert row["verdict"] == "higher" and row["low"] < 0.4 < 0.5 < row["high"]


def test_compare_gives_no_verdict_for_other_when_labels_or_segment_values_grow(
    make_app, make_reader
):
    old, new = (
        make_collection({"x": {"any_of": list(labels)}}, segments={"os": list(labels)}, **PRECISE)
        for labels in ("a", "ab")
    )
    reports = [
        make_report(
            collection,
            collection.randomize({"x": [label]}),
            period,
            collection.match_segments({"os": label}),
        )
        for period, collection in enumerate((old, new))
        for label in "ab" * 200
    ]
    get = make_reader(make_app(old, new), reports)
    assert get_comparisons(get, attributes="x")["other"]["verdict"] == "not comparable"
    verdicts = [row["verdict"] for row in get_comparisons(get, attributes="os").values()]
    assert verdicts == ["no clear change", "not comparable", "not comparable"]


def test_compare_interval_excludes_impossible_differences(make_app, make_reader):
    collection = make_collection(["x"], **NOISY)
    reports = make_reports(collection, 0, {1: 825, 0: 175}) + make_reports(collection, 1, {1: 100})
    get = make_reader(make_app(collection), reports)
    [baseline] = get("estimates", to="2027-01")["estimates"]
    row = get_comparisons(get)[True]
    assert row["estimate"] == 1
    assert row["difference"] <= row["high"] <= 1 - baseline["low"] + 1e-12


def test_compare_csv_gives_no_verdict_from_too_few_reports(make_app, make_reader):
    collection = make_collection(["x"], **NOISY)
    app = make_app(collection)
    make_reader(app, make_reports(collection, 0, {0: 12}) + make_reports(collection, 1, {1: 12}))
    query = FEBRUARY_VERSUS_JANUARY | {"format": "csv"}
    reply = app.test_client().get(
        "/v1/collections/app/compare", query_string=query, headers=AUTH_HEADERS
    )
    assert ",too few reports," in reply.text


@pytest.mark.parametrize(
    "expected",
    [
        ["1.9", "1.11.dev1", "1.11a2", "1.11rc2", "1.11rc10", "1.11", "1.11.1", "v2", "nightly"],
        ["windows", "linux", "darwin"],
    ],
)
def test_rows_follow_version_order_or_else_file_order(make_app, make_reader, expected):
    listed = sorted(expected) if "1.9" in expected else expected
    collection, expected = (
        make_collection(["x"], segments={"s": listed}, **NOISY),
        [*expected, "other"],
    )
    get = make_reader(
        make_app(collection), [make_report(collection, segments={"s": value}) for value in expected]
    )
    assert [row["s"] for row in get("estimates", by="s")["estimates"]] == expected
    assert [row["s"] for row in get("devices", by="s")["devices"]] == expected
    assert [row["value"] for row in get("estimates", attributes="s")["estimates"]] == expected
    assert [
        row["s"] for row in get("compare", by="s", **FEBRUARY_VERSUS_JANUARY)["comparisons"]
    ] == expected


def test_top_candidates_are_a_prefix_of_one_ranking(make_app, make_reader):
    candidates = [f"site{number}" for number in range(300)]
    collection = make_collection({"x": {"text": True, "candidates": candidates}}, epsilon=2)
    app = make_app(collection)
    make_reader(
        app, [make_report(collection, collection.randomize({"x": "site7"})) for _ in range(60)]
    )
    results = get_aggregator(app).create_query_engine("app")
    ranking = results.estimate_rows(Query(), top_k=300)
    scores = [round(row.unbiased, 9) for row in ranking]
    assert scores == sorted(scores, reverse=True) and len(ranking) == 300
    for count in (20, 40, 280):
        values = [row.value for row in results.estimate_rows(Query(), top_k=count)]
        assert values == [row.value for row in ranking[:count]]


def test_rows_describe_only_periods_in_which_the_attribute_was_asked(make_app, make_reader):
    settings = NOISY | {"starts": "2027-01-20"}
    old, new = (
        make_collection(["x", "retired"], **settings),
        make_collection(["x", "added"], **settings),
    )
    app = make_app(old, new, clock=FakeClock("2027-05-02"))
    make_reader(
        app,
        [make_report(collection, period=p) for p, collection in enumerate((old, old, new, new))],
    )
    rows = get_aggregator(app).create_query_engine("app").estimate_rows(Query())
    assert {row.attribute: (row.periods, row.partial, row.provisional) for row in rows} == {
        "x": (range(4), True, True),
        "added": (range(2, 4), False, True),
        "retired": (range(2), True, False),
    }


def test_heard_is_unknown_when_reports_outnumber_headcounts(make_app, make_reader, tmp_path):
    collection = make_collection(["x"], headcount=True, segments={"os": ["a", "b"]}, **NOISY)
    messages = make_headcounts(collection, 0, 3, os="a") + make_reports(
        collection, 0, {1: 300}, os="b"
    )
    get = make_reader(make_app(collection, clock=FakeClock("2027-02-02")), messages)
    [row] = get("devices")["devices"]
    assert (row["heard"], row["provisional"], row["undercounted"]) == (None, True, True)
    assert get("estimates", attributes="os")["estimates"][1]["high"] > 0.5
    assert "undercounted" in run_command(
        "show", "app", "--db", tmp_path / "twocoins.db", "--devices"
    )


@pytest.mark.parametrize(
    ("attributes", "unit"),
    [("a,b", "devices"), ("a,failed", "runs"), ("slow,failed", "pairs of runs")],
)
def test_crosstab_names_its_unit(make_app, make_reader, attributes, unit):
    per_run = {"keep": "random"}
    collection = make_collection({"a": "A", "b": "B", "failed": per_run, "slow": per_run})
    crosstab = make_reader(make_app(collection), [make_report(collection)])(
        "crosstab", attributes=attributes
    )
    assert crosstab["unit"] == unit and crosstab["meaning"].startswith(f"share of {unit}")


def test_show_says_what_an_estimate_by_segment_covers(make_app, make_reader, tmp_path):
    attributes = {"used": "Used", "failed": {"keep": "random"}}
    collection = make_collection(attributes, segments={"version": ["1.3"]}, **NOISY)
    make_reader(make_app(collection), [make_report(collection, segments={"version": "1.3"})])
    output = run_command("show", "app", "--db", tmp_path / "twocoins.db", "--where", "version=1.3")
    assert "failed: among runs on 1.3." in output
    assert "used: among devices that ended the period on 1.3." in output


def test_devices_separates_pooled_reports_and_estimates_flag_late_ones(
    make_app, make_reader, tmp_path
):
    with run_local_helper(tmp_path / "helper.db") as helper:
        table = make_dap_collection(1, helper.url, segments={"os": ["a", "b"]}, **MONTHLY).to_dict()
        table["helper"]["split"] = ["os"]
        collection = make_collection(**table)
        leader = ManualLeader(make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN))
        for os in "ab":
            leader.upload(
                make_uploads(collection, 50, timestamp=JANUARY_TIMESTAMP, segments={"os": os})
            )
        assert leader.collect()["counted"] == 100
        get = make_reader(leader.app)
        [row] = get("devices", os="a")["devices"]
        assert (row["reports"], row["counted"], row["pooled"]) == (50, 0, 50)
        assert not get("estimates")["estimates"][0]["incomplete"]
        leader.upload(
            make_uploads(collection, 20, timestamp=JANUARY_TIMESTAMP, segments={"os": "b"})
        )
    [row] = get("devices")["devices"]
    assert (row["counted"], row["pooled"], row["late"]) == (100, 0, 20)
    assert get("estimates")["estimates"][0]["incomplete"]


def test_segment_value_from_a_revision_without_reports_has_a_row(make_app, make_reader):
    old, new = (make_collection(["x"], segments={"v": list(v)}, **NOISY) for v in ("1", "12"))
    get = make_reader(make_app(new, old), [make_report(old) | {"segments": {"v": "2"}}])
    rows = get("estimates", attributes="v")["estimates"]
    assert [(row["value"], row["estimate"]) for row in rows] == [("1", 0), ("2", 1), ("other", 0)]
    assert get("estimates", v="2")["estimates"][0]["reports"] == 1
