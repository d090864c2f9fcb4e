"""The `publish` command, its output files and its privacy accounting."""

import json
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import date
from fractions import Fraction
from functools import partial

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from support.common import MONTHLY, make_collection
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection
from support.leader import JANUARY_TIMESTAMP, ManualLeader, make_uploads, run_local_helper
from support.publish import (
    AFTER_ALL_PERIODS,
    ARRIVAL_DAY,
    PublishDatabase,
    assert_consistent_sums,
    read_files,
    read_table_rows,
)

from aggregator.errors import InputError
from aggregator.noise.gaussian import DiscreteGaussianSampler
from aggregator.publish.publisher import publish_collection
from client_sdk.privacy.accounting import convert_epsilon_to_rho, convert_rho_to_epsilon
from twocoins.cli import cli

ATTRIBUTES = {
    "a": "<script>",
    "theme": {"choices": ["=dark", "light"]},
    "used": {"any_of": ["x", "y"]},
    "seconds": {"buckets": [1, 2]},
    "stars": {"range": [0, 10]},
    "site": {"text": True, "description": "The home page", "candidates": ["a.example"]},
}
SEGMENTS = {"os": ["linux", "all"], "share": ["free"]}
# In the past, so that the command publishes every period by the real clock.
PAST_SCHEDULE = {"period": "month", "starts": "2020-01-01", "ends": "2020-04-30"}


def make_answers(count, **segments):
    true_values = {
        "a": 1,
        "theme": "light",
        "used": "x",
        "seconds": 1.5,
        "stars": 9,
        "site": "a.example",
    }
    return {name: np.full(count, value) for name, value in (true_values | segments).items()}


def make_paced_collection(attributes=ATTRIBUTES, segments=SEGMENTS, **keys):
    return make_collection(
        attributes, segments=segments, **PAST_SCHEDULE, **{"epsilon": 24, "budget": 48, **keys}
    )


def approx_total_epsilon(period_count, item=2):
    return pytest.approx(
        convert_rho_to_epsilon(period_count * convert_epsilon_to_rho(Fraction(item))), rel=1e-5
    )


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "site"


@settings(max_examples=6)
@given(st.lists(st.sampled_from([0, 1, 3, 300]), min_size=3, max_size=3), st.sampled_from([1, 24]))
def test_published_counts_are_consistent_integers(tmp_path_factory, sizes, epsilon):
    directory, segments = (
        tmp_path_factory.mktemp("sums"),
        {"os": ["linux", "all"], "plan": ["free"]},
    )
    keys = {"epsilon": epsilon, "budget": 2 * epsilon, "headcount": True}
    grown = ATTRIBUTES | {"theme": {"choices": ["=dark", "light", "auto"]}, "new": ""}
    old, new = (
        make_paced_collection(ATTRIBUTES, {"os": ["beos"]}, **keys),
        make_paced_collection(grown, segments, **keys),
    )
    db = PublishDatabase(directory / "db", old, new)
    db.add_reports(old, make_answers(sizes[0], os="beos"))
    db.add_reports(new, make_answers(sizes[1], os="all", plan="free", new=1))
    db.add_reports(new, make_answers(sizes[2], os="linux", plan="other", new=0))
    db.publish(directory, today=date(2020, 4, 1))
    rows = read_table_rows(directory)
    # The label "auto" has rows only if the new revision has reports.
    assert sum(row["value"] != "auto" for row in rows) == 2 * (1 + 4 + 8) * (2 + 2 + 3 + 3 + 7 + 2)
    assert_consistent_sums(rows, segments, ["theme"], ["seconds"])


def test_published_tables_match_the_true_values(db, output_directory):
    """Each tolerance is over six standard errors."""
    collection = make_paced_collection(headcount=True)
    database = PublishDatabase(db, collection)
    database.add_reports(collection, make_answers(3000, os="linux", share="free"), period=1)
    database.publish(output_directory)
    table = pd.read_csv(output_directory / "tables.csv")
    assert list(table) == [
        *("period", "os", "share", "attribute", "value", "devices", "row.share", "low", "high")
    ]
    assert set(table["os"]) == {"all", "linux", "all (the value)", "other"}
    selected = table.query("period == '2020-02' and os == 'linux' and share == 'free'")
    rows_by_key = selected.set_index(["attribute", "value"])
    assert rows_by_key["devices"]["(devices)"].tolist() == pytest.approx([6000, 6000], abs=200)
    shares = rows_by_key["row.share"]
    assert shares["theme"].to_dict() == pytest.approx(
        {"'=dark": 0, "light": 1, "other": 0}, abs=0.1
    )
    assert [shares["a", "true"], shares["used", "x"]] == pytest.approx([1, 1], abs=0.1)
    assert [shares["stars", "mean"], shares["seconds", "p50"]] == pytest.approx([9, 1.5], abs=0.9)
    document = json.loads((output_directory / "tables.json").read_bytes())
    assert [row["devices"] for row in document["rows"]] == table["devices"].tolist()
    assert document["periods"] == {f"2020-0{month}": 2 for month in (1, 2, 3, 4)}
    assert document["epsilon"] == approx_total_epsilon(
        2
    )  # A device reports on two of the four months.
    page = (output_directory / "index.html").read_text("utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page
    assert "Texts are left out: The home page." in page and "a.example" not in page
    assert all(
        (output_directory / link).exists() for link in re.findall(r'(?:href|src)="([^#"]+)"', page)
    )


def test_period_is_measured_once_after_it_is_finalized(tmp_path, output_directory):
    collection = make_paced_collection(budget=96)
    database = PublishDatabase(tmp_path / "db", collection)
    assert database.publish(output_directory, today=date(2020, 3, 2)).published_periods == []
    assert "No month is finalized yet" in (output_directory / "index.html").read_text("utf-8")
    assert (
        json.loads((output_directory / "tables.json").read_bytes())["rows"]
        == read_table_rows(output_directory)
        == []
    )
    assert database.publish(output_directory, today=date(2020, 3, 3))[:5] == (
        ["2020-01"],
        [],
        1,
        2,
        [],
    )
    first = read_files(output_directory)
    database.add_reports(collection, make_answers(200, os="linux", share="free"))  # Late.
    assert (
        database.publish(output_directory, today=date(2020, 3, 20), epsilon=8).measured_count == 0
    )
    assert read_files(output_directory) == first
    assert database.publish(
        output_directory, today=date(2020, 4, 1)
    ).epsilon == approx_total_epsilon(2)
    assert read_files(output_directory)["tables.csv"].startswith(first["tables.csv"])
    with pytest.raises(InputError, match="drop --again"):
        database.publish(output_directory, again=True)


def test_added_segment_leaves_earlier_periods_unsplit(tmp_path, output_directory):
    old, new = make_paced_collection(segments={}), make_paced_collection(segments={"os": ["linux"]})
    PublishDatabase(tmp_path / "db", old).publish(output_directory, today=date(2020, 3, 3))
    PublishDatabase(tmp_path / "db", old, new).publish(output_directory, today=date(2020, 4, 1))
    assert {(row["period"], row["os"]) for row in read_table_rows(output_directory)} == {
        ("2020-01", "all"),
        *(("2020-02", value) for value in ("all", "linux", "other")),
    }


def test_segment_value_can_be_added_between_publications(tmp_path, output_directory):
    old, new = (
        make_paced_collection({"a": ""}, {"version": listed}) for listed in (["1"], ["1", "2"])
    )
    for collection, period, today in ((old, 0, date(2020, 3, 3)), (new, 1, date(2020, 4, 1))):
        database = PublishDatabase(tmp_path / "db", old, collection)
        database.add_messages(collection, [({"version": "1"}, [1])] * 500, period)
        database.publish(output_directory, today=today)
    assert (output_directory / "index.html").read_text("utf-8").count('class="layer ') == 3


def test_page_pools_imprecise_periods(tmp_path, output_directory, monkeypatch):
    """The noise is zero, though the intervals assume it, so the estimates are exact."""
    monkeypatch.setattr(DiscreteGaussianSampler, "add_noise", lambda _, counts: counts)
    old, new = (
        make_paced_collection({"a": ""}, {"os": os}, budget=96)
        for os in (["linux"], ["linux", "mac"])
    )
    for collection, periods, today in (
        (old, [0], date(2020, 3, 3)),
        (new, [1, 2, 3], AFTER_ALL_PERIODS),
    ):
        database = PublishDatabase(tmp_path / "db", old, collection)
        for period in periods:
            others = [({"os": "other"}, [0])] * (30 if period == 3 else 60)
            database.add_messages(collection, [({"os": "linux"}, [1])] * 30 + others, period)
        database.publish(output_directory, today=today, epsilon=1.2)
        if collection is old:
            assert "would be mostly noise is left out" in (
                output_directory / "index.html"
            ).read_text("utf-8")
    page = (output_directory / "index.html").read_text("utf-8")
    assert re.findall(r"Share of .*?, (\S+ to \d+-\d+)(?s:.*?)<b>([\d.]+)%", page) == [
        ("2020-03 to 2020-04", "40.0"),  # Of the yes/no: 60 in 150.
        ("2020-01 to 2020-04", "63.6"),  # Of the other systems: 210 in 330.
    ]


def test_concurrent_forget_discards_the_pending_measurement(tmp_path, output_directory):
    database = PublishDatabase(tmp_path / "db", collection := make_paced_collection())
    with pytest.raises(InputError, match="changed meanwhile"):
        database.publish(
            output_directory, on_progress=lambda _: database.store.delete_reports("app")
        )
    assert PublishDatabase(tmp_path / "db", collection).publish(output_directory)[1:3] == (
        ["2020-01"],
        3,
    )


def test_page_is_replaced_before_the_tables(tmp_path, output_directory, monkeypatch):
    order = []
    monkeypatch.setattr(os, "replace", lambda _, path: order.append(path.name))
    PublishDatabase(tmp_path / "db", make_collection(1)).publish(output_directory)
    assert order[-3:] == ["index.html", "tables.json", "tables.csv"]


@pytest.mark.slow
def test_forget_grants_no_new_budget(db, output_directory):
    collection = make_paced_collection(budget=96)
    database = PublishDatabase(db, collection)
    database.add_reports(collection, make_answers(50, os="linux", share="free"))
    database.publish(output_directory, today=date(2020, 3, 3))
    first = read_files(output_directory)
    assert database.store.delete_reports("app", ARRIVAL_DAY) == 50
    database.publish(output_directory, today=date(2020, 3, 3))
    assert read_files(output_directory) == first
    database.store.delete_reports("app")
    result = PublishDatabase(db, collection).publish(output_directory, today=date(2020, 4, 1))
    assert result[:5] == (["2020-02"], ["2020-01"], 1, approx_total_epsilon(2), [])
    assert {row["period"] for row in read_table_rows(output_directory)} == {"2020-02"}


def test_once_collection_is_remeasured_only_with_again(tmp_path, output_directory):
    """Two measurements agree by chance less than once in a billion runs."""
    collection = make_collection(16, segments={"os": ["linux"]})
    database = PublishDatabase(tmp_path / "db", collection)
    database.add_reports(
        collection, dict.fromkeys(collection.attributes, np.arange(900) % 2) | {"os": [""] * 900}
    )

    def run(*arguments):
        arguments = [
            "publish",
            "app",
            "--db",
            str(tmp_path / "db"),
            "--out",
            str(output_directory),
            *arguments,
        ]
        return " ".join(CliRunner().invoke(cli, arguments).output.split())

    assert "epsilon must be" in run("--epsilon", "0")
    assert "1 of them newly measured" in run()
    first = read_files(output_directory)
    assert "none of them" in run() and read_files(output_directory) == first
    assert (
        "ε = 2.88" in run("--again")
        and read_table_rows(output_directory)
        and read_files(output_directory) != first
    )
    assert "ε&nbsp;=&nbsp;2.89" in (output_directory / "index.html").read_text("utf-8")
    database.store.delete_reports("app")
    PublishDatabase(tmp_path / "db", collection)
    assert "`forget` has removed" in run() and not read_table_rows(output_directory)
    assert "ε = 3.58" in run("--again")


KILL_SCRIPT = """
import os, sys
from aggregator.publish import publisher
from aggregator.storage.publications import PublicationStore
targets = {"storing": (PublicationStore, "add_measurement"), "writing": (os, "replace")}
owner, name = targets[sys.argv[1]]
real, calls = getattr(owner, name), iter([0])
setattr(owner, name, lambda *a: real(*a) if next(calls, 1) == 0 else os._exit(9))
publisher.publish_collection("app", *sys.argv[2:])
"""


@pytest.mark.slow
def test_killed_and_concurrent_runs_write_identical_files(tmp_path):
    collection, db = make_paced_collection(), tmp_path / "db"
    PublishDatabase(db, collection).add_reports(
        collection, make_answers(300, os="linux", share="free")
    )
    first_site, second_site = tmp_path / "one", tmp_path / "other"
    assert (
        subprocess.run([sys.executable, "-c", KILL_SCRIPT, "storing", db, first_site]).returncode
        == 9
    )
    command = [sys.executable, "-m", "twocoins", "publish", "app", "--db", db, "--out"]
    processes = [subprocess.Popen([*command, site]) for site in (first_site, second_site)]
    assert [process.wait() for process in processes] == [0, 0]
    assert read_files(first_site) == read_files(second_site)
    assert (
        subprocess.run([sys.executable, "-c", KILL_SCRIPT, "writing", db, first_site]).returncode
        == 9
    )
    assert publish_collection("app", db, first_site).epsilon == approx_total_epsilon(2)
    assert read_files(first_site) == read_files(second_site)


def test_concurrent_runs_publish_one_measurement(db, tmp_path):
    """Another run publishes everything while this one is measuring."""
    database = PublishDatabase(db, make_paced_collection())
    concurrent_run = iter([lambda: database.publish(tmp_path / "rival")])
    database.publish(tmp_path / "own", on_progress=lambda _: next(concurrent_run, lambda: None)())
    assert read_files(tmp_path / "own") == read_files(tmp_path / "rival")


def test_dap_answers_are_published_for_the_root_only(tmp_path, output_directory, make_app):
    """Each tolerance is over six standard errors."""
    attributes = {name: ATTRIBUTES[name] for name in ("a", "theme", "used", "seconds", "stars")}
    with run_local_helper(tmp_path / "helper.db") as helper:
        collection = make_dap_collection(
            attributes, helper.url, p=0.99, budget=1000, segments={"os": ["linux"]}
        )
        leader = ManualLeader(make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN))
        codes, _ = collection.encode_values(
            {name: column[0].item() for name, column in make_answers(1).items()}
        )
        exact = make_dap_collection(attributes, p=1 - 1e-15)
        vector = collection.task.encode_measurement(
            exact.get_counter_indexes(exact.randomize_codes(codes | {"stars": 0}))
        )
        reports = make_uploads(collection, 120, vector, segments={"os": "linux"})
        leader.upload(reports[:99])
        publish_collection("app", tmp_path / "twocoins.db", output_directory)
        assert read_table_rows(output_directory) == []
        assert "No batch of reports has been aggregated" in (
            output_directory / "index.html"
        ).read_text("utf-8")
        leader.upload(reports[99:])
        assert publish_collection("app", tmp_path / "twocoins.db", output_directory, again=True)[
            2:5
        ] == (0, 0, ["once"])
        assert leader.collect()["counted"] == 120
    publish_collection("app", tmp_path / "twocoins.db", output_directory, again=True, epsilon=200)
    rows = read_table_rows(output_directory)
    assert_consistent_sums(rows, ["os"], ["theme"], ["seconds"])
    assert {row["attribute"] for row in rows if row["os"] != "all"} == {"(devices)"}
    device_counts = {(row["os"], row["value"]): int(row["devices"]) for row in rows}
    for key in (("linux", "reporting"), ("all", "true"), ("all", "light"), ("all", "1 to 2")):
        assert device_counts[key] == pytest.approx(120, abs=8)
    assert "Whether a batch reached 100 lies outside this ε" in (
        output_directory / "index.html"
    ).read_text("utf-8")


def test_period_is_deferred_until_its_batch_is_aggregated(tmp_path, output_directory, make_app):
    with run_local_helper(tmp_path / "helper.db") as helper:
        collection = make_dap_collection(1, helper.url, **MONTHLY)
        leader = ManualLeader(make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN))
        leader.upload(make_uploads(collection, 100, timestamp=JANUARY_TIMESTAMP))
        run = partial(
            publish_collection,
            "app",
            tmp_path / "twocoins.db",
            output_directory,
            today=date(2027, 4, 15),
        )
        assert run()[:5] == (["2027-02"], [], 1, 2, ["2027-01"])
        assert run().next_measurement == ("2027-03", date(2027, 5, 9))
        leader.collect()
    assert run()[:5] == (["2027-01", "2027-02"], [], 1, approx_total_epsilon(2), [])
    assert {
        row["period"] for row in read_table_rows(output_directory) if row["value"] == "true"
    } == {"2027-01"}


def test_unserved_backup_can_be_published(tmp_path, output_directory):
    collection = make_paced_collection(["a"], {})
    PublishDatabase(tmp_path / "db", collection).add_reports(collection, {"a": np.ones(5, bool)})
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.execute("VACUUM INTO ?", [str(tmp_path / "backup")])
    assert publish_collection("app", tmp_path / "backup", output_directory).measured_count == 4
