"""Names, revisions, durability and `forget`."""

from pathlib import Path

import pytest
from support.common import AUTH_HEADERS, FakeClock, make_collection, make_report
from support.servers import (
    ALL_ATTRIBUTE_TYPES,
    PAST_SCHEDULE,
    dump_tables,
    execute_sql,
    post_reports,
)

from aggregator import create_app
from aggregator.errors import DatabaseUnavailableError, InputError
from aggregator.storage import store
from aggregator.storage.store import Store

APP = make_collection()
OLD, NEW = (
    make_collection(["a", "b"], **PAST_SCHEDULE),
    make_collection(["b", "c"], **PAST_SCHEDULE),
)


def get_estimates(app, name="app", **query):
    path = f"/v1/collections/{name}/estimates"
    return app.test_client().get(path, query_string=query, headers=AUTH_HEADERS).json["estimates"]


def test_old_revision_is_accepted_without_its_file(make_app, db):
    before = make_app(OLD, db=db)
    assert post_reports(before, [make_report(NEW)]).json["rejected"][0]["retry"]
    after = make_app(NEW, db=db)
    for replica in (before, after):
        assert post_reports(replica, [make_report(OLD), make_report(NEW)]).json["accepted"] == 2
    report_counts = {row["attribute"]: row["reports"] for row in get_estimates(after)}
    assert report_counts == {"a": 2, "b": 4, "c": 2}


@pytest.mark.parametrize(
    ("earlier", "later", "setting_name"),
    [
        (APP, make_collection(p=0.5), "p"),
        (APP, make_collection(["dark_mode"]), "attributes"),
        (OLD, make_collection(["a", "b"], **PAST_SCHEDULE | {"epsilon": 2}), "epsilon"),
        (OLD, make_collection(["a", "b"], **PAST_SCHEDULE | {"budget": 48}), "budget"),
        (OLD, make_collection(["a", "b"], **PAST_SCHEDULE | {"period": "week"}), "period"),
        (OLD, make_collection(["a", "b"], **PAST_SCHEDULE | {"starts": "2019-01-01"}), "starts"),
        (OLD, make_collection(["a", "b"], **PAST_SCHEDULE | {"ends": "2021-12-31"}), "ends"),
        (OLD, make_collection({"a": {"choices": ["x"]}}, **PAST_SCHEDULE), "attribute a"),
    ],
)
def test_settings_are_immutable_once_name_has_reports(make_app, earlier, later, setting_name):
    post_reports(make_app(earlier), [make_report(earlier)])
    with pytest.raises(InputError, match=f"changes its {setting_name};.*`twocoins forget app`"):
        make_app(later)
    with pytest.raises(InputError, match=f"two files named app differ in {setting_name};"):
        make_app(earlier, later)


def test_name_is_reusable_before_first_report_and_after_forget(make_app, db):
    make_app(make_collection(p=0.6), db=db)
    first, changed = make_app(APP, db=db), make_collection(p=0.5)
    post_reports(first, [make_report(APP)])
    with pytest.raises(InputError):
        make_app(changed, db=db)
    assert Store(db).delete_reports("app") == 1
    assert {name for name, rows in dump_tables(db).items() if rows} == {
        "twocoins_schema",
        "catalog",
    }
    second = make_app(changed, db=db)
    # A replica with the old file must not add reports under the old mechanism.
    assert post_reports(first, [make_report(APP)]).json["rejected"][0]["code"] == "unknown_revision"
    assert post_reports(second, [make_report(changed)]).json["accepted"] == 1


def test_running_replicas_accept_reports_after_forget(make_app, db):
    replicas = {OLD: make_app(OLD, db=db), NEW: make_app(NEW, db=db)}
    post_reports(replicas[OLD], [make_report(OLD)])
    Store(db).delete_reports("app")
    assert [row["reports"] for row in get_estimates(replicas[OLD])] == [0, 0]
    for source, replica in replicas.items():
        assert post_reports(replica, [make_report(source)]).json["accepted"] == 1


def test_forget_day_equals_database_without_that_day(make_app, db, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_INITIAL_DELETE_SIZE", 10)
    monkeypatch.setattr(store, "_DELETE_DELAY_SECONDS", 0)
    all_types = make_collection(
        ALL_ATTRIBUTE_TYPES, name="types", segments={"os": ["linux"]}, **PAST_SCHEDULE
    )
    clock, clean = FakeClock(), str(tmp_path / "clean.db")
    apps = [make_app(all_types, APP, db=location, clock=clock) for location in (db, clean)]
    for day in (1, 2, 3):
        clock.set(f"2030-01-0{day}")
        # The removed day shares two periods with the others, and has two to itself.
        reports = [make_report(all_types, None, n % 2 * day, {"os": "linux"}) for n in range(200)]
        others = [make_report(APP) for _ in range(5)]
        post_reports(apps[0], [*reports, *reports[:9], *others, make_report(all_types)])
        post_reports(
            apps[1],
            others if day == 2 else [*reports, *reports[:9], *others, make_report(all_types)],
        )
    assert Store(db).count_uploads("types", "2030-01-02") == 200
    assert Store(db).delete_reports("types", "2030-01-02") == 200
    ignored = {"rejections": []}  # A cache of hashes of random ids, with no day or collection.
    assert dump_tables(db) | ignored == dump_tables(clean) | ignored
    for query in ({}, {"by": "period,os"}):
        assert get_estimates(apps[0], "types", **query) == get_estimates(apps[1], "types", **query)


def test_arrival_time_is_stored_only_as_day(make_app, db, tmp_path):
    reports, other = [make_report(APP) for _ in range(20)], str(tmp_path / "other.db")
    post_reports(make_app(APP, db=db, clock=FakeClock("2030-01-01T00:00:01")), reports)
    late = make_app(APP, db=other, clock=FakeClock("2030-01-01T23:59:59"))
    for item in reversed(reports):
        post_reports(late, [item])
    assert dump_tables(db) == dump_tables(other)


def test_commits_are_synchronous_regardless_of_configuration(db):
    on_postgres = "://" in db
    asynchronous_db = db + "?options=-csynchronous_commit%3Doff" * on_postgres
    setting = execute_sql(
        asynchronous_db, "SHOW synchronous_commit" if on_postgres else "PRAGMA synchronous"
    )
    assert setting == [("on" if on_postgres else 2,)]


def test_deleted_database_file_refuses_uploads(make_app, tmp_path):
    app = make_app(APP)
    assert post_reports(app, [make_report(APP)]).status_code == 200
    (tmp_path / "twocoins.db").unlink()
    assert [post_reports(app, [make_report(APP)]).status_code for _ in range(2)] == [503, 503]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        (":memory:", "path of a file"),
        ("mysql://127.0.0.1/db", "path of a file"),
        ("postgresql://user:secret@[127.0.0.1/db", "not like postgresql://"),
        ("missing/directory.db", "can't be used"),
        ("junk", "not a database"),
    ],
)
def test_invalid_database_location_gives_one_line_error(tmp_path, monkeypatch, location, message):
    monkeypatch.chdir(tmp_path)
    Path("junk").write_text("not a database " * 100)
    with pytest.raises((InputError, DatabaseUnavailableError), match=message) as raised:
        create_app(APP, location, "token")
    assert "secret" not in str(raised.value) and "\n" not in str(raised.value)


def test_request_reads_on_one_connection_and_closes_it(make_app, monkeypatch):
    app, connections, connect = make_app(APP), [], Store.connect
    post_reports(app, [make_report(APP)])
    monkeypatch.setattr(
        Store, "connect", lambda self: connections.append(connect(self)) or connections[-1]
    )
    assert get_estimates(app) == get_estimates(app) and len(connections) == 2
    for db in connections:
        with pytest.raises(db.error_class, match="closed"):
            db.execute("SELECT 1")
