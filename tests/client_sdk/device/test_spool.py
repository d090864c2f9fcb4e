"""A run's values survive a ledger that another process has locked."""

import sqlite3
from contextlib import closing, contextmanager

import pytest
from support.common import make_collection
from support.sdk import REDUCER_COLLECTION, TWO_YEARS

from client_sdk.device import state_store


@pytest.fixture
def lock_ledger(app, launch_client, monkeypatch):
    monkeypatch.setattr(state_store, "_LOCK_TIMEOUT_SECONDS", 0)
    launch_client(REDUCER_COLLECTION).close()

    @contextmanager
    def lock_ledger(name="keeping"):
        with closing(sqlite3.connect(app.state_dir / f"{name}.sqlite")) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            yield

    return lock_ledger


@pytest.mark.parametrize("month", ["2020-01", "2020-02"], ids=["open", "not yet open"])
def test_run_under_locked_ledger_is_counted_once(launch_client, app, clock, lock_ledger, month):
    clock.set(f"{month}-20")
    with lock_ledger():
        client = launch_client(REDUCER_COLLECTION)
        client.record(used="add", total=100)
        client.close()
    clock.set("2020-03-15")
    launch_client(REDUCER_COLLECTION).close()
    [report] = [
        r for r in launch_client(REDUCER_COLLECTION).status().waiting if r["period"] == month
    ]
    assert report["answers"] == REDUCER_COLLECTION.randomize({"used": "add", "total": 100})
    assert not list(app.state_dir.glob("*-run-*"))


def test_spool_file_size_is_independent_of_answers(launch_client, app, lock_ledger):
    idle_client, busy_client = launch_client(REDUCER_COLLECTION), launch_client(REDUCER_COLLECTION)
    with lock_ledger():
        busy_client.record(used="add", total=100, failed=True)
        idle_client.close()
        busy_client.close()
    idle_size, busy_size = (path.stat().st_size for path in app.state_dir.glob("*-run-*"))
    assert idle_size == busy_size


def test_unsampled_period_is_not_spooled(launch_client, app, lock_ledger, monkeypatch):
    monkeypatch.setattr("client_sdk.device.budget_ledger.sample_uniform_int", lambda n: n - 1)
    paced = make_collection(epsilon=1, budget=2, **TWO_YEARS)
    launch_client(paced).close()
    with lock_ledger("app"):
        client = launch_client(paced)
        client.record(dark_mode=True)
        client.close()
    assert [path.name for path in app.state_dir.glob("app*")] == ["app.sqlite"]


def test_refusal_erases_spooled_runs(launch_client, app, lock_ledger):
    with lock_ledger():
        launch_client(REDUCER_COLLECTION).close()
    assert list(app.state_dir.glob("*-run-*"))
    launch_client(REDUCER_COLLECTION, consent=False)
    assert [path.name for path in app.state_dir.iterdir()] == ["keeping.sqlite"]
