"""Captions, row order and counts: each page states what its estimates cover."""

import html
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
    find_row,
    make_client,
    make_yes_no_reports,
)
from support.leader import JANUARY_TIMESTAMP, ManualLeader, make_uploads, run_local_helper

from client_sdk import protocol


def test_segment_table_lists_every_version_in_version_order(make_app):
    versions = [f"1.{minor}" for minor in range(14)]
    collection = make_collection(["failed"], **LOW_NOISE_SETTINGS, segments={"version": versions})
    reports = []
    for minor, version in enumerate(versions):
        reports += make_yes_no_reports(collection, 0, 40 - minor, segments={"version": version})
    page = make_client(make_app(collection), reports).get(f"{COLLECTION_PATH}/attributes/failed")
    assert [row.split()[0] for row in extract_rows(page)] == versions


def test_segment_captions_distinguish_runs_from_devices(make_app):
    attributes = {"failed": {"description": "Failed", "keep": "random"}, "dark": "Dark"}
    collection = make_collection(attributes, **LOW_NOISE_SETTINGS, segments={"version": ["1.3"]})
    client = make_client(
        make_app(collection), make_yes_no_reports(collection, 50, 50, segments={"version": "1.3"})
    )
    for name, caption in (("failed", "Runs on"), ("dark", "Devices that ended the period on")):
        path = f"{COLLECTION_PATH}/attributes/{name}"
        assert f"{caption} each version" in extract_text(client.get(path).text)
        assert f"{caption} 1.3" in extract_text(client.get(f"{path}?version=1.3").text)
        assert f"{caption} 1.3" in extract_text(client.get("/?version=1.3").text)


@pytest.mark.slow
def test_candidate_pages_list_each_candidate_once(make_app):
    candidates = [f"site{number}" for number in range(500)]
    collection = make_collection({"home": {"text": True, "candidates": candidates}}, epsilon=4)
    reports = [
        make_report(collection, encode_true_answers(collection, {"home": f"site{index % 3}"}))
        for index in range(900)
    ]
    client, url, listed = (
        make_client(make_app(collection), reports),
        f"{COLLECTION_PATH}/attributes/home",
        [],
    )
    while url:
        page = client.get(url)
        listed += [row.split()[0] for row in extract_rows(page)]
        next_link = re.search(r'rel="next" href="(.*?)#', page.text)
        url = next_link and html.unescape(next_link[1])
    assert sorted(listed) == sorted(candidates)


def test_crosstab_of_per_run_attributes_is_not_a_share_of_devices(make_app):
    collection = make_collection({name: {"keep": "random"} for name in "ab"}, **LOW_NOISE_SETTINGS)
    text = extract_text(
        make_client(make_app(collection), make_yes_no_reports(collection, 99, 99))
        .get(f"{COLLECTION_PATH}/crosstab")
        .text
    )
    assert "Share of all devices" not in text and "Among devices" not in text
    assert re.search("Among (pairs of )?runs", text)


def test_yes_no_caption_names_only_periods_that_asked_the_attribute(make_app):
    old, new = (
        make_collection(["kept"], **LOW_NOISE_SETTINGS),
        make_collection(["kept", "added"], **LOW_NOISE_SETTINGS),
    )
    reports = (
        make_yes_no_reports(old, 50, 50, 0)
        + make_yes_no_reports(new, 50, 50, 1)
        + make_yes_no_reports(new, 50, 50, 2)
    )
    client = make_client(make_app(old, new), reports)
    assert find_row(client.get("/"), "Has added").startswith("Has added 2027-02 to 2027-03 50.0%")
    assert find_row(client.get("/"), "Has kept").startswith("Has kept 50.0%")
    assert "is true, 2027-02 to 2027-03" in extract_text(client.get("/?attributes=added").text)


def test_privacy_page_describes_the_served_revision_after_a_rollback(make_app):
    released, draft = (
        make_collection(["a"], **LOW_NOISE_SETTINGS),
        make_collection(["a", "draft"], **LOW_NOISE_SETTINGS),
    )
    for collection in (released, draft, released):
        client = make_client(make_app(collection))
    assert "Has draft" not in client.get(f"{COLLECTION_PATH}/privacy").text


def test_overview_flags_more_reports_than_headcounts(make_app):
    collection = make_collection(["a"], **LOW_NOISE_SETTINGS, headcount=True)
    headcounts = [
        protocol.build_headcount_request(collection, 0, {}).body.decode() for _ in range(3)
    ]
    page = make_client(
        make_app(collection), make_yes_no_reports(collection, 150, 150) + headcounts
    ).get("/")
    assert "more reports than headcounts in 2027-01" in page.text
    assert "undercounted" in find_row(page, "2027-01") and "100%" not in find_row(page, "2027-01")


def test_comparison_gives_no_verdict_on_rows_changed_by_a_longer_list(make_app):
    old, new = (
        make_collection({"pick": {"choices": choices}}, **LOW_NOISE_SETTINGS | {"epsilon": 12})
        for choices in (["a"], ["a", "b"])
    )
    reports = [make_report(old, {"pick": value}, 0) for value in ["a", "other"] * 200]
    reports += [make_report(new, {"pick": value}, 1) for value in ["a", "b"] * 200]
    page = make_client(make_app(old, new), reports).get(f"{COLLECTION_PATH}/compare")
    assert "No clear change" in page.text
    assert find_row(page, "pick: other") == "pick: other not comparable"


def test_comparison_headline_says_when_most_rows_have_too_few_reports(make_app):
    collection = make_collection(
        16, **LOW_NOISE_SETTINGS | {"epsilon": 2}, segments={"os": ["linux"]}
    )
    reports = [make_report(collection, None, index % 2, {"os": "linux"}) for index in range(200)]
    page = make_client(make_app(collection), reports).get(f"{COLLECTION_PATH}/compare")
    assert "Too few reports to tell" in page.text and "No clear change" not in page.text


def test_comparison_is_provisional_if_any_row_is(make_app):
    """The clearest change is a segment's, which is final once its headcounts are in."""
    collection = make_collection(
        ["a"], **LOW_NOISE_SETTINGS, headcount=True, segments={"os": ["linux"]}
    )
    messages = []
    for period, os in enumerate(("linux", "other")):
        messages += make_yes_no_reports(collection, 50, 50, period, {"os": os})
        messages += [
            protocol.build_headcount_request(collection, period, {"os": os}).body.decode()
            for _ in range(300)
        ]
    page = make_client(make_app(collection, clock=FakeClock("2027-03-02")), messages).get(
        f"{COLLECTION_PATH}/compare"
    )
    assert extract_rows(page)[0].startswith("os: ") and "clear changes provisional" in extract_text(
        page.text
    )


@pytest.mark.slow
def test_pages_count_rejected_and_pooled_reports(make_app, tmp_path):
    with run_local_helper(tmp_path / "helper.db") as helper:
        settings = make_dap_collection(
            2, helper.url, **MONTHLY, segments={"os": ["mac", "bsd"]}
        ).to_dict()
        collection = make_collection(
            **settings | {"helper": settings["helper"] | {"split": ["os"]}}
        )
        app = make_app(
            collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN, clock=FakeClock("2027-04-01")
        )
        leader, client = ManualLeader(app), make_client(app)
        for os in ("mac", "bsd"):
            leader.upload(
                make_uploads(collection, 60, timestamp=JANUARY_TIMESTAMP, segments={"os": os})
            )
        leader.upload(make_uploads(collection, 30, [5, 0], JANUARY_TIMESTAMP, {"os": "bsd"}))
        leader.collect()
        page = client.get(f"{COLLECTION_PATH}/health")
    health = extract_text(page.text)
    assert "Day Queued Duplicate Rejected 2027-04-01 150 0 30" in health
    assert "too few for a batch of their own" in extract_text(
        client.get(f"{COLLECTION_PATH}/attributes/a000").text
    )
    assert "Accepted 120 " in health and "Rejected 30 " in health
    assert "Reports 0 aggregated; 60 pooled" in extract_text(client.get("/?os=mac").text)
