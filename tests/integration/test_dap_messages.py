"""DAP message encodings and HPKE. The expected bytes were derived from the drafts' text."""

import hashlib
import os
import tracemalloc
from urllib.parse import unquote

import pytest
from Crypto.Protocol import DH, HPKE
from hypothesis import given
from hypothesis import strategies as st

from aggregator.dap import messages as server_messages
from aggregator.dap.messages import (
    AggregateShareReq,
    AggregationJobInitReq,
    PrepareError,
    PrepareInit,
    PrepareResp,
)
from client_sdk.dap import codec, messages
from client_sdk.dap.codec import DecodeError
from client_sdk.dap.hpke import DecryptionError, HpkePrivateKey, HpkePublicKey
from client_sdk.dap.messages import DapReport, HpkeBinding, HpkeCiphertext, HpkeConfig, ReportHeader

REPORT_ID, BATCH_ID, TASK_ID = b"\x11" * 16, b"\xbb" * 32, b"\x77" * 32
HEADER = ReportHeader(REPORT_ID, 0x6B36EC80, b"\xaa")
HEADER_HEX = f"{REPORT_ID.hex()} 000000006b36ec80 00000001 aa"
LEADER_SHARE, HELPER_SHARE = (
    HpkeCiphertext(1, b"\xe1", b"\xc1\xc2"),
    HpkeCiphertext(2, b"\xe2", b"\xc3"),
)
HELPER_SHARE_HEX = "02 0001 e2 00000001 c3"


def make_case(message, text, encode=None, decode=None):
    functions = encode or type(message).encode, decode or type(message).decode
    return pytest.param(message, bytes.fromhex(text), *functions, id=functions[1].__qualname__)


parametrize_messages = pytest.mark.parametrize(
    ("message", "data", "encode", "decode"),
    [
        make_case(HpkeConfig(7, 32, 1, 1, b"\xab\xcd"), "07 0020 0001 0001 0002 abcd"),
        make_case(
            DapReport(HEADER, LEADER_SHARE, HELPER_SHARE),
            f"{HEADER_HEX} 01 0001 e1 00000002 c1c2 {HELPER_SHARE_HEX}",
        ),
        make_case(
            b"\x05",
            "0000 00000001 05",
            messages.encode_plaintext_input_share,
            messages.decode_plaintext_input_share,
        ),
        make_case(
            AggregationJobInitReq(BATCH_ID, [PrepareInit(HEADER, HELPER_SHARE, b"\x05")]),
            f"00000000 02 {BATCH_ID.hex()} 0000002b {HEADER_HEX} {HELPER_SHARE_HEX} 00000001 05",
        ),
        make_case(
            [PrepareResp(REPORT_ID, b"\x09"), PrepareResp(REPORT_ID, PrepareError.VDAF_PREP_ERROR)],
            f"00000028 {REPORT_ID.hex()} 00 00000001 09 {REPORT_ID.hex()} 02 05",
            server_messages.encode_aggregation_job_resp,
            server_messages.decode_aggregation_job_resp,
        ),
        make_case(
            AggregateShareReq(BATCH_ID, 258, TASK_ID),
            f"02 {BATCH_ID.hex()} 00000000 0000000000000102 {TASK_ID.hex()}",
        ),
        make_case(HELPER_SHARE, HELPER_SHARE_HEX, decode=server_messages.decode_aggregate_share),
    ],
)


@parametrize_messages
def test_message_matches_expected_bytes(message, data, encode, decode):
    assert encode(message) == data and decode(data) == message


@parametrize_messages
def test_decode_rejects_truncated_or_extended_message(message, data, encode, decode):
    for invalid in [data + b"\0", *(data[:size] for size in range(len(data)))]:
        with pytest.raises(DecodeError):
            decode(invalid)


@parametrize_messages
@given(edits=st.lists(st.tuples(st.integers(0, 90), st.integers(0, 3), st.binary(max_size=4))))
def test_decode_accepts_only_canonical_encodings(message, data, encode, decode, edits):
    for offset, deleted_count, inserted in edits:
        data = data[:offset] + inserted + data[offset + deleted_count :]
    try:
        decoded = decode(data)
    except DecodeError:
        return
    assert encode(decoded) == data


def test_decode_does_not_allocate_for_huge_length_prefix():
    tracemalloc.start()
    with pytest.raises(DecodeError):
        DapReport.decode(REPORT_ID + bytes(8) + b"\xff" * 4)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000


def test_job_decode_requires_distinct_reports_within_limit():
    def make_prepare_inits(count):
        return [
            PrepareInit(ReportHeader(n.to_bytes(16), 0, b""), HELPER_SHARE, b"")
            for n in range(count)
        ]

    assert (
        len(
            AggregationJobInitReq.decode(
                AggregationJobInitReq(BATCH_ID, make_prepare_inits(10_000)).encode()
            ).prepare_inits
        )
        == 10_000
    )
    for invalid_items, reason in (
        ([], "empty"),
        (make_prepare_inits(1) * 2, "duplicate"),
        (make_prepare_inits(10_001), "more than"),
    ):
        with pytest.raises(DecodeError, match=reason):
            AggregationJobInitReq.decode(AggregationJobInitReq(BATCH_ID, invalid_items).encode())


def test_hpke_bindings_match_expected_bytes():
    assert messages.build_input_share_binding(TASK_ID, HEADER, messages.HELPER) == (
        b"dap-09 input share\x01\x03",
        TASK_ID + bytes.fromhex(HEADER_HEX),
    )
    assert server_messages.build_aggregate_share_binding(TASK_ID, BATCH_ID) == (
        b"dap-09 aggregate share\x03\x00",
        TASK_ID + b"\0\0\0\0\x02" + BATCH_ID,
    )


def test_checksum_is_xor_of_report_id_hashes():
    first = server_messages.compute_checksum([REPORT_ID])
    assert first == hashlib.sha256(REPORT_ID).digest()
    assert (
        server_messages.compute_checksum([b"other", REPORT_ID], first)
        == hashlib.sha256(b"other").digest()
    )


@pytest.mark.parametrize("text", ["A", "AB", "AA==", "A A", "++8", "é"])
def test_decode_base64url_rejects_non_canonical_text(text):
    assert codec.decode_base64url("--8") == b"\xfb\xef"
    with pytest.raises(DecodeError):
        codec.decode_base64url(text)


def test_upload_path_round_trips_segments():
    segments = {"version": "1.2", "os": "a/../é 5%="}
    prefix = "abc/os=a%252F..%252F%25C3%25A9%25205%2525%253D/version=1.2"
    assert (
        messages.build_upload_path(b"\0", "abc", segments) == f"/v1/dap/{prefix}/tasks/AA/reports"
    )
    assert messages.parse_upload_prefix(unquote(prefix)) == ("abc", segments)
    for invalid in "abc/os", "abc/os=a/os=b":
        with pytest.raises(DecodeError):
            messages.parse_upload_prefix(invalid)


def test_encrypt_interoperates_with_pycryptodome():
    key, binding = HpkePrivateKey(9, os.urandom(32)), HpkeBinding(b"info", b"aad")
    ciphertext = HpkePublicKey(key.public).encrypt(b"share", binding)
    recipient = HPKE.new(
        receiver_key=DH.import_x25519_private_key(key.secret),
        aead_id=HPKE.AEAD.AES128_GCM,
        enc=ciphertext.enc,
        info=b"info",
    )
    assert ciphertext.config_id == 9
    assert (
        recipient.unseal(ciphertext.payload, b"aad") == key.decrypt(ciphertext, binding) == b"share"
    )


def test_decrypt_rejects_modified_ciphertext_or_binding():
    key, binding = HpkePrivateKey(9, os.urandom(32)), HpkeBinding(b"info", b"aad")
    ciphertext = HpkePublicKey(key.public).encrypt(b"share", binding)
    for invalid in [
        (ciphertext, binding._replace(info=b"other")),
        (ciphertext, binding._replace(aad=b"other")),
        (ciphertext._replace(enc=bytes(32)), binding),
        (ciphertext._replace(enc=b"short"), binding),
        (ciphertext._replace(payload=b"x"), binding),
    ]:
        with pytest.raises(DecryptionError):
            key.decrypt(*invalid)


def test_public_key_rejects_other_cipher_suite():
    config = HpkePrivateKey(9, os.urandom(32)).config._replace(aead=3)
    with pytest.raises(DecodeError, match="X25519"):
        HpkePublicKey(codec.encode_base64url(config.encode()))
