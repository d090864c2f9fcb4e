"""The helper's DAP behavior with an honest leader, and the errors that the draft specifies."""

import hmac
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.common import MONTHLY
from support.dap import (
    HELPER_KEY,
    HELPER_TOKEN,
    LEADER_KEY,
    HelperResponseError,
    ScriptedLeader,
    make_dap_collection,
)

from aggregator.dap import auth_token, keys, messages
from aggregator.dap.messages import AggregateShareReq, AggregationJobInitReq
from aggregator.errors import InputError
from aggregator.helper.web import create_helper
from client_sdk.collection.trust_model import dap_report
from client_sdk.dap.codec import encode_base64url, encode_opaque
from client_sdk.dap.hpke import HpkePrivateKey, HpkePublicKey
from client_sdk.dap.messages import HELPER, build_input_share_binding, decode_plaintext_input_share

BATCH_A, BATCH_B = b"a" * 32, b"b" * 32


@pytest.fixture
def database_path(tmp_path):
    return tmp_path / "helper.db"


@pytest.fixture
def sqlite_leader(database_path):
    """Like `leader`, for behavior that does not depend on the database backend."""
    leader = ScriptedLeader(
        create_helper(HELPER_KEY, database_path, HELPER_TOKEN), make_dap_collection()
    )
    leader.provision_task()
    return leader


def test_batch_aggregates_multiple_jobs(db):
    # At this budget the noise has scale 0.004: it is nonzero with probability below 1e-100.
    leader = ScriptedLeader(
        create_helper(HELPER_KEY, db, HELPER_TOKEN), make_dap_collection(budget=1000)
    )
    assert [leader.provision_task(), leader.provision_task()] == [201, 200]
    assert leader.run_job(BATCH_A, leader.make_reports(70, [1, 0, 1, 0])) == ["accepted"] * 70
    leader.run_job(BATCH_B, leader.make_reports(3, [1, 1, 1, 1]))
    with pytest.raises(HelperResponseError, match="400 invalidBatchSize"):
        leader.request_aggregate_share(BATCH_A)
    leader.run_job(BATCH_A, leader.make_reports(30, [1, 1, 0, 0]))
    assert leader.collect_aggregate(BATCH_A) == [100, 30, 70, 0]


def test_job_retry_is_idempotent(leader):
    reports, job = leader.make_reports(100), os.urandom(16)
    assert (
        leader.run_job(BATCH_A, reports, job)
        == leader.run_job(BATCH_A, reports, job)
        == ["accepted"] * 100
    )
    leader.request_aggregate_share(BATCH_A)
    assert leader.run_job(BATCH_A, reports, job) == ["accepted"] * 100
    for batch, other_reports in [(BATCH_A, reports[1:]), (BATCH_B, reports)]:
        with pytest.raises(HelperResponseError, match="409 invalidMessage"):
            leader.run_job(batch, other_reports, job)


def test_invalid_reports_are_rejected_individually(sqlite_leader):
    def reencrypt_share(change):
        prepare_init = sqlite_leader.make_prepare_init(*sqlite_leader.make_reports(1))
        binding = build_input_share_binding(sqlite_leader.task.id, prepare_init.header, HELPER)
        plaintext = change(HELPER_KEY.decrypt(prepare_init.helper_share, binding))
        return prepare_init._replace(
            helper_share=HpkePublicKey(HELPER_KEY.public).encrypt(plaintext, binding)
        )

    def replace_fields(part, **changes):
        prepare_init = sqlite_leader.make_prepare_init(*sqlite_leader.make_reports(1))
        return prepare_init._replace(**{part: getattr(prepare_init, part)._replace(**changes)})

    cases = [
        (sqlite_leader.make_prepare_init(*sqlite_leader.make_reports(1)), "accepted"),
        (
            sqlite_leader.make_prepare_init(*sqlite_leader.make_reports(1, [0, 2, 0, 0])),
            "vdaf_prep_error",
        ),
        (
            sqlite_leader.make_prepare_init(*sqlite_leader.make_reports(1))._replace(payload=b""),
            "vdaf_prep_error",
        ),
        (replace_fields("helper_share", config_id=99), "hpke_unknown_config_id"),
        (replace_fields("helper_share", enc=bytes(32)), "hpke_decrypt_error"),
        (replace_fields("helper_share", enc=b"short"), "hpke_decrypt_error"),
        (replace_fields("helper_share", payload=b"x"), "hpke_decrypt_error"),
        (replace_fields("header", time=86_400), "hpke_decrypt_error"),
        (reencrypt_share(lambda plaintext: plaintext + b"\0"), "invalid_message"),
        (
            reencrypt_share(lambda plaintext: encode_opaque(2, bytes(4)) + plaintext[2:]),
            "invalid_message",
        ),
        (
            reencrypt_share(
                lambda plaintext: (
                    bytes(2) + encode_opaque(4, decode_plaintext_input_share(plaintext)[1:])
                )
            ),
            "invalid_message",
        ),
        (reencrypt_share(lambda plaintext: plaintext), "accepted"),
    ]
    prepare_inits, outcomes = zip(*cases, strict=True)
    assert sqlite_leader.run_job(BATCH_A, prepare_inits) == list(outcomes)
    sqlite_leader.run_job(BATCH_A, sqlite_leader.make_reports(98))
    assert sqlite_leader.request_aggregate_share(BATCH_A)


def test_aggregate_share_requires_matching_count_and_checksum(leader):
    with pytest.raises(HelperResponseError, match="400 batchInvalid"):
        leader.request_aggregate_share(BATCH_A)
    leader.run_job(BATCH_A, leader.make_reports(100))
    for _ in ("before it is answered", "and after"):
        for change in [{"report_count": 101}, {"checksum": bytes(32)}]:
            with pytest.raises(HelperResponseError, match="400 batchMismatch"):
                leader.request_aggregate_share(BATCH_A, **change)
        leader.request_aggregate_share(BATCH_A)


def test_malformed_requests_get_dap_errors(sqlite_leader):
    prepare_init = sqlite_leader.make_prepare_init(*sqlite_leader.make_reports(1))
    valid_body = AggregationJobInitReq(BATCH_A, [prepare_init]).encode()
    job = f"{sqlite_leader.path}/aggregation_jobs/{encode_base64url(bytes(16))}"
    time_interval_body = valid_body[:4] + b"\x01" + valid_body[37:]
    unknown_path = f"/tasks/{encode_base64url(bytes(32))}"
    for method, path, body, error in [
        ("PUT", job, b"", "invalidMessage"),
        ("PUT", job, valid_body[:-1], "invalidMessage"),
        ("PUT", job, valid_body + b"\0", "invalidMessage"),
        ("PUT", job, time_interval_body, "invalidMessage"),
        ("PUT", job, encode_opaque(4, b"parameter") + valid_body[4:], "invalidMessage"),
        ("PUT", job, valid_body[:37] + b"\xff" * 4, "invalidMessage"),
        ("PUT", job, AggregationJobInitReq(BATCH_A, []).encode(), "invalidMessage"),
        (
            "PUT",
            job,
            AggregationJobInitReq(BATCH_A, [prepare_init, prepare_init]).encode(),
            "invalidMessage",
        ),
        ("PUT", job + "A", valid_body, "invalidMessage"),
        ("PUT", job.replace(sqlite_leader.path, "/tasks/é"), valid_body, "invalidMessage"),
        ("PUT", job.replace(sqlite_leader.path, unknown_path), valid_body, "unrecognizedTask"),
        ("POST", job, b"", "unrecognizedAggregationJob"),
        ("POST", f"{sqlite_leader.path}/aggregate_shares", b"\x02", "invalidMessage"),
        ("POST", f"{unknown_path}/aggregate_shares", b"", "unrecognizedTask"),
    ]:
        with pytest.raises(HelperResponseError, match=f"400 {error}"):
            sqlite_leader.send_request(method, path, body)
    assert sqlite_leader.run_job(BATCH_A, [prepare_init], bytes(16)) == [
        "accepted"
    ]  # Its id was not consumed.
    with pytest.raises(HelperResponseError, match="400 stepMismatch"):
        sqlite_leader.send_request("POST", job, b"")


def test_problem_document_includes_task_id(sqlite_leader):
    response = sqlite_leader.helper.test_client().post(f"{sqlite_leader.path}/aggregate_shares")
    assert (response.status_code, response.content_type) == (401, "application/problem+json")
    assert response.json["type"] == "urn:ietf:params:ppm:dap:error:unauthorizedRequest"
    assert response.json["taskid"] == encode_base64url(sqlite_leader.task.id)


@pytest.mark.slow
@given(st.data())
@settings(max_examples=150)
def test_mutated_request_causes_no_server_error(sqlite_leader, data):
    job = f"{sqlite_leader.path}/aggregation_jobs/{encode_base64url(os.urandom(16))}"
    method, path, body = data.draw(
        st.sampled_from(["job", "share", "task"]).map(
            {
                "job": (
                    "PUT",
                    job,
                    AggregationJobInitReq(
                        BATCH_A,
                        [*map(sqlite_leader.make_prepare_init, sqlite_leader.make_reports(2))],
                    ).encode(),
                ),
                "share": (
                    "POST",
                    f"{sqlite_leader.path}/aggregate_shares",
                    AggregateShareReq(BATCH_B, 0, BATCH_B).encode(),
                ),
                "task": (
                    "PUT",
                    sqlite_leader.path,
                    json.dumps(sqlite_leader.task.description).encode(),
                ),
            }.get
        )
    )
    start, deleted_count = data.draw(st.integers(0, len(body))), data.draw(st.integers(0, 5))
    body = body[:start] + data.draw(st.binary(max_size=5)) + body[start + deleted_count :]
    response = sqlite_leader.helper.test_client().open(
        path, method=method, data=body, headers=sqlite_leader.headers
    )
    assert response.status_code in (200, 201) or response.json["type"].endswith(
        ("invalidMessage", "batchInvalid")
    )


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


@pytest.mark.slow
@given(st.data(), JSON_VALUES)
def test_mutated_task_description_is_rejected(sqlite_leader, data, value):
    description = json.loads(json.dumps(make_dap_collection(**MONTHLY).task.description))
    part = data.draw(st.sampled_from(["whole", "terms", "layout"]))
    table = {
        "whole": description,
        "terms": description["terms"],
        "layout": description["layout"][0],
    }[part]
    table[data.draw(st.sampled_from(range(3) if part == "layout" else sorted(table)))] = value
    with pytest.raises(HelperResponseError, match="400 invalidMessage"):
        sqlite_leader.provision_task(description)


@pytest.mark.parametrize(
    "body", [b"[" * 100_000, b"9" * 100_000, b"\xff", b" " * 300_000 + b"{}"], ids=len
)
def test_oversized_task_description_is_rejected(sqlite_leader, body):
    with pytest.raises(HelperResponseError, match="400 invalidMessage"):
        sqlite_leader.send_request("PUT", sqlite_leader.path, body)


def test_provisioning_requires_valid_keys(sqlite_leader):
    invalid_key = encode_base64url(LEADER_KEY.config._replace(public_key=bytes(32)).encode())
    with pytest.raises(HelperResponseError, match=r"`helper\.key` is not a key of this helper"):
        ScriptedLeader(
            sqlite_leader.helper, make_dap_collection(helper_key=keys.generate_key())
        ).provision_task()
    with pytest.raises(HelperResponseError, match="400 invalidMessage: invalid task description"):
        ScriptedLeader(sqlite_leader.helper, make_dap_collection(key=invalid_key)).provision_task()


def test_token_authorizes_only_bound_leader_key(database_path):
    first_key, second_key, third_key = (keys.generate_key() for _ in range(3))
    first_token, second_token, unbound_token = (letter * 22 for letter in "abc")
    app = create_helper(
        HELPER_KEY,
        database_path,
        f"{first_key.public}:{first_token}, {second_key.public}:{second_token}\n{unbound_token}",
    )

    def make_leader(key, token):
        return ScriptedLeader(app, make_dap_collection(key=key.public), token, key)

    for key, token in [
        (first_key, second_token),
        (first_key, unbound_token),
        (third_key, first_token),
    ]:
        with pytest.raises(HelperResponseError, match="403 unauthorizedRequest"):
            make_leader(key, token).provision_task()
    for key, token in [
        (first_key, first_token),
        (second_key, second_token),
        (third_key, unbound_token),
    ]:
        assert make_leader(key, token).provision_task() == 201
    reports = make_leader(first_key, first_token).make_reports(1)
    for token, status in [(second_token, 403), (unbound_token, 403), ("wrong", 401), ("", 401)]:
        unauthorized = make_leader(first_key, first_token)
        unauthorized.headers = {"Authorization": f"Bearer {token}"}
        with pytest.raises(HelperResponseError, match=f"{status} unauthorizedRequest"):
            unauthorized.run_job(BATCH_A, reports)
        with pytest.raises(HelperResponseError, match=f"{status} unauthorizedRequest"):
            unauthorized.request_aggregate_share(BATCH_A)
    assert make_leader(first_key, first_token).run_job(BATCH_A, reports) == ["accepted"]


@pytest.mark.parametrize(
    "secrets", ["", "x", "x" * 21, " , ", "no:key", "naïve", f"{LEADER_KEY.public}:"]
)
def test_invalid_token_fails_startup_without_being_logged(database_path, secrets):
    with pytest.raises(InputError, match="TWOCOINS_HELPER_TOKEN") as raised:
        create_helper(HELPER_KEY, database_path, secrets)
    assert "naïve" not in str(raised.value) and not database_path.exists()


def test_verify_key_survives_token_rotation(sqlite_leader, database_path):
    app = create_helper(HELPER_KEY, database_path, HELPER_TOKEN + "-2")
    reports = sqlite_leader.make_reports(1)
    rekeyed_leader = ScriptedLeader(app, make_dap_collection(), HELPER_TOKEN + "-2")
    rekeyed_leader.headers[auth_token.KEY_CHECK_HEADER] = auth_token.compute_key_check(
        rekeyed_leader.verify_key
    )
    for attempt in (
        rekeyed_leader.provision_task,
        lambda: rekeyed_leader.run_job(BATCH_A, reports),
    ):
        with pytest.raises(HelperResponseError, match=r"409 .* another token"):
            attempt()

    sqlite_leader.helper = app
    sqlite_leader.headers = rekeyed_leader.headers | {
        auth_token.KEY_CHECK_HEADER: auth_token.compute_key_check(sqlite_leader.verify_key)
    }
    assert sqlite_leader.run_job(BATCH_A, reports) == ["accepted"]  # Its id was not consumed.


def test_verify_key_is_hkdf_of_token():
    extracted = hmac.digest(b"verify_key", b"secret", "sha256")
    assert (
        auth_token.derive_verify_key("secret", BATCH_A)
        == hmac.digest(extracted, BATCH_A + b"\x01", "sha256")[:16]
    )


def test_helper_serves_multiple_keys(sqlite_leader, database_path):
    newer_key = HpkePrivateKey(7, os.urandom(32))
    sqlite_leader.helper = app = create_helper([newer_key, HELPER_KEY], database_path, HELPER_TOKEN)
    for query, key in [
        ("", newer_key),
        (encode_base64url(sqlite_leader.task.id), HELPER_KEY),
    ]:
        response = app.test_client().get("/hpke_config", query_string={"task_id": query})
        assert response.data == messages.encode_hpke_config_list([key.config])
        assert response.content_type == "application/dap-hpke-config-list"

    # A client that asked without a task id has been given the newer key.
    stale_task = make_dap_collection().task
    assert stale_task.id == sqlite_leader.task.id
    stale_task.helper_key = newer_key.public
    assert (
        sqlite_leader.run_job(
            BATCH_A,
            [*sqlite_leader.make_reports(1), dap_report.shard_and_encrypt(stale_task, [0] * 4, 0)],
        )
        == ["accepted"] * 2
    )


def test_hpke_config_rejects_unknown_task(sqlite_leader):
    task_id = encode_base64url(bytes(32))
    response = sqlite_leader.helper.test_client().get(
        "/hpke_config", query_string={"task_id": task_id}
    )
    assert response.status_code == 400
    assert response.json["type"].endswith(":unrecognizedTask")
    assert response.json["taskid"] == task_id


def test_task_is_unrecognized_without_its_key(sqlite_leader, database_path):
    """This is why a restored database is safe under a new key."""
    sqlite_leader.helper = create_helper(keys.generate_key(), database_path, HELPER_TOKEN)
    with pytest.raises(HelperResponseError, match="unrecognizedTask"):
        sqlite_leader.run_job(BATCH_A, sqlite_leader.make_reports(1))
    with pytest.raises(HelperResponseError, match="not a key of this helper"):
        sqlite_leader.provision_task()


def test_helper_serves_health_and_metrics(database_path, monkeypatch):
    monkeypatch.setenv("TWOCOINS_TOKEN", "for-prometheus")
    leader = ScriptedLeader(
        create_helper(HELPER_KEY, database_path, HELPER_TOKEN), make_dap_collection()
    )
    leader.provision_task()
    reports = leader.make_reports(100)
    for job in (bytes(16), bytes(16), None):
        leader.run_job(BATCH_A, reports, job)
    assert leader.request_aggregate_share(BATCH_A) == leader.request_aggregate_share(BATCH_A)
    client = leader.helper.test_client()
    metrics_headers = {"Authorization": "Bearer for-prometheus"}
    assert client.get("/healthz").json == {"status": "ok"}
    assert client.get("/metrics").status_code == 401
    assert client.put(leader.path, headers=metrics_headers).status_code == 401
    lines = client.get("/metrics", headers=metrics_headers).text.splitlines()
    assert {
        'twocoins_reports_total{collection="",outcome="accepted"} 100.0',
        'twocoins_reports_total{collection="",outcome="report_replayed"} 100.0',
        'twocoins_helper_problems_total{type="unauthorizedRequest"} 1.0',
        "twocoins_helper_batches_total 1.0",
        "twocoins_helper_job_seconds_count 3.0",
    } <= {*lines}
