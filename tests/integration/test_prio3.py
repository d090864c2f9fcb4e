"""Prio3 against the draft's test vectors, and against malicious clients and leaders."""

import hashlib
import io
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.dap import forge_joint_rand_shares

from client_sdk.vdaf import prio3, xof
from client_sdk.vdaf.field128 import (
    MODULUS,
    decode_vector,
    encode_vector,
    get_root_of_unity,
    sum_vectors,
    to_signed_int,
)
from client_sdk.vdaf.flp import SumVecFlp
from client_sdk.vdaf.prio3 import Prio3, ShareDecodeError, VerificationError

KEY, NONCE = bytes(range(16)), bytes(range(16, 32))
MEASUREMENT = [1, 0, 0, 1, 1, 1, 0, 1, 0, 0, 0, 0, 1, 0, 1, 1]


def prepare_and_unshard(vdaf, shares, nonce=NONCE, helper_key=KEY):
    """Run both servers' preparation, and return the sum of their output shares."""
    state = vdaf.leader_init(KEY, nonce, shares.public, shares.leader)
    share, reply = vdaf.helper_init(helper_key, nonce, shares.public, shares.helper, state.message)
    return sum_vectors([vdaf.leader_finish(state, reply), share])


def flip_each_byte(data):
    return [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in range(len(data))]


def test_xof_matches_official_vector(data):
    case = json.loads((data / "vdaf-08" / "XofTurboShake128.json").read_text())
    inputs = [bytes.fromhex(case[name]) for name in ("seed", "dst", "binder")]
    assert xof.derive_seed(*inputs).hex() == case["derived_seed"]
    expanded = xof.expand_into_vector(*inputs, case["length"])
    assert encode_vector(expanded).hex() == case["expanded_vec_field128"]


def test_prio3_matches_official_vectors(data):
    """They have 8 bits per entry, so the test shards the bits and then recombines them."""
    case = json.loads((data / "vdaf-08" / "Prio3SumVec_0.json").read_text())
    bits, key = case["bits"], bytes.fromhex(case["verify_key"])
    vdaf = Prio3(case["length"] * bits, case["chunk_length"])

    def combine_bits(share):
        offsets = range(0, len(share), bits)
        return [sum(share[i + bit] << bit for bit in range(bits)) % MODULUS for i in offsets]

    output_shares = []
    for report in case["prep"]:
        nonce = bytes.fromhex(report["nonce"])
        measurement = [value >> bit & 1 for value in report["measurement"] for bit in range(bits)]
        shares = vdaf.shard(measurement, nonce, bytes.fromhex(report["rand"]))
        assert shares.public.hex() == report["public_share"]
        assert [shares.leader.hex(), shares.helper.hex()] == report["input_shares"]

        state = vdaf.leader_init(key, nonce, shares.public, shares.leader)
        share, reply = vdaf.helper_init(key, nonce, shares.public, shares.helper, state.message)
        # The helper never sends its prepare share, so the test recomputes it.
        vector, proof, part = vdaf._expand_helper_share(shares.helper, nonce)
        verifier = vdaf._compute_verifier_share(key, nonce, vector, proof, reply[5:])
        prepare_shares = [state.message[5:].hex(), (encode_vector(verifier) + part).hex()]
        assert [prepare_shares] == report["prep_shares"]
        assert [reply[5:].hex()] == report["prep_messages"]

        pair = [combine_bits(vdaf.leader_finish(state, reply)), combine_bits(share)]
        assert [[encode_vector([x]).hex() for x in row] for row in pair] == report["out_shares"]
        output_shares.append(pair)

    aggregate_shares = [sum_vectors(rows) for rows in zip(*output_shares, strict=True)]
    assert [encode_vector(share).hex() for share in aggregate_shares] == case["agg_shares"]
    assert sum_vectors(aggregate_shares) == case["agg_result"]


def test_prio3_bytes_are_pinned():
    """Recorded from an implementation that passed the official vectors, which are optional."""
    vdaf = Prio3(16, 6)
    shares = vdaf.shard(MEASUREMENT, NONCE, bytes(range(80)))
    state = vdaf.leader_init(KEY, NONCE, shares.public, shares.leader)
    _, reply = vdaf.helper_init(KEY, NONCE, shares.public, shares.helper, state.message)
    assert shares.helper == bytes(range(48))
    assert shares.public.hex() == (
        "e0f07cacbdabc1fd154c86e2a416abbc48eefdd63b8e1252f96cb49627bf26d9"
    )
    assert hashlib.sha256(shares.leader + state.message).hexdigest() == (
        "38d83ca7da1662f6e9c181721123de146cc7f7b6a18a775f31319f94f5e59101"
    )
    assert state.message[:5].hex() == "00000000f0"
    assert reply.hex() == "02000000102b834febe84e7846d66493b504094e8c"
    assert reply.endswith(state.joint_rand_seed)


@given(st.lists(st.integers(0, 1), min_size=1, max_size=70), st.integers(1, 20))
def test_binary_measurement_round_trips(measurement, chunk_length):
    vdaf = Prio3(len(measurement), chunk_length)
    shares = vdaf.shard(measurement, NONCE)
    assert len(shares.leader) == vdaf.leader_share_size
    assert prepare_and_unshard(vdaf, shares) == measurement


@pytest.mark.parametrize("entry", [2, -1, MODULUS // 2, 2**64])
def test_prepare_rejects_non_binary_entry_at_every_index(entry):
    vdaf = Prio3(16, 6)
    for index in range(16):
        shares = vdaf.shard([*MEASUREMENT[:index], entry, *MEASUREMENT[index + 1 :]], NONCE)
        with pytest.raises(VerificationError, match="proof is invalid"):
            prepare_and_unshard(vdaf, shares)


def test_decide_rejects_proof_forged_to_zero_circuit_output():
    flp, r, t = SumVecFlp(16, 6), 2**100 + 7, 2**90 + 11
    vector, seeds = [2, *MEASUREMENT[1:]], list(range(5, 17))

    def compute_verifier(proof):
        zero_share = flp.query([0] * 16, [0] * len(proof), r, t)
        return sum_vectors([flp.query(vector, proof, r, t), zero_share])

    proof = flp.prove(vector, seeds, r)
    # The gadget's constant term contributes once for each of the three calls.
    proof[12] = (proof[12] - compute_verifier(proof)[0] * pow(3, -1, MODULUS)) % MODULUS
    assert compute_verifier(proof)[0] == 0
    assert not flp.decide(compute_verifier(proof))


def test_servers_agree_on_report_with_forged_joint_randomness():
    """If only the helper aggregated it, the servers would disagree and lose the whole batch."""
    vdaf = Prio3(4, 2)
    shares = forge_joint_rand_shares(vdaf, NONCE)
    state = vdaf.leader_init(KEY, NONCE, shares.public, shares.leader)

    # The proof verifies, although the servers use different joint randomness.
    vector, proof, part = vdaf._expand_helper_share(shares.helper, NONCE)
    seed = prio3.derive_joint_rand_seed(shares.public[:16] + part)
    helper_verifier = vdaf._compute_verifier_share(KEY, NONCE, vector, proof, seed)
    verifier = sum_vectors([decode_vector(state.message[5:-16]), helper_verifier])
    assert seed != state.joint_rand_seed and vdaf.flp.decide(verifier)
    with pytest.raises(VerificationError, match="joint randomness"):
        vdaf.helper_init(KEY, NONCE, shares.public, shares.helper, state.message)

    # A helper that follows the draft aggregates it, so our leader does too.
    leader_share = vdaf.leader_finish(state, bytes.fromhex("0200000010") + seed)
    assert sum_vectors([leader_share, vector]) == [1] * 4


def test_prepare_rejects_any_modified_share_byte():
    vdaf = Prio3(4, 2)
    shares = vdaf.shard([1, 0, 1, 1], NONCE)
    for name, share in shares._asdict().items():
        for modified in flip_each_byte(share):
            with pytest.raises(VerificationError):
                prepare_and_unshard(vdaf, shares._replace(**{name: modified}))


def test_prepare_rejects_modified_server_message():
    vdaf = Prio3(4, 2)
    shares = vdaf.shard([1, 0, 1, 1], NONCE)
    state = vdaf.leader_init(KEY, NONCE, shares.public, shares.leader)

    def run_helper(message):
        return vdaf.helper_init(KEY, NONCE, shares.public, shares.helper, message)[1]

    message, reply = state.message, run_helper(state.message)
    for modified in [*flip_each_byte(message), b"", message[5:], message[:-1], message + b"\0"]:
        with pytest.raises(VerificationError):
            run_helper(modified)
    for modified in [b"", reply[5:], reply[:-1], reply + b"\0", b"\x01" + reply[1:]]:
        with pytest.raises(VerificationError):
            vdaf.leader_finish(state, modified)


@pytest.mark.parametrize("parameter", ["nonce", "helper_key"])
def test_prepare_rejects_wrong_nonce_or_verify_key(parameter):
    vdaf = Prio3(16, 6)
    shares = vdaf.shard(MEASUREMENT, NONCE)
    with pytest.raises(VerificationError):
        prepare_and_unshard(vdaf, shares, **{parameter: os.urandom(16)})


def test_undecodable_share_raises_share_decode_error():
    vdaf = Prio3(16, 6)
    shares = vdaf.shard(MEASUREMENT, NONCE)
    unreduced = encode_vector([MODULUS]) + shares.leader[16:]
    for fields in [{"leader": unreduced}, {"leader": b""}, {"helper": bytes(49)}, {"public": b""}]:
        with pytest.raises(ShareDecodeError):
            prepare_and_unshard(vdaf, shares._replace(**fields))


def test_shard_uses_fresh_randomness():
    vdaf = Prio3(16, 6)
    first, second = (vdaf.shard(MEASUREMENT, NONCE) for _ in range(2))
    assert first.helper != second.helper
    assert not {*decode_vector(first.leader[:-16])} & {*decode_vector(second.leader[:-16])}


def test_query_rejects_root_of_unity():
    flp = SumVecFlp(16, 6)
    for exponent in range(4):
        t = pow(get_root_of_unity(4), exponent, MODULUS)
        with pytest.raises(ValueError, match="would reveal"):
            flp.query([0] * 16, [0] * flp.proof_length, 5, t)


def test_expand_into_vector_skips_unreduced_integers(monkeypatch):
    stream = encode_vector([MODULUS, 7, 2**128 - 1, MODULUS - 1, 9, 10])
    monkeypatch.setattr(xof, "create_stream", lambda *_: io.BytesIO(stream))
    assert xof.expand_into_vector(KEY, b"", b"", 3) == [7, MODULUS - 1, 9]


def test_to_signed_int_recovers_negative_sum():
    assert [to_signed_int(element) for element in sum_vectors([[3, 3], [-5, 4]])] == [-2, 7]
