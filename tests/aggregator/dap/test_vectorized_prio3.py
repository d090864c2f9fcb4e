"""The vectorized Prio3, against the official vectors and the SDK's implementation."""

import io
import json
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aggregator.dap.messages import PrepareError
from aggregator.dap.prio3 import ReportShare, VectorizedPrio3
from client_sdk.vdaf import prio3, xof
from client_sdk.vdaf.field128 import MODULUS, encode_vector, get_root_of_unity
from client_sdk.vdaf.prio3 import Prio3, ShareDecodeError, VerificationError

VERIFY_KEY = bytes(range(16))


def corrupt_bytes(data, random):
    """Return `data` unchanged 5 times in 6, and otherwise with one fault."""
    index, tail_size = random.randrange(len(data)), 16 * random.randrange(2, 4)
    faulty = [
        data[:index] + bytes([data[index] ^ 1 << random.randrange(8)]) + data[index + 1 :],
        data[:-tail_size] + encode_vector([MODULUS]) + data[16 - tail_size :],
        data[:index],
        data + b"\0",
    ]
    return data if random.randrange(6) else random.choice(faulty)


def run_reference_leader(vdaf, report):
    try:
        state = vdaf.leader_init(VERIFY_KEY, *report)
    except VerificationError:
        return None
    return encode_vector(state.out_share), state.message, vdaf.finish_prefix + state.joint_rand_seed


def run_reference_helper(vdaf, report, message):
    try:
        output_share, reply = vdaf.helper_init(VERIFY_KEY, *report, message)
    except ShareDecodeError:
        return PrepareError.INVALID_MESSAGE
    except VerificationError:
        return PrepareError.VDAF_PREP_ERROR
    return encode_vector(output_share), reply


def compare_with_reference(length, chunk_length, report_count, random, corrupt=corrupt_bytes):
    """Assert equal results on both servers, and return the number of accepted reports."""
    vdaf, vectorized = Prio3(length, chunk_length), VectorizedPrio3(length, chunk_length)
    leader_reports, helper_reports = [], []
    for index in range(report_count):
        measurement, nonce = random.choices([0, 1], k=length), random.randbytes(16)
        if index % 4 == 3:
            measurement[random.randrange(length)] = random.choice([2, MODULUS - 1])
        public, *shares = vdaf.shard(measurement, nonce, random.randbytes(prio3.RANDOM_SIZE))
        for reports, share in zip((leader_reports, helper_reports), shares, strict=True):
            reports.append(ReportShare(nonce, corrupt(public, random), corrupt(share, random)))
    states = vectorized.leader_init(VERIFY_KEY, leader_reports)
    assert states == [run_reference_leader(vdaf, report) for report in leader_reports]
    messages = [corrupt(state.message, random) if state else b"" for state in states]
    outputs = vectorized.helper_init(VERIFY_KEY, helper_reports, messages)
    pairs = zip(helper_reports, messages, strict=True)
    assert outputs == [run_reference_helper(vdaf, *pair) for pair in pairs]
    return sum(not isinstance(output, PrepareError) for output in outputs)


def test_preparation_matches_official_vectors(data):
    case = json.loads((data / "vdaf-08" / "Prio3SumVec_0.json").read_text())
    vdaf = VectorizedPrio3(case["length"] * case["bits"], case["chunk_length"])
    key, reports = bytes.fromhex(case["verify_key"]), case["prep"]

    def get_shares(role):
        rows = [
            (item["nonce"], item["public_share"], item["input_shares"][role]) for item in reports
        ]
        return [ReportShare(*map(bytes.fromhex, row)) for row in rows]

    messages = [state.message for state in vdaf.leader_init(key, get_shares(0))]
    assert [message[5:].hex() for message in messages] == [r["prep_shares"][0][0] for r in reports]
    outputs = vdaf.helper_init(key, get_shares(1), messages)
    assert [[output.reply[5:].hex()] for output in outputs] == [r["prep_messages"] for r in reports]


@pytest.mark.slow
@given(st.integers(1, 30), st.integers(1, 8), st.integers(1, 8), st.integers(0, 2**32))
def test_valid_and_invalid_reports_match_reference(length, chunk_length, report_count, seed):
    compare_with_reference(length, chunk_length, report_count, Random(seed))


def test_corrupted_reports_leave_others_valid():
    assert 20 < compare_with_reference(5, 2, 200, Random(0)) < 100


@pytest.mark.parametrize(("length", "chunk_length"), [(16, 6), (1024, 34), (2048, 33)])
def test_real_sizes_accept_only_bit_vectors(length, chunk_length):
    assert compare_with_reference(length, chunk_length, 4, Random(0), lambda data, _: data) == 3


@pytest.mark.parametrize(
    ("dst", "element", "accepted_count"),
    [
        (prio3.DST_MEASUREMENT_SHARE, MODULUS, 3),
        (prio3.DST_QUERY_RAND, 2**128 - 1, 3),
        (prio3.DST_QUERY_RAND, get_root_of_unity(4), 0),
    ],
)
def test_improbable_xof_output_matches_reference(monkeypatch, dst, element, accepted_count):
    """An unreduced candidate is skipped, and a query point at a root of unity is refused."""
    create_stream = xof.create_stream

    def prepend_element(seed, stream_dst, binder):
        prefix = encode_vector([element]) * (stream_dst == dst)
        return io.BytesIO(prefix + create_stream(seed, stream_dst, binder).read(1000))

    monkeypatch.setattr(xof, "create_stream", prepend_element)
    assert compare_with_reference(6, 2, 3, Random(0), lambda data, _: data) == accepted_count
