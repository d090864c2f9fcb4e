"""The Health page, in local mode and DAP mode."""

import pytest
from support.common import (
    JSON_LINES_HEADERS,
    MONTHLY,
    FakeClock,
    encode_batch,
    make_collection,
    make_report,
)
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection
from support.dashboard import (
    COLLECTION_PATH,
    LOW_NOISE_SETTINGS,
    PAGE_PATHS,
    extract_alerts,
    extract_percentage,
    extract_text,
    extract_urls,
    find_row,
    make_client,
)
from support.leader import ManualLeader, make_uploads, run_local_helper

from aggregator.errors import InputError
from aggregator.web.dashboard.health import REJECTION_DESCRIPTIONS
from client_sdk import protocol

HEALTH_PATH = f"{COLLECTION_PATH}/health"


def test_health_counts_each_outcome(make_app):
    collection = make_collection()
    client, valid_report = make_client(make_app(collection)), make_report(collection)
    client.post(protocol.REPORTS_PATH, json=make_report(collection, revision="0" * 16))
    assert "all were rejected" in client.get("/").text
    body = encode_batch(
        [valid_report, valid_report, valid_report, make_report(collection, {}), "junk"]
    )
    client.post(protocol.REPORTS_PATH, data=body, headers=JSON_LINES_HEADERS)
    page = client.get(HEALTH_PATH)
    assert find_row(page, "2030-01-01") == "2030-01-01 1 2 3"
    for code in ("unknown_revision", "bad_answers", "malformed"):
        assert find_row(page, code) == f"{code} {REJECTION_DESCRIPTIONS[code]} 2030-01-01 1"
    assert REJECTION_DESCRIPTIONS.keys() >= protocol.RETRYABLE_BY_CODE.keys()


def test_health_does_not_count_headcounts_as_rejected(make_app):
    collection = make_collection(**LOW_NOISE_SETTINGS, headcount=True)
    client = make_client(
        make_app(collection), [protocol.build_headcount_request(collection, 0, {}).body.decode()]
    )
    assert (
        "Headcounts 1 " in (text := extract_text(client.get(HEALTH_PATH).text))
        and "Rejected 0 " in text
    )
    assert '<rect class="headcount"' in client.get(HEALTH_PATH).text


def test_health_lists_unknown_collection_names(make_app):
    client = make_client(make_app(make_collection()))
    client.post(protocol.REPORTS_PATH, json=make_report(make_collection(name="ap")))
    assert "under another name, such as ap ." in extract_text(client.get("/").text)
    text = extract_text(client.get(HEALTH_PATH).text)
    assert "not served here: ap (1," in text and "Rejected 1 1 under no served name" in text


def test_health_shows_rate_limiting_and_proxy_misconfiguration(make_app):
    collection, clock = make_collection(), FakeClock("2030-01-01")
    app = make_app(collection, rate_limit=1, clock=clock)
    device, proxied = app.test_client(), {"X-Forwarded-For": "203.0.113.9"}
    responses = [
        device.post(protocol.REPORTS_PATH, json=make_report(collection), headers=proxied)
        for _ in range(3)
    ]
    assert [response.status_code for response in responses] == [200, 429, 429]
    client = make_client(app)
    page = client.get(HEALTH_PATH)
    assert find_row(page, "HTTP 429").endswith("2030-01-01 2") and "Refused 2 " in extract_text(
        page.text
    )
    assert (
        "The proxy is misconfigured" in extract_alerts(page)[0] and "--trusted-proxies" in page.text
    )
    clock.set("2030-01-09")
    assert extract_alerts(client.get(HEALTH_PATH)) == []


@pytest.fixture
def helper(tmp_path):
    with run_local_helper(tmp_path / "helper.db") as server:
        yield server


@pytest.mark.slow
def test_pages_show_each_stage_of_aggregation(make_app, helper):
    segments = {"os": ["linux", "mac", "bsd"], "plan": ["pro"]}
    collection = make_dap_collection(
        2, helper.url, **MONTHLY | {"budget": 1000}, segments=segments
    ).to_dict()
    collection = make_collection(
        **collection | {"helper": collection["helper"] | {"split": ["os"]}}
    )
    app = make_app(
        collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN, clock=FakeClock("2027-04-01")
    )
    leader, client = ManualLeader(app), make_client(app)

    def upload(count, os, vector):
        january = int(FakeClock("2027-01-01")())
        leader.upload(make_uploads(collection, count, vector, january, {"os": os, "plan": "pro"}))

    upload(300, "linux", [1, 0])
    upload(300, "mac", [0, 0])
    text = extract_text(client.get("/").text)
    assert "600 waiting" in text and "No answers are aggregated yet" in text
    assert "for 2027-01 that is due on 2027-03-04" in text
    assert "Helper not contacted yet" in extract_text(client.get(HEALTH_PATH).text)

    helper.app = lambda _, start: start("503 Service Unavailable", []) and []
    leader.collect()
    assert "Aggregation is blocked, and 600 reports wait" in extract_alerts(client.get("/"))[0]
    assert "503" in extract_alerts(client.get(HEALTH_PATH))[0]

    helper.app = helper.real_app
    leader.collect()
    upload(5, "mac", [0, 0])
    page = client.get(HEALTH_PATH)
    assert extract_alerts(
        page
    ) == [] and "Helper reachable last responded on 2027-04-01" in extract_text(page.text)
    assert find_row(page, "2027-01") == "2027-01 600 0 5 0 2"
    overview = client.get("/")
    assert "0 waiting, 5 too late" in overview.text
    assert 45 < extract_percentage(find_row(overview, "Has a000")) < 55
    assert (
        extract_percentage(find_row(client.get(f"{COLLECTION_PATH}/attributes/a000"), "linux")) > 90
    )

    # No link leads to a query that the batches cannot answer.
    assert not any(
        "crosstab" in url or "plan=" in url or "=plan" in url for url in extract_urls(overview)
    )
    assert 'add "plan" to split' in extract_text(overview.text)
    assert "only totals are known" in client.get(f"{COLLECTION_PATH}/crosstab").text
    assert "plan" in extract_alerts(client.get("/?plan=pro"))[0]
    assert {
        client.get(COLLECTION_PATH + page_path).status_code for page_path in PAGE_PATHS[:5]
    } == {200}
    trust = extract_text(client.get(f"{COLLECTION_PATH}/privacy").text)
    assert (
        "Either you or Example" in trust
        and "either server is honest ε = 1000 10% to near certainty" in trust
    )


@pytest.mark.slow
def test_dap_once_collection_renders_every_page(make_app, helper):
    collection = make_dap_collection(
        {"a": "A", "b": {"buckets": [1]}}, helper.url, segments={"os": ["x"]}
    )
    app = make_app(collection, keys=LEADER_KEY, helper_token=HELPER_TOKEN)
    leader, client = ManualLeader(app), make_client(app)
    leader.upload(make_uploads(collection, 120, segments={"os": "x"}))
    for is_aggregated in (False, True):
        assert ("No answers are aggregated yet" in client.get("/").text) != is_aggregated
        paths = (*PAGE_PATHS[:5], "/attributes/a", "/attributes/b", "/attributes/os")
        assert {client.get(COLLECTION_PATH + page_path).status_code for page_path in paths} == {200}
        leader.collect()


def test_advice_for_an_unknown_revision_is_safe_to_follow(make_app):
    """A second server on the same database registers a compatible file, and refuses another."""
    served = make_collection(["a"], **LOW_NOISE_SETTINGS)
    compatible = make_collection(["a", "b"], **LOW_NOISE_SETTINGS)
    incompatible = make_collection(["a"], **LOW_NOISE_SETTINGS | {"period": "week"})
    client, report = make_client(make_app(served), [make_report(served)]), make_report(compatible)
    client.post(protocol.REPORTS_PATH, json=report)
    assert "not served" in find_row(client.get(HEALTH_PATH), compatible.revision)
    with pytest.raises(InputError):
        make_app(served, incompatible)
    make_app(served, compatible)
    assert client.post(protocol.REPORTS_PATH, json=report).json["accepted"] == 1
    assert "not served" not in find_row(client.get(HEALTH_PATH), compatible.revision)
