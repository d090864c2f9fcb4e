"""Publishing `max_labels`, quarters, Gaussian noise and sketches, and refusing events."""

from datetime import date

import numpy as np
import pytest
from support.common import MONTHLY, make_collection
from support.dap import make_dap_collection
from support.dashboard import extract_text
from support.publish import PublishDatabase, assert_consistent_sums, read_table_rows
from support.sketches import make_event_collection

from aggregator.errors import InputError
from aggregator.storage.batches import BatchTable, CollectedBatch
from aggregator.storage.cells import Cell
from client_sdk.privacy.attribute_types.clipped import ClippedAnyOfAttribute, PrivSetAttribute

QUARTERLY = MONTHLY | {"period": "quarter"}
CLIPPED_LIST = {"any_of": list("abcdefghijkl"), "max_labels": 2}
# Half of the devices are truncated, and keep each of their labels with probability 1/2.
TRUE_VALUES = [["a"], list("abcd")] * 2000
EXPECTED_SHARES = {"a": 0.75, "b": 0.25, "l": 0, "(truncated)": 0.5}


def assert_published_shares(database, site):
    """The tolerance is over six standard errors."""
    assert database.publish(site, date(2027, 6, 1), epsilon=20).published_periods == ["2027-Q1"]
    rows = read_table_rows(site)
    assert_consistent_sums(rows, [])
    assert {row["attribute"] for row in rows} == {"(devices)", "used"}
    shares = {row["value"]: float(row["share"]) for row in rows if row["value"] in EXPECTED_SHARES}
    assert shares == pytest.approx(EXPECTED_SHARES, abs=0.16)
    text = extract_text((site / "index.html").read_text("utf-8"))
    assert "(truncated)" in text and "max_labels = 4 would make" in text and "opt-in" in text


@pytest.mark.parametrize(
    ("epsilon", "attribute_type"), [(6, PrivSetAttribute), (40, ClippedAnyOfAttribute)]
)
def test_local_clipped_list_is_published(tmp_path, epsilon, attribute_type):
    settings = QUARTERLY | {"epsilon": epsilon, "budget": 8 * epsilon}
    collection = make_collection({"used": CLIPPED_LIST}, **settings)
    assert type(collection.attributes["used"]) is attribute_type
    database = PublishDatabase(tmp_path / "db", collection)
    reports = (collection.randomize({"used": value}) for value in TRUE_VALUES)
    database.add_messages(collection, [({}, collection.get_counter_indexes(r)) for r in reports])
    assert_published_shares(database, tmp_path / "site")


def test_dap_clipped_list_is_published_and_a_sketch_is_not(tmp_path, monkeypatch):
    attributes = {"used": CLIPPED_LIST, "site": {"text": True, "candidates": ["x"]}}
    collection = make_dap_collection(attributes, helper_options={"noise": "gaussian"}, **QUARTERLY)
    database, task = PublishDatabase(tmp_path / "db", collection), collection.get_task()
    database.add_messages(collection, [({}, [])] * len(TRUE_VALUES))
    reports = (collection.randomize({"used": value, "site": "x"}) for value in TRUE_VALUES)
    counters = np.concatenate(list(map(collection.get_counter_indexes, reports)))
    totals = np.bincount(counters, minlength=max(task.counter_indexes) + 1)[task.counter_indexes]
    counts = {Cell.from_values("app", collection.revision, "2027-Q1", {}): len(TRUE_VALUES)}
    batch = CollectedBatch(b"", task.id, "2027-Q1", {}, counts, totals.tolist(), "")
    monkeypatch.setattr(BatchTable, "list_collected", lambda *_: [batch])
    assert_published_shares(database, tmp_path / "site")


def test_event_collection_is_refused(tmp_path):
    with pytest.raises(InputError, match="event collection"):
        PublishDatabase(tmp_path / "db", make_event_collection([])).publish(tmp_path / "site")
    assert not (tmp_path / "site").exists()
