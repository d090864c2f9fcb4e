"""Event collections, the list of releases, and the alert rules."""

import numpy as np
import pytest
from support.common import (
    AUTH_HEADERS,
    JSON_LINES_HEADERS,
    MONTHLY,
    encode_batch,
    make_collection,
    make_report,
)
from support.dap import HELPER_TOKEN, LEADER_KEY
from support.leader import ManualLeader, make_uploads, run_local_helper
from support.simulations import run_command
from support.sketches import SITES, make_event_collection, simulate_sketch

from aggregator.query.alert_rules import (
    find_new_crash_sites,
    find_regressions,
    find_unlisted_crashes,
)
from aggregator.query.count_sources import DapCountSource
from aggregator.query.releases import list_releases
from aggregator.storage.batches import CollectedBatch
from aggregator.storage.cells import Cell, add_totals
from aggregator.web.service import get_aggregator
from client_sdk import Collection

SITE = SITES[3]  # In version 1.3.


@pytest.fixture
def make_event_app(make_app, monkeypatch):
    """Return a factory of apps whose batches are simulated, from (period, arrival, counts)."""

    def create_app(batches, *other_collections):
        collection, rng, collected = make_event_collection(), np.random.default_rng(1), []
        for *periods, counts in batches:
            period, arrival = map(collection.schedule.format_period, periods)
            cells = {Cell("crashes", 1, collection.revision, period, "{}"): 1000}
            totals = simulate_sketch(collection, counts, rng).tolist()
            collected.append(CollectedBatch(b"", b"", arrival, {}, cells, totals, ""))
        monkeypatch.setattr(DapCountSource, "batches", collected)
        return make_app(collection, *other_collections, keys=LEADER_KEY, helper_token=HELPER_TOKEN)

    return create_app


def create_engine(app, name):
    return get_aggregator(app).create_query_engine(name)


def test_events_are_summed_by_window_with_detected_texts_first(
    make_event_app, make_reader, tmp_path
):
    batches = [(11, 12, {SITE: 40}), (12, 13, {SITE: 60, SITES[9]: 200}), (13, 14, {"new": 300})]
    get = make_reader(make_event_app(batches))
    rows = get("estimates")["estimates"]
    assert len(rows) == 2 * 5001 and not any(row["partly_pooled"] for row in rows)
    assert [(row["window"], row["value"]) for row in rows if row["detected"]] == [
        ("2027-W01..2027-W13", SITES[9]),
        ("2027-W01..2027-W13", SITE),
        ("2027-W14..2027-W26", "(unexplained)"),
    ]
    assert [row["estimate"] for row in rows[:2]] == pytest.approx([200, 100], abs=20)
    rows = get("estimates", by="period", candidates=SITE)["estimates"]
    assert [row["period"] for row in rows[::2]] == ["2027-W13", "2027-W14", "2027-W15"]
    assert "can't be compared" in get("compare", versus_to="2027-W13")["error"]
    output = run_command("show", "crashes", "--db", tmp_path / "twocoins.db")
    assert f"crash_site: {SITE} yes" in output and SITES[0] not in output
    assert "twocoins sync" in output
    output = run_command("show", "crashes", "--db", tmp_path / "twocoins.db", "--candidate", SITE)
    assert "twocoins sync" not in output


def test_event_collection_without_batches_has_a_csv_header(make_event_app):
    app = make_event_app([])
    path = "/v1/collections/crashes/estimates?format=csv"
    assert app.test_client().get(path, headers=AUTH_HEADERS).text.startswith("window,attribute,")
    assert find_new_crash_sites(create_engine(app, "crashes")) == []


@pytest.mark.parametrize(("later_batch_count", "is_new"), [(0, True), (3, True), (7, False)])
def test_crash_site_alert_tests_the_latest_runs(make_event_app, later_batch_count, is_new):
    counts = [{}, {SITE: 30}, {SITE: 30}] + [{}] * later_batch_count
    app = make_event_app([(week, week + 1, batch) for week, batch in enumerate(counts)])
    engine = create_engine(app, "crashes")
    sites = [(site.version, site.site) for site in find_new_crash_sites(engine)]
    assert sites == [("1.3", "app.module:function_3")] * is_new
    assert find_regressions(engine) == []


def test_crash_site_alert_tests_every_batch_of_a_period(make_event_app):
    app = make_event_app([(12, 14, {SITE: 60})] + [(13, 14, {})] * 4)
    [site] = find_new_crash_sites(create_engine(app, "crashes"))
    assert (site.row.value, site.row.by["window"]) == (SITE, "2027-W01..2027-W13")


@pytest.mark.parametrize(
    ("recent_counts", "expected_counts"),
    [([{"new": 90}], [90]), ([{"new": 45}] * 4, [180]), ([{SITE: 300}], []), ([{}], [])],
)
def test_unlisted_crash_is_found_in_latest_runs(make_event_app, recent_counts, expected_counts):
    counts = [{}] * 8 + recent_counts
    app = make_event_app([(week, week + 1, batch) for week, batch in enumerate(counts)])
    crashes = find_unlisted_crashes(create_engine(app, "crashes"))
    assert [crash.text.device_count for crash in crashes] == pytest.approx(expected_counts, abs=25)
    with get_aggregator(app).store.begin_transaction("write") as tx:  # Or the page is empty.
        add_totals(tx.db, dict.fromkeys(DapCountSource.batches[0].report_counts, (1000, 0)))
    page = app.test_client().get("/collections/crashes/releases", headers=AUTH_HEADERS)
    assert ("twocoins sync" in page.text) == bool(expected_counts)


def test_releases_combine_adoption_changes_and_crash_sites(make_event_app):
    attributes = {"failed": {"keep": "random"}, "seconds": {"buckets": [1, 3], "keep": "random"}}
    segments = {"version": ["1.10", "1.0", "1.1", "1.2", "1.3"]}
    settings = {"epsilon": 40, "budget": 960, **MONTHLY, "segments": segments}
    usage = make_collection(attributes | {"themed": {}}, **settings)
    app = make_event_app([(0, 1, {SITE: 50, SITES[4]: 50})], usage)
    # Version 1.2 fails more, but not enough for an alert. Version 1.3 is slower.
    reports = [
        make_report(usage, usage.randomize(values), 0, {"version": version})
        for version, failure_count, slow_count in [
            ("1.0", 40, 40),
            ("1.2", 72, 40),
            ("1.3", 72, 200),
        ]
        for values in (
            {"failed": n < failure_count, "seconds": 5 * (n < slow_count)} for n in range(400)
        )
    ]
    app.test_client().post("/v1/reports", data=encode_batch(reports), headers=JSON_LINES_HEADERS)
    engine, crashes = create_engine(app, "app"), create_engine(app, "crashes")
    releases = {release.version: release for release in list_releases(engine, [crashes])}
    assert list(releases) == ["1.10", "1.4", "1.3", "1.2", "1.1", "1.0"]
    assert [release.previous for release in releases.values()] == [
        None,
        None,
        "1.2",
        "1.0",
        None,
        None,
    ]
    assert releases["1.3"].adoption.estimate == pytest.approx(1 / 3)
    assert [site.row.value for site in releases["1.3"].crash_sites] == [SITE]
    assert {row.attribute: row.verdict for row in releases["1.2"].changes} == {
        "failed": "higher",
        "seconds": "no clear change",
    }
    [(version, previous, row)] = find_regressions(engine)
    assert (version, previous, row.attribute) == ("1.3", "1.2", "seconds")
    assert [release.version for release in list_releases(crashes)] == ["1.4", "1.3"]


@pytest.mark.slow
def test_real_events_of_each_type_are_counted(make_app, make_reader, tmp_path):
    attributes = {"kind": {"choices": ["a", "b"]}, "flags": {"any_of": ["x", "y"]}, "fatal": {}}
    source = make_event_collection(
        SITES[:5], attributes=attributes, budget=1000, p=1 - 1e-9
    ).to_dict()
    event = {"crash_site": SITE, "kind": "b", "flags": ["x"], "fatal": True}
    with run_local_helper(tmp_path / "helper.db") as helper:
        source["helper"]["url"] = helper.url
        collection = Collection.from_dict(source)
        leader = ManualLeader(make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN))
        for values, count in ((event, 30), ({}, 70)):
            counters = collection.get_counter_indexes(collection.randomize(values))
            vector = collection.task.encode_measurement(counters)
            timestamp = collection.schedule.get_timestamp(0)
            leader.upload(make_uploads(collection, count, vector, timestamp))
        assert leader.collect("crashes")["batches"] == 1
    rows = make_reader(leader.app)("estimates")["estimates"]
    counts = {row["value"]: row["estimate"] for row in rows if row["estimate"] > 15}
    assert counts == pytest.approx({SITE: 30, "b": 30, "x": 30, True: 30}, abs=3)


def test_regression_is_found_after_a_version_with_few_reports(make_app, make_reader):
    segments = {"version": ["1.1", "1.2", "1.2.1", "1.3", "2.0"]}
    settings = {"epsilon": 20, "budget": 480, **MONTHLY, "segments": segments}
    collection = make_collection({"failed": {"keep": "random"}}, **settings)
    cells = [(0, "1.1", 300), (0, "1.2", 150), (0, "1.2.1", 3), (0, "1.3", 300), (1, "2.0", 100)]
    reports = [
        make_report(collection, {"failed": int(version == "1.3")}, period, {"version": version})
        for period, version, report_count in cells
        for _ in range(report_count)
    ]
    make_reader(app := make_app(collection), reports)
    engine = create_engine(app, "app")
    assert [(r.version, r.previous) for r in find_regressions(engine)] == [("1.3", "1.2")]
    latest = list_releases(engine)[0]  # It shares no period with any other version.
    assert (latest.previous, [row.verdict for row in latest.changes]) == ("1.3", ["no reports"])
