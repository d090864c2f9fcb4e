"""The upload request that a device builds in DAP mode."""

from datetime import UTC, datetime

import pytest
from support.common import MONTHLY, make_collection
from support.dap import HELPER_KEY, LEADER_KEY, make_dap_collection

from client_sdk.collection.trust_model.dap_report import shard_and_encrypt
from client_sdk.dap.codec import encode_base64url
from client_sdk.dap.hpke import DecryptionError
from client_sdk.dap.messages import (
    HELPER,
    LEADER,
    DapReport,
    build_input_share_binding,
    decode_plaintext_input_share,
)
from client_sdk.reporting import build_report
from client_sdk.vdaf.field128 import sum_vectors
from client_sdk.vdaf.prio3 import Prio3

ATTRIBUTES = {"dark": "Dark mode", "shell": {"choices": ["bash", "zsh"]}}


def recover_measurement(task, report):
    """Return what the two servers could compute by colluding."""
    header, vdaf = report.header, Prio3(task.length, task.chunk_length)

    def decrypt_share(key, ciphertext, role):
        binding = build_input_share_binding(task.id, header, role)
        return decode_plaintext_input_share(key.decrypt(ciphertext, binding))

    arguments = bytes(16), header.id, header.public_share
    state = vdaf.leader_init(*arguments, decrypt_share(LEADER_KEY, report.leader_share, LEADER))
    helper_input_share = decrypt_share(HELPER_KEY, report.helper_share, HELPER)
    helper_output_share, _ = vdaf.helper_init(*arguments, helper_input_share, state.message)
    return sum_vectors([state.out_share, helper_output_share])


def test_encode_report_shares_sum_to_randomized_answers():
    collection = make_dap_collection(ATTRIBUTES, segments={"os": ["linux"]}, **MONTHLY)
    task, answers = collection.task, collection.randomize({"dark": True, "shell": "zsh"})
    request = collection.trust_model.encode_report(answers, 2, {"os": "linux"})
    assert (request.method, request.content_type) == ("PUT", "application/dap-report")
    task_id = encode_base64url(task.id)
    assert request.path == f"/v1/dap/{collection.revision}/os=linux/tasks/{task_id}/reports"
    report = DapReport.decode(request.body)
    assert report.header.time == datetime(2027, 3, 1, tzinfo=UTC).timestamp()
    expected = task.encode_measurement(collection.get_counter_indexes(answers))
    assert recover_measurement(task, report) == expected


def test_build_report_with_task_per_period_decrypts_only_in_own_period():
    source = make_dap_collection(ATTRIBUTES, **MONTHLY).to_dict()
    source["helper"]["task_per_period"] = True
    collection = make_collection(**source)
    request = build_report(collection, {}, 2, {})
    report, task = DapReport.decode(request.body), collection.task.get_period_task(2)
    assert encode_base64url(task.id) in request.path
    assert len(recover_measurement(task, report)) == task.length
    for other_task in (collection.task, collection.task.get_period_task(3)):
        with pytest.raises(DecryptionError):
            recover_measurement(other_task, report)


def test_build_report_randomizes_before_sharding():
    """At p = 0.75, the probability that 200 answers are all true is below 1e-11."""
    collection = make_dap_collection(200)
    codes = dict.fromkeys(collection.attributes, 1)
    report = DapReport.decode(build_report(collection, codes, 0, {}).body)
    assert report.header.time == 0
    assert set(recover_measurement(collection.task, report)) == {0, 1}


def test_build_report_size_and_path_do_not_depend_on_values():
    collection = make_dap_collection(ATTRIBUTES)
    inputs = [{}, {"dark": True, "shell": "bash"}, {"dark": False, "shell": "unlisted"}] * 5
    requests = [
        build_report(collection, collection.encode_values(values)[0], 0, {}) for values in inputs
    ]
    assert len({(request.path, len(request.body)) for request in requests}) == 1
    assert len({DapReport.decode(request.body).header.id for request in requests}) == len(requests)


def test_leader_cannot_decrypt_helper_share():
    task = make_dap_collection().task
    report = shard_and_encrypt(task, [0] * 4, 0)
    binding = build_input_share_binding(task.id, report.header, HELPER)
    with pytest.raises(DecryptionError):
        LEADER_KEY.decrypt(report.helper_share, binding)
