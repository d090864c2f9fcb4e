"""The leader's upload route, its HPKE configuration route, and its start-up validation."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.common import AUTH_HEADERS, MONTHLY, FakeClock, make_collection, make_report
from support.dap import HELPER_TOKEN, LEADER_KEY, make_dap_collection
from support.leader import JANUARY_TIMESTAMP, make_uploads

from aggregator.dap import auth_token, keys, messages
from aggregator.errors import InputError
from aggregator.leader.leader import LeaderSecrets
from client_sdk import protocol, reporting
from client_sdk.dap.codec import encode_base64url
from client_sdk.dap.messages import DapReport

FEBRUARY_TIMESTAMP = JANUARY_TIMESTAMP + 31 * 86_400
COLLECTION = make_dap_collection(2, **MONTHLY, segments={"os": ["linux", "a/../é 5%"]})
UPLOAD_PATH = f"/tasks/{encode_base64url(COLLECTION.task.id)}/reports"
PREFIX = f"/v1/dap/{COLLECTION.revision}"


@pytest.fixture
def aggregator(make_leader):
    return make_leader(COLLECTION, clock=FakeClock("2027-02-10"))


def count_reports_by_cell(aggregator):
    with aggregator.store.begin_transaction() as tx:
        counts = tx.get_report_counts("app")
    return {(c.revision, c.period, json.loads(c.segments)["os"]): n for c, n in counts.items()}


@pytest.mark.parametrize("system", COLLECTION.segments["os"])
def test_sdk_report_is_accepted_then_duplicate(aggregator, system):
    message = reporting.build_report(COLLECTION, COLLECTION.encode_values({})[0], 0, {"os": system})
    for accepted in (1, 0):
        response = aggregator.client.put(message.path, data=message.body)
        assert response.json == {"accepted": accepted, "duplicates": 1 - accepted, "rejected": []}
        assert response.status_code == 201 and protocol.parse_response(201, response.data).is_final
        assert response.headers["Access-Control-Allow-Origin"] == "*"
    assert count_reports_by_cell(aggregator) == {(COLLECTION.revision, "2027-01", system): 1}
    assert aggregator.get_progress() == (0, 1, 0, 0)


def test_duplicate_id_in_one_commit_is_queued_once(make_leader, db):
    aggregator = make_leader(COLLECTION, db=db)
    aggregator.upload(make_uploads(COLLECTION, 20, timestamp=JANUARY_TIMESTAMP) * 3)
    assert aggregator.get_progress() == (0, 20, 0, 0)


def test_upload_without_prefix_gets_newest_revision_and_other_segments(make_leader):
    later = make_dap_collection(2, **MONTHLY, segments={"os": ["linux", "a/../é 5%", "bsd"]})
    aggregator = make_leader(COLLECTION, later)
    [(_, first), (_, second)] = make_uploads(later, 2, timestamp=JANUARY_TIMESTAMP + 86_400 * 30)
    assert (
        aggregator.put(UPLOAD_PATH, first)
        == aggregator.put(PREFIX + UPLOAD_PATH, second)
        == "accepted"
    )
    assert count_reports_by_cell(aggregator) == {
        (each.revision, "2027-01", "other"): 1 for each in (COLLECTION, later)
    }


def make_mutator(field, **changes):
    return lambda report: report._replace(
        **{field: getattr(report, field)._replace(**changes)}
    ).encode()


@pytest.mark.parametrize(
    ("path", "encode", "expected_error"),
    [
        (UPLOAD_PATH, lambda report: b"{}", "invalidMessage"),
        (UPLOAD_PATH, lambda report: report.encode()[:-1], "invalidMessage"),
        (UPLOAD_PATH, make_mutator("header", public_share=b""), "invalidMessage"),
        (UPLOAD_PATH, make_mutator("leader_share", payload=bytes(60_000)), "invalidMessage"),
        (UPLOAD_PATH, make_mutator("helper_share", enc=bytes(33)), "invalidMessage"),
        (UPLOAD_PATH, make_mutator("leader_share", config_id=200), "outdatedConfig"),
        (UPLOAD_PATH, make_mutator("helper_share", config_id=200), "outdatedConfig"),
        (UPLOAD_PATH, make_mutator("header", time=0), "reportRejected"),
        (UPLOAD_PATH, make_mutator("header", time=FEBRUARY_TIMESTAMP), "reportTooEarly"),
        (UPLOAD_PATH, make_mutator("header", time=2**64 - 1), "reportTooEarly"),
        ("/tasks/AAAA/reports", DapReport.encode, "unrecognizedTask"),
        (f"/v1/dap/0123456789abcdef{UPLOAD_PATH}", DapReport.encode, "unrecognizedTask"),
        (f"{PREFIX}/os=amiga{UPLOAD_PATH}", DapReport.encode, "unrecognizedTask"),
        (f"{PREFIX}/cpu=arm{UPLOAD_PATH}", DapReport.encode, "reportRejected"),
        (f"{PREFIX}/os{UPLOAD_PATH}", DapReport.encode, "invalidMessage"),
    ],
)
def test_invalid_report_gets_dap_problem_and_is_not_stored(
    aggregator, path, encode, expected_error
):
    [(_, body)] = make_uploads(COLLECTION, 1, timestamp=JANUARY_TIMESTAMP)
    assert aggregator.put(path, encode(DapReport.decode(body))) == expected_error
    assert aggregator.list_periods() == []
    with aggregator.store.begin_transaction() as tx:
        [(_, outcome, count)] = tx.get_upload_outcomes("app") + tx.get_upload_outcomes("")
    assert outcome != "accepted" and count == 1


def test_mutated_upload_gets_acknowledgement_or_dap_problem(aggregator):
    [(path, body)] = make_uploads(COLLECTION, 1, timestamp=JANUARY_TIMESTAMP)

    @given(st.integers(0, 110), st.integers(0, 4), st.binary(max_size=4), st.text("/=%os.2F"))
    def check_upload(offset, deleted_size, inserted, path_text):
        aggregator.put(path, body[:offset] + inserted + body[offset + deleted_size :])
        aggregator.put(f"{PREFIX}/o{path_text.replace('//', '/o')}s{UPLOAD_PATH}", body)

    check_upload()


@pytest.mark.slow
def test_longest_report_is_accepted_and_longer_body_refused(make_leader):
    collection = make_dap_collection(
        {name: {"description": name, "choices": [f"c{n}" for n in range(1023)]} for name in "ab"}
    )
    aggregator = make_leader(collection)
    [(path, body)] = make_uploads(collection, 1)
    assert (collection.task.length, aggregator.put(path, body)) == (2048, "accepted")
    assert aggregator.client.put(path, data=bytes(70_000)).status_code == 413


def test_upload_rate_limit(make_leader):
    client = make_leader(COLLECTION, rate_limit=2).client
    remote_client = {"REMOTE_ADDR": "192.0.2.1"}
    reports = make_uploads(COLLECTION, 3, timestamp=JANUARY_TIMESTAMP)
    responses = [client.put(path, data=body, environ_base=remote_client) for path, body in reports]
    assert [response.status_code for response in responses] == [201, 201, 429]


def test_json_report_is_rejected_and_headcount_accepted(make_leader):
    collection = make_dap_collection(2, **MONTHLY, headcount=True)
    client = make_leader(collection).client
    [rejection] = client.post(protocol.REPORTS_PATH, json=make_report(collection)).json["rejected"]
    assert (rejection["code"], rejection["retry"]) == ("bad_answers", False)
    assert client.post(
        protocol.REPORTS_PATH, data=protocol.build_headcount_request(collection, 0, {}).body
    ).json["accepted"]


def test_hpke_config_returns_task_key(make_leader):
    key = keys.generate_key()
    other = make_dap_collection(2, name="other", key=key.public)
    client = make_leader(COLLECTION, other, keys=[LEADER_KEY, key]).client
    for path, expected in [
        (f"/hpke_config?task_id={encode_base64url(other.task.id)}", key),
        (f"/hpke_config?task_id={encode_base64url(COLLECTION.task.id)}", LEADER_KEY),
        (f"{PREFIX}/os=linux/hpke_config", LEADER_KEY),
    ]:
        response = client.get(path)
        assert response.data == b"\0\x29" + expected.config.encode()
        assert response.mimetype == messages.HPKE_CONFIG_LIST_MEDIA_TYPE
    assert client.get("/hpke_config").json["type"].endswith(":missingTaskID")
    assert client.get("/hpke_config?task_id=AAAA").json["type"].endswith(":unrecognizedTask")


def test_startup_validates_key_and_token_before_creating_database(make_app, tmp_path):
    for options, expected_error in [
        ({"helper_token": HELPER_TOKEN}, f"pass --key .* {COLLECTION.key}"),
        ({"helper_token": HELPER_TOKEN, "keys": keys.generate_key()}, "pass --key"),
        ({"keys": LEADER_KEY}, auth_token.TOKEN_VARIABLE),
    ]:
        with pytest.raises(InputError, match=expected_error):
            make_app(COLLECTION, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("url", ["http://h.invalid", "https://h.invalid", "http://127.0.0.1:1"])
def test_insecure_helper_url_logs_warning(caplog, url):
    collection = make_dap_collection(1, url)
    LeaderSecrets.load([collection], LEADER_KEY, HELPER_TOKEN)  # This opens no connection.
    assert ("use https" in caplog.text) == (url == "http://h.invalid")


def test_collect_requires_token_and_dap_collection(make_leader, make_app, tmp_path):
    local_collection = make_collection(name="plain")
    for client in (
        make_leader(COLLECTION, local_collection).client,
        make_app(local_collection, db=tmp_path / "2.db").test_client(),
    ):
        assert client.post("/v1/collections/app/collect").status_code == 401
        assert client.post("/v1/collections/plain/collect", headers=AUTH_HEADERS).status_code == 400
        assert client.post("/v1/collections/nope/collect", headers=AUTH_HEADERS).status_code == 404


def test_report_id_outlasts_deletion_of_its_collection(make_leader, helper, db):
    """Otherwise a dishonest helper could have the report aggregated again, under new noise."""
    collection = make_dap_collection(1, helper.url)
    uploads = make_uploads(collection, 100)
    aggregator = make_leader(collection, db=db)
    aggregator.upload(uploads)
    assert aggregator.collect()["counted"] == 100
    aggregator.store.delete_reports("app")
    assert make_leader(collection, db=db).put(*uploads[0]) == "duplicate"
