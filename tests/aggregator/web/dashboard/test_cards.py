"""Cards for each attribute type, segments and headcounts, with many reports and with few."""

import random
import re

import pytest
from support.common import MONTHLY, FakeClock, make_collection, make_report
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection
from support.dashboard import (
    COLLECTION_PATH,
    LOW_NOISE_SETTINGS,
    encode_true_answers,
    extract_rows,
    extract_text,
    find_link,
    find_row,
    make_client,
    make_headcounts,
    make_yes_no_reports,
)

from aggregator.estimation.pooling import compute_pooling_windows
from aggregator.storage import cells
from aggregator.web.service import get_aggregator

TOOL_COLLECTION = make_collection(
    {
        "failed": {"description": "A run failed", "keep": "random"},
        "used": "Was used",
        "commands": {"any_of": ["add", "drop"]},
        "seconds": {"buckets": [0.1, 1, 10], "keep": "random"},
        "stars": {"range": [0, 10]},
        "files": {"range": [0, 10], "default": 0, "keep": "sum"},
    },
    **LOW_NOISE_SETTINGS | {"epsilon": 40, "budget": 40 * 24},
    headcount=True,
    segments={"version": ["1.0", "2.0"]},
)


@pytest.fixture
def tool_client(make_app):
    """250 devices a month, of which 200 return. Version 2.0 has 20% and then 80%."""
    messages, salt_generator = [], random.Random(1)
    for period, upgraded_count in enumerate((50, 200)):
        messages += make_headcounts(TOOL_COLLECTION, upgraded_count, period, {"version": "2.0"})
        messages += make_headcounts(
            TOOL_COLLECTION, 250 - upgraded_count, period, {"version": "1.0"}
        )
        for index in range(200):
            true_values = {
                "failed": index < 20,
                "used": True,
                "commands": ["add", "drop"][: 1 + (index < 50)],
            }
            true_values["seconds"] = (
                0.05 if index < 40 else 0.5 if index < 120 else 5 if index < 184 else 50
            )
            true_values |= {"stars": None if index % 2 else 9, "files": 10 if index < 50 else 0}
            segments = {"version": "2.0" if index < upgraded_count * 0.8 else "1.0"}
            messages.append(
                make_report(
                    TOOL_COLLECTION,
                    encode_true_answers(TOOL_COLLECTION, true_values, salt_generator),
                    period,
                    segments,
                )
            )
    return make_client(make_app(TOOL_COLLECTION), messages)


def test_card_chart_and_caption_match_each_attribute_type(tool_client):
    page = tool_client.get("/")
    text = extract_text(page.text)
    assert find_row(page, "add").startswith("add 100.0%") and find_row(page, "drop").startswith(
        "drop 24.9%"
    )
    assert re.search(r"Share of runs[^%]*% interval Trend A run failed (10.0|9.9)%", text)
    assert re.search(r"Share of devices[^%]*% interval Trend Was used 100.0%", text)
    assert re.search(
        r"among devices that had a value · 400 reports (8.9|9.0)\d .* Had a value 49.7", text
    )
    assert re.search(
        r"totals, counting 0 for a device that recorded nothing · 400 reports 2.48", text
    )

    histogram_label = re.search(r'histogram"><svg role="img" aria-label="(.*?)"', page.text)[1]
    assert re.sub(r"\.\d%", "%", histogram_label).replace("39%", "40%").replace("31%", "32%") == (
        "up to 0.1: 20%; 0.1 to 1: 40%; 1 to 10: 32%; over 10: 8%"
    )
    assert re.search(r"p50 ≈ 0.8 0.1 to 1 p90 ≈ 9 over 1 p95 ≥ 10 over 10 Had a value 100", text)
    quantile = tool_client.get(find_link(page, "p95"))
    assert find_row(quantile, "2027-02").startswith("2027-02 200 ≥ 10 over 1")
    assert [row.split()[0] for row in extract_rows(quantile)[-4:]] == ["up", "0.1", "1", "over"]
    assert (
        "No clear change" in tool_client.get(f"{COLLECTION_PATH}/compare?attributes=seconds").text
    )


def test_segment_card_shows_latest_proportions_and_trend(tool_client):
    page = tool_client.get("/")
    assert find_row(page, "2.0").startswith("2.0 80.0%") and page.text.count('class="layer ') == 3
    adoption = tool_client.get(find_link(page, "2.0"))
    assert "The latest shares" in adoption.text
    assert " 20.0%" in find_row(adoption, "2027-01") and " 80.0%" in find_row(adoption, "2027-02")
    assert find_row(tool_client.get(f"{COLLECTION_PATH}/compare"), "version: 2.0").endswith(
        "higher"
    )


def test_summary_shows_active_devices_and_response_rate(tool_client):
    page = tool_client.get("/")
    assert "Active devices 250 in 2027-02 Heard from 80%" in extract_text(page.text)
    assert find_row(page, "2027-01") == "2027-01 200 200 250 80%"


def test_summary_shows_active_devices_from_the_first_day(make_app):
    app = make_app(TOOL_COLLECTION, clock=FakeClock("2027-01-01"))
    client = make_client(app, make_headcounts(TOOL_COLLECTION, 120, 0, {"version": "1.0"}))
    page = client.get("/")
    assert "Active devices 120 in 2027-01 so far" in extract_text(page.text)
    assert find_row(page, "1.0").startswith("1.0 100.0%") and "No answers yet" in page.text
    for page_path in ("compare", "crosstab", "attributes/seconds", "attributes/version"):
        assert client.get(f"{COLLECTION_PATH}/{page_path}").status_code == 200


def test_trend_pools_sparse_periods_and_keeps_recent_ones(make_app):
    collection = make_collection(["a"], **LOW_NOISE_SETTINGS)
    sizes = [1, 8, 8, 8, 8, 8, 8, 100, 200]
    reports = [
        report
        for period, index in enumerate(sizes)
        for report in make_yes_no_reports(collection, index, index, period)
    ]
    client = make_client(make_app(collection), reports)
    page = client.get(f"{COLLECTION_PATH}/attributes/a")
    assert [re.sub(r" 50.0%.*", "", row) for row in extract_rows(page)] == [
        "2027-09 400",
        "2027-08 200",
        "2027-05 to 2027-07 48",
        "2027-02 to 2027-04 48",
        "2027-01 2 too few reports",
    ]
    for response in (page, client.get("/")):
        assert "up to 3 neighbouring months are pooled" in extract_text(response.text)
        assert 'id="sparse"' not in response.text
    single_period = client.get("/?from=2027-02&to=2027-02")
    assert find_row(single_period, "Has a").endswith("too few reports")
    assert find_link(single_period, "Pool all months and segments") == "/"


def test_pooling_windows_keep_precise_periods_separate():
    assert compute_pooling_windows({0: 0.01, 1: 0.01, 2: 0.5}) == [
        range(1),
        range(1, 2),
        range(2, 3),
    ]
    assert compute_pooling_windows({0: 0.1, 3: 0.1, 4: 0.01}) == [range(4), range(4, 5)]


def test_added_label_has_its_own_periods_and_report_count(make_app):
    old, new = (
        make_collection({"commands": {"any_of": labels}}, **LOW_NOISE_SETTINGS)
        for labels in (["a"], ["a", "b"])
    )
    make_app(old)
    reports = [
        make_report(collection, encode_true_answers(collection, {"commands": ["a"]}), period)
        for period, collection in enumerate((old, new))
        for _ in range(50)
    ]
    client = make_client(make_app(new), reports)
    assert "50 to 100 reports on each" in extract_text(client.get("/").text)
    for label, span in (("a", "2027-01 to 2027-02"), ("b", "2027-02")):
        page = client.get(f"{COLLECTION_PATH}/attributes/commands?value={label}")
        assert f"{label} , {span} Share" in extract_text(page.text)


def test_split_cost_counts_the_batches_and_the_wider_margin(make_app):
    segments = {"os": ["linux", "mac", "bsd"]}
    collection = make_dap_collection(1, segments=segments, **MONTHLY)
    app = make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN)
    with get_aggregator(app).store.begin_transaction("write") as tx:
        for os, count in (("linux", 700), ("mac", 250), ("bsd", 50)):
            cell = cells.Cell.from_values("app", collection.revision, "2027-01", {"os": os})
            cells.add_totals(tx.db, {cell: (count, 0)})
    noise = collection.trust_model.aggregate_noise_variance
    ratio = ((250 + 2 * noise) / (250 + noise)) ** 0.5
    text = extract_text(make_client(app).get(f"{COLLECTION_PATH}/compare").text)
    assert f"at most 2 batches, and overall margins up to {ratio:.2f} times as wide" in text


def test_suppressed_candidate_never_stands_out(make_app):
    collection = make_collection(
        {"home": {"text": True, "candidates": ["a"]}}, **LOW_NOISE_SETTINGS
    )
    client, rows = make_client(app := make_app(collection)), []
    for _ in range(8):
        answers = [encode_true_answers(collection, {"home": text}) for text in "aaab"]
        make_client(app, [make_report(collection, answer) for answer in answers])
        rows.append(find_row(client.get(f"{COLLECTION_PATH}/attributes/home"), "a "))
    assert "too few" in rows[0] and "stands out" in rows[-1]
    assert not any("too few" in row and "stands out" in row for row in rows)
