"""Upload responses and the resulting counts, on both databases."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.common import (
    AUTH_HEADERS,
    JSON_LINES_HEADERS,
    MONTHLY,
    FakeClock,
    encode_batch,
    make_collection,
    make_report,
)
from support.servers import ALL_ATTRIBUTE_TYPES, PAST_SCHEDULE, dump_tables, wait_until

from aggregator.ingest import writer
from aggregator.web.service import get_aggregator
from client_sdk import protocol
from client_sdk.protocol import REPORTS_PATH

APP = make_collection()
YES = {"dark_mode": 1, "screen_reader": 0}
LONG = PAST_SCHEDULE | {"ends": "2040-12-31"}
ALL_TYPES = make_collection(ALL_ATTRIBUTE_TYPES, name="types", segments={"os": ["linux"]}, **LONG)
LINUX = {"os": "linux"}


def post_batch(client, reports):
    return client.post(REPORTS_PATH, data=encode_batch(reports), headers=JSON_LINES_HEADERS)


def get_report_count(client):
    result = client.get("/v1/collections", headers=AUTH_HEADERS).json["collections"]
    return sum(item["reports"] for item in result)


def make_typed_report(answers=None, **changes):
    return make_report(ALL_TYPES, answers or {"theme": "dark"}, segments=LINUX) | changes


def omit_key(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


REJECTED = {
    "malformed": [
        *("{", "null", "[]", "7", "[" * 100_000, '{"answers":' * 50_000, "x" * (1 << 20) + "x"),
        *(omit_key(make_report(APP), key) for key in make_report(APP)),
        *(
            make_report(APP, id=id)
            for id in ("", "0" * 31, "0" * 33, "g" * 32, "00 " * 10 + "00", 7)
        ),
        *(make_report(APP, YES | {"dark_mode": value}) for value in (True, 1.0, None, [1], {})),
        make_report(APP, device="1234"),
        make_report(APP, collection="\ud800"),
        make_report(APP) | {"segments": None},
    ],
    "unknown_collection": [
        make_report(APP, collection=name) for name in ("App", "", "\0", "x" * 9999)
    ],
    "unknown_revision": [
        *(make_report(APP, revision=text) for text in ("0" * 16, ALL_TYPES.revision, "\0")),
        make_typed_report(segments={"os": "Linux"}),
    ],
    "bad_period": [
        make_report(APP) | {"period": "2020-01"},
        *(
            make_typed_report(period=p)
            for p in ("once", "2020-1", "2020-13", "2019-12", "2041-01", "2020-W01")
        ),
    ],
    "period_not_over": [make_typed_report(period="2030-01"), make_typed_report(period="2040-12")],
    "bad_segments": [
        make_report(APP, segments=LINUX),
        omit_key(make_typed_report(), "segments"),
        *(make_typed_report(segments=s) for s in ({}, LINUX | {"user": "ann"})),
    ],
    "bad_answers": [
        *(make_report(APP, a) for a in ({}, {"dark_mode": 1}, YES | {"third": 1})),
        *(make_report(APP, YES | {"dark_mode": value}) for value in (2, -1, "1", 10**18)),
        *(make_typed_report({"theme": value}) for value in ("blue", "dark|light", 0, "")),
        *(
            make_typed_report({"rating": value})
            for value in (-1, ALL_TYPES.attributes["rating"].counter_count, "1")
        ),
        *(
            make_typed_report({"home": value})
            for value in (ALL_TYPES.attributes["home"].counter_count, "example.com")
        ),
        make_typed_report({"theme": "dark", "rating": 0}),
        make_typed_report({"dark": 1}),
    ],
}


def test_resent_report_is_counted_once(make_app, db):
    client, sent = make_app(APP, db=db).test_client(), make_report(APP, YES)
    first = client.post(REPORTS_PATH, json=sent)
    assert (first.status_code, first.json) == (
        200,
        {"accepted": 1, "duplicates": 0, "rejected": []},
    )
    stored = dump_tables(db)
    changed = sent | {"answers": {"dark_mode": 0, "screen_reader": 1}}
    for duplicate in (sent, changed, sent | {"id": sent["id"].upper()}):
        response = client.post(REPORTS_PATH, json=duplicate)
        assert response.json == {"accepted": 0, "duplicates": 1, "rejected": []}
        assert protocol.parse_response(response.status_code, response.data).is_final
    assert omit_key(dump_tables(db), "intake") == omit_key(stored, "intake")


def test_first_report_wins_for_duplicate_id_in_batch(make_app, db):
    client, first = make_app(APP, db=db).test_client(), make_report(APP, YES)
    response = post_batch(
        client, [first, first | {"answers": {"dark_mode": 0, "screen_reader": 1}}]
    )
    assert response.json == {"accepted": 1, "duplicates": 1, "rejected": []}
    rows = client.get("/v1/collections/app/estimates", headers=AUTH_HEADERS).json["estimates"]
    assert [row["estimate"] for row in rows] == [1, 0]


def test_concurrent_duplicates_are_accepted_once(make_app, db):
    app, reports = make_app(APP, db=db), [make_report(APP) for _ in range(200)]
    with ThreadPoolExecutor(8) as pool:
        responses = list(
            pool.map(lambda n: post_batch(app.test_client(), reports[n:]).json, range(16))
        )
    assert (
        sum(response["accepted"] for response in responses)
        == get_report_count(app.test_client())
        == 200
    )
    assert [r["accepted"] + r["duplicates"] for r in responses] == [200 - n for n in range(16)]


def test_every_rejection_code_has_test_cases():
    assert REJECTED.keys() == protocol.RETRYABLE_BY_CODE.keys()


@pytest.mark.parametrize("code", REJECTED)
def test_invalid_report_is_rejected_with_code(make_app, code):
    client = make_app(APP, ALL_TYPES).test_client()
    for invalid in REJECTED[code]:
        response = client.post(REPORTS_PATH, data=encode_batch([invalid]))
        [entry] = response.json["rejected"]
        assert (response.status_code, entry["line"], entry["code"]) == (422, 1, code), str(invalid)[
            :300
        ]
        assert 0 < len(entry["message"]) <= 300
        assert (
            protocol.parse_response(422, response.data).is_final
            is not protocol.RETRYABLE_BY_CODE[code]
        )
    assert get_report_count(client) == 0


def test_valid_reports_in_mixed_batch_are_counted(make_app, db):
    app = make_app(APP, ALL_TYPES, db=db)
    invalid = [(code, item) for code, cases in REJECTED.items() for item in cases]
    response = post_batch(
        app.test_client(), [line for _, item in invalid for line in (make_report(APP), item, "")]
    )
    assert (response.status_code, response.json["accepted"]) == (200, len(invalid))
    result = [(entry["line"], entry["code"]) for entry in response.json["rejected"]]
    assert result == [(3 * n + 2, code) for n, (code, _) in enumerate(invalid)]
    assert get_report_count(app.test_client()) == len(invalid)
    with get_aggregator(app).store.begin_transaction() as tx:
        outcomes = [row for name in ("", "app", "types") for row in tx.get_upload_outcomes(name)]
    assert sum(n for _, _, n in outcomes) == 2 * len(invalid)


def test_every_randomized_output_is_accepted(make_app, db):
    wide = ALL_ATTRIBUTE_TYPES | {"font": {"choices": [f"é{n}" for n in range(40)]}}
    sources = [
        make_collection(wide, name=f"e{epsilon}", epsilon=epsilon) for epsilon in (0.5, 9, 30)
    ]
    reports = [make_report(source) for source in sources for _ in range(200)]
    assert post_batch(make_app(*sources, db=db).test_client(), reports).json["accepted"] == 600


def test_period_is_accepted_as_soon_as_it_ends(make_app):
    monthly, clock = (
        make_collection(epsilon=1, budget=4, **MONTHLY),
        FakeClock("2027-01-31T23:59:59"),
    )
    client, sent = make_app(monthly, clock=clock).test_client(), make_report(monthly)
    assert client.post(REPORTS_PATH, json=sent).json["rejected"][0]["code"] == "period_not_over"
    clock.set("2027-02-01")
    assert client.post(REPORTS_PATH, json=sent).json["accepted"] == 1


def test_body_format_variations_are_accepted(make_app):
    client = make_app(APP).test_client()
    assert (
        client.post(REPORTS_PATH, data=json.dumps(make_report(APP), indent=2)).json["accepted"] == 1
    )
    body = "".join(json.dumps(make_report(APP)) + "\r\n" for _ in range(3))
    headers = {"Content-Type": "Application/X-NDJSON; charset=utf-8"}
    assert client.post(REPORTS_PATH, data=body, headers=headers).json["accepted"] == 3
    assert (
        protocol.JSON_LINES_MEDIA_TYPE
        in client.post(REPORTS_PATH, data=body).json["rejected"][0]["message"]
    )
    for invalid_body in (b"\n \n", b"\xff\xfe", b'{"id": "\xff"}'):
        assert (
            client.post(REPORTS_PATH, data=invalid_body, headers=JSON_LINES_HEADERS).status_code
            == 422
        )


def test_batch_size_limit_is_exact(make_app, db):
    client, template = make_app(APP, db=db).test_client(), make_report(APP)
    reports = [template | {"id": f"{n:032x}"} for n in range(protocol.MAX_REPORTS_PER_REQUEST + 1)]
    assert post_batch(client, reports).status_code == 413
    assert post_batch(client, [""] * 30_000).status_code == 413
    assert (
        post_batch(client, [*reports[1:], ""]).json["accepted"]
        == get_report_count(client)
        == 10_000
    )


def test_unterminated_chunked_body_returns_411(make_app):
    chunked = {"Transfer-Encoding": "chunked"}  # With no wsgi.input_terminated.
    response = (
        make_app(APP).test_client().post(REPORTS_PATH, json=make_report(APP), headers=chunked)
    )
    assert response.status_code == 411


def test_queue_overflow_returns_503(make_app, monkeypatch):
    monkeypatch.setattr(writer, "MAX_QUEUED_UPLOADS", 3)
    is_blocked, resume = threading.Event(), threading.Event()

    def slow_clock():
        if threading.current_thread().name == "writer":
            is_blocked.set()
            resume.wait(60)
        return 2e9

    app, responses = make_app(APP, clock=slow_clock), []
    uploads = get_aggregator(app).uploads
    for _ in range(4):
        body = encode_batch([make_report(APP)]).encode()
        uploads.submit_upload(
            uploads.routes["reports"], {}, "127.0.0.1", {}, body, responses.append
        )
        assert is_blocked.wait(60)
    refused = app.test_client().post(REPORTS_PATH, json=make_report(APP))
    assert (refused.status_code, refused.headers["Retry-After"], responses) == (503, "30", [])
    resume.set()
    wait_until(lambda: len(responses) == 4)
    assert get_report_count(app.test_client()) == 4


def test_writer_restarts_after_idle_timeout(make_app, monkeypatch):
    monkeypatch.setattr(writer, "_IDLE_TIMEOUT_SECONDS", 0)
    client = make_app(APP).test_client()
    assert [post_batch(client, [make_report(APP)]).json["accepted"] for _ in range(30)] == [1] * 30


def test_report_may_carry_segment_value_of_later_revision(make_app, db):
    old, new = (
        make_collection(segments={"version": v}, **PAST_SCHEDULE) for v in (["1.0"], ["1.0", "1.1"])
    )
    upgraded_report = make_report(old) | {"segments": {"version": "1.1"}}
    client = make_app(old, db=db).test_client()
    [rejection] = post_batch(client, [upgraded_report]).json["rejected"]
    assert (rejection["code"], rejection["retry"]) == ("unknown_revision", True)
    make_app(new, db=db)
    assert post_batch(client, [upgraded_report]).json["accepted"] == 1
    rows = client.get("/v1/collections/app/estimates?by=version", headers=AUTH_HEADERS).json[
        "estimates"
    ]
    assert {(row["version"], row["reports"]) for row in rows} == {("1.1", 1)}


def test_unlisted_segment_value_is_final_in_once_collection(make_app):
    source = make_collection(segments={"os": ["linux"]})
    response = post_batch(
        make_app(source).test_client(), [make_report(source) | {"segments": {"os": "bsd"}}]
    )
    assert response.json["rejected"][0]["code"] == "bad_segments"
