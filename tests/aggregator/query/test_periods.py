"""Period flags, device counts and segment proportions, through the API and `show`."""

import csv
import io
import json
import re
from datetime import date

import pytest
from support.common import MONTHLY, FakeClock, make_collection, make_report
from support.simulations import run_command, run_json_command

from aggregator.query.csv_export import format_csv
from aggregator.query.parameters import Query
from aggregator.web.service import get_aggregator
from client_sdk import protocol

SETTINGS = {"epsilon": 2, "budget": 48, **MONTHLY}
VERSIONS = {"version": ["1.0", "2.0"]}


def make_reports(collection, period, yes, no, **segments):
    """Build reports in each of which all yes/no attributes have the same answer."""
    bits = [1] * yes + [0] * no
    return [
        make_report(collection, dict.fromkeys(collection.attributes, b), period, segments)
        for b in bits
    ]


def make_headcounts(collection, period, count, **segments):
    return [
        json.loads(protocol.build_headcount_request(collection, period, segments).body)
        for _ in range(count)
    ]


def make_ranges(first, last, versus_first, versus_last):
    return {"from": first, "to": last, "versus_from": versus_first, "versus_to": versus_last}


def get_columns(rows, *names):
    return [row[names[0]] if len(names) == 1 else tuple(row[n] for n in names) for row in rows]


def test_partial_period_is_flagged_and_has_no_verdict(make_app, make_reader):
    collection = make_collection(["x"], **SETTINGS | {"starts": "2027-01-20", "ends": "2027-04-10"})
    rates = [30, 60, 30, 60]
    messages = [
        r for p, yes in enumerate(rates) for r in make_reports(collection, p, yes, 100 - yes)
    ]
    get = make_reader(make_app(collection), messages)
    expected = [True, False, False, True]
    assert get_columns(get("estimates", by="period")["estimates"], "partial") == expected
    assert get_columns(get("devices")["devices"], "partial") == expected

    def get_verdict(month, versus):
        [row] = get("compare", **make_ranges(month, month, versus, versus))["comparisons"]
        return row["verdict"], row["partial"]

    assert (
        get_verdict("2027-02", "2027-01")
        == get_verdict("2027-04", "2027-03")
        == ("partial period", True)
    )
    assert get_verdict("2027-03", "2027-02") == ("lower", False)


@pytest.mark.parametrize(
    ("period", "starts", "ends", "partial"),
    [
        ("month", "2027-01-01", "2027-02-28", []),
        ("week", "2027-01-04", "2027-01-16", ["2027-W02"]),
        ("week", "2027-01-05", "2027-01-17", ["2027-W01"]),
        ("day", "2027-01-05", "2027-01-06", []),
    ],
)
def test_is_partial_flags_first_and_last_period(make_app, period, starts, ends, partial):
    collection = make_collection(
        ["x"], **SETTINGS | {"period": period, "starts": starts, "ends": ends}
    )
    results = get_aggregator(make_app(collection)).create_query_engine("app")
    assert (
        list(filter(results.is_partial, map(collection.schedule.format_period, (0, 1)))) == partial
    )


def test_poisoned_period_is_suspect_when_pooled(make_app, make_reader):
    collection = make_collection(["x", "y"], segments={"os": ["a"]}, **SETTINGS)
    messages = [r for period in range(6) for r in make_reports(collection, period, 60, 90, os="a")]
    get = make_reader(make_app(collection), messages + make_reports(collection, 6, 300, 0, os="a"))

    def get_suspect_flags(**query):
        rows = get("estimates", attributes="x", **query)["estimates"]
        assert all(0 < row["unbiased"] < 1 for row in rows)
        return get_columns(rows, "suspect")

    assert (
        get_suspect_flags()
        == get_suspect_flags(by="os")
        == get_suspect_flags(**{"from": "2027-05"})
        == [True]
    )
    assert get_suspect_flags(to="2027-06") == [False]
    for last_period, expected in (("2027-07", True), ("2027-06", False)):
        ranges = make_ranges("2027-04", last_period, "2027-01", "2027-03")
        assert get("compare", **ranges)["comparisons"][0]["suspect"] == expected
        assert get("crosstab", attributes="x,y", to=last_period)["suspect"] == expected


@pytest.mark.parametrize(
    ("table", "poisoned_answer", "value"),
    [
        ({"choices": ["a", "b"]}, "b", "b"),
        ({"any_of": ["a"]}, "a=1|other=1", "a"),
        ({"buckets": [1]}, 0, "p50"),
        ({"range": [0, 1]}, 0, "mean"),
        ({"text": True, "candidates": ["a", "b"]}, None, "b"),
    ],
)
def test_poisoned_period_is_suspect_for_each_attribute_type(
    make_app, make_reader, table, poisoned_answer, value
):
    """Honest reports are flagged with probability under 1e-7."""
    collection = make_collection({"x": table}, **SETTINGS)
    attribute = collection.attributes["x"]
    values = attribute.get_example_values()
    messages = [
        make_report(collection, collection.randomize({"x": values[n % len(values)]}))
        for n in range(600)
    ]
    for salt in range(200):
        answer = (
            attribute.get_counter_index(
                attribute.get_symbol(attribute.encode_value("b"), salt), salt
            )
            if poisoned_answer is None
            else poisoned_answer
        )
        messages.append(make_report(collection, {"x": answer}, 1))
    get = make_reader(make_app(collection), messages)
    assert not any(get_columns(get("estimates", to="2027-01")["estimates"], "suspect"))
    assert (value, True) in get_columns(get("estimates")["estimates"], "value", "suspect")


def test_compare_reports_empty_side(make_app, make_reader):
    collection = make_collection(["x"], segments={"os": ["a", "b", "c"]}, **SETTINGS)
    cells = [(0, "a"), (0, "b"), (1, "b"), (1, "c")]
    get = make_reader(
        make_app(collection),
        [r for p, os in cells for r in make_reports(collection, p, 5, 5, os=os)],
    )
    rows = get("compare", by="os", **make_ranges("2027-02", "2027-02", "", "2027-01"))[
        "comparisons"
    ]
    assert get_columns(rows, "os", "reports", "versus_reports", "verdict") == [
        ("a", 0, 10, "no reports"),
        ("b", 10, 10, "too few reports"),
        ("c", 10, 0, "no reports"),
    ]


def test_compare_handles_quantiles_and_ratios(make_app, make_reader):
    collection = make_collection(
        {"t": {"buckets": [1, 3, 10]}}, **SETTINGS | {"epsilon": 20, "budget": 480}
    )
    months = [[1] * 60 + [3] * 20, [2] * 60 + [3] * 20, [4] * 80]
    messages = [
        make_report(collection, {"t": item}, p) for p, month in enumerate(months) for item in month
    ]
    get = make_reader(make_app(collection), messages)

    def get_comparisons(month):
        rows = get("compare", **make_ranges(month, month, "", "2027-01"))["comparisons"]
        return {row["value"]: (row["verdict"], row["low"], row["high"]) for row in rows}

    result = get_comparisons("2027-02")
    assert result["p50"] == ("higher", 0, 9) and result["p95"] == ("no clear change", None, None)
    assert (result["1 to 3"][0], result["3 to 10"][0]) == ("lower", "higher")
    without_values = get_comparisons("2027-03")
    assert (
        without_values["1 to 3"] == ("too few reports", None, None)
        and without_values["recorded"][0] == "lower"
    )


def test_candidates_apply_per_attribute(make_app, make_reader):
    texts = {name: {"text": True, "candidates": [f"{name}.org"]} for name in ("home", "search")}
    collection = make_collection(texts, epsilon=2)
    get = make_reader(make_app(collection), [make_report(collection)])
    rows = get("estimates", **{"candidates.home": "a,b"})["estimates"]
    assert get_columns(rows, "value") == ["a", "b", "search.org"]
    assert "not an attribute" in get("estimates", **{"candidates.hom": "a"})["error"]


def test_format_csv_spells_numbers_as_the_csv_module_does():
    numbers = [sign * 1.25 * 10.0**power for power in range(-9, 20) for sign in (1, -1)]
    numbers += [None, 0, -0.0, 1e-4, 1e16, 2**70, float("inf"), float("nan")]
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows([("a", "b"), *((n, 'x,"') for n in numbers)])
    assert format_csv([{"a": number, "b": 'x,"'} for number in numbers]) == output.getvalue()


def test_format_csv_quotes_carriage_return():
    assert format_csv([{"value": "a\r=1+1", "n": 1}]) == 'value,n\n"a\r=1+1",1\n'


def test_windows_pool_adjacent_periods(make_app, make_reader):
    collection = make_collection(["x"], segments=VERSIONS, **SETTINGS)
    app = make_app(collection)
    get = make_reader(
        app, [r for p in range(6) for r in make_reports(collection, p, p + 1, 9, version="1.0")]
    )
    windows = [range(1, 5), range(5, 6), range(6, 9)]
    rows = (
        get_aggregator(app)
        .create_query_engine("app")
        .estimate_rows(Query(by=["period"], windows=windows), only=[True, "1.0"])
    )
    assert [(row.by["period"], row.periods, row.attribute, row.reports) for row in rows] == [
        ("2027-02 to 2027-05", windows[0], "x", 50),
        ("2027-02 to 2027-05", windows[0], "version", 50),
        ("2027-06", windows[1], "x", 15),
        ("2027-06", windows[1], "version", 15),
    ]
    pooled = get("estimates", **{"from": "2027-02", "to": "2027-05"})["estimates"][0]
    assert (rows[0].low, rows[0].high) == pytest.approx((pooled["low"], pooled["high"]))


def test_segment_proportions_span_revisions(make_app, make_reader, db):
    paced_settings = SETTINGS | {"budget": 24}
    old = make_collection(["x"], segments={"version": ["1.0"], "os": ["a"]}, **paced_settings)
    new = make_collection(["x"], segments=VERSIONS | {"os": ["a"]}, **paced_settings)
    messages = make_reports(old, 0, 20, 20, version="1.0", os="a")
    messages += make_reports(old, 1, 5, 5, version="1.0", os="other")
    messages += make_reports(new, 1, 15, 15, version="2.0", os="a")
    get = make_reader(make_app(old, new, db=db), messages)
    rows = get("estimates", by="period", attributes="version")["estimates"]
    assert get_columns(rows, "period", "value", "estimate", "devices")[:5] == [
        ("2027-01", "1.0", 1, 80),
        ("2027-01", "2.0", 0, 80),
        ("2027-01", "other", 0, 80),
        ("2027-02", "1.0", 0.25, 80),
        ("2027-02", "2.0", 0.75, 80),
    ]
    assert all(row["low"] < row["high"] for row in rows)
    assert set(get_columns(get("estimates")["estimates"], "attribute")) == {"x", "version", "os"}
    filtered = get("estimates", os="a", period="2027-02")["estimates"]
    assert get_columns(filtered, "value", "estimate")[1:] == [("1.0", 0), ("2.0", 1), ("other", 0)]
    comparison = get("compare", attributes="version", **make_ranges("2027-02", "", "", "2027-01"))
    assert get_columns(comparison["comparisons"], "verdict") == [
        "lower",
        "higher",
        "no clear change",
    ]


def test_column_is_prefixed_when_segment_has_its_name(make_app, make_reader):
    collection = make_collection(["x"], segments={"partial": ["yes"]})
    get = make_reader(make_app(collection), make_reports(collection, 0, 1, 1, partial="yes"))
    assert get_columns(get("estimates", by="partial")["estimates"], "partial", "row.partial") == [
        ("yes", False)
    ]


def test_devices_without_headcount_counts_returning_devices(make_app, make_reader, tmp_path):
    collection = make_collection(["x"], **SETTINGS | {"budget": 16})
    [row] = make_reader(make_app(collection), make_reports(collection, 0, 50, 50))("devices")[
        "devices"
    ]
    assert (row["reports"], row["devices"], row["active"], row["heard"]) == (100, 300, None, None)
    output = run_command("show", "app", "--db", tmp_path / "twocoins.db", "--devices")
    assert "returning devices" in output and "300 (256 to 352)" in output and "active" not in output


def test_headcount_gives_active_devices_from_first_day(make_app, make_reader, db):
    collection = make_collection(
        ["x"], headcount=True, segments=VERSIONS, **SETTINGS | {"budget": 16}
    )
    clock = FakeClock("2027-01-01")
    app = make_app(collection, db=db, clock=clock)
    get = make_reader(
        app,
        make_headcounts(collection, 0, 75, version="1.0")
        + make_headcounts(collection, 0, 25, version="2.0"),
    )
    [row] = get("devices")["devices"]
    assert (row["active"], row["devices"], row["heard"], row["provisional"]) == (300, 0, 0, True)
    assert row["active_low"] < 300 < row["active_high"]
    assert get_columns(get("estimates")["estimates"], "estimate") == [None, 0.75, 0.25, 0]
    assert re.search(
        r"Active devices in 2027-01.*: 300 \(256 to 352\)", run_command("show", "app", "--db", db)
    )

    clock.set("2027-02-02")
    make_reader(app, make_reports(collection, 0, 30, 30, version="1.0"))
    by_version = get("devices", by="version")["devices"]
    assert get_columns(by_version, "version", "active", "heard") == [
        ("1.0", 225, None),
        ("2.0", 75, None),
    ]
    rows = get("estimates")["estimates"]
    assert (
        get_columns(rows, "estimate", "provisional")[1] == (0.75, False) and rows[0]["provisional"]
    )
    [output] = run_json_command("show", "app", "--db", db, "--devices")["devices"]
    assert (output["reports"], output["active"], output["heard"]) == (60, 300, 0.6)


@pytest.mark.parametrize(
    ("heard", "today", "provisional"),
    [
        ([96], "2027-02-03", False),  # Nearly all reported before the finalization date.
        ([70], "2027-02-03", True),
        ([70], "2027-03-10", False),  # Finalized, with no reference periods.
        ([70, 70, 69], "2027-04-03", False),  # The reference response rate is reached.
        ([70, 70, 50], "2027-05-10", True),  # Below that rate after the finalization date.
        ([70, 70, 50], "2027-07-10", False),
    ],
)
def test_provisional_depends_on_response_rate(make_app, make_reader, heard, today, provisional):
    collection = make_collection(["x"], headcount=True, **SETTINGS)
    messages = [
        r
        for p, n in enumerate(heard)
        for r in make_headcounts(collection, p, 100) + make_reports(collection, p, 0, n)
    ]
    get = make_reader(make_app(collection, clock=FakeClock(date.fromisoformat(today))), messages)
    assert get("estimates", by="period")["estimates"][-1]["provisional"] == provisional
    assert get("devices")["devices"][-1]["heard"] == heard[-1] / 100


def test_provisional_ignores_small_reference_periods(make_app, make_reader):
    collection = make_collection(["x"], headcount=True, **SETTINGS)
    messages = (
        make_headcounts(collection, 0, 1)
        + make_headcounts(collection, 2, 100)
        + make_reports(collection, 2, 0, 15)
    )
    get = make_reader(make_app(collection, clock=FakeClock("2027-04-02")), messages)
    assert get("estimates")["estimates"][0]["provisional"]


def test_show_describes_default_value(make_app, make_reader, tmp_path):
    tables = {"stars": {"range": [0, 10], "default": 5}, "t": {"buckets": [1, 3]}, "x": {}}
    collection = make_collection(tables, epsilon=60)
    messages = [make_report(collection, collection.randomize({"t": 9})) for _ in range(100)]
    get, db = make_reader(make_app(collection), messages), tmp_path / "twocoins.db"
    output = run_command("show", "app", "--db", db)
    assert "stars: mean of devices' last values, counting 5 for a device that recorded" in output
    assert "t: p95 3.000 over 3.000" in output and "x: share" not in output
    assert run_json_command("show", "app", "--db", db) == get("estimates")


def test_chunked_reads_give_same_rows(make_app, make_reader, monkeypatch):
    collection = make_collection(["x", "y"], segments=VERSIONS, **SETTINGS)
    cells = [(period, version) for period in range(3) for version in ("1.0", "2.0")]
    messages = [r for p, v in cells for r in make_reports(collection, p, 10 * p, 9, version=v)]
    get = make_reader(make_app(collection), messages)
    expected = [get("estimates", by=by) for by in ("version", "version,period")]
    monkeypatch.setattr("aggregator.query.count_sources.local._MAX_COUNTS_IN_MEMORY", 5)
    assert [get("estimates", by=by) for by in ("version", "version,period")] == expected
    monkeypatch.setattr("aggregator.estimation.estimator.MAX_ROW_COUNT", 11)
    assert "over 11 rows" in get("estimates", by="version,period")["error"]
    assert "over 11 rows" in get("estimates", by="period")["error"]  # With segment rows.
