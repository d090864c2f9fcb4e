"""Comparisons of segment values, verdicts on distributions, and false discovery rate control."""

import numpy as np
import pytest
from scipy.stats import binom
from support.common import AUTH_HEADERS, FALSE_FAILURE_RATE, MONTHLY, make_collection, make_report
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection
from support.leader import ManualLeader, make_uploads, run_local_helper

from aggregator.estimation.estimator import BatchAggregates, estimate_attributes
from aggregator.estimation.rows import build_estimate_rows
from aggregator.query.collection_data import CollectionData
from aggregator.query.comparisons import RowComparer
from aggregator.query.parameters import Query
from aggregator.storage.catalog import Catalog
from aggregator.storage.store import Store

VERSIONS = {"segments": {"version": ["1.2", "1.3"], "os": ["a", "b"]}}
PRECISE = {"epsilon": 20, "budget": 480, **MONTHLY, **VERSIONS}
NEW_VERSUS_OLD = {"version": "1.3", "versus.version": "1.2", "attributes": "x"}
# (period, version, report count, failure rate): the rate depends on the period alone.
CONFOUNDED = [(0, "1.2", 500, 0.1), (1, "1.2", 900, 0.1), (1, "1.3", 100, 0.1)]
CONFOUNDED += [(2, "1.2", 100, 0.5), (2, "1.3", 900, 0.5), (3, "1.3", 500, 0.9)]


def make_reports(collection, period, version, counts, os="a"):
    """Build `counts[answer]` reports with each randomized answer to attribute x."""
    segments = {"version": version, "os": os}
    answers = [answer for answer, count in counts.items() for _ in range(count)]
    return [make_report(collection, {"x": answer}, period, segments) for answer in answers]


def make_failures(collection, cells, os="a"):
    return [
        report
        for period, version, n, rate in cells
        for report in make_reports(
            collection, period, version, {1: round(n * rate), 0: n - round(n * rate)}, os
        )
    ]


def test_versions_get_no_verdict_when_failures_depend_on_the_period(make_app, make_reader):
    collection = make_collection(["x"], **PRECISE)
    get = make_reader(make_app(collection), make_failures(collection, CONFOUNDED))
    [row] = get("compare", **NEW_VERSUS_OLD)["comparisons"]
    assert (row["verdict"], row["reports"], row["versus_reports"]) == (
        "no clear change",
        1000,
        1000,
    )
    assert row["estimate"] == pytest.approx(0.3) == row["versus_estimate"]
    # Mantel–Haenszel: each period's difference has a variance of rate·(1 − rate)/90.
    assert row["high"] == pytest.approx(1.96 * np.sqrt((0.09 + 0.25) / 90) / 2, rel=0.25)
    rows = get("compare", **NEW_VERSUS_OLD, by="period")["comparisons"]
    assert [row["reports"] for row in rows] == [0, 100, 900, 0]


def test_failing_version_is_higher_within_each_group_and_in_a_partial_period(make_app, make_reader):
    collection = make_collection(["x"], **PRECISE | {"starts": "2027-01-20"})
    reports = make_failures(collection, [(0, "1.2", 300, 0.1), (0, "1.3", 200, 0.3)])
    reports += make_failures(collection, [(0, "1.2", 200, 0.2), (1, "1.3", 200, 0.9)], "b")
    app = make_app(collection)
    first, second = make_reader(app, reports)("compare", **NEW_VERSUS_OLD, by="os")["comparisons"]
    assert (first["verdict"], second["verdict"]) == ("higher", "no reports")
    assert 0.1 < first["low"] < 0.2 < first["high"] < 0.3 and 1e-9 < first["p_value"] < 1e-6
    query = NEW_VERSUS_OLD | {"format": "csv"}
    response = app.test_client().get(
        "/v1/collections/app/compare", query_string=query, headers=AUTH_HEADERS
    )
    assert response.text.splitlines()[0].endswith(",p_value")


def test_once_collection_compares_segment_values(make_app, make_reader):
    collection = make_collection(["x"], epsilon=20, **VERSIONS)
    reports = make_failures(collection, [(0, "1.2", 300, 0.1)])
    reports += make_failures(collection, [(0, "1.3", 300, 0.1)], "b")
    get = make_reader(make_app(collection), reports)
    rows = get("compare", **{"version": "1.3", "versus.version": "1.2"})["comparisons"]
    assert [row["verdict"] for row in rows[:3]] == ["no clear change", "lower", "higher"]


def test_distribution_has_a_verdict_where_no_bucket_does(make_app, make_reader):
    collection = make_collection({"x": {"buckets": list(range(7))}}, **PRECISE)
    reports = make_reports(collection, 0, "1.2", dict(enumerate([70] * 4 + [50] * 4)))
    reports += make_reports(collection, 0, "1.3", dict(enumerate([50] * 4 + [70] * 4)))
    get = make_reader(make_app(collection), reports)
    *others, row = get("compare", **NEW_VERSUS_OLD)["comparisons"]
    assert (row["value"], row["verdict"]) == ("distribution", "higher")
    assert row["low"] < row["difference"] == pytest.approx(2 / 3, abs=1e-4)
    assert {row["verdict"] for row in others[:8]} == {"no clear change"}
    assert "distribution" not in [row["value"] for row in get("estimates")["estimates"]]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"versus.version": "1.2"}, "needs `version`"),
        ({"version": ["1.2", "1.3"], "versus.version": "1.2"}, "no value in common"),
        (NEW_VERSUS_OLD | {"versus.version": "9"}, "is not one of"),
        (NEW_VERSUS_OLD | {"by": "version"}, "can't be split by version"),
        (NEW_VERSUS_OLD | {"versus_to": "2027-01"}, "give either"),
        ({"period": "2027-02", "versus.period": "2027-01"}, "`versus_from`"),
    ],
)
def test_compare_rejects_invalid_baseline(make_app, make_reader, query, message):
    get = make_reader(make_app(make_collection(["x"], **PRECISE)))
    assert message in get("compare", **query)["error"]
    assert "only for /compare" in get("estimates", **query)["error"]


@pytest.mark.slow
def test_versions_are_compared_within_periods_with_a_helper(make_app, make_reader, tmp_path):
    with run_local_helper(tmp_path / "helper.db") as helper:
        settings = {"p": 0.99, "budget": 1000, **MONTHLY, "segments": {"version": ["1.2", "1.3"]}}
        collection = make_dap_collection(
            ["x"], helper.url, helper_options={"split": ["version"]}, **settings
        )
        leader = ManualLeader(make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN))
        cells = [
            (0, "1.2", 300, 30),
            (0, "1.3", 100, 10),
            (1, "1.2", 100, 80),
            (1, "1.3", 300, 240),
        ]
        for period, version, n, yes_count in cells:
            arguments = collection.schedule.get_timestamp(period), {"version": version}
            leader.upload(make_uploads(collection, yes_count, [1], *arguments))
            leader.upload(make_uploads(collection, n - yes_count, [0], *arguments))
        assert leader.collect()["batches"] == 4
    [row] = make_reader(leader.app)("compare", **NEW_VERSUS_OLD)["comparisons"]
    assert row["verdict"] == "no clear change" and abs(row["difference"]) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("budget", [1000, 8], ids=["binomial", "Laplace"])
def test_unchanged_rows_get_a_false_verdict_in_one_reply_in_twenty(make_app, tmp_path, budget):
    collection = make_dap_collection(100, p=0.9, budget=budget, **MONTHLY)
    make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN)
    data = CollectionData(Store(tmp_path / "twocoins.db"), Catalog(), "app")
    rng, n, reply_count = np.random.default_rng(1), 2000, 300
    scale = float(collection.task.noise.scale)

    def estimate_side(query, only):
        part = BatchAggregates({collection: np.array([n])}, totals[query.periods], np.zeros(1, int))
        attributes = {name: collection.attributes[name] for name in query.attributes}
        arguments = attributes, [part], 1, query.confidence
        return build_estimate_rows(estimate_attributes(*arguments, for_comparison=True))

    query = Query(periods=("2027-02", None), versus=(None, "2027-01"))
    false_count = uncorrected_count = 0
    for _ in range(reply_count):
        totals = {
            side: rng.binomial(n, 0.3, (1, 100)) + rng.laplace(0, scale, (2, 100)).sum(0).round()
            for side in (query.periods, query.versus)
        }
        rows = RowComparer(data, query, estimate_side).compare_rows(list(collection.attributes))
        false_count += any(row.verdict != "no clear change" for row in rows)
        uncorrected_count += any(row.low > 0 or row.high < 0 for row in rows)
    assert false_count <= binom.isf(FALSE_FAILURE_RATE, reply_count, 0.05) < uncorrected_count
