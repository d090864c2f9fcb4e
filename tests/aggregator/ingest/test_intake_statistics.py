"""Headcounts, and the statistics on rejected and refused uploads."""

import json

import pytest
from support.common import AUTH_HEADERS, MONTHLY, FakeClock, make_collection, make_report
from support.servers import dump_tables, post_reports

from aggregator.errors import DatabaseUnavailableError
from aggregator.storage.cells import read_totals
from aggregator.storage.store import MAX_UNKNOWN_COLLECTIONS, Store
from aggregator.web.service import get_aggregator
from client_sdk import protocol

SETTINGS = MONTHLY | {"epsilon": 1, "budget": 24, "segments": {"os": ["linux"]}}
APP, LINUX = make_collection(headcount=True, **SETTINGS), {"os": "linux"}


def make_headcount(period=0, source=APP, segments=LINUX):
    return json.loads(protocol.build_headcount_request(source, period, segments).body)


def test_headcount_is_counted_once_from_period_start(make_app, db):
    app, first = make_app(APP, db=db, clock=FakeClock("2027-02-01")), make_headcount(1)
    reports = [
        first,
        first,
        make_headcount(0),
        make_headcount(1, segments={"os": "other"}),
        make_headcount(2),
    ]
    response = post_reports(
        app, [*reports, make_report(APP, None, 0, LINUX), make_report(APP, None, 1, LINUX)]
    ).json
    assert (response["accepted"], response["duplicates"]) == (4, 1)
    assert [(item["line"], item["retry"]) for item in response["rejected"]] == [
        (5, True),
        (7, True),
    ]
    with Store(db).begin_transaction() as tx:
        headcounts = {cell.period: n for cell, n in read_totals(tx.db, "app", (), "heads").items()}
        assert headcounts == {"2027-01": 1, "2027-02": 2}
        assert [(cell.period, n) for cell, n in tx.get_report_counts("app").items()] == [
            ("2027-01", 1)
        ]
        outcomes = {outcome: n for _, outcome, n in tx.get_upload_outcomes("app")}
    assert outcomes == {"headcount": 3, "accepted": 1, "duplicate": 1, "period_not_over": 2}


def test_invalid_headcount_is_rejected(make_app):
    plain = make_collection(name="plain", **SETTINGS)
    cases = [
        ("malformed", make_report(APP, None, 0, LINUX, headcount=True)),
        ("malformed", make_headcount() | {"headcount": False}),
        ("malformed", make_headcount() | {"headcount": 1}),
        ("bad_answers", make_headcount(source=plain)),
        ("bad_segments", make_headcount(segments={})),
        ("bad_period", make_headcount(24)),
    ]
    rejected = post_reports(make_app(APP, plain), [item for _, item in cases]).json["rejected"]
    assert [item["code"] for item in rejected] == [code for code, _ in cases]


def test_headcount_fixes_settings_and_is_forgotten_by_day(make_app, db):
    clock = FakeClock("2027-01-01")
    app = make_app(APP, db=db, clock=clock)
    post_reports(app, [make_headcount()])
    before = dump_tables(db)
    with pytest.raises(ValueError, match="changes its headcount"):
        make_app(make_collection(**SETTINGS), db=db)
    clock.set("2027-02-02")
    post_reports(app, [make_headcount(), make_headcount(1), make_report(APP, None, 0, LINUX)])
    assert Store(db).delete_reports("app", "2027-02-02") == 1
    assert dump_tables(db) == before


def test_unknown_collection_names_are_validated_and_bounded(make_app, db):
    app = make_app(APP, db=db)
    names = ["typo", "typo", "<b>", "x" * 65, *(f"junk{n}" for n in range(50))]
    post_reports(app, [make_report(APP) | {"collection": name} for name in names])
    with Store(db).begin_transaction() as tx:
        first, *others = tx.list_unknown_collections()
    assert first == ("typo", "2030-01-01", 2) and len(others) == MAX_UNKNOWN_COLLECTIONS - 1
    assert all(name.startswith("junk") for name, _, _ in others)
    with get_aggregator(
        make_app(make_collection(name="typo"), db=db)
    ).store.begin_transaction() as tx:
        assert tx.list_unknown_collections() == others


def test_retries_of_rejected_report_are_not_counted_as_reports(make_app, db):
    app, revision = make_app(APP, db=db), "0123456789abcdef"
    reports = [make_report(APP, revision=text) for text in (revision, revision, "<b>")]
    reports.append(make_report(APP, collection="typo"))
    for _ in range(2):
        post_reports(app, reports * 2)
    with Store(db).begin_transaction() as tx:
        outcomes = [row[1:] for name in ("app", "") for row in tx.get_upload_outcomes(name)]
        assert tx.list_unknown_revisions("app") == [(revision, "2030-01-01", 2)]
        assert tx.list_unknown_collections() == [("typo", "2030-01-01", 1)]
    assert outcomes == [
        ("retry", 9),
        ("unknown_revision", 3),
        ("retry", 3),
        ("unknown_collection", 1),
    ]


def test_refusals_are_recorded_after_database_outage(make_app, monkeypatch):
    def raise_unavailable():
        raise DatabaseUnavailableError("connection refused")

    app = make_app(APP)
    store, event_buffer = get_aggregator(app).store, get_aggregator(app).uploads.event_buffer
    with monkeypatch.context() as patch:
        patch.setattr(store, "connect", raise_unavailable)
        assert [post_reports(app, [make_headcount()]).status_code for _ in range(2)] == [503, 503]
        event_buffer.flush()
    event_buffer.flush()
    with store.begin_transaction() as tx:
        assert tx.get_upload_outcomes("") == [("2030-01-01", "refused_503", 2)]


@pytest.mark.parametrize("path", ["/", "/v1/collections"])
def test_database_outage_is_logged_once(make_app, tmp_path, caplog, path):
    client = make_app(APP).test_client()
    (tmp_path / "twocoins.db").unlink()
    for _ in range(2):
        response = client.get(path, headers=AUTH_HEADERS)
        assert (response.status_code, response.headers["Retry-After"]) == (503, "30")
    assert response.is_json is (path != "/") and str(tmp_path) not in response.text
    assert caplog.text.count("there is no database") == 1
