"""`client_sdk.testing` and the `twocoins` pytest fixture."""

import _thread
from datetime import date

import pytest
from support.common import UNREACHABLE_URL
from support.sdk import MIXED_COLLECTION, MONTHLY_COLLECTION, ONCE_COLLECTION, REDUCER_COLLECTION

from client_sdk import Client
from client_sdk.testing import Misuse, capture

module_level_client = Client(MONTHLY_COLLECTION, UNREACHABLE_URL, consent=None)


@pytest.mark.parametrize("name", ["a", "b"])
def test_capture_resets_existing_client(twocoins, name):
    twocoins.move_to(date(2020, 1, 1))
    assert module_level_client.consent is None
    module_level_client.record(**{name: True})
    assert twocoins.recorded == {}
    module_level_client.set_consent(True)
    assert twocoins.recorded == {name: True}
    twocoins.advance(days=31)
    assert [report["answers"] for report in twocoins.reports] == [{"a": 0, "b": 0, "c": 0, name: 1}]


def test_capture_uses_no_disk_network_or_thread(twocoins, app, network, monkeypatch):
    monkeypatch.setenv("CI", "1")
    monkeypatch.setattr(_thread, "start_new_thread", lambda *_: pytest.fail("a thread"))
    client = Client(ONCE_COLLECTION, network.url, consent=True, state_dir=app.state_dir)
    client.submit(a=True, b=False, c=False)
    client.submit(a=False, b=True, c=True)
    assert client.flush()
    assert twocoins.recorded == twocoins.reports[0]["answers"] == {"a": 1, "b": 0, "c": 0}
    assert not app.state_dir.exists() and not network.received


def test_recorded_follows_reducers_and_consent(twocoins):
    client = Client(MIXED_COLLECTION, UNREACHABLE_URL, consent=True)
    client.record(a=True, theme="dark")
    client.record(a=False, theme="light")
    assert twocoins.recorded == {"a": True, "theme": "light"}
    twocoins.clear()
    client.record(b=True)
    assert twocoins.recorded == {"b": True}
    client.set_consent(False)
    client.record(a=True)
    client.set_consent(True)
    assert twocoins.recorded == {}


def test_misuse_raises_every_time():
    client = Client(MONTHLY_COLLECTION, UNREACHABLE_URL, consent=None)
    with pytest.warns(UserWarning):
        client.record(typo=True)
    with capture():
        for _ in range(2):
            with pytest.raises(Misuse, match="`typo` is not an attribute"):
                client.record(typo=True)


def test_capture_ignores_client_of_earlier_capture():
    with capture(date(2020, 1, 1)):
        earlier_client = Client(MONTHLY_COLLECTION, UNREACHABLE_URL, consent=True)
    with capture(date(2020, 1, 1)) as captured:
        captured.advance(days=31)
        assert captured.reports == []
    assert earlier_client.consent


def test_refusal_stops_unreferenced_client(twocoins):
    twocoins.move_to(date(2020, 1, 1))
    Client(MONTHLY_COLLECTION, UNREACHABLE_URL, consent=True).record(a=True)
    latest = Client(MONTHLY_COLLECTION, UNREACHABLE_URL, consent=False)
    for _ in range(3):
        twocoins.advance(days=31)
    assert (twocoins.reports, latest.status().spent) == ([], 0)


def test_recorded_applies_each_reducer(twocoins):
    client = Client(REDUCER_COLLECTION, UNREACHABLE_URL, consent=True)
    client.record(used="add", total=1, most=7, took=7, failed=True)
    client.record(used=iter(["list"]), total=2, most=3, took=3, failed=False)
    client.record(total=None)
    expected = {"used": {"add", "list"}, "total": 3, "most": 7, "took": 3, "failed": False}
    assert twocoins.recorded == expected


def test_capture_restores_real_device(launch_client, app):
    client = launch_client(MONTHLY_COLLECTION)
    with capture():
        client.set_consent(False)
    assert client.status().on
