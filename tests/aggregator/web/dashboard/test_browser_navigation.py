"""Links, forms and downloads, in both headless Chromium and Firefox."""

import random
from datetime import date

import pytest
from support.browsers import serve_app
from support.common import MONTHLY, TOKEN, FakeClock, make_collection, make_report, write_toml
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection
from support.dashboard import (
    COLLECTION_PATH,
    LOW_NOISE_SETTINGS,
    RELEASE_COLLECTION,
    encode_true_answers,
    make_client,
    make_headcounts,
)
from support.leader import ManualLeader, make_uploads, run_local_helper
from support.publish import PublishDatabase
from support.servers import wait_until
from werkzeug.exceptions import NotFound
from werkzeug.middleware.shared_data import SharedDataMiddleware

from aggregator import create_app
from client_sdk import protocol

pytestmark = pytest.mark.slow


def test_current_month_can_be_selected_and_links_keep_their_estimate(user):
    assert "75.0%" in user.wait_for_text("#cards tr", "1.3")
    user.click("#cards th a", "1.3")
    user.wait_for_text("#selected .headline", "75.0%")
    user.wait_for_text("#selected p", "Over 2027-01 to 2027-04: 18.8%")
    user.click(".menu", "All time")
    user.wait_for_text("#menu-periods select", "2027-04")
    user.click("#menu-periods a", "Latest month")
    user.wait_for_url("from=2027-04&to=2027-04")
    assert "75.0%" in user.wait_for_text("#values tr", "1.3")


def test_devices_download_keeps_a_non_latin_filter_in_its_name(user, release_url, tmp_path):
    user.page.goto(f"{release_url}/?language=中文")
    user.click("#devices summary")
    user.click("a", "Download this table")
    path = tmp_path / "app-devices-language-中文.csv"
    # Playwright delivers the download event only during a call.
    wait_until(lambda: user.is_visible("body") and path.exists())


def test_failed_download_leaves_the_url(user, release_url):
    user.page.goto(f"{release_url}/?from=2027-03&to=2027-01&format=csv")
    user.wait_for_url("/?from=2027-03&to=2027-01")


def test_candidates_survive_a_long_paste_and_cleared_filters(user, base_url):
    """Without a `maxlength`, the body would exceed the server's limit and get a 413."""
    query = f"os=other&candidates=x.org&token={TOKEN}"
    user.page.goto(f"{base_url}{COLLECTION_PATH}/attributes/home?{query}")
    user.click("a", "Clear the filters")
    user.wait_for_text("#values tr", "x.org")
    user.click("textarea")
    user.page.evaluate("document.execCommand('insertText', false, '語'.repeat(8000))")
    user.click("button", "Count them")
    user.wait_for_text("[role=alert]", "Enter fewer candidates")


def test_two_servers_on_one_host_keep_separate_sessions(user, release_url, tmp_path):
    with serve_app(create_app(make_collection(), tmp_path / "db", "other")) as other_url:
        for url in (f"{other_url}/?token=other", release_url, other_url):
            user.page.goto(url)
            assert user.wait_for_text("h1") == "Overview"
        user.page.goto("about:blank")


def test_health_counts_retries_and_wrong_names_once(user, make_app):
    app = make_app(collection := make_collection())
    reports = [make_report(collection, revision="0" * 16), make_report(make_collection(name="ap"))]
    for report in reports * 3:
        make_client(app).post(protocol.REPORTS_PATH, json=report)
    with serve_app(app) as url:
        user.page.goto(f"{url}{COLLECTION_PATH}/health?token={TOKEN}")
        assert user.wait_for_text(".stats div", "Rejected") == "Rejected21 under no served name"
        assert "not served" in user.wait_for_text("#revisions tr", "0" * 16)
        user.page.goto("about:blank")


def test_csv_spelling_of_a_value_selects_its_row(user, release_url):
    user.page.goto(f"{release_url}{COLLECTION_PATH}/attributes/failed?value=true")
    user.wait_for_text("#selected .headline", "16.7%")


def test_dap_pages_explain_waiting_reports_pooling_and_missing_filters(user, make_app, tmp_path):
    with run_local_helper(tmp_path / "helper.db") as helper:
        collection = make_dap_collection(
            1,
            helper.url,
            helper_options={"split": ["os"]},
            segments={"os": ["mac", "bsd"], "plan": ["pro"]},
            **MONTHLY,
        )
        clock = FakeClock("2027-03-10")
        app = make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN, clock=clock)
        leader = ManualLeader(app)

        def upload_reports(period, os):
            timestamp, segments = (
                collection.schedule.get_timestamp(period),
                {"os": os, "plan": "pro"},
            )
            leader.upload(make_uploads(collection, 60, timestamp=timestamp, segments=segments))

        upload_reports(0, "mac")
        upload_reports(0, "bsd")
        leader.collect()
        upload_reports(1, "mac")
    with serve_app(app) as url:
        user.page.goto(f"{url}/?token={TOKEN}")
        user.wait_for_text("#waiting", "closes on 2027-04-01")
        user.click(".menu", "no filter")
        user.wait_for_text("#menu-of-plan", 'add "plan" to split')
        user.page.goto(f"{url}{COLLECTION_PATH}/attributes/a000")
        user.wait_for_text("p", "too few for a batch of their own")
        user.page.goto("about:blank")


def test_public_chart_labels_versions_before_the_top_six(user, tmp_path):
    versions = [f"1.{minor}" for minor in range(8)]
    collection = make_collection(1, **LOW_NOISE_SETTINGS, segments={"version": versions})
    database = PublishDatabase(tmp_path / "db", collection)
    for period, current in enumerate([versions[:1], versions[1:2], versions[2:]]):
        messages = [({"version": version}, [0]) for version in current] * 300
        database.add_messages(collection, messages, period)
    database.publish(tmp_path / "site", date(2027, 5, 2), epsilon=20)
    with serve_app(SharedDataMiddleware(NotFound(), {"/": str(tmp_path / "site")})) as url:
        user.page.goto(f"{url}/index.html")
        user.wait_for_text("#opening", "opt-in")
        for version in versions[:2]:
            user.wait_for_text(".layer-label", version)
            fill = user.evaluate_on(".layer", "getComputedStyle(e).fill", version)
            assert fill != user.evaluate_on(".track", "getComputedStyle(e).fill")
        user.page.goto("about:blank")


def test_releases_page_links_to_the_comparison(user):
    user.click(".tabs a", "Releases")
    user.wait_for_text(".finding h2", "1.2: “A run failed” is higher than in 1.1")
    user.click("#releases a", "Compare with 1.1")
    assert "+35.0 pts" in user.wait_for_text("#changes tr", "A run failed")


def test_empty_page_names_the_served_file(user, make_app, tmp_path):
    with serve_app(make_app(write_toml(tmp_path / "usage.toml", make_collection()))) as url:
        user.page.goto(f"{url}/?token={TOKEN}")
        user.wait_for_text("#connection-test", "twocoins check usage.toml")
        user.wait_for_text("#snippet", "with_name('usage.toml')")
        user.page.goto("about:blank")


def test_health_chart_shows_headcounts_without_reports(user, make_app):
    app = make_app(RELEASE_COLLECTION, clock=FakeClock("2027-01-15"))
    make_client(
        app, make_headcounts(RELEASE_COLLECTION, 30, 0, {"version": "1.0", "language": "中文"})
    )
    with serve_app(app) as url:
        user.page.goto(f"{url}{COLLECTION_PATH}/health?token={TOKEN}")
        bar, chart = user.get_box(".chart rect.headcount"), user.get_box(".chart svg")
        assert bar["width"] > 1 and bar["height"] > chart["height"] / 2
        fill = user.evaluate_on(".chart rect.headcount", "getComputedStyle(e).fill")
        assert fill != user.evaluate_on(".card", "getComputedStyle(e).backgroundColor")
        user.page.goto("about:blank")


def test_sparse_candidate_never_stands_out_and_survives_pooling(user, make_app):
    """January's four reports make `a` significant, but too imprecise to show."""
    collection = make_collection({"home": {"text": True}}, **LOW_NOISE_SETTINGS)
    salt_generator, app = random.Random(1), make_app(collection)
    for period, texts in enumerate(["aaaa", "aaab" * 20]):
        answers = [encode_true_answers(collection, {"home": t}, salt_generator) for t in texts]
        make_client(app, [make_report(collection, answer, period) for answer in answers])
    with serve_app(app) as url:
        user.page.goto(f"{url}{COLLECTION_PATH}/attributes/home?to=2027-01&token={TOKEN}")
        user.click("textarea")
        user.page.evaluate("document.execCommand('insertText', false, 'a')")
        user.click("button", "Count them")
        user.wait_for_text("#sparse")
        assert "stands out" not in user.wait_for_text("#values tbody tr", "too few reports")
        user.click("#sparse a", "Pool all months")
        assert "too few" not in user.wait_for_text("#values tbody tr", "stands out")
        assert user.evaluate_on("textarea", "e.value") == "a"
        user.page.goto("about:blank")
