"""Stored measurements: those of the last release, and their copy in the output directory."""

import json
import shutil
import sqlite3
import zlib
from base64 import b64decode
from contextlib import closing
from datetime import date
from fractions import Fraction
from pathlib import Path

import pytest
from support.common import make_collection
from support.publish import PublishDatabase, read_files

from aggregator.errors import InputError
from aggregator.storage.publications import PublicationStore
from client_sdk import Collection

MONTHLY = make_collection(
    8, period="month", starts="2020-01-01", ends="2020-03-31", epsilon=4, budget=12
)


def back_up(database, path):
    with closing(sqlite3.connect(database.location)) as connection:
        connection.execute("VACUUM INTO ?", [str(path)])
    return PublishDatabase(path, *database.revisions)


@pytest.mark.parametrize("mode", ["local", "dap"])
def test_publications_of_the_last_release_give_the_same_tables(tmp_path, mode):
    fixture = json.loads(Path(__file__).with_name("publications-0.2.0.json").read_bytes())[mode]
    database = PublishDatabase(tmp_path / "db", *map(Collection.from_dict, fixture["definitions"]))
    with database.store.begin_transaction("write") as tx:
        for period, round_index, rho, blob in fixture["publications"]:
            PublicationStore(tx.db).add_measurement(
                "app", period, round_index, Fraction(rho), b64decode(blob)
            )
    assert database.publish(tmp_path).measured_count == 0
    assert (tmp_path / "tables.csv").read_text("utf-8").splitlines() == fixture["tables_csv"]


def test_publish_after_a_restore_measures_no_period_again(tmp_path):
    database, site = PublishDatabase(tmp_path / "db", MONTHLY), tmp_path / "site"
    database.publish(site, today=date(2020, 3, 3))
    restored = back_up(database, tmp_path / "backup")
    database.publish(site)
    expected = read_files(site)
    assert restored.publish(site).measured_count == 0
    assert read_files(site) == expected
    shutil.rmtree(site)
    assert restored.publish(site).measured_count == 0 and read_files(site) == expected


def test_restore_keeps_the_privacy_loss_of_withdrawn_and_repeated_measurements(tmp_path):
    collection, site = make_collection(1), tmp_path / "site"
    database = PublishDatabase(tmp_path / "db", collection)
    restored = back_up(database, tmp_path / "backup")
    database.publish(site)
    database.store.delete_reports("app")
    expected_epsilon = (
        PublishDatabase(tmp_path / "db", collection).publish(site, again=True).epsilon
    )
    assert restored.publish(site).epsilon == expected_epsilon > 2


def test_forget_erases_the_measurements_in_the_output_directory(tmp_path):
    database, site = PublishDatabase(tmp_path / "db", MONTHLY), tmp_path / "site"
    restored = back_up(database, tmp_path / "backup")
    database.publish(site)
    database.store.delete_reports("app")
    PublishDatabase(tmp_path / "db", MONTHLY).publish(site)
    result = restored.publish(site)
    assert (result.published_periods, len(result.withdrawn_periods)) == ([], 3)


def test_output_directory_exposes_no_collection_file(tmp_path):
    text = {"text": True, "candidates": ["unannounced.example"]}
    collection = make_collection({"a": "A", "home": text}, epsilon=2)
    database, site = PublishDatabase(tmp_path / "db", collection), tmp_path / "site"
    database.publish(site)
    with database.store.begin_transaction() as tx:
        publications = PublicationStore(tx.db)
        measurement = publications.get_measurement("app", *publications.list_records("app"))
    assert b"unannounced" in zlib.decompress(measurement)
    for content in read_files(site).values():
        assert b"unannounced" not in content and measurement[:16] not in content


def test_publish_refuses_a_conflicting_foreign_or_corrupt_measurement_file(tmp_path):
    database, site = PublishDatabase(tmp_path / "db", MONTHLY), tmp_path / "site"
    restored = back_up(database, tmp_path / "backup")
    database.publish(site)
    restored.publish(tmp_path / "other-site")
    with pytest.raises(InputError, match="different measurements of 2020-01"):
        restored.publish(site)
    with pytest.raises(InputError, match="another database"):
        PublishDatabase(tmp_path / "other.db", MONTHLY).publish(site)
    (site / "measurements/app/2020-01.0.enc").write_text("truncated")
    with pytest.raises(InputError, match="enc is corrupt"):
        database.publish(site)
