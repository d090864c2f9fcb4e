"""State written by earlier releases. The fixture files must never change."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.common import make_collection
from support.sdk import read_document

from client_sdk import Collection

UNRELATED_ATTRIBUTES = {name: {"choices": ["one"]} for name in "wxyz"}
ERROR = "HTTP 500 without an acknowledgement"


@pytest.fixture
def restore_state(app, clock):
    """Return a function that installs a dump, and returns its document and March's collection."""

    def restore_state(version):
        app.state_dir.mkdir()
        dump = Path(__file__).with_name(f"state_format_{version}.sql")
        with closing(sqlite3.connect(app.state_dir / "app.sqlite")) as db:
            db.executescript(dump.read_text())
            stored = json.loads(db.execute("SELECT document FROM state").fetchone()[0])
        if version > 1:
            shutil.copyfile(dump.with_suffix(".answers"), app.state_dir / "app.sqlite+2")
        clock.set("2020-03-15")
        return stored, Collection.from_dict(stored["open"]["2"]["collection"])

    return restore_state


def test_format_1_migrates_completely(restore_state, app, launch_client, clock):
    stored, period_collection = restore_state(1)
    [waiting], upgraded = stored["outbox"], period_collection.to_dict()
    upgraded["attributes"]["new"] = "Added since"

    # The clock is before the queued report's next attempt.
    client = launch_client(
        Collection.from_dict(upgraded), url=waiting["url"], segments={"os": "linux"}
    )
    assert client.status() == (True, None, 120, 360, [json.loads(waiting["body"])], ERROR)
    assert (
        b"bfabc37432958b06" not in (app.state_dir / "app.sqlite").read_bytes()
    )  # The text's code.
    clock.set("2020-04-01")
    client.close()  # Builds the report without starting an upload.
    _, report = client.status().waiting
    assert (report["period"], report["segments"]) == ("2020-03", {"os": "linux"})
    assert report["revision"] == period_collection.revision == "2c8ae24d5a0bf72b"
    true_values = period_collection.randomize({"a": True, "theme": "dark", "rating": 10})
    assert report["answers"] | {"site": 0} == true_values | {"site": 0}
    site = period_collection.attributes["site"]
    salt, symbol = divmod(report["answers"]["site"], site.mechanism.domain_size)
    assert symbol == site.get_symbol(site.encode_value("example.org"), salt)
    assert read_document(app.state_dir, period_collection)["drawn"] == {
        "0": None,
        "1": None,
        "2": None,
    }


@pytest.mark.parametrize("consent", [None, True])
def test_format_1_is_unchanged_by_disabled_client(
    restore_state, app, launch_client, consent, monkeypatch
):
    _, period_collection = restore_state(1)
    before = (app.state_dir / "app.sqlite").read_bytes()
    monkeypatch.setenv("DO_NOT_TRACK", "1")
    assert launch_client(period_collection, consent).status().spent == 120
    assert [file.read_bytes() for file in app.state_dir.iterdir()] == [before]


def test_format_1_consent_covers_segments_of_first_run(restore_state, launch_client):
    _, period_collection = restore_state(1)
    segment_values = {"os": "linux", "shell": "zsh", "plan": "free"}
    for names in (["os", "shell"], ["os", "shell", "plan"]):
        release = make_collection(
            **period_collection.to_dict() | {"segments": {n: [segment_values[n]] for n in names}}
        )
        client = launch_client(release, segments={name: segment_values[name] for name in names})
    assert client.preview()["segments"] == segment_values | {"plan": "other"}


def test_format_1_reports_are_not_sent_to_unrelated_app(
    restore_state, app, launch_client, network, clock
):
    """Format 1 stored no URL for an open period, so that report waits for its own app."""
    stored, period_collection = restore_state(1)
    network.fault = (500, {}, b"")
    unrelated = launch_client(
        make_collection(**period_collection.to_dict() | {"attributes": UNRELATED_ATTRIBUTES})
    )
    clock.set("2020-04-01")
    unrelated.close()
    clock.now = stored["outbox"][0]["tried"]  # So that nothing is sent to the dump's URL.
    launch_client(unrelated.collection)
    assert not network.received
    launch_client(period_collection)
    assert [item["url"] for item in read_document(app.state_dir, period_collection)["outbox"]] == [
        network.url
    ] * 2


def test_format_2_migrates_completely(restore_state, app, launch_client, clock):
    stored, period_collection = restore_state(2)
    client = launch_client(
        period_collection, url=stored["outbox"][0]["url"], segments={"os": "linux"}
    )
    on, _, spent, left, waiting, _ = client.status()
    assert (on, spent, left) == (True, 150, 450)
    assert [(item["period"], "headcount" in item) for item in waiting] == [
        ("2020-02", True),
        ("2020-03", True),
        ("2020-02", False),
    ]
    client.record(total=100)
    clock.set("2020-04-01")
    client.close()
    report = client.status().waiting[-1]
    true_values = {"a": True, "theme": "dark", "used": ["add", "list"], "total": 255, "took": 5}
    assert (report["answers"], report["segments"]) == (
        period_collection.randomize(true_values),
        {"os": "linux"},
    )
    assert report["revision"] == waiting[-1]["revision"]
    assert not (app.state_dir / "app.sqlite+2").exists()
