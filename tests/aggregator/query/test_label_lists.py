"""The `(truncated)` row, upper bounds on labels, and the `detected` column in local mode."""

import numpy as np
import pytest
from support.common import MONTHLY, make_collection, make_report
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection
from support.simulations import run_command
from support.sketches import make_event_collection

from aggregator.estimation.estimator import BatchAggregates, estimate_attributes
from aggregator.estimation.notes import describe_truncation
from aggregator.query.count_sources import DapCountSource
from aggregator.query.parameters import Query
from aggregator.storage.batches import CollectedBatch
from aggregator.storage.cells import Cell
from aggregator.web.service import get_aggregator

LABELS = list("abcdefgh")


def make_clipped_table(labels=LABELS):
    return {"x": {"any_of": labels, "max_labels": 2}}


def test_upper_bound_orders_labels_and_allows_for_truncation(make_app, make_reader, tmp_path):
    collection = make_collection(make_clipped_table(), epsilon=8, budget=192, **MONTHLY)
    values = [["a"]] * 1500 + [["a", "b", "c", "d"]] * 500
    reports = [make_report(collection, collection.randomize({"x": v}), 0) for v in values * 2]
    app = make_app(collection)
    get = make_reader(app, reports)
    *rows, truncated = get("estimates", **{"sort-by": "upper_bound"})["estimates"]
    assert (truncated["value"], truncated["upper_bound"]) == ("(truncated)", None)
    assert {row["value"] for row in rows[-4:-1]} == set("bcd") and rows[-1]["value"] == "a"
    for row in rows:
        scale = max(truncated["devices"] / row["devices"], 1)  # Reports sample the questions.
        expected = min(row["high"] + scale * truncated["high"], 1)
        assert row["upper_bound"] == pytest.approx(expected, rel=0.01)
    [row] = get_aggregator(app).create_query_engine("app").estimate_rows(Query(), only=["a"])
    assert row.upper_bound == rows[-1]["upper_bound"]
    assert "must be upper_bound" in get("estimates", **{"sort-by": "low"})["error"]
    for options in ([], ["--sort-by", "upper_bound"]):
        output = run_command("show", "app", "--db", tmp_path / "twocoins.db", *options)
        assert "x: (truncated) " in output and "`max_labels = 4` would make" in output


def test_truncation_note_gives_the_cost_of_a_higher_bound():
    table = make_clipped_table(list(map(str, range(40))))
    collection = make_dap_collection(table, helper_options={"noise": "gaussian"}, **MONTHLY)
    assert describe_truncation(collection, "x", 0.1, 1) == ""
    # With one report the aggregate noise dominates, and its variance is proportional to 2m + 1.
    assert f"{(9 / 5) ** 0.5:.2f} times as wide" in describe_truncation(collection, "x", 0.2, 1)


def test_batch_with_a_grown_list_keeps_the_truncated_entry():
    old, new = (
        make_dap_collection(make_clipped_table(labels), p=0.5, budget=1000)
        for labels in (LABELS, [*LABELS, "new"])
    )
    totals = np.full((1, new.task.length), 250)
    totals[0, [new.attributes["x"].index_by_label["new"], -1]] = 350
    part = BatchAggregates({old: np.array([600]), new: np.array([400])}, totals, np.zeros(1, int))
    [result] = estimate_attributes(new.attributes, [part], only=["new", "(truncated)"])
    assert result.reports.tolist() == [[400, 1000]]
    assert result.unbiased[0] == pytest.approx([0.5, 0.2])


@pytest.mark.parametrize(("report_count", "is_detected"), [(20, False), (400, True)])
def test_candidate_is_detected_only_if_it_is_precise_enough_to_show(
    make_app, make_reader, report_count, is_detected
):
    collection = make_collection({"x": {"text": True, "candidates": ["=a"]}, "y": {}}, epsilon=10)
    reports = [
        make_report(collection, collection.randomize({"x": "=a"})) for _ in range(report_count)
    ]
    app = make_app(collection)
    text, yes_no = make_reader(app, reports)("estimates")["estimates"]
    assert (text["detected"], yes_no["detected"]) == (is_detected, None)
    engine = get_aggregator(app).create_query_engine("app")
    spellings = [("y", "true"), ("y", "True"), ("x", "'=a"), ("x", "=a"), ("x", "b")]
    values = [engine.find_row_value(*spelling, Query()) for spelling in spellings]
    assert values == [True, True, "=a", "=a", None]


def make_grown_list_reader(make_app, make_reader, tables, values):
    """Serve two revisions in turn. Each gets one period, with a report for each of its `values`."""
    for period, (table, period_values) in enumerate(zip(tables, values, strict=True)):
        collection = make_collection(table, epsilon=30, budget=720, **MONTHLY)
        answers = (collection.randomize({"x": value}) for value in period_values)
        get = make_reader(
            make_app(collection), [make_report(collection, answer, period) for answer in answers]
        )
    return get


def test_upper_bound_of_a_new_label_allows_for_truncation_in_its_own_revision(
    make_app, make_reader
):
    tables = make_clipped_table(["a"]), make_clipped_table()
    get = make_grown_list_reader(make_app, make_reader, tables, [[["a"]] * 900, [LABELS] * 300])
    bounds = {row["value"]: row["upper_bound"] for row in get("estimates")["estimates"]}
    assert bounds["h"] == 1  # Every device whose revision lists it used it.


def test_choice_that_a_pooled_revision_lacks_has_no_upper_bound(make_app, make_reader):
    tables = {"x": {"choices": ["a"]}}, {"x": {"choices": ["a", "b"]}}
    get = make_grown_list_reader(make_app, make_reader, tables, [["b"] * 450, ["b"] * 50])
    bounds = {row["value"]: row["upper_bound"] for row in get("estimates")["estimates"]}
    assert bounds["b"] is None and bounds["a"] < 0.1
    rows = get("estimates", by="period")["estimates"]
    assert [row["upper_bound"] for row in rows if row["value"] == "b"] == [None, 1]


def test_truncation_from_a_grown_list_is_not_a_change(make_app, make_reader):
    tables = make_clipped_table(["a", "unused"]), make_clipped_table(["a", "unused", *LABELS[1:]])
    get = make_grown_list_reader(make_app, make_reader, tables, [[LABELS] * 600] * 2)
    *_, first_period, second_period = [row["period"] for row in get("devices")["devices"]]
    rows = get("compare", **{"from": second_period, "versus_to": first_period})["comparisons"]
    verdicts = {row["value"]: row["verdict"] for row in rows}
    assert verdicts["a"] == verdicts["(truncated)"] == "not comparable"
    assert verdicts["unused"] == "no clear change"


def test_event_collection_has_a_truncation_note(make_app, monkeypatch):
    collection = make_event_collection(["site"], attributes=make_clipped_table())
    cells = {Cell("crashes", 1, collection.revision, "2027-W01", "{}"): 1000}
    batch = CollectedBatch(b"", b"", "2027-W02", {}, cells, [], "")
    monkeypatch.setattr(DapCountSource, "batches", [batch])
    app = make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN)
    for total, prefix in ((100, ""), (400, "At least 3")):
        batch.aggregate_result[:] = [total] * collection.task.length
        engine = get_aggregator(app).create_query_engine("crashes")
        [row] = engine.estimate_rows(Query(), only=["(truncated)"])
        assert engine.get_row_note(row)[:10] == prefix


def test_show_marks_detected_texts(make_app, make_reader, tmp_path):
    collection = make_collection({"x": {"text": True, "candidates": ["a", "b"]}}, epsilon=10)
    reports = [make_report(collection, collection.randomize({"x": "a"})) for _ in range(400)]
    make_reader(make_app(collection), reports)
    output = run_command("show", "app", "--db", tmp_path / "twocoins.db", "--confidence", 0.9999999)
    assert "detected attribute" in output and "yes x: a" in output and "no x: b" in output
