"""A crash site names the app's innermost frame, and is one that can be listed from the source."""

import importlib
import sys
from datetime import date

import pytest
from support.common import UNREACHABLE_URL, make_collection
from support.sdk import CRASH_COLLECTION, TWO_YEARS

from client_sdk import Client
from client_sdk.crash_sites import get_module_name, list_crash_sites
from client_sdk.embedding import Telemetry
from client_sdk.testing import Misuse

SOURCE = """
import dataclasses, json

class Index:
    def add(self):
        json.loads("secret")

def run_comprehension():
    return [next((lambda: 1 / n)() for _ in "a") for n in (0,)]

def run_nested():
    def divide():
        1 / 0
    divide()

@dataclasses.dataclass(frozen=True)
class Note:
    text: str

def run_generated():
    Note("secret").text = ""
"""
USAGE = make_collection(
    {"failed": "Failed"}, epsilon=1, budget=24, segments={"version": ["1.3"]}, **TWO_YEARS
)


@pytest.fixture
def store(tmp_path, monkeypatch, twocoins):
    """The module `notes.store`."""
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "store.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    twocoins.move_to(date(2020, 1, 1))
    yield importlib.import_module("notes.store")
    del sys.modules["notes"], sys.modules["notes.store"]


def create_telemetry(collections):
    options = {"command": "notes telemetry", "segments": {"version": "1.3.2"}}
    telemetry = Telemetry(collections, UNREACHABLE_URL, **options)
    telemetry.set_consent(True)
    return telemetry


@pytest.mark.parametrize(
    ("function", "qualname"),
    [
        ("Index().add", "Index.add"),
        ("run_comprehension", "run_comprehension"),
        ("run_nested", "run_nested.divide"),
        ("run_generated", "run_generated"),
    ],
)
def test_wrap_records_listed_site(store, twocoins, function, qualname):
    with pytest.raises((ValueError, ZeroDivisionError, AttributeError)):
        create_telemetry([USAGE, CRASH_COLLECTION]).wrap(eval(function, vars(store)))()
    site = f"1.3 notes.store:{qualname}"
    assert twocoins.recorded == {"crash_site": site, "failed": True}
    assert site in list_crash_sites("1.3", "notes.store", SOURCE)


@pytest.mark.parametrize("error", [SystemExit(1), KeyboardInterrupt(), BrokenPipeError()])
def test_wrap_gives_event_collection_nothing_without_crash(store, twocoins, error):
    source = CRASH_COLLECTION.to_dict()
    source["attributes"] |= {"commands": {"any_of": ["add"]}, "failed": "Failed"}
    with pytest.raises(type(error)), create_telemetry(make_collection(**source)).run(["add"]):
        raise error
    assert twocoins.recorded == {}


@pytest.mark.parametrize(
    ("packages", "site"), [(["notes"], "1.3.2 notes.store:Index.add"), (["unrelated"], None)]
)
def test_record_exception_uses_packages_and_raw_version(store, twocoins, packages, site):
    options = {"consent": True, "segments": {"version": "1.3.2"}, "packages": packages}
    client = Client(CRASH_COLLECTION, UNREACHABLE_URL, **options)
    with pytest.raises(ValueError) as raised:
        store.Index().add()
    client.record_exception(raised.value)
    assert twocoins.recorded.get("crash_site") == site


def test_record_exception_defaults_to_callers_package(store, twocoins):
    client = Client(CRASH_COLLECTION, UNREACHABLE_URL, consent=True)
    try:
        store.run_nested()
    except ZeroDivisionError as error:
        client.record_exception(error)
    assert twocoins.recorded["crash_site"].startswith(f"other {__name__}:test_record_exception_")
    with pytest.raises(Misuse, match="takes an exception"):
        client.record_exception("text")


def test_record_gives_each_value_to_collections_that_ask_it(store, twocoins):
    telemetry = create_telemetry([USAGE, CRASH_COLLECTION])
    telemetry.record(crash_site="")
    telemetry.record(failed=True, crash_site="first")
    telemetry.record(crash_site="second")
    assert twocoins.recorded == {"failed": True, "crash_site": "first"}
    with pytest.raises(Misuse, match="`typo` is not an attribute"):
        telemetry.record(typo=True)


def test_main_module_has_its_import_name(store):
    assert get_module_name({"__name__": "__main__", "__spec__": store.__spec__}) == "notes.store"
    assert get_module_name({"__name__": "__main__", "__file__": "/home/user/notes.py"}) == "notes"
