"""The Compare page."""

import re

import pytest
from support.common import make_collection, make_report
from support.dashboard import (
    COLLECTION_PATH,
    LOW_NOISE_SETTINGS,
    MARKUP,
    extract_alerts,
    extract_rows,
    extract_text,
    find_link,
    find_row,
    make_client,
    make_yes_no_reports,
)


def test_comparison_gives_verdicts(client):
    page = client.get(f"{COLLECTION_PATH}/compare?from=2027-04&versus_to=2027-01")
    assert re.fullmatch(
        r"Rises \S+ → 40.0% \+30.0 pts \+2\S+ to \+3\S+ higher", extract_rows(page)[0]
    )
    assert find_row(page, MARKUP).endswith("no clear change")
    assert find_row(page, "Home page").startswith(
        "Home page: a.org"
    )  # Unused candidates are omitted.
    assert len(extract_rows(client.get(f"{COLLECTION_PATH}/compare?attributes=home"))) == 3
    assert extract_rows(client.get(f"{COLLECTION_PATH}/compare?find-text=absent")) == []
    reversed_page = client.get(f"{COLLECTION_PATH}/compare?to=2027-01&versus_from=2027-04")
    assert find_row(reversed_page, "Rises").endswith("lower")


@pytest.mark.parametrize(
    ("filters", "ranges"),
    [
        ("", "2027-03, against 2027-02"),
        ("from=2027-03", "2027-03 to 2027-04, against 2027-01 to 2027-02"),
        ("to=2027-02", "2027-02, against 2027-01"),
    ],
)
def test_comparison_defaults_to_the_preceding_range(client, filters, ranges):
    assert ranges in extract_text(client.get(f"{COLLECTION_PATH}/compare?{filters}").text)


def test_baseline_persists_through_an_attribute_page(client):
    page = client.get(
        f"{COLLECTION_PATH}/compare?from=2027-04&to=2027-04&versus_from=&versus_to=2027-01"
    )
    visited = client.get(find_link(page, "Rises"))
    for link_text in ("Compare", "Compare periods"):
        assert "2027-04, against up to 2027-01" in extract_text(
            client.get(find_link(visited, link_text)).text
        )


def test_comparison_finds_changes_outside_the_top_rows(make_app):
    collection = make_collection(
        {"pick": {"choices": list("abcdefgh")}}, **LOW_NOISE_SETTINGS | {"epsilon": 8}
    )
    months = ["abcdef" * 75 + small * 50 for small in "gh"]
    reports = [
        make_report(collection, {"pick": v}, index)
        for index, month in enumerate(months)
        for v in month
    ]
    page = make_client(make_app(collection), reports).get(f"{COLLECTION_PATH}/compare")
    assert "2 clear changes" in page.text and len(extract_rows(page)) == 8
    assert find_row(page, "pick: g").endswith("lower") and find_row(page, "pick: h").endswith(
        "higher"
    )


@pytest.mark.parametrize(
    ("ranges", "side"),
    [
        ("from=2027-04&versus_from=2027-02&versus_to=2027-02&os=other", "The compared range"),
        ("to=2027-04&versus_from=2027-09", "The baseline"),
    ],
)
def test_comparison_with_an_empty_range_is_inconclusive(client, ranges, side):
    page = client.get(f"{COLLECTION_PATH}/compare?{ranges}")
    assert f"{side} has no reports" in page.text and "No clear change" not in page.text


def test_comparison_with_few_reports_is_inconclusive(make_app):
    collection = make_collection(**LOW_NOISE_SETTINGS)
    client = make_client(
        make_app(collection),
        make_yes_no_reports(collection, 3, 3) + make_yes_no_reports(collection, 3, 3, 1),
    )
    assert "Too few reports to tell" in client.get(f"{COLLECTION_PATH}/compare").text


def test_partial_period_is_marked_and_has_no_verdict(make_app):
    collection = make_collection(["a"], **LOW_NOISE_SETTINGS | {"starts": "2027-01-25"})
    months = [
        make_yes_no_reports(collection, yes, 200 - yes, index)
        for index, yes in enumerate((50, 100, 100))
    ]
    client = make_client(make_app(collection), [report for month in months for report in month])
    page = client.get(f"{COLLECTION_PATH}/compare?from=2027-02&versus_to=2027-01")
    assert find_row(page, "Has a").endswith("cut short") and "No verdict" in page.text
    assert "2027-03, against 2027-02" in extract_text(client.get(f"{COLLECTION_PATH}/compare").text)
    assert "cut short" in find_row(client.get(f"{COLLECTION_PATH}/attributes/a"), "2027-01")
    assert "cut short" in find_row(client.get("/"), "2027-01")


def test_poisoned_period_stays_suspect_when_pooled(make_app):
    collection = make_collection(["a", "b"], **LOW_NOISE_SETTINGS | {"epsilon": 3})
    reports = make_yes_no_reports(collection, 1000, 0, 1)
    for period in (0, 2):
        reports += make_yes_no_reports(collection, 500, 1000, period)
    client = make_client(make_app(collection), reports)
    for page_path in ("/compare?from=2027-02&versus_to=2027-01", "/crosstab"):
        assert (
            "Some counts are impossible"
            in extract_alerts(client.get(COLLECTION_PATH + page_path))[0]
        )


@pytest.mark.parametrize(("linux", "verdict"), [(101, "no clear change"), (150, "higher")])
def test_segment_comparison_ignores_a_one_device_difference(make_app, linux, verdict):
    """With no pacing, as with a helper, each month's share is exact."""
    collection = make_collection(**LOW_NOISE_SETTINGS, segments={"os": ["linux"]})
    reports = [
        make_report(collection, None, period, {"os": "linux" if index < count else "other"})
        for period, count in enumerate((100, linux))
        for index in range(200)
    ]
    page = make_client(make_app(collection), reports).get(f"{COLLECTION_PATH}/compare")
    assert find_row(page, "os: linux").endswith(verdict)


@pytest.mark.parametrize("query", ["os=mac&versus.os=linux", "os=linux&os=mac"])
def test_two_segment_values_are_compared_within_shared_periods(client, query):
    page = client.get(f"{COLLECTION_PATH}/compare?{query}")
    text = extract_text(page.text)
    assert "os mac, against linux, in the months that have both: 2027-01 to 2027-04" in text
    assert find_row(page, MARKUP).endswith("lower")
    assert find_row(page, "Rises").endswith("no clear change")
    periods = client.get(find_link(page, "Two ranges of months"))
    assert "2027-03, against 2027-02" in extract_text(periods.text)
    assert "versus" not in find_link(page, "Overview")


def test_period_comparison_says_that_filtered_values_are_pooled(client):
    page = client.get(f"{COLLECTION_PATH}/compare?os=linux&os=mac&from=2027-03&versus_to=2027-02")
    assert "with os linux and mac pooled together" in extract_text(page.text)
    assert "os mac, against linux" in extract_text(
        client.get(find_link(page, "Compare mac with linux")).text
    )


def test_value_compared_with_itself_shows_an_error_in_the_form(client):
    page = client.get(f"{COLLECTION_PATH}/compare?os=mac&versus.os=mac")
    assert page.status_code == 400 and "no value in common" in extract_alerts(page)[0]
