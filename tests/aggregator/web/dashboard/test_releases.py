"""The Releases page, the pages of an event collection, and lists with `max_labels`."""

import csv
import io

import numpy as np
import pytest
from support.common import MONTHLY, FakeClock, make_collection, make_report
from support.dap import HELPER_TOKEN, LEADER_KEY
from support.dashboard import (
    COLLECTION_PATH,
    MARKUP,
    RELEASE_COLLECTION,
    extract_rows,
    extract_text,
    find_link,
    find_row,
    generate_releases,
    make_client,
)
from support.sketches import make_event_collection, simulate_sketch

from aggregator.query.count_sources import DapCountSource
from aggregator.storage import cells
from aggregator.storage.batches import CollectedBatch
from aggregator.web.service import get_aggregator

SITES = ["1.2 notes.store:Index.add", "1.1 notes.cli:main", f"1.0 {MARKUP.replace(' ', '')}"]
EVENTS_PATH = "/collections/crashes"


@pytest.fixture
def event_client(make_app, monkeypatch, request):
    """Two windows of simulated batches. The second has a frequent text that is not listed."""
    collection = make_event_collection(SITES, **getattr(request, "param", {"app": "app"}))
    rng, batches = np.random.default_rng(1), []
    monkeypatch.setattr(DapCountSource, "batches", batches)
    app = make_app(
        RELEASE_COLLECTION,
        collection,
        keys=LEADER_KEY,
        helper_token=HELPER_TOKEN,
        clock=FakeClock("2027-04-20"),
    )
    for period, counts in (
        (8, {SITES[0]: 100}),
        (9, {SITES[0]: 100, SITES[2]: 60}),
        (13, {"new": 300}),
    ):
        label, arrival = map(collection.schedule.format_period, (period, period + 1))
        cell = cells.Cell.from_values("crashes", collection.revision, label, {})
        with get_aggregator(app).store.begin_transaction("write") as tx:
            cells.add_totals(tx.db, {cell: (1000, 0)})
        totals = simulate_sketch(collection, counts, rng).tolist()
        batches.append(CollectedBatch(b"", b"", arrival, {}, {cell: 1000}, totals, ""))
    return make_client(app, generate_releases())


def test_releases_are_listed_newest_first_with_their_verdicts(release_app):
    page = make_client(release_app).get(f"{COLLECTION_PATH}/releases?version=1.0")
    rows = extract_rows(page)
    assert rows[0].startswith("1.3 Too few reports 75.0%") and rows[3].startswith("1.0 No baseline")
    assert rows[1].startswith("1.2 Regressed 25.0%") and "failed: 5.0% → 40.0% higher by" in rows[1]
    assert (
        rows[2].startswith("1.1 No regression found") and "5.0% → 5.0% , no clear change" in rows[2]
    )
    assert (
        "Too early to tell for 1.3" in page.text and "25.0%</b> of devices still run" in page.text
    )


def test_status_names_only_the_test_that_was_run(event_client, monkeypatch):
    """The first batch names a crash site only for 1.2, and 1.0 has no predecessor."""
    monkeypatch.setattr(DapCountSource, "batches", DapCountSource.batches[:1])
    page = event_client.get(f"{COLLECTION_PATH}/releases")
    assert find_row(page, "1.1 No regression found") and find_row(page, "1.0 No crash site named")


def test_releases_name_crash_sites_from_a_served_event_collection(event_client):
    assert "1.2 crashes in notes.store:Index.add" in extract_text(event_client.get("/").text)
    for path in (COLLECTION_PATH, EVENTS_PATH):
        page = event_client.get(f"{path}/releases")
        text = extract_text(page.text)
        assert "1.2 crashes in notes.store:Index.add" in text and "notes.cli:main" not in text
        assert "twocoins sync" in text and "stays invisible" in text and "<script" not in page.text
        device_count = find_row(page, "1.2 Crashing").partition("Index.add ")[2].split()[0]
        assert 175 < int(device_count) < 225 and "No regression found" not in text


@pytest.mark.parametrize("event_client", [{"app": "unrelated"}, {}], indirect=True)
def test_crash_sites_of_another_app_are_not_shown(event_client):
    for path in (COLLECTION_PATH, f"{COLLECTION_PATH}/releases"):
        text = extract_text(event_client.get(path).text)
        assert "Index.add" not in text and "twocoins sync" not in text
    assert 'app = "app"' in text
    assert "Index.add" in extract_text(event_client.get(f"{EVENTS_PATH}/releases").text)


def test_event_pages_sum_devices_by_window_and_show_no_trend(event_client):
    page = event_client.get(f"{EVENTS_PATH}?from=2027-W11")
    text = extract_text(page.text)
    assert text.index("2027-W14 to 2027-W26") < text.index("2027-W01 to 2027-W13")
    assert 175 < int(find_row(page, SITES[0]).split()[-2]) < 225 and SITES[1] not in text
    assert "(unexplained)" in text and "twocoins sync" in text and "Compare" not in text
    attribute_url = find_link(page, "crash_site")
    assert SITES[1] in extract_text(event_client.get(f"{attribute_url}&find-text=main").text)
    download = event_client.get(find_link(page, "Download CSV"))
    assert next(csv.DictReader(io.StringIO(download.text)))["value"] == SITES[0]
    for path in ("compare", "crosstab", "privacy", "health", "devices"):
        assert event_client.get(f"{EVENTS_PATH}/{path}").status_code == 200


def test_event_collection_without_reports_renders_every_page(make_app):
    collection = make_event_collection(SITES, attributes={"hung": "It hung"})
    client = make_client(make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN))
    for path in ("", "/releases", "/attributes/hung", "/privacy", "/health"):
        assert client.get(EVENTS_PATH + path).status_code == 200


def test_every_view_of_a_clipped_list_shows_the_truncated_row(make_app):
    """A third of the devices use three labels. A wrong order needs over six standard errors."""
    labels = [f"used{index}" for index in range(6)]
    attribute = {"any_of": [*labels, "unused"], "max_labels": 2}
    settings = MONTHLY | {"period": "quarter", "epsilon": 30, "budget": 30 * 8}
    collection = make_collection({"commands": attribute}, **settings)
    values = [labels[:3], labels[3:], labels[:2], labels[2:4], labels[4:], []] * 200
    reports = [
        make_report(collection, collection.randomize({"commands": value}), index // 600)
        for index, value in enumerate(values)
    ]
    client = make_client(make_app(collection), reports)
    overview = client.get("/")
    removal = client.get(find_link(overview, "those you could remove").removesuffix("#values"))
    for page in (overview, removal, client.get(f"{COLLECTION_PATH}/compare")):
        text = extract_text(page.text)
        assert "(truncated)" in text and "max_labels = 4 would make its margins" in text
    assert "pools 2027-Q1 to 2027-Q2" in extract_text(removal.text)
    bounds = {row.split()[0]: row.split()[1] for row in extract_rows(removal)[-8:]}
    assert list(bounds)[::7] == ["unused", "other"] and float(bounds["unused"][:-1]) > 25
