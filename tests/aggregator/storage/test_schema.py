"""Schema migrations. Never regenerate a dump: each represents deployed databases."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.common import AUTH_HEADERS, make_collection, make_report
from support.leader import load_dump
from support.servers import (
    FORK_CONTEXT,
    create_apps_at_barrier,
    dump_tables,
    execute_sql,
    post_reports,
)

from aggregator.errors import DatabaseUnavailableError, InputError
from aggregator.storage import reports, store
from aggregator.storage.migrations import SCHEMA
from aggregator.storage.schema import Schema, VersionedStorage
from aggregator.storage.store import Store
from client_sdk import Collection
from twocoins.cli import cli

FIXTURE_DIRECTORY = Path(__file__).parent
COLLECTION = make_collection()
REPORT_COUNTS_BY_VERSION = {
    1: {"monthly": 120, "survey": 30},
    2: {"monthly": 32, "wide": 4, "helped": 101},
}


def load_version(db, version):
    load_dump(db, FIXTURE_DIRECTORY / f"schema-{version}.sql")


@pytest.mark.parametrize("version", REPORT_COUNTS_BY_VERSION)
def test_released_schema_migrates_without_loss(make_app, db, version):
    load_version(db, version)
    expected_responses = json.loads(
        (FIXTURE_DIRECTORY / f"schema-{version}.json").read_text("utf-8")
    )
    app = make_app(db=db)
    for path, rows in expected_responses.items():
        actual = app.test_client().get(path, headers=AUTH_HEADERS).json
        actual = actual.get("estimates") or actual.get("joint") or actual["devices"]
        for row, expected in zip(actual, rows, strict=True):
            assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-9)
    listed = app.test_client().get("/v1/collections", headers=AUTH_HEADERS).json["collections"]
    assert {entry["name"]: entry["reports"] for entry in listed} == REPORT_COUNTS_BY_VERSION[
        version
    ]
    Store(db).delete_reports("helped")
    known_id = execute_sql(db, "SELECT id FROM reports WHERE cell <> 0")[0][0].hex()
    for stored in (r for entry in listed if entry["name"] != "helped" for r in entry["revisions"]):
        collection = Collection.from_dict(stored["definition"])
        new_report = make_report(collection, segments=dict.fromkeys(collection.segments, "other"))
        response = post_reports(app, [new_report, new_report | {"id": known_id}]).json
        assert response == {"accepted": 1, "duplicates": 1, "rejected": []}
    # Each stored report still subtracts exactly the counts that it added.
    for name in REPORT_COUNTS_BY_VERSION[version]:
        for day in ("2027-04-01", "2027-04-02", "2030-01-01"):
            Store(db).delete_reports(name, day)
    assert not execute_sql(db, "SELECT id FROM reports WHERE cell <> 0")
    assert not any(dump_tables(db)[name] for name in ("counts", "pairs", "cells", "rollups"))


def test_migration_to_version_2_keeps_every_count(db, tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "_REBUILD_CHUNK_SIZE", 40)
    load_version(str(tmp_path / "old.db"), 1)
    with closing(sqlite3.connect(tmp_path / "old.db")) as old:
        counts, sizes = (
            set(old.execute("SELECT * FROM counts")),
            set(old.execute("SELECT * FROM cells")),
        )
    load_version(db, 1)
    with Store(db).begin_transaction() as tx:
        cells = tx.get_report_counts("monthly") | tx.get_report_counts("survey")
        ids, sums = [cell.id for cell in cells], tx.sum_counters([*cells])
    assert {(*cell, n) for cell, n in cells.items()} == sizes
    assert {(ids[index], counter, n) for index, counter, n in zip(*sums, strict=True)} == counts


def test_new_database_matches_migrated_dump(tmp_path):
    """A change to a released migration would not reach deployed databases."""

    def read_table_definitions(name):
        rows = execute_sql(tmp_path / name, "SELECT sql FROM sqlite_master WHERE sql IS NOT NULL")
        return sorted(text.split() for (text,) in rows)

    load_version(str(tmp_path / "dumped"), max(REPORT_COUNTS_BY_VERSION))
    assert read_table_definitions("dumped") == read_table_definitions("new")


def test_sqlite_reports_table_has_no_rowid(tmp_path):
    with pytest.raises(DatabaseUnavailableError, match="no such column"):
        execute_sql(tmp_path / "twocoins.db", "SELECT rowid FROM reports")


def test_stored_measurements_are_republished_without_privacy_loss(tmp_path):
    load_version(db := str(tmp_path / "twocoins.db"), 2)
    before = dump_tables(db)["publications"]
    result = CliRunner().invoke(
        cli, ["publish", "monthly", "--db", db, "--out", str(tmp_path / "out")]
    )
    assert result.exit_code == 0, result.output
    assert len(before) == 2 and dump_tables(db)["publications"] == before


def test_two_schemas_cannot_share_database(db):
    Store(db)
    with pytest.raises(InputError, match="can't share"):
        VersionedStorage(db, Schema("twocoins_helper", [["CREATE TABLE more (n BIGINT)"]]), str)


def test_later_schema_is_refused_at_startup_and_runtime(make_app, db):
    app = make_app(COLLECTION, db=db)
    assert post_reports(app, [make_report(COLLECTION)]).status_code == 200
    execute_sql(db, f"INSERT INTO twocoins_schema VALUES ({len(SCHEMA.migrations) + 1})")
    with pytest.raises(DatabaseUnavailableError, match="later twocoins"):
        make_app(COLLECTION, db=db)
    assert post_reports(app, [make_report(COLLECTION)]).status_code == 503
    assert app.test_client().get("/healthz").status_code == 503


def test_migration_is_atomic(db, monkeypatch):
    Store(db)
    before, migrations, statement = (
        dump_tables(db),
        SCHEMA.migrations,
        "CREATE TABLE more (n BIGINT)",
    )
    monkeypatch.setattr(
        store, "SCHEMA", SCHEMA._replace(migrations=[*migrations, (statement, "nonsense")])
    )
    with pytest.raises(DatabaseUnavailableError):
        Store(db)
    monkeypatch.undo()
    assert dump_tables(db) == before
    monkeypatch.setattr(store, "SCHEMA", SCHEMA._replace(migrations=[*migrations, (statement,)]))
    assert dump_tables(db)["more"] == []


@pytest.mark.slow
def test_replicas_start_concurrently_on_empty_database(db):
    # A new SQLite file is cheap, and the race is rare, so try many.
    locations = [db] if "://" in db else [f"{db}{n}" for n in range(25)]
    barrier = FORK_CONTEXT.Barrier(6)
    replicas = [
        FORK_CONTEXT.Process(target=create_apps_at_barrier, args=(barrier, locations))
        for _ in range(6)
    ]
    for replica in replicas:
        replica.start()
    for replica in replicas:
        replica.join()
    assert [replica.exitcode for replica in replicas] == [0] * 6
    tables = dump_tables(locations[-1])
    assert len(tables["twocoins_schema"]) == len(SCHEMA.migrations)
    assert len(tables["revisions"]) == 1
